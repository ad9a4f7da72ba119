"""What `score` does with each result: its row, its pictures, its events and the counts."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from principals.alarms import Alarms, Event
from principals.cli.inputs import Inputs
from principals.cli.rows import Format, Row, writer
from principals.data.sources import Failure
from principals.errors import PrincipalsError
from principals.model import Model
from principals.support import pictures
from principals.support.progress import log
from principals.support.text import plain
from principals.verdicts import Verdict


class Pictures:
    """The folders for heat maps and overlays, where they were asked for."""

    def __init__(
        self, model: Model, inputs: Inputs, heatmaps: Path | None, overlays: Path | None
    ) -> None:
        inputs.check_unwatched(heatmaps)
        inputs.check_unwatched(overlays)
        self.scale = model.scorer.heat_range(model.threshold)
        self.heatmaps = heatmaps and pictures.PictureFolder(heatmaps, inputs.files)
        self.overlays = overlays and pictures.PictureTree(overlays, inputs.files, inputs.roots)

    def save(self, verdict: Verdict) -> Row:
        """Write a verdict's pictures, and return the fields that name them."""
        saved = {}
        if self.heatmaps and verdict.heat is not None:
            image = pictures.colour(verdict.heat, self.scale)
            saved["heatmap"] = self.heatmaps.save(image, verdict.path, verdict.frame)
        if self.overlays and verdict.overlay is not None:
            frame = verdict.frame if verdict.path == verdict.clip else None  # else it is a file
            saved["overlay"] = self.overlays.save(verdict.overlay, verdict.path, frame)
        return {name: str(path) for name, path in saved.items()}


@dataclass
class Report:
    """Prints a row for each verdict or, with `events`, for each event. Each failure gets one."""

    form: Format
    events: bool
    live: bool
    alarms: Alarms
    pictures: Pictures
    scored: int = 0
    flagged: int = 0
    unreadable: int = 0

    def __post_init__(self) -> None:
        self._write = writer(self.form, self.events)
        if self.live:
            self.alarms.on_start = self._began
        if self.live or self.events:
            self.alarms.on_end = self._ended

    def add(self, result: Verdict | Failure) -> None:
        """Handle the next result."""
        if isinstance(result, Failure):
            self.unreadable += 1
            log.error("no verdict on %s", result)
            self._write(asdict(result))
        elif self.events and result.frame is None:
            raise PrincipalsError(f"--events needs video, and {result.path} is a still picture")
        else:
            row = result.row() | self.pictures.save(result)
            self.scored, self.flagged = self.scored + 1, self.flagged + result.anomalous
            if not self.events:
                self._write(row)
            self.alarms.add(result)
        if self.live:
            sys.stdout.flush()

    def __enter__(self) -> Report:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """End the last event and give the counts, unless an error is on its way to the user."""
        if kind not in (None, KeyboardInterrupt):
            return
        self.alarms.close()
        for event in () if self.alarms.on_end else self.alarms.intervals:
            self._ended(event)
        sys.stdout.flush()
        log.info(
            "%d of %d flagged, %d without a verdict", self.flagged, self.scored, self.unreadable
        )

    def _began(self, event: Event) -> None:
        if self.events:
            self._write(event.row() | {"ongoing": True})

    def _ended(self, event: Event) -> None:
        if self.events:
            self._write(event.row() | {"ongoing": False})
        else:
            print(plain(event), file=sys.stdout if self.form is Format.table else sys.stderr)
