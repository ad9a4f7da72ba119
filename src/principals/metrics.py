"""How well scores separate normal from anomalous. A higher score is more anomalous."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from principals.errors import PrincipalsError

PRO_LIMIT = 0.3  # AUPRO covers false-positive rates up to this, as MVTec-AD's evaluation does
_BINS = 1 << 16  # more would tell closer values of heat apart, and make each `add` slower
_CHUNK = 1 << 20  # pixels that are sorted at once


def auroc(anomalous: ArrayLike, scores: ArrayLike) -> float:
    """The chance that an anomaly outscores a normal image, with ties counting one half."""
    return float(roc_auc_score(anomalous, scores))


def average_precision(anomalous: ArrayLike, scores: ArrayLike) -> float:
    """The mean, over anomalies, of the share of anomalies among all that score at least as high."""
    return float(average_precision_score(anomalous, scores))


def roc(anomalous: ArrayLike, scores: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """False-alarm and detection rates at every threshold."""
    false_alarms, detections, _ = roc_curve(anomalous, scores)
    return false_alarms, detections


def fpr_at_95_tpr(anomalous: ArrayLike, scores: ArrayLike) -> float:
    """The share of anomalies passed when 95% of normal images pass: normal is the positive."""
    passed_bad, passed_good, _ = roc_curve(
        ~np.asarray(anomalous, bool), -np.asarray(scores), drop_intermediate=False
    )
    return float(passed_bad[np.searchsorted(passed_good, 0.95)])


class PixelMetrics:
    """Pixel AUROC and AUPRO of any tool's heat maps, which are added one at a time.

    It keeps a histogram over the leading bits of the heat, and drops a bit whenever there are more
    than _BINS bins. So its memory is fixed, the heat may have any range, and order does not matter.
    """

    def __init__(self) -> None:
        self.pictures = self.regions = 0
        self._dropped_bits = 0
        self._keys = np.zeros(0, np.int64)  # ascending
        # For each key: good pixels, defective pixels, and the latter as shares of their regions.
        self._sums = np.zeros((3, 0))

    def add(self, heat: ArrayLike, mask: ArrayLike | None = None) -> None:
        """One (H, W) heat map. `mask` is not zero on defects; a good picture needs none."""
        heat = np.asarray(heat)
        marked = np.zeros(heat.shape, bool) if mask is None else np.asarray(mask) != 0
        if heat.ndim != 2 or marked.shape != heat.shape:
            raise PrincipalsError(
                f"heat and mask must both be (H, W), not {heat.shape} and {marked.shape}"
            )
        if not np.isfinite(heat).all():
            raise PrincipalsError("a heat map must hold finite numbers")
        regions, count = ndimage.label(marked, np.ones((3, 3)))  # corners connect, too
        areas = np.bincount(regions[marked])
        heat, marked, regions = heat.ravel(), marked.ravel(), regions.ravel()
        for start in range(0, heat.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            keys, defect = _ordered_bits(heat[part]) >> self._dropped_bits, marked[part]
            good, counts = np.unique(keys[~defect], return_counts=True)
            sums = np.zeros((3, len(good) + defect.sum()))
            sums[0, : len(good)] = counts
            sums[1, len(good) :] = 1
            sums[2, len(good) :] = 1 / areas[regions[part][defect]]
            self._keep(np.hstack([self._keys, good, keys[defect]]), np.hstack([self._sums, sums]))
            while len(self._keys) > _BINS:
                self._dropped_bits += 1
                self._keep(self._keys >> 1, self._sums)
        self.pictures, self.regions = self.pictures + 1, self.regions + count

    def auroc(self) -> float | None:
        """The chance that a defective pixel is hotter than a good one. None without both."""
        return self._area(1, 1.0)

    def aupro(self, limit: float = PRO_LIMIT) -> float | None:
        """The mean share of each region that is found, over false-positive rates up to `limit`.

        A small region counts as much as a large one. None without good and defective pixels.
        """
        if not 0 < limit <= 1:
            raise PrincipalsError("AUPRO's limit must be above 0 and at most 1")
        return self._area(2, limit)

    def _keep(self, keys: NDArray[np.int64], sums: NDArray[np.float64]) -> None:
        order = keys.argsort(kind="stable")  # which is quick on runs that are already sorted
        keys = keys[order]
        starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
        self._keys, self._sums = keys[starts], np.add.reduceat(sums.take(order, 1), starts, 1)

    def _area(self, row: int, limit: float) -> float | None:
        """The mean height of one row's curve against the false-positive rate, up to `limit`."""
        if not self._sums.sum(1).all():
            return None
        hotter = np.pad(self._sums[:, ::-1].cumsum(1), ((0, 0), (1, 0)))
        x, y = (hotter[at] / hotter[at, -1] for at in (0, row))
        end = np.searchsorted(x, limit)  # the curve reaches the limit just before this point
        last = np.interp(limit, x[end - 1 : end + 1], y[end - 1 : end + 1])
        return float(np.trapezoid([*y[:end], last], [*x[:end], limit]) / limit)


def _ordered_bits(values: NDArray[np.floating]) -> NDArray[np.int64]:
    """The bits of each value as an integer, such that larger values have larger integers."""
    magnitudes = np.abs(values.astype(np.float64)).view(np.int64)
    return np.where(values < 0, -magnitudes, magnitudes)
