"""`score`."""

import csv
import json
import logging
import sys
from collections.abc import Callable
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from principals.alarms import MIN_SECONDS, Alarms
from principals.cli.common import ANOMALY_FOUND, BAD_INPUT, Data, Device, Fps, ModelPath
from principals.support.text import cell_text, plain

Row = dict[str, Any]
COLUMNS = (
    *("path", "frame", "time", "score", "threshold", "anomalous"),
    *("lower", "upper", "certified", "heatmap", "error"),
)
# A certified verdict cannot be changed, which does not make it right.
_UNDER_ATTACK = {True: "cannot change", False: "may change", None: "-"}


class Format(StrEnum):
    table = "table"
    csv = "csv"
    jsonl = "jsonl"


def score(
    model_path: ModelPath,
    data: Data,
    form: Annotated[Format, Option("--format")] = Format.table,
    heatmaps: Annotated[Path | None, Option(help="A folder for one heat map each.")] = None,
    fail_on_anomaly: Annotated[
        bool, Option("--fail-on-anomaly", help="Exit with status 1 if anything is flagged.")
    ] = False,
    min_duration: Annotated[
        float, Option(help="Seconds that a run of flagged frames must last to be listed.")
    ] = MIN_SECONDS,
    fps: Fps = None,
    device: Device = "auto",
) -> None:
    """Give a verdict on each image or frame."""
    from principals.data.sources import Failure
    from principals.model import load
    from principals.support import pictures

    log, model = logging.getLogger("principals"), load(model_path, device)
    sources = model.sources(data, fps)
    folder = heatmaps and pictures.PictureFolder(heatmaps, (f for s in sources for f in s.files()))
    scale = model.scorer.heat_range(model.threshold)
    write, alarms = _WRITERS[form](), Alarms(min_duration)
    scored = flagged = unreadable = 0
    for result in model.verdicts(sources, heat=bool(folder)):
        if isinstance(result, Failure):
            unreadable += 1
            log.error("no verdict on %s", result)
            write(asdict(result))
            continue
        row = {name: getattr(result, name, None) for name in COLUMNS}
        if folder and result.heat is not None:
            image = pictures.colour(result.heat, scale)
            row["heatmap"] = str(folder.save(image, result.path, result.frame))
        write({name: value for name, value in row.items() if value is not None})
        result.record(alarms)
        scored, flagged = scored + 1, flagged + result.anomalous
    for run in alarms.intervals:
        print(plain(run), file=sys.stdout if form is Format.table else sys.stderr)
    log.info("%d of %d flagged, %d without a verdict", flagged, scored, unreadable)
    raise typer.Exit(BAD_INPUT if unreadable else ANOMALY_FOUND * (fail_on_anomaly and flagged > 0))


def _table() -> Callable[[Row], object]:
    print(f"{'verdict':12}{'under attack':14}{'score':>10}{'threshold':>11}  path")

    def write(row: Row) -> None:
        verdict = "no verdict" if "error" in row else "ANOMALOUS" if row["anomalous"] else "normal"
        proof = _UNDER_ATTACK[row.get("certified")]
        score, threshold = (
            f"{row[name]:.4g}" if name in row else "-" for name in ("score", "threshold")
        )
        frame = f"  frame {row['frame']}  {row['time']:.2f} s" if "frame" in row else ""
        print(f"{verdict:12}{proof:14}{score:>10}{threshold:>11}  {plain(row['path'])}{frame}")

    return write


def _csv() -> Callable[[Row], object]:
    writer = csv.DictWriter(sys.stdout, COLUMNS, lineterminator="\n")
    writer.writeheader()
    return lambda row: writer.writerow({name: _cell(value) for name, value in row.items()})


def _cell(value: object) -> str:
    return cell_text(value) if isinstance(value, str) else json.dumps(value)


def _jsonl() -> Callable[[Row], object]:
    return lambda row: print(json.dumps(row))


_WRITERS = {Format.table: _table, Format.csv: _csv, Format.jsonl: _jsonl}
