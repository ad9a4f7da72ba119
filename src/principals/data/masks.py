"""Masks: which pixels someone has marked, in whatever way their tool records that."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from principals.data import formats
from principals.data.files import as_bytes, holds_bytes, open_binary
from principals.data.formats.everyday import from_pillow
from principals.data.formats.raster import Values, check_area
from principals.data.pixels import opaque, samples_of
from principals.errors import PrincipalsError

_RINGING = 0.3  # of the brightest mark: JPEG leaves fainter ripples around every edge


def read_mask(mask: Any) -> Tensor:
    """True where a file, array or PIL image is marked, as (H, W).

    Any value but zero and any colour but black is a mark, unless it is transparent.
    """
    if isinstance(mask, Image.Image):
        with formats.explained("this PIL image"):
            marked = _from_pillow(mask)
    elif isinstance(mask, str | os.PathLike) or holds_bytes(mask):
        marked = _from_file(as_bytes(mask) if holds_bytes(mask) else Path(mask))
    else:
        marked = _marked(samples_of(mask if isinstance(mask, Tensor) else np.asarray(mask)))
    return torch.from_numpy(np.ascontiguousarray(marked))


def _from_file(encoded: Path | bytes) -> Values:
    with open_binary(encoded) as file:
        kind = formats.identify(file.read(formats.HEAD_BYTES))
        file.seek(0)
        header = formats.read_header(file)
        if kind in ("PNG", "GIF", "BMP"):
            with formats.explained(f"this {kind} file"):
                if (image := Image.open(file)).mode == "P":
                    return _from_pillow(image)
        raster = header.decode()
    return _marked(np.atleast_3d(raster.values), kind == "JPEG", raster.white)


def _from_pillow(image: Image.Image) -> Values:
    colours = _marked(np.atleast_3d(from_pillow(image).values), image.format == "JPEG")
    if image.mode != "P" or (colours.any() and not colours.all()):
        return colours
    # The palette does not set a black background apart, so its indices must be class numbers.
    classes = image.copy()
    classes.info.pop("transparency", None)
    classes.putpalette([0, 0, 0] + [255] * 765)
    numbered = from_pillow(classes).values[..., 0] > 0
    return numbered if numbered.any() else colours


def _marked(values: Values, lossy: bool = False, white: int | None = None) -> Values:
    check_area(*values.shape[:2])
    if values.dtype.kind not in "uifb" or not np.isfinite(values).all():
        raise PrincipalsError("a mask must hold finite numbers")
    has_alpha = values.shape[2] in (2, 4)
    colours = values[..., :-1] if has_alpha else values
    marked = (colours > _RINGING * colours.max() if lossy else colours != 0).any(2)
    if not has_alpha or (values[..., -1] >= (white or opaque(values.dtype))).all():
        return marked
    painted = values[..., -1] > 0
    if (marked & painted).any() or painted.all():
        return marked & painted
    return painted  # black paint on a clear layer
