"""One connection to a camera, read in a thread so that a slow model never holds it up."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch

from principals.data import video
from principals.data.pixels import Stored
from principals.data.sources import Picture, Source
from principals.data.windows import stack_windows
from principals.errors import PrincipalsError

BACKLOG_SECONDS = 0.5  # frames may wait this long, so that a burst off the network loses none
TIMEOUT_SECONDS = 10.0
_MOST_FRAMES = 256  # held at once, whatever their times say


class Lost(PrincipalsError):
    """The stream could not be opened, or has ended."""


@dataclass(kw_only=True, eq=False)
class Window(Source):
    """A frame to be judged, after those earlier frames that the model compares it with."""

    frames: list[Picture]
    dropped: int  # since the last frame that was judged
    damaged: bool  # whether damage has come in since then

    def total(self) -> int:
        return len(self.frames)

    def pictures(self, indices: Iterable[int]) -> Iterator[Picture]:
        return iter(self.frames)


class Connection:
    """Holds the last moments of a stream. A dropped frame can still be part of a later window."""

    def __init__(self, url: str, name: str, lags: tuple[float, ...], fps: float | None) -> None:
        self.name, self.lags = name, torch.tensor(lags, dtype=torch.float64)
        self.received = 0
        self._kept_seconds = BACKLOG_SECONDS + max(lags)
        self._recent = deque[Picture](maxlen=_MOST_FRAMES)
        self._changed = threading.Condition()
        self._ended: Exception | None = None
        self._closed = self._damaged = False
        self._frames = partial(video.receive, url, TIMEOUT_SECONDS, fps)

    def windows(self) -> Iterator[Window]:
        """The frames that there is time for. The stream's end is raised as Lost."""
        threading.Thread(target=self._receive, daemon=True).start()
        due = 0
        try:
            while True:
                recent, damaged = self._wait_for(due)
                times = torch.tensor([frame.time for frame in recent], dtype=torch.float64)
                oldest_allowed = int((times < times[-1] - BACKLOG_SECONDS).sum())
                row = max(due - recent[0].index, oldest_allowed)
                newest, rows = recent[row], torch.arange(len(recent))[:, None]
                wanted = stack_windows(rows, times, torch.tensor([row]), self.lags)[0].tolist()
                yield Window(
                    name=self.name,
                    fps=newest.fps,
                    only=[newest.index],
                    frames=[recent[at] for at in sorted({*wanted, row})],
                    dropped=newest.index - due,
                    damaged=damaged,
                )
                due = newest.index + 1
        finally:
            self._closed = True

    def _wait_for(self, index: int) -> tuple[list[Picture], bool]:
        patience = 3 * TIMEOUT_SECONDS  # for a stream that sends data, but nothing that decodes
        with self._changed:
            self._changed.wait_for(lambda: self.received > index or self._ended, patience)
            if self.received <= index:
                raise self._ended or Lost(f"the stream gave no frame for {patience:g} s")
            damaged, self._damaged = self._damaged, False
            return list(self._recent), damaged

    def _receive(self) -> None:
        ended: Exception = Lost("the stream stopped")
        try:
            for frame in self._frames():
                if self._closed:
                    break
                self._keep(frame)
        except PrincipalsError as error:
            ended = Lost(error)
        except Exception as error:  # it is raised again in the thread that reads
            ended = error
        with self._changed:
            self._ended = ended
            self._changed.notify()

    def _keep(self, frame: video.LiveFrame) -> None:
        load = cache(lambda: Stored(frame.pixels(), frame.white))
        with self._changed:
            recent = self._recent
            recent.append(Picture(self.name, self.received, load, frame.time, frame.fps))
            while len(recent) > 1 and (recent[1].time or 0) < frame.time - self._kept_seconds:
                recent.popleft()
            self.received += 1
            self._damaged |= frame.damaged
            self._changed.notify()
