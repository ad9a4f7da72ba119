"""Arguments and output that several commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from principals.support.text import plain

if TYPE_CHECKING:
    from principals.verdicts import Verdict

ANOMALY_FOUND, BAD_INPUT = 1, 2
SUSPECTS = "these look defective, and were left out; if they are good, pass --keep-suspects"

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
Data = Annotated[
    list[str],
    typer.Argument(metavar="DATA...", help="Images, folders, videos, or a named set: mnist:2."),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, or any other torch device.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result on one machine.")]
Fps = Annotated[
    float | None, typer.Option(help="Frames a second; overrides a video file's own rate.")
]
KeepSuspects = Annotated[
    bool, typer.Option("--keep-suspects", help="Take pictures that look defective as good.")
]
JsonPath = Annotated[Path | None, typer.Option("--json", help="Write the figures as JSON.")]


class GroupedHelp(TyperCommand):
    """Lists each option under its `rich_help_panel`, which Typer's plain help ignores."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                heading = getattr(parameter, "rich_help_panel", None) or usual
                groups.setdefault(heading, []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def output(text: str) -> Any:
    """The `-o` option."""
    return typer.Option("--output", "-o", help=text)


def figure(value: float | None) -> str:
    """Three decimals, or a dash."""
    return "-" if value is None else f"{value:.3f}"


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns: the first to the left, the rest to the right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        aligned = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        print(first.ljust(widths[0]), *aligned, sep="  ")


def print_findings(heading: str, verdicts: Sequence[Verdict]) -> None:
    """Some of the user's good pictures, worst first. Nothing is printed if there are none."""
    if verdicts:
        print(f"{heading}:")
    for verdict in sorted(verdicts, key=lambda verdict: -verdict.score):
        frame = "" if verdict.frame is None else f", frame {verdict.frame}"
        print(f"  {verdict.score:10.4g}  {plain(verdict.path)}{frame}")
