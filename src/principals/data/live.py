"""One connection to a camera, read in a thread so that a slow model never holds it up."""

import threading
import time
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
_MOST_WAITING, _MOST_PAST = 64, 256  # frames, whatever their times say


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
        self.name, self.lags = name, lags
        self._frames = partial(video.receive, url, TIMEOUT_SECONDS, fps)
        self._changed = threading.Condition()
        self._waiting = deque[tuple[float, Picture]]()  # each with the time of its arrival
        self._past = deque[Picture](maxlen=_MOST_PAST)  # judged or dropped
        self._dropped, self._damaged, self._closed = 0, False, False
        self._ended: Exception | None = None

    def windows(self) -> Iterator[Window]:
        """The frames that there is time for. The stream's end is raised as Lost."""
        threading.Thread(target=self._receive, daemon=True).start()
        try:
            while True:
                yield self._next()
        finally:
            self._closed = True

    def _next(self) -> Window:
        patience = 3 * TIMEOUT_SECONDS  # for a stream that sends data, but nothing that decodes
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended, patience)
            if not self._waiting:
                raise self._ended or Lost(f"the stream gave no frame for {patience:g} s")
            self._advance()
            past, dropped, damaged = list(self._past), self._dropped, self._damaged
            self._dropped, self._damaged = 0, False
        # The model's own rule for windows, applied to row numbers, says which frames it will want.
        rows = torch.arange(len(past))
        times = torch.tensor([frame.time for frame in past], dtype=torch.float64)
        wanted = stack_windows(rows[:, None], times, rows[-1:], times.new_tensor(self.lags))
        return Window(
            name=self.name,
            fps=past[-1].fps,
            only=[past[-1].index],
            frames=[past[row] for row in sorted({*wanted[0].tolist(), len(past) - 1})],
            dropped=dropped,
            damaged=damaged,
        )

    def _advance(self) -> None:
        """Move the oldest waiting frame into the past, and forget what no window can reach."""
        past = self._past
        past.append(self._waiting.popleft()[1])
        while len(past) > 1 and (past[-1].time or 0) - (past[1].time or 0) >= max(self.lags):
            past.popleft()

    def _receive(self) -> None:
        ended: Exception = Lost("the stream stopped")
        try:
            for index, frame in enumerate(self._frames()):
                if self._closed:
                    break
                self._keep(index, frame)
        except PrincipalsError as error:
            ended = Lost(error)
        except Exception as error:  # it is raised again in the thread that reads
            ended = error
        with self._changed:
            self._ended = ended
            self._changed.notify()

    def _keep(self, index: int, frame: video.LiveFrame) -> None:
        load, now = cache(lambda: Stored(frame.pixels(), frame.white)), time.monotonic()
        with self._changed:
            waiting = self._waiting
            waiting.append((now, Picture(self.name, index, load, frame.time, frame.fps)))
            while len(waiting) > _MOST_WAITING or now - waiting[0][0] > BACKLOG_SECONDS:
                self._advance()
                self._dropped += 1
            self._damaged |= frame.damaged
            self._changed.notify()
