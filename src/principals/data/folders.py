"""The images and videos in a folder, in the order that a person would list them."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from principals.data.sources import ImageFiles, Source, VideoFile
from principals.errors import PrincipalsError

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".wmv", ".flv", ".3gp", ".ogv", ".h264", ".mjpeg"),
}
IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".pgm", ".ppm", ".pbm", ".pnm", ".gif", ".avif", ".jp2"),
    # Not decoded, but listed so that they are reported rather than passed over in silence.
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raw", ".exr", ".dcm"),
}
_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def natural(name: object) -> list[str | int]:
    """A sort key that puts frame 2 before frame 10."""
    parts = re.split(r"(\d+)", str(name))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def subfolders(folder: Path) -> list[Path]:
    """The visible folders directly inside `folder`."""
    found = (path for path in folder.iterdir() if path.is_dir())
    return sorted((path for path in found if not path.name.startswith(_CLUTTER)), key=natural)


def media_files(folder: Path) -> list[Path]:
    """Every image and video under `folder`, without hidden files and other clutter."""
    files = list(_walk(folder, set()))
    if not files:
        raise PrincipalsError(f"{folder} holds no images or videos")
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:  # a link that leads back
        return
    seen.add(real)
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if not entry.is_dir()]
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    for name in sorted(sorted(names), key=natural):
        if not name.startswith(_CLUTTER) and os.path.splitext(name)[1].lower() in suffixes:
            yield folder / name
    for child in subfolders(folder):
        yield from _walk(child, seen)


def clip_sources(files: Iterable[Path], fps: float | None) -> Iterator[Source]:
    """One source for each video, and one for each run of images that share a folder."""
    for (folder, is_video), group in itertools.groupby(
        files, lambda path: (path.parent, path.suffix.lower() in VIDEO_SUFFIXES)
    ):
        if is_video:
            yield from (VideoFile(name=str(path), path=path) for path in group)
        else:
            yield ImageFiles(name=str(folder), paths=list(group), fps=fps)
