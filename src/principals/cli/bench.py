"""`bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from principals.cli.common import Device, Seed
from principals.support.text import plain

NAMES = (
    "table1 to table18, figure3 to figure9, headline, audit, leak-table4, leak-table5, or "
    "leak-figure5 to leak-figure9."
)


def bench(
    names: Annotated[list[str], Argument(metavar="NAME...", help=NAMES)],
    preset: Annotated[str, Option(help="fair, quick, or the paper's recipe: paper.")] = "fair",
    out: Annotated[Path, Option(help="The folder for cells, tables and figures.")] = Path("runs"),
    data: Annotated[list[str] | None, Option(help="Use this set, not the paper's.")] = None,
    classes: Annotated[str, Option(help="Normal classes to try, such as 1,4; all ten.")] = "",
    defence: Annotated[list[str] | None, Option(help="Run only these rows.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Of each detector.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Of each classifier.")] = None,
    images: Annotated[int, Option(min=2, help="Test images for the costly measures.")] = 200,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count and estimate.")] = False,
    finished: Annotated[bool, Option("--finished", help="Only write what has run.")] = False,
    workers: Annotated[int, Option(min=0, help="Local Dask workers.")] = 0,
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None,
    threads: Annotated[int, Option(min=1, help="Processor threads for each cell.")] = 1,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Reproduce tables and figures of the two papers. A rerun skips finished cells."""
    from principals.bench import Plan, Scope

    normal = classes.split(",") if classes else ()
    scope = Scope(preset, data or (), normal, defence or (), steps, epochs, images, seed)
    plan = Plan(names, scope, out)
    if dry_run:
        print(plan.estimate())
        return
    if not finished:
        plan.run(device, workers, scheduler, threads)
    for path in plan.write():
        print(*map(plain, path.read_text(encoding="utf-8").splitlines()), "", sep="\n")
