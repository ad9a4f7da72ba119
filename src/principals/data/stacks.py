"""Whether an array with three axes is one picture, or a stack of grey ones."""

import numpy as np
from torch import Tensor

from principals.data.formats.raster import Values
from principals.data.pixels import as_numpy, opaque
from principals.errors import PrincipalsError

# Correlations of fine detail. Colour channels share theirs, but so do aligned parts in thumbnails.
_SAME_DETAIL, _LIKE_DETAIL = 0.97, 0.5
_THUMBNAIL_SIDE = 100
_TINT = 0.1  # between the planes' means, in standard deviations of the pixels


def is_one_picture(array: Values | Tensor, channels: int | None) -> bool:
    """`channels` is what the model takes, which decides shapes (3, H, W) and (4, H, W)."""
    first, _, last = array.shape
    if first == 1 or last in (1, 3, 4):
        return True
    if first not in (3, 4):
        return False
    if channels == 3 or (channels is None and first == 3):
        return True
    planes = as_numpy(array)
    if (planes == planes[0]).all() or (first == 4 and (planes[3] == opaque(planes.dtype)).all()):
        return True
    if first == 3 and _share_their_detail(planes):
        raise PrincipalsError(
            f"an array of shape {planes.shape} could be one colour image or three grey ones; "
            "pass array[None] for one, or array[:, None] for three"
        )
    return False


def _share_their_detail(planes: Values) -> bool:
    detail = np.diff(np.diff(planes.astype(np.float32), axis=1), axis=2).reshape(3, -1)
    busy = detail[:, detail.any(0)]
    if not busy.size or not busy.std(1).all():
        return False
    mostly_equal = (busy == busy[0]).all(0).mean() > 0.5  # as in a grey picture with a stain
    tinted = np.ptp(planes.mean((1, 2))) > _TINT * planes.std()
    enough = _LIKE_DETAIL if tinted or min(planes.shape[1:]) > _THUMBNAIL_SIDE else _SAME_DETAIL
    return bool(mostly_equal or np.corrcoef(busy).min() > enough)
