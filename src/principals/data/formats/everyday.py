"""The formats whose headers Pillow reads.

Pillow also decodes them, except where it would keep only 8 bits of a deeper sample. Its plug-ins
are called directly, since `Image.open` would add a size limit and a warning of its own.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from principals.data.formats.raster import (
    Header,
    Raster,
    Values,
    declared_white,
    from_inks,
    stack_error,
    upright,
)
from principals.errors import PrincipalsError

_STRIP_PIXELS = 1 << 22  # copied out at once: Pillow needs twice a strip's memory to hand it over


def from_pillow(image: Image.Image) -> Raster:
    """Decode a PIL image of any mode."""
    image.load()
    orientation = _orientation(image)
    if image.mode != "F" and not image.mode.startswith("I"):
        if image.has_transparency_data:
            image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        elif image.mode not in ("L", "RGB"):
            image = image.convert("L" if image.mode == "1" else "RGB")
    return Raster(upright(_as_array(image), orientation))


def jpeg(file: BinaryIO) -> Header:
    """JPEG. Pictures that a phone appends, such as a gain map, are not the photograph."""
    from PIL.JpegImagePlugin import JpegImageFile

    return _header(JpegImageFile(file))


def bmp(file: BinaryIO) -> Header:
    """BMP."""
    from PIL.BmpImagePlugin import BmpImageFile

    return _header(BmpImageFile(file))


def gif(file: BinaryIO) -> Header:
    """GIF."""
    from PIL.GifImagePlugin import GifImageFile

    return _header(GifImageFile(file))


def webp(file: BinaryIO) -> Header:
    """WebP."""
    from PIL.WebPImagePlugin import WebPImageFile

    return _header(WebPImageFile(file))


def png(file: BinaryIO) -> Header:
    """PNG. Pillow would also miss the transparent key of grey that is not 8 bits deep."""
    from PIL.PngImagePlugin import PngImageFile

    depth, colour_type = _bytes(file, 26)[24:]
    image = PngImageFile(file)
    deep_colour = depth == 16 and colour_type != 0
    keyed_grey = depth != 8 and colour_type == 0 and "transparency" in image.info

    def decode() -> Raster:
        import imagecodecs

        data = _bytes(file)
        # Pillow decodes the whole picture in its search for EXIF, so ask only if there is some.
        tagged = any(tag in data for tag in (b"eXIf", b"type exif", b"tiff:Orientation"))
        return Raster(upright(imagecodecs.png_decode(data), _orientation(image) if tagged else 1))

    return _header(image, decode if deep_colour or keyed_grey else None)


def netpbm(file: BinaryIO) -> Header:
    """PBM, PGM, PPM and grey PFM. Past the header, a deep one is a plain list of numbers."""
    from PIL.PpmImagePlugin import PpmImageFile

    image = PpmImageFile(file)
    codec, _, start, arguments = image.tile[0]
    white = arguments[1] if isinstance(arguments, tuple) and image.mode != "F" else 0
    deep, is_text = image.mode == "I" or white > 255, codec == "ppm_plain"
    shape = (image.height, image.width, len(image.getbands()))
    count = int(np.prod(shape))
    if not is_text and image.mode in ("L", "I", "RGB"):
        file.seek(start + count * (1 + deep))
        if re.match(rb"\s*P[1-6]\s", file.read(8)):
            raise stack_error("a PGM or PPM file")

    def decode() -> Raster:
        file.seek(start)
        if is_text:
            values = np.fromstring(re.sub(rb"#.*", b"", file.read()), np.uint16, sep=" ")
        else:
            values = np.frombuffer(file.read(2 * count), ">u2")
        if len(values) != count:
            raise PrincipalsError(f"truncated or damaged: it has {len(values)} of {count} samples")
        return Raster(values.reshape(shape), white if 0 < white < 65535 else None)

    return _header(image, decode if deep else None)


def jpeg_2000(file: BinaryIO) -> Header:
    """JPEG 2000, boxed or as a bare codestream."""
    from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile

    data = _bytes(file)
    image = Jpeg2KImageFile(file)
    # Ssiz of the first component (ISO 15444-1, A.5.1): a sign bit, then the depth less one.
    signed, depth = divmod(data[data.index(b"\xff\x4f\xff\x51") + 42], 128)

    def decode() -> Raster:
        import imagecodecs

        values = imagecodecs.jpeg2k_decode(data)
        if image.mode == "CMYK":
            values = from_inks(values, (2 << depth) - 1)
        return Raster(values, None if signed else declared_white(depth + 1))

    return _header(image, decode if signed or depth >= 8 else None)


def avif(file: BinaryIO) -> Header:
    """AVIF."""
    from PIL.AvifImagePlugin import AvifImageFile

    # The third byte of the AV1 configuration box has the flags high_bitdepth and twelve_bit.
    box = re.search(rb"av1C..(.)", _bytes(file, 1 << 16), re.S)
    flags = box[1][0] if box else 0
    image = AvifImageFile(file)

    def decode() -> Raster:
        import imagecodecs

        values = upright(imagecodecs.avif_decode(_bytes(file)), _orientation(image))
        return Raster(values, declared_white(12 if flags & 0x20 else 10))

    return _header(image, decode if flags & 0x40 else None)


def _header(image: ImageFile.ImageFile, deep: Callable[[], Raster] | None = None) -> Header:
    if getattr(image, "is_animated", False):
        raise stack_error(f"an animated {image.format}")
    return Header(image.height, image.width, 8 if deep else 4, deep or partial(_decode_once, image))


def _decode_once(image: Image.Image) -> Raster:
    try:
        return from_pillow(image)
    finally:
        image.close()  # frees Pillow's copy of the pixels


def _bytes(file: BinaryIO, most: int = -1) -> bytes:
    file.seek(0)
    data = file.read(most)
    file.seek(0)
    return data


def _orientation(image: Image.Image) -> object:
    return image.getexif().get(ExifTags.Base.Orientation)


def _as_array(image: Image.Image) -> Values:
    rows = max(1, _STRIP_PIXELS // max(1, image.width))
    if image.height <= rows:
        return np.array(image)
    pixel = np.asarray(image.crop((0, 0, 1, 1)))
    values = np.empty((image.height, image.width, *pixel.shape[2:]), pixel.dtype)
    for top in range(0, image.height, rows):
        values[top : top + rows] = image.crop((0, top, image.width, min(top + rows, image.height)))
    return values
