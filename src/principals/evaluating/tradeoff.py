"""The table of thresholds against escapes and false rejects."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from principals.nn.scorer import Scorer
from principals.support.runtime import device_of

# A long table keeps the rows that come closest to these shares of either error, from below.
_SHARES = (0, 0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_SHORT = 12
_FAR = 2.0**100  # beyond any score, and exact as a float32


@dataclass(frozen=True)
class ThresholdRow:
    """What one threshold would do to the test pictures."""

    row: int | None  # from 1; None for the threshold that was evaluated
    threshold: float
    escapes: int  # defective pictures that pass
    false_rejects: int  # good pictures that are flagged


def reach(scorer: Scorer) -> tuple[float, float]:
    """The scores that the first part can give. Only a threshold among them moves its verdicts.

    A pair squashes that part, so a threshold outside would flag everything or switch the part off.
    """
    others = [-math.inf] * max(len(scorer.parts()) - 1, 0)
    ends = torch.tensor([[-_FAR, *others], [_FAR, *others]])
    low, high = scorer.combined(ends.to(device_of(scorer))).tolist()
    return low, high


def table(
    good: NDArray[np.float64], bad: NDArray[np.float64], limits: tuple[float, float]
) -> list[ThresholdRow]:
    """Thresholds within `limits` that no other beats on both errors, lowest first.

    Each lies in the middle of a gap between a good picture's score and a defect's.
    """
    good, bad = (np.sort(scores.clip(*limits)) for scores in (good, bad))
    levels = np.unique(np.concatenate([good, bad]))
    below, above = levels[:-1], levels[1:]  # the ends of each gap
    escapes = np.searchsorted(bad, below, "right")
    rejects = len(good) - np.searchsorted(good, below, "right")
    # The gap before must reject more good pictures, and the gap after must pass more defects.
    best = (np.diff(rejects, prepend=len(good)) < 0) & (np.diff(escapes, append=len(bad)) > 0)
    gaps = np.flatnonzero(best)
    if len(gaps) > _SHORT:
        gaps = gaps[_spread(escapes[gaps] / len(bad), rejects[gaps] / len(good))]
    return [
        ThresholdRow(row, _between(below[at], above[at]), int(escapes[at]), int(rejects[at]))
        for row, at in enumerate(gaps, 1)
    ]


def _spread(escapes: NDArray[np.float64], rejects: NDArray[np.float64]) -> list[int]:
    """From rising shares of escapes and falling shares of rejects, the positions to keep."""
    last = len(escapes) - 1
    kept = {0, last, int((escapes + rejects).argmin())}
    kept.update(np.searchsorted(escapes, _SHARES, "right") - 1)
    kept.update(last + 1 - np.searchsorted(rejects[::-1], _SHARES, "right"))
    return sorted(at for at in kept if 0 <= at <= last)


def _between(low: float, high: float) -> float:
    """A number near the middle that has few digits, so that it is the same once it is printed."""
    if high >= _FAR:  # only pictures that can never pass lie above
        high = low + max(abs(low), 1.0)
    return round(float(low + high) / 2, math.ceil(-math.log10((high - low) / 4)))
