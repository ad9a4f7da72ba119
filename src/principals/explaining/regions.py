"""From a heat map to the places that it points at."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from principals.verdicts import Region, Scores

# A region ends where the heat has fallen to this share of the way from the picture's background to
# its own peak. A fixed level would make a strong defect look large, and lose a faint one.
EDGE = 0.65
_BACKGROUND = 0.25  # the quantile of a picture's heat that stands for its sound parts
_NEIGHBOURS = np.ones((3, 3), bool)


class Places(NamedTuple):
    """Connected parts of a heat map, strongest first."""

    labels: NDArray[np.int32]  # of the heat map's shape; zero outside every place
    numbers: list[int]
    boxes: list[tuple[slice, slice]]
    cells: list[int]
    strengths: list[float]  # how far each peak is above the level, as a share of the highest
    everywhere: bool  # whether even the background is hot


def locate(heat: Scores, level: float) -> Places:
    """The places that are hotter than `level`, or else the hottest one."""
    from scipy import ndimage

    rank = int(_BACKGROUND * heat.size)
    background, top = np.partition(heat.ravel(), rank)[rank], heat.max()
    start = np.minimum(level, background + EDGE * (top - background))
    labels, count = ndimage.label(heat >= start, _NEIGHBOURS)
    edges = background + EDGE * (_peaks(heat, labels, count) - background)
    labels, count = ndimage.label((heat >= edges[labels]) & (labels > 0), _NEIGHBOURS)
    peaks, boxes = _peaks(heat, labels, count), ndimage.find_objects(labels)
    numbers = [int(n) + 1 for n in np.argsort(-peaks[1:], kind="stable")]
    numbers = numbers[:1] + [n for n in numbers[1:] if peaks[n] > level]
    return Places(
        labels,
        numbers,
        [boxes[n - 1] for n in numbers],
        np.bincount(labels.ravel())[numbers].tolist(),
        [float((peaks[n] - level) / (top - level)) if top > level else 1.0 for n in numbers],
        bool(background > level and top - background < background - level),
    )


def _peaks(heat: Scores, labels: NDArray[np.int32], count: int) -> Scores:
    peaks, inside = np.full(count + 1, heat.min()), labels > 0
    np.maximum.at(peaks, labels[inside], heat[inside])
    return peaks


def regions(places: Places, size: tuple[int, int], score: float, threshold: float) -> list[Region]:
    """The places in the pixels of a picture of `size`. The strongest has the picture's score."""
    tall, wide = size[0] / places.labels.shape[0], size[1] / places.labels.shape[1]
    return [
        Region(
            box=(
                math.floor(columns.start * wide),
                math.floor(rows.start * tall),
                min(size[1], math.ceil(columns.stop * wide)),
                min(size[0], math.ceil(rows.stop * tall)),
            ),
            area=max(1, round(cells * tall * wide)),
            score=score - (1 - strength) * (score - threshold),
        )
        for (rows, columns), cells, strength in zip(
            places.boxes, places.cells, places.strengths, strict=True
        )
    ]
