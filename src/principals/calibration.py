"""A threshold from held-out good images, by the conformal rank rule."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from principals.errors import PrincipalsError


@dataclass(frozen=True)
class Calibration:
    """A threshold, and what is known about its false alarms."""

    threshold: float
    asked: float = 0.0
    images: int = 0  # none, for a threshold set by hand
    rate: float | None = None  # on average over fits; None for video, whose frames are not alike
    rate_95: float | None = None  # this threshold's own rate is below this, with 95% confidence
    under_attack: bool = False  # set on upper bounds, so the rate holds for tampered images too
    hours: float | None = None  # video: length of the held-out footage
    alarms_per_hour: float | None = None  # video: measured on that footage
    strays: int = 0  # held-out images so far above the rest that the threshold passes them over

    def __post_init__(self) -> None:
        if not math.isfinite(self.threshold):
            raise PrincipalsError("the threshold must be a finite number")

    def __str__(self) -> str:
        if not self.images:
            return f"threshold {self.threshold:.6g}, set by hand"
        start = f"threshold {self.threshold:.6g} from {self.images} held-out"
        if self.rate is None:
            return (
                f"{start} frames: {self.alarms_per_hour:.1f} alarms per hour measured on those "
                f"{60 * (self.hours or 0):.1f} minutes, which is no guarantee"
            )
        text = (
            f"{start} images: false-alarm rate {self.rate:.2%} on average over fits, "
            f"95% upper bound {self.rate_95:.2%}"
        )
        if self.under_attack:
            text += ", under any attack within eps"
        if self.strays:
            text += f". That rate counts {self.strays} that look defective; remove them if they are"
        elif self.rate > self.asked:
            text += (
                f". Too few images for the {self.asked:.2%} asked: they support {self.rate:.2%}, "
                f"and that rate needs {images_needed(self.asked)} held-out images"
            )
        return text


def images_needed(rate: float) -> int:
    """The fewest held-out images that support a false-alarm rate."""
    return math.ceil(1 / rate - 1e-9) - 1


def count_strays(
    scores: NDArray[np.float32], worst: NDArray[np.float32], far_above: Callable[[float], float]
) -> int:
    """How many images, up to about a tenth, score far above the `worst` case of all the others."""
    order = np.argsort(-worst)
    least = np.minimum.accumulate(scores[order])
    counts = range(1, min(len(order), len(order) // 10 + 2))
    return max((m for m in counts if least[m - 1] > far_above(worst[order[m]])), default=0)


def conformal(
    scores: NDArray[np.float32], rate: float, under_attack: bool, strays: int = 0
) -> Calibration:
    """Take the k-th largest of n scores, with k = floor(rate (n + 1)) and more than `strays`.

    A new image that is exchangeable with the n exceeds it with probability at most k / (n + 1).
    Given the n, that probability is Beta(k, n + 1 - k).
    """
    from scipy.special import betaincinv

    n = len(scores)
    usual = min(n, max(1, math.floor(rate * (n + 1) + 1e-9)))
    k = max(usual, strays + 1)
    return Calibration(
        threshold=float(np.sort(scores)[n - k]),
        asked=rate,
        images=n,
        rate=k / (n + 1),
        rate_95=float(betaincinv(k, n + 1 - k, 0.95)),
        under_attack=under_attack,
        strays=strays if k > usual else 0,
    )
