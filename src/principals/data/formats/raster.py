"""What every format's reader returns, and the steps that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from principals.errors import PrincipalsError

MAX_PIXELS = 60_000_000  # a "50-megapixel" sensor has a little over 50 million

Values = NDArray[Any]


class Raster(NamedTuple):
    """Upright samples as (H, W) or (H, W, C): grey or RGB, and then alpha if there is any."""

    values: Values
    white: int | None = None  # the largest possible value, where a deep file's header gives one


class Header(NamedTuple):
    """A file whose size is known, and whose pixels are still to be decoded."""

    height: int
    width: int
    pixel_bytes: int
    decode: Callable[[], Raster]


def check_area(height: int, width: int) -> None:
    """Refuse an empty or oversized picture, before it is decoded."""
    if not 0 < height * width <= MAX_PIXELS:
        limit = f"1 to {MAX_PIXELS // 10**6} million"
        raise PrincipalsError(f"{width}x{height} pixels is outside the limit of {limit}")


def stack_error(what: str) -> PrincipalsError:
    """The refusal of a file with several pictures, of which the first may be the only good one."""
    return PrincipalsError(f"it is {what} with several pages or frames; save one per file")


def declared_white(bits: int) -> int | None:
    """White for samples of this depth. Eight bits need none, and 16 often hold 10 or 12."""
    return (1 << bits) - 1 if 8 < bits < 16 else None


def turned(values: Values, transpose: bool, mirror: bool, flip: bool) -> Values:
    """Swap rows and columns, then left and right, then top and bottom, each if asked."""
    values = values.swapaxes(0, 1) if transpose else values
    return values[:: -1 if flip else 1, :: -1 if mirror else 1]


def upright(values: Values, orientation: object) -> Values:
    """Apply an EXIF or TIFF orientation. Anything but 2 to 8 leaves the picture as it is."""
    return turned(
        values,
        transpose=orientation in (5, 6, 7, 8),
        mirror=orientation in (2, 3, 6, 7),
        flip=orientation in (3, 4, 7, 8),
    )


def from_inks(inks: Values, white: float) -> Values:
    """CMYK as RGB, with no colour profile."""
    paper = white - inks.astype(np.float32)
    colours = paper[..., :3] * (paper[..., 3:] / white)
    return colours if inks.dtype.kind == "f" else colours.round().astype(inks.dtype)
