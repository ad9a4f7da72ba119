"""Where black and white lie in deep and floating-point data, judged from training pictures."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from principals.data.formats.raster import Values
from principals.data.pixels import BIT_DEPTHS, Levels, thinned

HEADROOM = 0.25  # of the span, at each end. More shows hotter spots apart, and makes eps coarser
_FILLED = 0.5  # data that spans this share of a camera's range is given the whole of it
_PATCH = 3  # pixels a side; anything narrower may be a stuck pixel or column
_SCATTERED = 0.02  # but a level that this share of the pixels reaches is real, however thin
_FULL_SCALES = (1, *((1 << bits) - 1 for bits in BIT_DEPTHS))


def robust_extremes(pixels: Tensor) -> Levels:
    """The lowest and highest values of one picture, leaving out stuck pixels."""
    sample = thinned(pixels, (256, 256)).numpy()
    low, high = np.quantile(sample, (_SCATTERED, 1 - _SCATTERED), method="nearest")
    if min(pixels.shape[1:]) >= _PATCH:
        for plane in pixels.numpy():
            low = min(low, _patches(plane, np.maximum).min())
            high = max(high, _patches(plane, np.minimum).max())
    return float(low), float(high)


def _patches(plane: Values, pick: Callable[[Values, Values], Values]) -> Values:
    """The least or greatest value in each 3x3 patch."""
    rows = pick(pick(plane[:-2], plane[1:-1]), plane[2:])
    return pick(pick(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


def usual_extremes(pictures: Sequence[Levels]) -> Levels:
    """The range over all pictures, but for the odd one that lies far outside the others'."""
    lows, highs = np.array(pictures).T
    low, high = np.quantile(lows, 0.1, method="lower"), np.quantile(highs, 0.9, method="higher")
    span = (high - low) or math.inf
    return float(lows[lows >= low - span].min()), float(highs[highs <= high + span].max())


def full_scale(high: float) -> int | None:
    """White for the shallowest camera that can give this value."""
    return next((white for white in _FULL_SCALES if high <= white), None)


def is_full_scale(levels: Levels) -> bool:
    """Whether these are a camera's own black and white, so that 8-bit copies look the same."""
    return levels[0] == 0 and levels[1] in _FULL_SCALES


def with_headroom(low: float, high: float) -> Levels:
    """The levels for data that runs from `low` to `high`."""
    white = full_scale(high)
    if low >= 0 and white and (high - low >= _FILLED * white or low == high):
        return 0.0, float(white)
    room = HEADROOM * ((high - low) or abs(high))
    return low - room if low < 0 else max(0.0, low - room), high + room
