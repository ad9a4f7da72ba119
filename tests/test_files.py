"""A file as people really save it scores as its plain twin does, or gets a clear message."""

import struct
import zlib

import numpy as np
import pytest
import torch
from made_up import parts, rings, write_images
from PIL import Image

import principals
from principals import PrincipalsError
from principals.data import pixels, reader
from principals.data.discovery import find
from principals.data.pixels import read_image, to_unit

COLOUR = parts(1, seed=4)[0] // 32 * 32  # few enough colours for a palette
GREY = COLOUR[..., 0]


def png(values, depth, colour_type, size=None):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", *(size or values.shape[1::-1]), depth, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif)


def saver(values, mode=None, **options):
    image = Image.fromarray(values)
    image = image.quantize() if mode == "P" else image.convert(mode) if mode else image
    return lambda path: image.save(path, **options)


TWINS = {
    "rgba.png": (COLOUR, saver(COLOUR, "RGBA")),
    "palette.png": (COLOUR, saver(COLOUR, "P")),
    "cmyk.tif": (COLOUR, saver(COLOUR, "CMYK")),
    "plain.BMP": (COLOUR, saver(COLOUR)),
    "lossless.webp": (COLOUR, saver(COLOUR, lossless=True)),
    "exif.png": (COLOUR, turned),
    "exif.tiff": (COLOUR, turned),
    "деталь 部品 1.PNG": (COLOUR, saver(COLOUR)),
    "deep.png": (
        COLOUR,
        lambda p: p.write_bytes(png((COLOUR * np.uint16(257)).astype(">u2"), 16, 2)),
    ),
    "grey.pgm": (GREY, saver(GREY)),
    "grey-as-rgb.png": (GREY, saver(GREY, "RGB")),
    "grey-alpha.png": (GREY, saver(GREY, "LA")),
    "grey16.png": (GREY, saver(GREY * np.uint16(257))),
    "grey16.tif": (GREY, saver(GREY * np.uint16(257))),
    "grey16-big-endian.tif": (GREY, saver((GREY * np.uint16(257)).astype(">u2"))),
    "float.tif": (GREY, saver(GREY / np.float32(255))),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins_score_alike(name, local_model, whole_model, tmp_path):
    plain, save = TWINS[name]
    save(tmp_path / name)
    for model in (local_model, whole_model):
        assert model.score(tmp_path) == pytest.approx(model.score(plain), rel=1e-4, abs=1e-4)


def test_sixteen_bit_colour_keeps_its_low_bits(tmp_path):
    values = np.arange(24, dtype=">u2").reshape(2, 4, 3) * np.uint16(40)
    (tmp_path / "a.png").write_bytes(png(values.astype(">u2"), 16, 2))
    assert to_unit(read_image(tmp_path / "a.png"), 10).permute(1, 2, 0).numpy() == pytest.approx(
        values / 1023
    )


def test_a_twelve_bit_range_is_fixed_at_fit_time(tmp_path, whole_model):
    deep = (rings(20) * (4095 / 255)).round().astype(np.uint16)
    model = principals.fit(write_images(tmp_path / "good", deep), method="ae", steps=5)
    assert model.input_spec.bit_depth == 12
    assert model.score(deep[:3]) == pytest.approx(model.score(rings(20)[:3]), rel=1e-2)
    assert model.score(deep[0] // 8) == pytest.approx(model.score(rings(20)[0] / 255 / 8), rel=1e-2)
    with pytest.raises(PrincipalsError, match="past the model's 12-bit range"):
        model.score(deep[0] * 4)
    with pytest.raises(PrincipalsError, match="10- or 12-bit data"):
        whole_model.score(deep[0])


def test_arrays_in_any_usual_form_score_alike(local_model):
    images = parts(2, seed=4)
    first = images.transpose(0, 3, 1, 2)
    forms = [images / 255, first, torch.tensor(first) / 255, [*images], iter(images)]
    for form in (*forms, [Image.fromarray(image) for image in images]):
        assert local_model.score(form) == pytest.approx(local_model.score(images), abs=1e-4)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (COLOUR.astype(float), "divide by 255"),
        (COLOUR * np.nan, "NaN"),
        (COLOUR / 255 - 0.5, r"must lie in \[0, 1\]"),
        (COLOUR.astype(int), "not int64"),
        (np.zeros((2, 5, 8, 8), np.uint8), "no axis of 1, 3 or 4"),
        (np.zeros((8, 8, 4), np.uint8), "transparent"),
        (np.zeros(8), "does not hold images"),
        ([], "no images"),
        ({"a": 1}, "cannot read images from a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_are_refused(array, cause, local_model):
    with pytest.raises(PrincipalsError, match=cause):
        local_model.score(array)


def test_folders_are_read_in_order_without_clutter_at_any_size(local_model, tmp_path):
    write_images(tmp_path, parts(11))
    write_images(tmp_path / "deeper/still", rings(1, size=(32, 800)))
    (tmp_path / "deeper/loop").symlink_to(tmp_path)
    for stray in (".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("not an image")
    names = [v.path.removeprefix(f"{tmp_path}/") for v in local_model.verdicts(tmp_path)]
    assert names == [*(f"{n}.png" for n in range(11)), "deeper/still/0.png"]
    assert local_model.heatmap(tmp_path)[-1].shape == (32, 800)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".tif", ".webp", ".ppm"])
def test_a_truncated_file_gets_no_verdict_and_does_not_stop_the_rest(suffix, cli, line, tmp_path):
    write_images(tmp_path, parts(3), suffix)
    broken = tmp_path / f"1{suffix}"
    broken.write_bytes(broken.read_bytes()[: broken.stat().st_size * 3 // 4])
    run = cli("score", line / "model.safetensors", tmp_path, "--format", "jsonl")
    assert run.status == 2
    assert [("score" in row, "error" in row) for row in run.rows] == [(1, 0), (0, 1), (1, 0)]
    assert str(broken) in run.err


def test_files_are_decoded_in_order_and_only_so_far_ahead(tmp_path, monkeypatch):
    (source,), opened = find(write_images(tmp_path, rings(90))), []
    monkeypatch.setattr(reader, "_BURST_VALUES", 7 * rings(1).size)
    monkeypatch.setattr(pixels, "read_image", lambda path: opened.append(path) or read_image(path))
    ahead = {p.index: len(opened) - p.index for p, _ in reader.loaded(source, range(90))}
    assert list(ahead) == list(range(90))
    assert 7 <= max(ahead.values()) <= 7 + 4 * reader._THREADS


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    for side in (8000, 60000):
        (tmp_path / "huge.png").write_bytes(png(GREY, 8, 0, size=(side, side)))
        with pytest.raises(PrincipalsError, match="50 million"):
            read_image(tmp_path / "huge.png")
