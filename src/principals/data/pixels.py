"""Images, from files or memory, as grey or RGB tensors of shape (C, H, W).

Pixels stay in the type that they came in (uint8, uint16 or float32) until `to_unit`.
"""

import hashlib
import io
import warnings
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from principals.errors import PrincipalsError

MAX_PIXELS = 50_000_000
BIT_DEPTHS = (8, 10, 12, 14, 16)

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "AVIF", "JPEG2000")
# EXIF orientation -> (mirror first, anticlockwise quarter-turns)
_UPRIGHT = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}


def check_area(height: int, width: int) -> None:
    """Refuse an empty or oversized picture, before it is decoded."""
    if not 0 < height * width <= MAX_PIXELS:
        raise PrincipalsError(f"{width}x{height} pixels is outside the limit of 1 to 50 million")


def read_image(path: Path) -> Tensor:
    """Decode one image file, upright."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise PrincipalsError("it holds several pages or frames; save one per file")
            check_area(image.height, image.width)
            return _deep_colour(path, image) if _is_deep_colour(image) else from_pil(image)
    except UnidentifiedImageError:
        raise PrincipalsError(f"not an image in a known format ({', '.join(_FORMATS)})") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PrincipalsError("it is past the limit of 50 million pixels") from None
    except PrincipalsError:
        raise
    except Exception as error:  # decoders raise many types on a damaged file
        raise PrincipalsError(getattr(error, "strerror", None) or str(error)) from None


def from_pil(image: Image.Image) -> Tensor:
    """Convert a PIL image of any mode."""
    if image.getexif().get(ExifTags.Base.Orientation) in _UPRIGHT:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise PrincipalsError("its values do not fit in 16 unsigned bits")
        return from_array(values.astype(np.uint16)[None], last=False)
    if image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "RGB", "F"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return from_array(np.atleast_3d(np.array(image)), last=True)


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow keeps only 8 bits of 16-bit colour, and so only 2 of a 10-bit camera's."""
    tiles = getattr(image, "tile", ())
    return (
        image.mode in ("RGB", "RGBA")
        and any(";16" in str(tile.args) for tile in tiles)
        and (image.format in ("PNG", "TIFF"))
    )


def _deep_colour(path: Path, image: Image.Image) -> Tensor:
    import av

    with av.open(io.BytesIO(path.read_bytes()), format=f"{str(image.format).lower()}_pipe") as file:
        values = next(file.decode(video=0)).to_ndarray(format="rgba64le")  # type: ignore[union-attr]
    mirror, turns = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1), (0, 0))
    return from_array(np.rot90(values[:, ::-1] if mirror else values, turns), last=True)


def channels_last(shape: tuple[int, ...]) -> bool:
    """Tell (H, W, C) from (C, H, W) by which end has 1, 3 or 4 entries."""
    first, last = shape[0] in (1, 3, 4), shape[2] in (1, 3, 4)
    if not first and not last:
        raise PrincipalsError(
            f"an image of shape {shape} has no axis of 1, 3 or 4 channels at either end"
        )
    return last and not first


def from_array(values: NDArray[np.generic] | Tensor, last: bool | None = None) -> Tensor:
    """Check and convert one image of shape (H, W), (C, H, W) or (H, W, C)."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    if values.ndim not in (2, 3):
        raise PrincipalsError(f"an image has 2 or 3 axes, not shape {values.shape}")
    if values.ndim == 2:
        values = values[None]
    elif channels_last(values.shape) if last is None else last:
        values = values.transpose(2, 0, 1)
    check_area(*values.shape[1:])
    values = _checked_range(values)
    if len(values) == 4:
        opaque = np.iinfo(values.dtype.name).max if values.dtype.kind == "u" else 1
        if (values[3] != opaque).any():
            raise PrincipalsError("it has transparent pixels; flatten it onto a background first")
        values = values[:3]
    if not values.flags.writeable or min(values.strides) < 0:
        values = values.copy()
    return torch.from_numpy(values)


def _checked_range(values: NDArray[np.generic]) -> NDArray[np.generic]:
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
        return values.astype(values.dtype.name, copy=False)
    if values.dtype.kind not in "fb":
        raise PrincipalsError(f"pixels must be uint8, uint16 or float, not {values.dtype}")
    floats = values.astype(np.float32, copy=False)
    low, high = floats.min(), floats.max()
    if not np.isfinite([low, high]).all():
        raise PrincipalsError("pixels hold NaN or infinite values")
    if low < -1e-5 or high > 1 + 1e-5:
        hint = "; divide by 255" if low >= 0 and high <= 255 else ""
        raise PrincipalsError(f"float pixels must lie in [0, 1], not [{low:g}, {high:g}]{hint}")
    return floats.clip(0, 1) if low < 0 or high > 1 else floats


def depth_used(pixels: Tensor) -> int:
    """The bit depth of the camera that these pixels fit: 10, 12 or 16; 8 unless they are uint16."""
    if pixels.dtype != torch.uint16:
        return 8
    top = int(pixels.numpy().max())
    return next(bits for bits in (10, 12, 16) if top < 1 << bits)


def to_unit(pixels: Tensor, bit_depth: int = 16) -> Tensor:
    """Scale to float32 in [0, 1]. `bit_depth` is the range of 16-bit pixels, fixed at fit time."""
    if pixels.dtype == torch.uint8:
        return pixels.float().div_(255)
    if pixels.dtype != torch.uint16:
        return pixels
    values = pixels.float()
    if bit_depth == 8:
        if depth_used(pixels) < 16 and (values % 257).any():
            raise PrincipalsError(
                "it looks like 10- or 12-bit data in a 16-bit file, but the model was fitted on "
                "8-bit images; fit again with --bit-depth"
            )
        bit_depth = 16
    white = (1 << bit_depth) - 1
    if values.max() > white:
        raise PrincipalsError(
            f"its values reach {values.max():.0f}, past the model's {bit_depth}-bit range; "
            "fit again with --bit-depth 16"
        )
    return values.div_(white)


def fingerprints(x: Tensor) -> list[int]:
    """A short hash of each picture."""
    pictures = x.half().contiguous().cpu().numpy()
    digests = (hashlib.blake2b(picture.tobytes(), digest_size=7).digest() for picture in pictures)
    return [int.from_bytes(digest, "big") for digest in digests]


def is_grey(pixels: Tensor) -> bool:
    """Whether all channels of one image are equal."""
    return all(torch.equal(pixels[0], channel) for channel in pixels[1:])


# The limit above is stricter than Pillow's, and its error is the one that users should see.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")
