"""What a model says of one picture."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from principals.alarms import Alarms
from principals.data.reader import Item

Scores = NDArray[np.float32]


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
    heat: Scores | None = None

    @classmethod
    def of(cls, item: Item, **values: Any) -> "Verdict":
        """On a picture that the reader gave."""
        if item.frame is not None:
            values |= {"frame": item.frame, "time": item.time, "fps": item.fps}
            values["clip"] = item.source.name
        return cls(item.path, **values)

    @property
    def anomalous(self) -> bool:
        """Whether the score is above the threshold."""
        return self.score > self.threshold

    @property
    def certified(self) -> bool | None:
        """Whether no change within eps can alter the verdict."""
        if self.lower is None or self.upper is None:
            return None
        return self.lower > self.threshold or self.upper <= self.threshold

    def record(self, alarms: Alarms) -> None:
        """Add this frame to `alarms`, if it is flagged."""
        if self.anomalous and self.frame is not None and self.time is not None and self.fps:
            end = self.time + 1 / self.fps
            alarms.flag(self.clip or self.path, self.frame, self.time, end, self.score)
