"""Judges a network camera for as long as it runs, through lost connections."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from principals.data.input_spec import check_rate
from principals.data.sources import Failure
from principals.errors import PrincipalsError, one_of
from principals.model import Model
from principals.support.progress import LINE_SECONDS, log
from principals.support.urls import is_url, without_secrets
from principals.verdicts import Verdict

SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "tcp")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0  # seconds between attempts to connect; it doubles


def camera(
    model: Model, url: str, fps: float | None = None, reconnect: float = math.inf, **options: Any
) -> Iterator[Verdict | Failure]:
    """Judge a live stream, dropping the frames that the model has no time for.

    A lost connection gives one Failure, and is tried again for `reconnect` seconds. A stream that
    never gave a frame raises PrincipalsError. `frame` counts the frames that were judged, and
    `time` the seconds since the first.
    """
    from principals.data.live import Connection, Lost

    one_of("kind of stream", url.partition("://")[0] if is_url(url) else "", SCHEMES)
    if fps is not None:
        check_rate(fps)
    if not reconnect >= 0:
        raise PrincipalsError("the time to reconnect must be 0 s or more")
    name = without_secrets(url)
    timeline = _Timeline()
    pauses: Iterator[float] = iter(())
    with closing(_Tally(name)) as tally:
        while True:
            try:
                for window in Connection(url, name, model.input_spec.lags, fps).windows():
                    if not timeline.connected:
                        log.info("%s: connected", name)
                        timeline.connect()
                    tally.count(window.dropped)
                    if window.damaged:
                        yield Failure(name, "some of the stream arrived damaged")
                    yield from map(timeline.place, model.verdicts(window, **options))
            except Lost as error:
                if not tally.judged:
                    raise PrincipalsError(f"{name}: {error}") from None
                if timeline.connected:
                    timeline.disconnect()
                    pauses = _pauses(name, reconnect)
                    yield Failure(name, str(error))
            if (pause := next(pauses, None)) is None:
                return
            time.sleep(pause)


def _pauses(name: str, seconds: float) -> Iterator[float]:
    """How long to wait before each attempt to connect, until `seconds` have passed."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    if seconds:
        log.info("%s: reconnecting", name)
    while (left := deadline - time.monotonic()) > 0:
        yield min(pause, left)
        pause = min(2 * pause, _LONGEST_PAUSE)
    log.warning("%s: gave up reconnecting", name)


class _Timeline:
    """To the model each connection is a clip that starts at 0. To the user they are all one."""

    def __init__(self) -> None:
        self.connected = False
        self._frame, self._offset, self._reached = 0, 0.0, 0.0
        self._began: float | None = None

    def connect(self) -> None:
        """The first frame of a connection has come."""
        now = time.monotonic()
        self._began = self._began or now
        self.connected, self._offset = True, max(self._reached, now - self._began)

    def disconnect(self) -> None:
        """The outage takes a frame number, so that no run of flags across it seems unbroken."""
        self.connected, self._frame = False, self._frame + 1

    def place(self, result: Verdict | Failure) -> Verdict | Failure:
        """The result, with its frame and time in the whole stream."""
        frame, self._frame = self._frame, self._frame + 1
        if isinstance(result, Failure):
            return result
        assert result.time is not None
        assert result.fps
        self._reached = self._offset + result.time + 1 / result.fps
        return replace(result, frame=frame, time=round(self._offset + result.time, 6))


class _Tally:
    """Says how many frames were dropped: at the first, then now and then, and at the end."""

    def __init__(self, name: str) -> None:
        self.name, self.judged, self.dropped = name, 0, 0
        self._told, self._told_at = 0, -math.inf

    def count(self, dropped: int) -> None:
        """One frame is judged, and `dropped` were passed over to reach it."""
        self.judged, self.dropped = self.judged + 1, self.dropped + dropped
        if time.monotonic() - self._told_at > LINE_SECONDS:
            self._report()

    def close(self) -> None:
        """Give the last counts."""
        self._report()

    def _report(self) -> None:
        if self.dropped > self._told:
            self._told, self._told_at = self.dropped, time.monotonic()
            total = self.judged + self.dropped
            log.warning("%s: dropped %d of %d frames to keep up", self.name, self.dropped, total)
