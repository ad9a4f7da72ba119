"""Test labels, from the names of folders or from a CSV of inclusive, zero-based frame ranges."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from principals.data.folders import clip_sources, media_files, subfolders
from principals.data.sources import Source
from principals.errors import PrincipalsError

COLUMNS = ("video", "first_frame", "last_frame")
GOOD_FOLDERS = ("good", "normal", "ok")
MASK_FOLDERS = ("ground_truth", "masks")


def label_folders(folder: Path, fps: float | None) -> list[Source]:
    """Mark what is in `folder`/good as normal, and what is in the folders beside it as anomalous.

    The list is empty if there is no such folder.
    """
    if not any(part.name.lower() in GOOD_FOLDERS for part in subfolders(folder)):
        return []
    sources = []
    for source in clip_sources(media_files(folder), fps):
        top, *rest = (first := source.files()[0]).relative_to(folder).parts
        if not rest:
            raise PrincipalsError(f"{first} has no label: move it into one of the folders there")
        if top.lower() not in MASK_FOLDERS:
            sources.append(replace(source, anomalous=top.lower() not in GOOD_FOLDERS))
    return sources


def label_clips(clips: Sequence[Source], table: Path) -> list[Source]:
    """Mark the frames that `table` lists as anomalous, and all others as normal."""
    labels = [np.zeros(clip.total(), bool) for clip in clips]
    for line, (name, first, last) in _rows(table):
        where = f"{table}, line {line}"
        matches = [at for at, clip in enumerate(clips) if _is_called(clip, name)]
        if len(matches) != 1:
            raise PrincipalsError(f"{where}: {name!r} names {len(matches)} of the videos, not one")
        if not first and not last:
            continue
        frames = labels[matches[0]]
        start, end = _frame(first, where), _frame(last, where)
        if not start <= end < len(frames):
            raise PrincipalsError(
                f"{where}: frames {start} to {end} are not within {name}, "
                f"whose frames run from 0 to {len(frames) - 1}"
            )
        frames[start : end + 1] = True
    return [replace(clip, anomalous=frames) for clip, frames in zip(clips, labels, strict=True)]


def _rows(table: Path) -> Iterator[tuple[int, list[str]]]:
    try:
        lines = table.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise PrincipalsError(f"{table} is not UTF-8 text; save it as CSV UTF-8") from None
    # The header is the first line that, under some delimiter, names all three columns.
    for top, line in enumerate(lines):
        for delimiter in ",;\t|":
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(line, delimiter)]
            if set(COLUMNS) <= set(header):
                for number, row in enumerate(lines[top + 1 :], top + 2):
                    cells = _cells(row, delimiter) + [""] * len(header)
                    if any(wanted := [cells[header.index(column)] for column in COLUMNS]):
                        yield number, wanted
                return
    raise PrincipalsError(f"{table} has no header row with the columns {', '.join(COLUMNS)}")


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error as error:
        raise PrincipalsError(f"the label file is not a CSV: {error}") from None
    return [cell.strip() for cell in cells]


def _frame(cell: str, where: str) -> int:
    if not (number := re.fullmatch(r"(\d{1,12})(?:[.,]0{1,2})?", cell)):
        raise PrincipalsError(f"{where}: {cell!r} is not a frame number; write digits only")
    return int(number[1])


def _is_called(clip: Source, name: str) -> bool:
    """Match the end of a clip's path, with or without its suffix or its leading zeros."""
    path = Path(clip.name).absolute()
    if name.isdecimal() and path.stem.isdecimal():  # a spreadsheet turns 01 into 1
        return int(name) == int(path.stem)
    parts = PurePosixPath(name.replace("\\", "/")).parts
    return bool(parts) and parts in (
        path.parts[-len(parts) :],
        (path.parent / path.stem).parts[-len(parts) :],
    )
