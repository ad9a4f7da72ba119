"""95% confidence intervals, for the sampling of the test pictures. None shrinks to a point."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

Range = tuple[float, float]
_TAIL = 0.025


def of_share(share: float, count: int, tail: float = _TAIL) -> Range:
    """Clopper and Pearson's interval, for a share of `count` independent pictures."""
    hits, misses = share * count, (1 - share) * count
    low = stats.beta.ppf(tail, hits, misses + 1) if hits else 0.0
    high = stats.beta.isf(tail, hits + 1, misses) if misses else 1.0
    return float(low), float(high)


def of_auroc(auroc: float, normal: int, anomalous: int) -> Range:
    """Every true AUROC that lies within 1.96 of its own standard errors of the measured one.

    The variance is Hanley and McNeil's, with the mean of the two counts in its numerator.
    """

    def excess(true: float) -> float:
        shape = (1 - true) / (2 - true) + true / (1 + true)
        pairs = 1 + ((normal + anomalous) / 2 - 1) * shape
        variance = true * (1 - true) * pairs / (normal * anomalous)
        return abs(auroc - true) - float(stats.norm.isf(_TAIL)) * math.sqrt(variance)

    inside = min(max(auroc, 1e-12), 1 - 1e-12)  # the variance is zero at either end
    low, high = (
        end if excess(end) <= 0 or excess(inside) >= 0 else optimize.brentq(excess, end, inside)
        for end in (0.0, 1.0)
    )
    return low, high


def of_fpr_at_95_tpr(
    good: NDArray[np.float32], bad: NDArray[np.float32], normal: int, anomalous: int
) -> Range:
    """Half of the risk goes to where the normal scores' 95% point lies, and half to the share."""
    tail = _TAIL / 2
    ranks = stats.binom.ppf([tail, 1 - tail], normal, 0.95) + np.array([0, 1])
    ordered = np.concatenate([[-np.inf], np.sort(good), [np.inf]])
    positions = np.ceil(ranks * len(good) / normal).astype(int).clip(max=len(good) + 1)
    least, most = (float((bad <= threshold).mean()) for threshold in ordered[positions])
    return of_share(least, anomalous, tail)[0], of_share(most, anomalous, tail)[1]
