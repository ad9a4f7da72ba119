"""Runs of flagged video frames."""

from dataclasses import dataclass, field

MIN_SECONDS = 0.3


@dataclass(frozen=True)
class Event:
    """Consecutive flagged frames of one clip, both ends included."""

    path: str
    first_frame: int
    last_frame: int
    start: float
    end: float  # when the last frame stops showing
    peak: float

    def __str__(self) -> str:
        return (
            f"flagged interval: {self.path}, frames {self.first_frame}-{self.last_frame}, "
            f"{self.start:.2f}-{self.end:.2f} s, peak score {self.peak:.4g}"
        )


@dataclass
class Alarms:
    """Collects the runs that last `min_seconds` or longer, one frame at a time."""

    min_seconds: float = MIN_SECONDS
    _closed: list[Event] = field(default_factory=list)
    _open: Event | None = None

    def flag(self, path: str, frame: int, start: float, end: float, score: float) -> None:
        """Record one flagged frame."""
        run = self._open
        if run and run.path == path and run.last_frame + 1 == frame:
            self._open = Event(path, run.first_frame, frame, run.start, end, max(run.peak, score))
        else:
            self._closed += self._kept()
            self._open = Event(path, frame, frame, start, end, score)

    @property
    def intervals(self) -> list[Event]:
        """The alarms so far."""
        return self._closed + self._kept()

    def _kept(self) -> list[Event]:
        run = self._open
        return [run] if run and run.end - run.start >= self.min_seconds - 1e-6 else []
