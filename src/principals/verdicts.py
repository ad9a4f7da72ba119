"""What a model says of one picture."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from principals.alarms import Alarms
from principals.data.reader import Item

Scores = NDArray[np.float32]
_ROW = (
    *("path", "frame", "time", "score", "threshold", "anomalous"),
    *("lower", "upper", "certified", "reason"),
)


@dataclass(frozen=True)
class Region:
    """A place that looks defective, in the pixels of the user's picture."""

    box: tuple[int, int, int, int]  # left, top, right, bottom; the ends are exclusive
    area: int
    score: float  # on the scale of the picture's score


@dataclass(frozen=True)
class Verdict:
    """What a model says of one image or frame. Bounds are None where it has none."""

    path: str
    score: float
    threshold: float
    frame: int | None = None
    time: float | None = None
    fps: float | None = None
    clip: str | None = None  # the video file or folder of frames
    lower: float | None = None
    upper: float | None = None
    heat: Scores | None = field(default=None, repr=False)
    reason: str | None = None  # why the score is above the threshold, in plain words
    regions: tuple[Region, ...] = ()  # of a local defect, strongest first
    mask: NDArray[np.bool_] | None = field(default=None, repr=False)  # the regions' pixels
    overlay: Image.Image | None = field(default=None, repr=False)
    min_area: int = 0  # smaller regions were dropped
    waived: bool = False  # the score is above the threshold, but all its regions were dropped

    @classmethod
    def of(cls, item: Item, **values: Any) -> Verdict:
        """On a picture that the reader gave."""
        if item.frame is not None:
            values |= {"frame": item.frame, "time": item.time, "fps": item.fps}
            values["clip"] = item.source.name
        return cls(item.path, **values)

    @property
    def anomalous(self) -> bool:
        """Whether the picture is flagged."""
        return self.score > self.threshold and not self.waived

    @property
    def certified(self) -> bool | None:
        """Whether no change within eps can alter the verdict."""
        if self.lower is None or self.upper is None:
            return None
        # Bounds say nothing of a region's area, which an attacker might shrink below the minimum.
        return self.upper <= self.threshold or (self.lower > self.threshold and not self.min_area)

    def row(self) -> dict[str, Any]:
        """As `principals score --format jsonl` prints it."""
        row = {name: value for name in _ROW if (value := getattr(self, name)) is not None}
        if self.reason:
            row["regions"] = [{**vars(region), "box": list(region.box)} for region in self.regions]
        return row

    def record(self, alarms: Alarms) -> None:
        """Add this frame to `alarms`."""
        alarms.add(self)
