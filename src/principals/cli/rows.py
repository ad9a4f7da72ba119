"""The rows of `score`, as a table, CSV or JSON lines."""

import csv
import json
import sys
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import Any

from principals.support.text import cell_text, plain

Row = dict[str, Any]
Writer = Callable[[Row], object]
COLUMNS = (
    *("path", "frame", "time", "score", "threshold", "anomalous"),
    *("lower", "upper", "certified", "heatmap", "error", "reason", "regions", "overlay"),
)
EVENT_COLUMNS = ("path", "first_frame", "last_frame", "start", "end", "peak", "ongoing", "error")
# A certified verdict cannot be changed, which does not make it right.
_UNDER_ATTACK = {True: "cannot change", False: "may change", None: "-"}


class Format(StrEnum):
    table = "table"
    csv = "csv"
    jsonl = "jsonl"


def writer(form: Format, events: bool) -> Writer:
    """Print the heading, if the format has one, and return what prints a verdict or an event."""
    if form is Format.jsonl:
        return lambda row: print(json.dumps(row))
    if form is Format.csv:
        return _csv(EVENT_COLUMNS if events else COLUMNS)
    return _event_table() if events else _table()


def _table() -> Writer:
    print(f"{'verdict':12}{'under attack':14}{'score':>10}{'threshold':>11}  {'reason':22}path")

    def write(row: Row) -> None:
        verdict = "no verdict" if "error" in row else "ANOMALOUS" if row["anomalous"] else "normal"
        proof, shown = _UNDER_ATTACK[row.get("certified")], partial(_shown, row)
        frame = f"  frame {row['frame']}  {row['time']:.2f} s" if "frame" in row else ""
        print(
            f"{verdict:12}{proof:14}{shown('score', '.4g'):>10}{shown('threshold', '.4g'):>11}  "
            f"{shown('reason'):21} {plain(row['path'])}{frame}"
        )

    return write


def _event_table() -> Writer:
    print(f"{'event':12}{'start, s':>10}{'end, s':>10}{'frames':>16}{'peak':>10}  path")

    def write(row: Row) -> None:
        state = "no verdict" if "error" in row else "began" if row["ongoing"] else "ended"
        shown = partial(_shown, row)
        frames = "-" if "error" in row else f"{row['first_frame']}-{row['last_frame']}"
        print(
            f"{state:12}{shown('start', '.2f'):>10}{shown('end', '.2f'):>10}{frames:>16}"
            f"{shown('peak', '.4g'):>10}  {plain(row['path'])}"
        )

    return write


def _shown(row: Row, name: str, style: str = "") -> str:
    return format(row[name], style) if name in row else "-"


def _csv(columns: tuple[str, ...]) -> Writer:
    table = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    table.writeheader()
    return lambda row: table.writerow({name: _cell(value) for name, value in row.items()})


def _cell(value: object) -> str:
    return cell_text(value) if isinstance(value, str) else json.dumps(value)
