"""Images, from files or memory, as grey or RGB tensors of shape (C, H, W).

Pixels keep their own values, as uint8, uint16, int32 or float32, until they are `scaled`.
"""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from principals.data import formats
from principals.data.files import Encoded, open_binary
from principals.data.formats.everyday import from_pillow
from principals.data.formats.raster import Raster, Values, check_area
from principals.errors import PrincipalsError

BIT_DEPTHS = (8, 10, 12, 14, 16)
_ROUNDING = 1e-5  # floats may stray this far from [0, 1]

Levels = tuple[float, float]  # the stored values that become 0 and 1


class Stored(NamedTuple):
    """One decoded picture."""

    pixels: Tensor
    white: int | None = None  # see Raster


def open_image(encoded: Encoded) -> tuple[int, Callable[[], Stored]]:
    """Read a file's header. Gives its decoded size in bytes, and what decodes and closes it."""
    with ExitStack() as opening:
        header = formats.read_header(opening.enter_context(open_binary(encoded)))
        opened = opening.pop_all()
    pending = [header.decode]

    def load() -> Stored:
        with opened:
            return _from_raster(pending.pop()())  # the decoder's buffers go with it

    return header.height * header.width * header.pixel_bytes, load


def read_image(encoded: Encoded) -> Tensor:
    """Decode one image file, upright."""
    return open_image(encoded)[1]().pixels


def from_pil(image: Image.Image) -> Tensor:
    """Convert a PIL image of any mode."""
    with formats.explained("this PIL image"):
        return _from_raster(from_pillow(image)).pixels


def _from_raster(raster: Raster) -> Stored:
    return Stored(_checked(np.atleast_3d(raster.values), raster.white), raster.white)


def channels_last(shape: tuple[int, ...]) -> bool:
    """Tell (H, W, C) from (C, H, W) by which end has 1, 3 or 4 entries."""
    first, last = shape[0] in (1, 3, 4), shape[2] in (1, 3, 4)
    if not first and not last:
        raise PrincipalsError(
            f"an image of shape {shape} has no axis of 1, 3 or 4 channels at either end"
        )
    return last and not first


def as_numpy(values: Values | Tensor) -> Values:
    """A tensor's values on the CPU, or an array as it is."""
    if not isinstance(values, Tensor):
        return values
    values = values.detach().cpu()
    return (values.float() if values.is_floating_point() else values).numpy()


def samples_of(values: Values | Tensor) -> Values:
    """One image of shape (H, W), (C, H, W) or (H, W, C), as an array of shape (H, W, C)."""
    values = as_numpy(values)
    if values.ndim not in (2, 3):
        hint = "; if it is flattened, reshape it" if values.ndim == 1 else ""
        raise PrincipalsError(f"an image has 2 or 3 axes, not shape {values.shape}{hint}")
    if values.ndim == 2:
        return values[..., None]
    return values if channels_last(values.shape) else values.transpose(1, 2, 0)


def from_array(values: Values | Tensor) -> Tensor:
    """Check and convert one image of shape (H, W), (C, H, W) or (H, W, C)."""
    return _checked(samples_of(values))


def plain_stack(images: Values | Tensor) -> Tensor | None:
    """Stacked images as (B, C, H, W), if they are grey or RGB, and 8-bit or floats in [0, 1].

    Otherwise None: only `from_array` can tell what each means, or what is wrong with it.
    """
    values = as_numpy(images)
    if values.ndim == 3:
        values = values[:, None]
    elif channels_last(values.shape[1:]):
        values = values.transpose(0, 3, 1, 2)
    if values.shape[1] not in (1, 3):
        return None
    if values.dtype == np.uint8 or (
        values.dtype.kind == "f" and in_unit_range(values.min(), values.max())
    ):
        return _as_tensor(values)
    return None


def opaque(dtype: np.dtype[np.generic]) -> int:
    """The alpha of a pixel that hides what is behind it."""
    return np.iinfo(dtype.name).max if dtype.kind in "ui" else 1


