"""An experiment's finished cells as Markdown, CSV and a figure."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

from principals.bench import plots
from principals.bench.cells import Result
from principals.bench.experiments import EXPERIMENTS, Entry, Scope
from principals.bench.published import Published, published
from principals.bench.store import Store
from principals.report import figures
from principals.support import storage
from principals.support.outputs import TABLE_COLUMNS
from principals.support.text import cell_text

Place = tuple[tuple[str, ...], str]  # a row and a column
_PICTURE_ONLY = ("curves", "pictures", "eigenvectors", "reconstructions")


def check(name: str, out: Path) -> None:
    """Refuse a folder where an experiment's files would replace someone else's."""
    shown_as = EXPERIMENTS[name].shown_as
    files = {
        "bench page": out / f"{name}.md",
        "bench table": None if shown_as in _PICTURE_ONLY else out / f"{name}.csv",
        "bench figure": None if shown_as == "table" else out / f"{name}.png",
    }
    storage.check_outputs(files)


def write(name: str, entries: Sequence[Entry], scope: Scope, store: Store, out: Path) -> Path:
    """Write the files of one experiment, and return the Markdown one."""
    experiment, record = EXPERIMENTS[name], cache(store.record)
    places = defaultdict[Place, list[Entry]](list)
    for entry in entries:
        places[entry.row, entry.column].append(entry)
    results: dict[Entry, Result] = {
        entry: found
        for entry in entries
        if (
            found := record(entry.cell).get("results", {}).get(entry.cell.result_key(entry.measure))
        )
    }
    parts, means = [f"# {name}: {experiment.title}"], dict[Place, float]()
    if experiment.shown_as not in _PICTURE_ONLY:
        for place, group in places.items():
            if all(entry.field in results.get(entry, ()) for entry in group):
                means[place] = fmean(results[entry][entry.field] for entry in group)
        theirs = {place: found for place, group in places.items() if (found := published(group))}
        parts.append(_markdown(list(places), means, theirs))
        storage.write_text(out / f"{name}.csv", _csv(list(places), means, theirs))
    if figure := plots.draw(experiment, scope, results, means):
        figures.save(figure, out / f"{name}.png")
        parts.append(f"![{experiment.title}]({name}.png)")
    if hardware := sorted({record(entry.cell)["hardware"] for entry in results}):
        tasks = dict.fromkeys(
            f"{e.cell.data} ({record(e.cell)['training_images']})" for e in results
        )
        parts.append(
            f"Preset {scope.preset}{f', {scope.steps} steps' if scope.steps else ''}"
            f"{f', {scope.epochs} epochs' if scope.epochs else ''}, seed {scope.seed}, on "
            f"{' and '.join(hardware)}. Data, with training images: {_text(', '.join(tasks))}."
        )
    storage.write_text(path := out / f"{name}.md", "\n\n".join(parts) + "\n")
    return path


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3f}"


def _text(name: str) -> str:
    return re.sub(r"[|<>\[\]*`]", lambda found: "\\" + found[0], name)


def _markdown(places: list[Place], ours: dict[Place, float], theirs: dict[Place, Published]) -> str:
    columns = dict.fromkeys(column for _, column in places)
    compared = {column for _, column in theirs}
    header = ["data", ""]
    for column in columns:
        header += [column, "*paper*"] if column in compared else [column]
    table = [header, ["---"] * 2 + ["--:"] * (len(header) - 2)]
    for row in dict.fromkeys(row for row, _ in places):
        cells = [*map(_text, row)]
        for column in columns:
            place, paper = (row, column), theirs.get((row, column))
            cells.append(_number(ours[place]) if place in ours else "not run" * (place in places))
            if column in compared:
                cells.append(f"*{_number(paper.value)}*{'†' * (not paper.exact)}" if paper else "")
        table.append(cells)
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in table)
    if not all(paper.exact for paper in theirs.values()):
        text += "\n\n† The paper's mean over all classes: it gives no figure for just these."
    return text


def _csv(places: list[Place], ours: dict[Place, float], theirs: dict[Place, Published]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(TABLE_COLUMNS)
    for place in places:
        (data, row), paper = place[0], theirs.get(place)
        measured = f"{ours[place]:.5g}" if place in ours else "not run"
        counterpart = (f"{paper.value:.5g}", paper.exact) if paper else ("", "")
        writer.writerow([cell_text(data), row, place[1], measured, *counterpart])
    return text.getvalue()
