"""Random pixels in a random layout, written by a format's own library, are read as they were."""

import io
import struct
import subprocess
import sys
import warnings

import imagecodecs
import numpy as np
import pytest
import tifffile
from made_up import rings
from PIL import Image, ImageOps

import principals
from principals import PrincipalsError
from principals.data.masks import read_mask
from principals.data.pixels import read_image

RGB = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.fixture(scope="module")
def model():
    """Its range holds every type of sample in these tests."""
    return principals.fit(rings(12, channels=3) * np.float32(400) - 40000, method="ae", steps=1)


def noise(rng, bits, channels):
    shape = (*rng.integers(17, 50, 2), channels)
    return rng.integers(0, 1 << bits, shape).astype("u1" if bits <= 8 else "u2")


def check(model, data, plain):
    assert np.array_equal(read_image(data).permute(1, 2, 0).numpy(), np.atleast_3d(plain))
    assert model.score(data) == pytest.approx(model.score(plain), rel=1e-5)


def stored_as(values, orientation):
    """What Pillow would turn back into `values`."""
    order = Image.fromarray(np.arange(values[..., 0].size, dtype="i4").reshape(values.shape[:2]))
    order.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    return values.reshape(-1, values.shape[2])[np.asarray(ImageOps.exif_transpose(order))]


def tiff(*pages, bigtiff=False, byteorder=None, imagej=False, **options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file, bigtiff=bigtiff, byteorder=byteorder, imagej=imagej) as writer:
        writer.write(pages[0], **options)
        for values, own in pages[1:]:
            writer.write(values, **own)
    return file.getvalue()


def saved(image, form, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def turn(orientation):
    return [(274, "H", 1, orientation, True)]


@pytest.mark.parametrize("seed", range(120))
def test_tiff(seed, model):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    channels, dtype = pick(1, 3), np.dtype(pick("u1", "u2", "u2", "i2", "i4", "f2", "f4", "f8"))
    plain = noise(rng, 8 if dtype == "u1" else 16, channels)
    plain = plain if dtype.kind == "u" else (plain.astype("i4") - 32768).astype(dtype)
    plain = plain.astype("f4").astype(dtype)
    orientation = pick(*range(1, 9))
    values, options = stored_as(plain, orientation), {"photometric": "rgb"}
    if channels == 1:
        values, options = values[..., 0], {"photometric": "minisblack"}
        if dtype.kind == "u" and pick(True, False):
            values, options = ~values, {"photometric": "miniswhite"}
    else:
        if dtype.kind == "u" and pick(True, False):
            values = np.dstack([values, np.full(values.shape[:2], np.iinfo(dtype).max, dtype)])
        if pick(True, False):
            values, options["planarconfig"] = np.moveaxis(values, 2, 0), "separate"
    options |= pick({}, {"rowsperstrip": 7}, {"tile": (16, 32)})
    options["compression"] = pick(None, "lzw", "zlib", "zstd", "packbits", "lzma")
    options["predictor"] = options["compression"] in ("lzw", "zlib") and pick(True, False)
    options |= {"bigtiff": pick(True, False), "byteorder": pick("<", ">")}
    options["subifds"] = pick(0, 1)
    thumbnails = [(GREY[:8, :12], {"subfiletype": 1})] * (options["subifds"] + pick(0, 1))
    check(model, tiff(values, *thumbnails, extratags=turn(orientation), **options), plain)


@pytest.mark.parametrize("bits", [1, 4, 10, 12, 14])
def test_packed_tiff(bits, model):
    plain = noise(np.random.default_rng(bits), bits, 1)[:16, :16, 0]
    places = np.arange(bits)[::-1]
    packed = np.packbits((plain[..., None] >> places & 1).astype("u1")).reshape(16, -1)
    data = tiff(packed, metadata=None)
    with tifffile.TiffFile(file := io.BytesIO(data), mode="r+b") as opened:
        opened.pages[0].tags["ImageWidth"].overwrite(16)
        opened.pages[0].tags["BitsPerSample"].overwrite(bits)
    check(model, file.getvalue(), plain * np.uint8(255 // (2**bits - 1)) if bits < 8 else plain)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("P", None), ("1", "group4"), ("CMYK", "tiff_lzw"), ("LA", None), ("RGBX", None),
     ("RGB", "jpeg"), ("YCbCr", "jpeg"), ("YCbCr", "tiff_lzw"), ("CMYK", "jpeg"),
     ("LAB", None)],
)  # fmt: skip
@pytest.mark.parametrize("orientation", [1, 2, 6, 7, 8])
def test_tiff_colour_spaces_agree_with_pillow(mode, compression, orientation):
    image = Image.fromarray(RGB).convert(mode)
    plain = np.asarray(
        Image.open(io.BytesIO(saved(image, "TIFF", compression=compression))).convert("RGB")
    )
    data = saved(image, "TIFF", compression=compression, tiffinfo={274: orientation})
    found = stored_as(read_image(data).permute(1, 2, 0).numpy(), orientation)
    assert np.abs(found.astype(int) - plain).max() <= 1


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", ["png", "netpbm", "jpeg 2000", "avif", "heic", "dicom"])
def test_other_formats(family, seed, model):
    rng = np.random.default_rng(seed)
    depths = {"png": (8, 16), "avif": (10, 12), "heic": (8, 10)}.get(family, (8, 10, 12, 16))
    bits, channels = depths[seed // 2 % len(depths)], (1, 3)[seed % 2]
    plain = noise(rng, bits, 3 if family == "heic" else channels)
    if family == "png":
        alpha = np.full_like(plain[..., : rng.integers(2)], 2**bits - 1)
        data = imagecodecs.png_encode(np.dstack([plain, alpha]))
    elif family == "netpbm":
        text = rng.integers(2)
        magic, (height, width, _) = (5, 2)[text] + seed % 2, plain.shape
        head = f"P{magic}\n# a camera\n{width} {height}\n{2**bits - 1}\n"
        body = " ".join(map(str, plain.flat)).encode()
        data = head.encode() + (body if text else plain.astype(f">u{plain.itemsize}").tobytes())
    elif family == "jpeg 2000":
        form = ("jp2", "j2k")[rng.integers(2)]
        data = imagecodecs.jpeg2k_encode(plain, level=0, bitspersample=bits, codecformat=form)
    elif family == "avif":
        data = imagecodecs.avif_encode(plain, level=100, bitspersample=bits, speed=10)
    else:
        data = {"heic": heic, "dicom": dicom}[family](plain, bits)
    check(model, bytes(data), plain)


def heic(values, bits=8, **options):
    library = pytest.importorskip("pillow_heif")
    mode = "RGB" if bits == 8 else f"RGB;{bits}"
    picture = library.from_bytes(mode, values.shape[1::-1], values.tobytes())
    picture.save(file := io.BytesIO(), quality=-1, chroma=444, matrix_coefficients=0, **options)
    return file.getvalue()


def dicom(values, bits=8, meaning=None, **tags):
    pydicom = pytest.importorskip("pydicom")
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    meaning = meaning or ("RGB" if values.shape[-1] == 3 else "MONOCHROME2")
    dataset.set_pixel_data(values.squeeze(), meaning, bits)
    dataset.update(tags)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", [2, 5, 6, 8])
def test_exif_orientation_agrees_with_pillow(form, orientation, model):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(RGB, form, exif=exif)
    check(model, data, np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))))


