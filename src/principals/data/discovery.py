"""From what a user passes as DATA to sources."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from principals.data import named
from principals.data.folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, clip_sources, media_files
from principals.data.sources import ImageFiles, InMemory, Source, Stream, VideoFile
from principals.errors import PrincipalsError

Data = Any  # a path or name, an array, tensor or PIL image, a list of these, or an iterator


def find(data: Data, split: str = "test", fps: float | None = None) -> list[Source]:
    """List the sources in `data`, reading no pixels.

    A named set gives its `split`. With `fps`, each folder of images and each array is a clip.
    """
    sources = list(_find(data, split, fps))
    if not sources:
        raise PrincipalsError("no images were given")
    return sources


def _find(data: Data, split: str, fps: float | None) -> Iterator[Source]:
    if isinstance(data, Source):
        yield data
    elif known := named.parse(data):
        yield from known.train() if split == "train" else known.test()
    elif isinstance(data, str | os.PathLike):
        yield from _path(Path(data), fps)
    elif _is_one_image(data):
        yield InMemory(name="image", images=[data], fps=fps)
    elif isinstance(data, np.ndarray | Tensor):
        if data.ndim not in (3, 4):
            raise PrincipalsError(f"an array of shape {tuple(data.shape)} does not hold images")
        if len(data):
            yield InMemory(name="images", images=data, fps=fps)
    elif isinstance(data, Iterator):
        yield Stream(name="stream", images=data, fps=fps)
    elif not isinstance(data, list | tuple):
        raise PrincipalsError(f"cannot read images from a {type(data).__name__}")
    elif data and all(map(_is_one_image, data)):
        yield InMemory(name="images", images=data, fps=fps)
    elif data and all(map(_is_image_path, data)):
        paths = [Path(path) for path in data]
        yield from clip_sources(paths, fps)
    else:
        for part in data:
            yield from _find(part, split, fps)


def _is_one_image(data: Data) -> bool:
    """A 3-D array is one image if an end can be its channels, and grey images otherwise."""
    if isinstance(data, np.ndarray | Tensor):
        return data.ndim == 2 or (data.ndim == 3 and bool({1, 3, 4} & {*data.shape[::2]}))
    return isinstance(data, Image.Image)


def _is_image_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike) and (
        Path(data).suffix.lower() in IMAGE_SUFFIXES and not Path(data).is_dir()
    )


def _path(path: Path, fps: float | None) -> Iterator[Source]:
    if path.is_dir():
        yield from clip_sources(media_files(path), fps)
    elif path.suffix.lower() in VIDEO_SUFFIXES:
        yield VideoFile(name=str(path), path=path)
    elif path.exists() or path.suffix:
        yield ImageFiles(name=str(path.parent), paths=[path], fps=fps)
    else:
        sets = ", ".join(named.SETS)
        raise PrincipalsError(f"{path}: no such file or folder, and not a named set ({sets})")
