"""TIFF. tifffile decodes the samples, and this module says what they mean."""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

from principals.data.formats.raster import (
    Header,
    Raster,
    Values,
    check_area,
    declared_white,
    from_inks,
    stack_error,
    upright,
)
from principals.errors import PrincipalsError

Page = Any  # tifffile.TiffPage, whose attributes come from whatever tags a file has

_COLOURS = {
    **dict.fromkeys((PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE), 1),
    **dict.fromkeys((PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB), 3),
    PHOTOMETRIC.SEPARATED: 4,
}
_MOST_PAGES = 64  # looked at for thumbnails and overviews; only a stack has more
_MOST_EXTRA_SAMPLES = 2


def read(file: BinaryIO) -> Header:
    """The one full-size picture in a TIFF file."""
    tiff = tifffile.TiffFile(file, name="picture.tif")
    page = _main_page(tiff)
    _check(page, tiff.filehandle.size)

    def decode() -> Raster:
        orientation = page.tags.valueof("Orientation", 1)
        values, white = _converted(file, page) if _needs_libtiff(page) else _interpreted(page)
        return Raster(upright(values, orientation), white)

    pixel_bytes = page.samplesperpixel * page.dtype.itemsize
    return Header(page.imagelength, page.imagewidth, pixel_bytes, decode)


def _main_page(tiff: tifffile.TiffFile) -> Page:
    pages = list(islice(_pages(tiff), _MOST_PAGES))
    if not pages:
        raise PrincipalsError("this TIFF file is truncated or damaged: it has no picture")
    mosaics = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
    if any(page.is_dng or page.photometric in mosaics for page in pages):
        raise PrincipalsError("it is a camera's raw file; develop it to a TIFF or PNG first")
    full = [page for page in pages if not page.is_reduced and not page.is_mask] or pages[:1]
    if len(full) > 1 or len(pages) == _MOST_PAGES or _hides_slices(tiff, full[0]):
        raise stack_error("a TIFF stack")
    # tifffile stops at a link to a page that has been cut off, so see whether the chain ended.
    link = tiff.pages.next_page_offset
    assert link is not None
    tiff.filehandle.seek(link)
    form = tiff.tiff
    if struct.unpack(form.offsetformat, tiff.filehandle.read(form.offsetsize))[0]:
        raise PrincipalsError("this TIFF file is truncated or damaged: a later page is missing")
    return full[0]


def _pages(tiff: tifffile.TiffFile) -> Iterator[Page]:
    for page in tiff.pages:
        yield page.aspage()
        yield from (child.aspage() for child in page.pages or ())


def _hides_slices(tiff: tifffile.TiffFile, page: Page) -> bool:
    """Some programs write one directory for a whole stack, and count its slices elsewhere."""
    return (
        page.imagedepth > 1
        or (tiff.imagej_metadata or {}).get("images", 1) > 1
        or (page.is_stk and (tiff.stk_metadata or {}).get("NumberPlanes", 1) > 1)
        or '"truncated": true' in page.description
    )


def _check(page: Page, file_size: int) -> None:
    if page.photometric not in _COLOURS:
        space = getattr(page.photometric, "name", page.photometric)
        raise PrincipalsError(f"it is a TIFF in the colour space {space}, which is not supported")
    if page.dtype is None or page.dtype.kind == "c":
        kind = "complex" if page.dtype else f"{page.bitspersample}-bit"
        raise PrincipalsError(f"it is a TIFF with {kind} samples, which are not supported")
    if not 0 <= page.samplesperpixel - _COLOURS[page.photometric] <= _MOST_EXTRA_SAMPLES:
        raise _channels_error(page)
    if page.is_tiled:
        check_area(page.tilelength * page.tiledepth, page.tilewidth)
    # Some decoders, and tifffile itself, fill in whatever is missing.
    ends = [sum(segment) for segment in zip(page.dataoffsets, page.databytecounts, strict=False)]
    too_few = len(ends) < np.prod(page.chunked) or not any(page.databytecounts)
    if not page.is_contiguous and (too_few or max(ends) > file_size):
        raise PrincipalsError("this TIFF file is truncated or damaged: some pixels are missing")


def _channels_error(page: Page) -> PrincipalsError:
    return PrincipalsError(
        f"it is a TIFF with {page.samplesperpixel} channels that are not grey, RGB or CMYK; "
        "save one channel per file"
    )


def _needs_libtiff(page: Page) -> bool:
    """tifffile leaves luma and chroma as they are, unless its JPEG decoder converts them."""
    is_converted = page.compression == COMPRESSION.JPEG and page.planarconfig == 1
    return page.photometric == PHOTOMETRIC.YCBCR and not is_converted


def _converted(file: BinaryIO, page: Page) -> Raster:
    import imagecodecs

    file.seek(0)
    values = imagecodecs.tiff_decode(file.read(), index=page.index, asrgb=True)
    # libtiff has mirrored the picture as its orientation asks, but never transposes: undo that.
    return Raster(upright(values, (page.tags.valueof("Orientation", 1) - 1) % 4 + 1))


def _interpreted(page: Page) -> Raster:
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, H, W, samples in each)
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8  # as in RGB 5-6-5
    kind, colours = samples.dtype.kind, _COLOURS[page.photometric]
    white = 1 if kind == "f" else (1 << (bits - (kind == "i"))) - 1
    values, alpha = samples[..., :colours], _alpha(page, samples[..., colours:], white)
    if page.photometric == PHOTOMETRIC.PALETTE:
        values, bits = _palette(page.colormap)[values[..., 0].astype(np.uint16)], 8
    elif bits < 8:
        values, white = (np.arange(white + 1) * 255 // white).astype("u1")[values.view("u1")], 255
    if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
        values = ~values if kind == "i" else white - values
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        values = from_inks(values, white)
    elif page.photometric == PHOTOMETRIC.CIELAB:
        values = _from_lab(values)
    if alpha is not None:
        values = np.dstack([values, alpha])
    return Raster(values, declared_white(bits) if kind == "u" else None)


def _alpha(page: Page, extras: Values, white: int) -> Values | None:
    """The alpha channel, unless it is opaque. Any other extra sample must say nothing."""
    alpha = None
    for at, extra in enumerate(np.moveaxis(extras, -1, 0)):
        if at < len(page.extrasamples) and page.extrasamples[at] != 0:
            alpha = extra if (extra < white).any() else alpha
        elif extra.min() != extra.max():
            raise _channels_error(page)
    return alpha


def _from_lab(values: Values) -> Values:
    if values.itemsize > 1:
        raise PrincipalsError("it is a TIFF in Lab of over 8 bits; save it as RGB")
    image = Image.frombytes("LAB", (values.shape[1], values.shape[0]), values.tobytes())
    return np.array(image.convert("RGB"))


def _palette(colormap: Values) -> Values:
    """Palettes are 16 bits deep, though some programs fill in only the low 8."""
    return (colormap >> 8 if colormap.max() > 255 else colormap).astype(np.uint8).T