def test_a_photo_copied_out_in_strips(model, monkeypatch):
    monkeypatch.setattr("principals.data.formats.everyday._STRIP_PIXELS", 5 * 48)
    check(model, saved(RGB, "PNG"), RGB)


def test_a_phone_heic_is_turned_once(model):
    exif = Image.Exif()
    exif[0x0112] = 6
    check(model, heic(stored_as(RGB, 6), exif=exif.tobytes(), thumbnails=[16]), RGB)


def test_dicom_is_in_its_own_units_with_white_high(model):
    counts = GREY * np.uint16(16)
    data = dicom(counts, 12, RescaleSlope=0.5, RescaleIntercept=-1024)
    check(model, data, counts / 2 - 1024)
    check(model, dicom(counts, 12, "MONOCHROME1"), 4095 - counts)


@pytest.mark.parametrize("syntax", ["JPEGLSLossless", "JPEGLosslessSV1"])
def test_signed_dicom_in_lossless_jpeg(syntax, model):
    pydicom = pytest.importorskip("pydicom")
    plain = GREY * np.int16(16) - np.int16(2048)
    dataset, bits = pydicom.dcmread(io.BytesIO(dicom(plain, 12))), plain.view("u2") & 4095
    if syntax == "JPEGLSLossless":
        frame = imagecodecs.jpegls_encode(bits)
    else:
        frame = imagecodecs.jpeg8_encode(bits, lossless=True, bitspersample=12)
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(frame)])
    dataset.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    dataset.save_as(file := io.BytesIO())
    check(model, file.getvalue(), plain)


def test_a_header_that_names_white_is_enough_for_an_eight_bit_model():
    model = principals.fit(rings(12, size=(32, 48)), method="ae", steps=1)
    counts = (GREY * (4095 / 255)).round().astype(">u2")
    data = b"P5 48 32 4095\n" + counts.tobytes()
    assert model.score(data) == pytest.approx(model.score(GREY), rel=1e-3)


def cut_before_second_page():
    data = tiff(GREY, (GREY, {}), metadata=None)
    return data[: tifffile.TiffFile(io.BytesIO(data)).pages[1].offset]