def _checked(values: Values, white: int | None = None) -> Tensor:
    height, width, channels = values.shape
    check_area(height, width)
    if channels > 4:
        raise PrincipalsError(f"it has {channels} channels; only grey and colour are supported")
    if values.dtype.kind not in ("f" if values.itemsize > 4 else "uifb"):
        raise PrincipalsError(
            f"pixels must be floats or integers of up to 32 bits, not {values.dtype}"
        )
    values = values.transpose(2, 0, 1)
    if channels in (2, 4):
        if (values[-1] != (white or opaque(values.dtype))).any():
            raise PrincipalsError("it has transparent pixels; flatten it onto a background first")
        values = values[:-1]
    pixels = _as_tensor(values)
    if pixels.is_floating_point() and not np.isfinite(pixels.numpy()).all():
        raise PrincipalsError("pixels hold NaN or infinite values")
    return pixels


def _as_tensor(values: Values) -> Tensor:
    values = values.astype(_working_type(values), copy=False)
    if not values.flags.writeable or min(values.strides) < 0:
        values = values.copy("K")
    return torch.from_numpy(values)


def _working_type(values: Values) -> str:
    if values.dtype.kind == "u" and values.itemsize <= 2:
        return f"u{values.itemsize}"
    if values.dtype.kind in "fb" or (high := values.max()) >= 1 << 31:
        return "float32"
    return "uint16" if values.min() >= 0 and high < 1 << 16 else "int32"


def extremes(pixels: Tensor) -> Levels:
    """The lowest and the highest value."""
    values = pixels.numpy()
    return float(values.min()), float(values.max())


def in_unit_range(low: float, high: float) -> bool:
    """Whether values lie in [0, 1], but for rounding."""
    return low >= -_ROUNDING and high <= 1 + _ROUNDING


def fixed_levels(pixels: Tensor, bit_depth: int) -> Levels:
    """Black and white where no range was learned. `bit_depth` is the range of 16-bit pixels."""
    if pixels.dtype == torch.uint8:
        return 0, 255
    low, high = extremes(pixels)
    if pixels.is_floating_point():
        if not in_unit_range(low, high):
            hint = "divide by 255 if they are 8-bit levels, or " * (low >= 0 and high <= 255)
            raise PrincipalsError(
                f"float pixels must lie in [0, 1] for this model, not [{low:g}, {high:g}]; "
                f"{hint}fit a model on data in these units"
            )
        return 0, 1
    if pixels.dtype != torch.uint16:
        raise PrincipalsError(
            f"its values run from {low:.0f} to {high:.0f}, which this model's {bit_depth}-bit "
            "range cannot hold; fit a model on such data"
        )
    if bit_depth == 8:
        if high < 1 << 12 and (pixels.numpy() % 257).any():
            raise PrincipalsError(
                "it looks like 10- or 12-bit data in a 16-bit file, but the model was fitted on "
                "8-bit images; fit again with --bit-depth"
            )
        bit_depth = 16
    if high >= 1 << bit_depth:
        raise PrincipalsError(
            f"its values reach {high:.0f}, past the model's {bit_depth}-bit range; fit it again"
        )
    return 0, (1 << bit_depth) - 1


def scaled(pixels: Tensor, levels: Levels) -> Tensor:
    """A contiguous float32 copy in [0, 1]. Values beyond `levels` saturate."""
    black, white = levels
    # NumPy separates interleaved colours, converts and divides in one pass.
    stored = np.subtract(pixels.numpy(), black, dtype=np.float32) if black else pixels.numpy()
    values = torch.from_numpy(np.divide(stored, white - black, dtype=np.float32, order="C"))
    return values if pixels.dtype == torch.uint8 and levels == (0, 255) else values.clamp_(0, 1)


def to_unit(pixels: Tensor, bit_depth: int = 16) -> Tensor:
    """Scale to float32 in [0, 1]. `bit_depth` is the range of 16-bit pixels."""
    return scaled(pixels, fixed_levels(pixels, bit_depth))


def thinned(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Every so many rows and columns, so that at least `size` are left. Nothing is copied."""
    down, across = (
        max(1, have // want) for have, want in zip(pixels.shape[-2:], size, strict=True)
    )
    return pixels[..., ::down, ::across]


def fingerprints(x: Tensor) -> list[int]:
    """A short hash of each picture."""
    pictures = x.half().contiguous().cpu().numpy()
    digests = (hashlib.blake2b(picture.tobytes(), digest_size=7).digest() for picture in pictures)
    return [int.from_bytes(digest, "big") for digest in digests]


def is_grey(pixels: Tensor) -> bool:
    """Whether all channels of one image are equal."""
    return all(torch.equal(pixels[0], channel) for channel in pixels[1:])
