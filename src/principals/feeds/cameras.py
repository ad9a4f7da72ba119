"""Judges a network camera for as long as it runs, through lost connections."""

import math
import time
from collections.abc import Iterator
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
    from principals.data.live import Connection

    name = without_secrets(url)
    one_of("kind of stream", url.partition("://")[0] if is_url(url) else "", SCHEMES)
    if fps is not None:
        check_rate(fps)
    if not reconnect >= 0:
        raise PrincipalsError("the time to reconnect must be 0 s or more")
    tally, began, lost = _Tally(name), None, None
    frame, latest, pause = 0, 0.0, _FIRST_PAUSE
    try:
        while True:
            connection, offset = Connection(url, name, model.input_spec.lags, fps), None
            try:
                for window in connection.windows():
                    if offset is None:  # each connection's clock starts at 0
                        now = time.monotonic()
                        offset, began = max(latest, now - (began or now)), began or now
                        log.info("%s: %s", name, "connected again" if lost else "connected")
                    tally.count(window.dropped)
                    for result in model.verdicts(window, **options):
                        if isinstance(result, Verdict):
                            latest = round(offset + (result.time or 0), 6)
                            result = replace(result, frame=frame, time=latest)
                        yield result
                    frame += 1
            except PrincipalsError as error:
                if began is None:
                    raise PrincipalsError(f"{name}: {error}") from None
                if offset is not None:
                    # The outage takes a frame number, so that no run of flags seems unbroken.
                    lost, pause, frame = time.monotonic(), _FIRST_PAUSE, frame + 1
                    yield Failure(name, str(error))
            if lost and time.monotonic() + pause - lost > reconnect:
                log.warning("%s: gave up reconnecting", name)
                return
            if offset is not None:
                log.info("%s: reconnecting", name)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
    finally:
        tally.report()


class _Tally:
    """Says how many frames were dropped: at the first, then now and then, and at the end."""

    def __init__(self, name: str) -> None:
        self.name, self.judged, self.dropped = name, 0, 0
        self._told, self._told_at = 0, -math.inf

    def count(self, dropped: int) -> None:
        """One frame is judged, and `dropped` were passed over to reach it."""
        self.judged, self.dropped = self.judged + 1, self.dropped + dropped
        if time.monotonic() - self._told_at > LINE_SECONDS:
            self.report()

    def report(self) -> None:
        """Give the counts, if a frame was dropped since they were last given."""
        if self.dropped > self._told:
            self._told, self._told_at = self.dropped, time.monotonic()
            total = self.judged + self.dropped
            log.warning("%s: dropped %d of %d frames to keep up", self.name, self.dropped, total)