STACK = np.stack([GREY] * 5)
SECOND = {"save_all": True, "append_images": [Image.fromarray(~GREY)]}
REFUSED = {
    "pages": (lambda: tiff(STACK), "several pages"),
    "one directory": (lambda: tiff(STACK, truncate=True), "several pages"),
    "imagej": (lambda: tiff(STACK, imagej=True, truncate=True), "several pages"),
    "volume": (lambda: tiff(STACK, volumetric=True, tile=(16, 16)), "several pages"),
    "cut stack": (cut_before_second_page, "a later page is missing"),
    "bands": (lambda: tiff(STACK, photometric="minisblack", planarconfig="separate"), "5 channels"),
    "infrared": (lambda: tiff(np.dstack([RGB, GREY]), extrasamples=[0]), "4 channels"),
    "alpha": (lambda: tiff(np.dstack([RGB, GREY])), "transparent"),
    "complex": (lambda: tiff(GREY.astype("c8")), "complex samples"),
    "mosaic": (lambda: tiff(GREY, photometric="cfa"), "raw file"),
    "cut tiles": (lambda: tiff(RGB, tile=(16, 16), compression="jpeg")[:-99], "truncated"),
    "nan": (lambda: tiff(GREY * np.nan), "NaN"),
    "apng": (lambda: saved(GREY, "PNG", **SECOND), "animated PNG"),
    "gif": (lambda: saved(GREY, "GIF", **SECOND), "animated GIF"),
    "two pgm": (lambda: saved(GREY, "PPM") * 2, "several pages"),
    "cut ppm": (lambda: b"P6 48 32 65535\n" + bytes(100), "truncated"),
    "key": (lambda: saved(GREY.astype("u2"), "PNG", transparency=int(GREY[0, 0])), "transparent"),
    "dicom": (lambda: dicom(STACK), "several pages"),
    "12-bit jpeg": (
        lambda: imagecodecs.jpeg8_encode(GREY.astype("u2"), bitspersample=12),
        "12-bit",
    ),
    "jxl": (lambda: imagecodecs.jpegxl_encode(RGB), "JPEG XL"),
    "ico": (lambda: saved(RGB, "ICO"), "ICO format"),
    "web page": (lambda: b"<!DOCTYPE html>", "HTML"),
    "empty": (lambda: b"", "empty"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause(name):
    make, cause = REFUSED[name]
    with pytest.raises(PrincipalsError, match=cause):
        read_image(bytes(make()))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(PrincipalsError, match=r"\[dicom\]"):
        read_image(bytes(128) + b"DICM")


@pytest.mark.parametrize(
    ("size", "cause"), [((8192, 6144), "truncated"), ((11000, 11000), "limit")]
)
def test_the_limit_admits_a_phone_photo_and_is_the_only_one(size, cause):
    data = bytearray(saved(GREY, "BMP"))
    data[18:26] = struct.pack("<ii", *size)
    with warnings.catch_warnings(action="error"), pytest.raises(PrincipalsError, match=cause):
        read_image(bytes(data))


def test_a_jpeg_needs_no_other_decoder_and_no_global_setting(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg")
    code = (
        "import sys, warnings, torch; before = [*warnings.filters];"
        "from principals.data import discovery, reader;"
        "print(len([*reader.stills(discovery.find(sys.argv[1]), lambda x: x)]),"
        "before == warnings.filters, {'av', 'tifffile', 'imagecodecs'} & {*sys.modules})"
    )
    run = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert run.stdout == "1 True set()\n", run.stderr


CLASSES = np.zeros((32, 48), np.uint8)
CLASSES[:16, :16], CLASSES[24:, 40:] = 1, 2


def paletted(*colours):
    image = Image.fromarray(CLASSES)
    image.putpalette(np.ravel(colours).tolist())
    return saved(image, "PNG")


def painted(*colours):
    return np.array(colours, np.uint8)[CLASSES]


MASKS = {
    "class numbers": saved(CLASSES, "PNG"),
    "deep": tiff(CLASSES.astype("u2")),
    "int64": CLASSES.astype(np.int64),
    "bool": CLASSES > 0,
    "floats": CLASSES * 100.0,
    "PIL": Image.fromarray(CLASSES),
    "colours": saved(painted((0, 0, 0), (0, 0, 60), (255, 255, 255)), "PNG"),
    "palette": paletted((0, 0, 0), (128, 0, 0), (0, 128, 0)),
    "palette with a coloured background": paletted((68, 1, 84), (33, 145, 140), (253, 231, 37)),
    "palette with white first": saved(
        Image.fromarray(255 * (CLASSES > 0).astype("u1")).quantize(2), "PNG"
    ),
    "clear layer": saved(painted((255, 255, 255, 0), (255, 0, 0, 128), (0, 9, 0, 255)), "PNG"),
    "black on a clear layer": saved(painted((0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 9)), "PNG"),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    assert np.array_equal(read_mask(MASKS[name]), CLASSES > 0)


def test_a_jpeg_masks_ripples_are_not_marks():
    disc = np.hypot(*np.mgrid[-16:16, -24:24]) < 11
    assert np.array_equal(read_mask(saved(disc * np.uint8(255), "JPEG")), disc)
