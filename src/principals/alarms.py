"""From flagged video frames to events, each with a start and an end."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from principals.errors import PrincipalsError

MIN_SECONDS = 0.3
MAX_GAP = 1.0  # seconds; a longer one splits fewer events, but reports each end that much later
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Event:
    """A stretch of one clip that starts and ends on a flagged frame, both included."""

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

    def row(self) -> dict[str, Any]:
        """As `score --events` prints it."""
        return asdict(self) | {"start": round(self.start, 6), "end": round(self.end, 6)}


@dataclass
class Alarms:
    """Collects events, one frame at a time.

    An event starts once frames have been flagged without a break for `min_seconds`, and ends once
    none has been flagged for over `max_gap` seconds. `on_start` gets the event so far, and `on_end`
    the whole of it. Call `close` after the last frame, or use a `with` block.
    """

    min_seconds: float = MIN_SECONDS
    max_gap: float = MAX_GAP
    on_start: Callable[[Event], object] | None = None
    on_end: Callable[[Event], object] | None = None
    _closed: list[Event] = field(default_factory=list, init=False)
    _run: Event | None = field(default=None, init=False)
    _started: bool = field(default=False, init=False)  # whether the run has become an event

    def __post_init__(self) -> None:
        if not (0 <= self.min_seconds < math.inf and 0 <= self.max_gap < math.inf):
            raise PrincipalsError("an event's least duration and longest gap must be 0 s or more")

    def __enter__(self) -> Alarms:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, verdict: Any) -> None:
        """Record a Verdict, flagged or not. Still pictures and failures are part of no event."""
        if getattr(verdict, "frame", None) is None:
            return
        clip, end = verdict.clip or verdict.path, verdict.time + 1 / verdict.fps
        if verdict.anomalous:
            self.flag(clip, verdict.frame, verdict.time, end, verdict.score)
        elif self._run and not self._bridges(self._run, clip, verdict.frame, end):
            self.close()

    def flag(self, path: str, frame: int, start: float, end: float, score: float) -> None:
        """Record one flagged frame."""
        run = self._run
        if run and self._continues(run, path, frame, start):
            run = replace(run, last_frame=frame, end=end, peak=max(run.peak, score))
        else:
            self.close()
            run = Event(path, frame, frame, start, end, score)
        self._run = run
        if not self._started and run.end - run.start >= self.min_seconds - _ROUNDING:
            self._started = True
            if self.on_start:
                self.on_start(run)

    def close(self) -> None:
        """End the event in progress, if there is one."""
        run, started = self._run, self._started
        self._run, self._started = None, False
        if run and started:
            self._closed.append(run)
            if self.on_end:
                self.on_end(run)

    @property
    def intervals(self) -> list[Event]:
        """The events so far, with any that is in progress."""
        return self._closed + ([self._run] if self._run and self._started else [])

    def _continues(self, run: Event, path: str, frame: int, start: float) -> bool:
        is_next = run.path == path and run.last_frame + 1 == frame
        return is_next or self._bridges(run, path, frame, start)

    def _bridges(self, run: Event, path: str, frame: int, time: float) -> bool:
        """Whether `run` is an event that outlasts a gap until `time`."""
        later = run.path == path and frame > run.last_frame
        return self._started and later and time - run.end <= self.max_gap + _ROUNDING
