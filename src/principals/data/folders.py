"""The images and videos in a folder, in the order that a person would list them."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from principals.data.sources import ImageFiles, Source, VideoFile
from principals.errors import PrincipalsError
from principals.support.progress import log

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".avi", ".divx", ".mkv", ".webm"),
    *(".mpg", ".mpeg", ".mpe", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".tod", ".wmv", ".asf"),
    *(".flv", ".ogv", ".mxf", ".nut", ".dav", ".dv", ".ivf", ".y4m", ".ser", ".cine"),
    *(".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".h263", ".m1v", ".m2v", ".obu"),
    *(".mjpeg", ".mjpg"),
}
IMAGE_SUFFIXES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".btf", ".tf8", ".pgm", ".ppm", ".pbm", ".pnm", ".pfm"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".avif", ".heic", ".heif", ".hif"),
    *(".dcm", ".dicom"),
    # Not decoded, but listed so that each gets a row that says so.
    *(".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raw", ".exr"),
}
_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def natural(name: object) -> list[str | int]:
    """A sort key that puts frame 2 before frame 10."""
    parts = re.split(r"(\d+)", str(name))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def subfolders(folder: Path) -> list[Path]:
    """The visible folders directly inside `folder`."""
    found = (path for path in folder.iterdir() if os.path.isdir(path))
    return sorted((path for path in found if not path.name.startswith(_CLUTTER)), key=natural)


def media_files(folder: Path) -> list[Path]:
    """Every image and video under `folder`. Says what else is there, hidden files apart."""
    others = Counter[str]()
    files = list(_walk(folder, set(), others))
    kinds = ", ".join(f"{n} {suffix or 'with no suffix'}" for suffix, n in others.most_common())
    if not files:
        raise PrincipalsError(
            f"{folder} holds no images or videos" + f", only {kinds}" * bool(kinds)
        )
    if others:
        noun = "file" if others.total() == 1 else "files"
        log.warning("%s: passed over %d other %s: %s", folder, others.total(), noun, kinds)
    return files


def _walk(folder: Path, seen: set[Path], others: Counter[str]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:  # a link that leads back
        return
    seen.add(real)
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(_CLUTTER)]
    except OSError:
        yield folder  # reading it will fail too, and give the cause a row of its own
        return
    children, suffixes = [], IMAGE_SUFFIXES | VIDEO_SUFFIXES
    for entry in sorted(visible, key=lambda entry: (natural(entry.name), entry.name)):
        # An entry's own test is quicker, but raises on a link that points at itself.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            children.append(folder / entry.name)
        elif (suffix := os.path.splitext(entry.name)[1].lower()) in suffixes:
            yield folder / entry.name
        else:
            others[suffix] += 1
    for child in children:
        yield from _walk(child, seen, others)


def clip_sources(files: Iterable[Path], fps: float | None) -> Iterator[Source]:
    """One source for each video, and one for each run of images that share a folder."""
    for (folder, is_video), group in itertools.groupby(
        files, lambda path: (path.parent, path.suffix.lower() in VIDEO_SUFFIXES)
    ):
        if is_video:
            yield from (VideoFile(name=str(path), path=path) for path in group)
        else:
            yield ImageFiles(name=str(folder), paths=list(group), fps=fps)
