"""The figures that the two papers report, for comparison."""

import csv
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from statistics import fmean
from typing import NamedTuple

from principals.bench.cells import ClassifierCell, DetectorCell, Measure
from principals.bench.experiments import Entry


class Published(NamedTuple):
    """`exact` is False where the paper gives only a mean over other classes than were run."""

    value: float
    exact: bool


@cache
def _rows() -> dict[tuple[str, ...], dict[str, float]]:
    """From (data, detector, variant, measure) to the value for each class, and for `mean`."""
    _, *rows = csv.reader(files(__package__).joinpath("published.csv").read_text().splitlines())
    return {
        tuple(key): {
            name: float(value)
            for name, _, value in (part.partition("=") for part in f"mean={mean} {classes}".split())
            if value
        }
        for *key, mean, classes in rows
    }


def published(entries: Sequence[Entry]) -> Published | None:
    """The published counterpart of the mean of these entries."""
    first = entries[0]
    cell, measure, data = first.cell, first.measure, first.cell.data.partition(":")[0]
    if isinstance(cell, ClassifierCell):
        variant = first.column if measure.name == "attacks" else first.row[1]
        values = _rows().get((data, "classifier", variant, first.field))
        return Published(values["mean"], True) if values else None
    if not isinstance(cell, DetectorCell):
        return None
    if measure != Measure(measure.name, images=measure.images):  # not the paper's setting
        return None
    name = f"{measure.name} fpr95" if first.field == "fpr95" else measure.name
    values = _rows().get((data, cell.method, cell.variant, name), {})
    classes = [entry.cell.data.partition(":")[2] for entry in entries]
    complete = classes == [""] or len(classes) == (15 if data == "mvtec" else 10)
    if not complete and all(normal in values for normal in classes):
        return Published(fmean(values[normal] for normal in classes), True)
    return Published(values["mean"], complete or name == "speed") if "mean" in values else None
