"""From what a user passes as DATA to sources."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from principals.data import formats, named
from principals.data.files import Encoded, as_bytes, holds_bytes, open_binary
from principals.data.folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, clip_sources, media_files
from principals.data.input_spec import check_rate
from principals.data.loaders import loader_source, unbatched
from principals.data.sources import ImageFiles, InMemory, Source, Stream, VideoFile
from principals.data.stacks import is_one_picture
from principals.errors import PrincipalsError
from principals.support.urls import is_url, without_secrets

# A path or name, an array, tensor or PIL image, encoded bytes or a file object, a list of these,
# a DataLoader or Dataset, or an iterator.
Data = Any


def find(
    data: Data,
    split: str = "test",
    fps: float | None = None,
    *,
    video_fps: float | None = None,
    channels: int | None = None,
) -> list[Source]:
    """List the sources in `data`, decoding no pixels.

    A named set gives its `split`. With `fps`, each folder of images and each array is a clip.
    `video_fps` overrides the times in video files. `channels` is what the model takes: to a grey
    model, an array of shape (3, H, W) or (4, H, W) is usually that many images.
    """
    sources = list(_find(data, split, fps, channels))
    if not sources:
        raise PrincipalsError("no images were given")
    if video_fps is None:
        return sources
    check_rate(video_fps)
    return [replace(s, forced_fps=video_fps) if isinstance(s, VideoFile) else s for s in sources]


def _find(data: Data, split: str, fps: float | None, channels: int | None) -> Iterator[Source]:
    if isinstance(data, Source):
        yield data
    elif is_url(data):
        raise PrincipalsError(
            f"{without_secrets(data)}: a URL is opened only if it is the one DATA of `score`, "
            "or is given to principals.feeds.camera"
        )
    elif known := named.parse(data):
        yield from known.train() if split == "train" else known.test()
    elif isinstance(data, str | os.PathLike):
        yield from _path(Path(data), fps)
    elif isinstance(data, np.ndarray | Tensor):
        yield from _array(data, fps, channels)
    elif isinstance(data, Image.Image):
        yield InMemory(name="image", images=[data], fps=fps)
    elif holds_bytes(data):
        if _is_video(content := as_bytes(data)):
            yield VideoFile(name="video", path=content)
        else:
            yield InMemory(name="image", images=[content], fps=fps)
    elif isinstance(data, DataLoader | Dataset):
        yield loader_source(data, fps)
    elif isinstance(data, Iterator):
        yield Stream(name="stream", images=unbatched(data), fps=fps)
    elif isinstance(data, list | tuple):
        parts = [as_bytes(part) if holds_bytes(part) else part for part in data]
        yield from _list(parts, split, fps)
    else:
        raise PrincipalsError(f"cannot read images from a {type(data).__name__}")


def _list(parts: list[Data], split: str, fps: float | None) -> Iterator[Source]:
    """Whatever the model takes, a (3, H, W) array in a list is one image."""
    if parts and all(_is_one_image(part, None) for part in parts):
        yield InMemory(name="images", images=parts, fps=fps)
    elif parts and all(map(_is_image_path, parts)):
        yield from clip_sources([Path(path) for path in parts], fps)
    else:
        for part in parts:
            yield from _find(part, split, fps, None)


def _array(data: Data, fps: float | None, channels: int | None) -> Iterator[Source]:
    if data.ndim not in (2, 3, 4):
        hint = "; if it is flattened, reshape it" if data.ndim == 1 else ""
        raise PrincipalsError(f"an array of shape {tuple(data.shape)} does not hold images{hint}")
    if _is_one_image(data, channels):
        yield InMemory(name="image", images=[data], fps=fps)
    elif len(data):
        yield InMemory(name="images", images=data, fps=fps)


def _is_one_image(data: Data, channels: int | None) -> bool:
    if isinstance(data, np.ndarray | Tensor):
        return data.ndim == 2 or (data.ndim == 3 and is_one_picture(data, channels))
    return isinstance(data, Image.Image) or (isinstance(data, bytes) and not _is_video(data))


def _is_image_path(data: Data) -> bool:
    if not isinstance(data, str | os.PathLike) or is_url(data):
        return False
    return Path(data).suffix.lower() in IMAGE_SUFFIXES and not Path(data).is_dir()


def _is_video(encoded: Encoded) -> bool:
    """By content, for what has no telling suffix."""
    with open_binary(encoded) as file:
        if formats.identify(file.read(formats.HEAD_BYTES)):
            return False
    from principals.data import video

    return video.is_video(encoded)


def _path(path: Path, fps: float | None) -> Iterator[Source]:
    suffix = path.suffix.lower()
    if path.is_dir():
        yield from clip_sources(media_files(path), fps)
    elif suffix in VIDEO_SUFFIXES or (
        suffix not in IMAGE_SUFFIXES and path.is_file() and _is_video(path)
    ):
        yield VideoFile(name=str(path), path=path)
    elif path.exists() or suffix:
        yield ImageFiles(name=str(path.parent), paths=[path], fps=fps)
    else:
        sets = ", ".join(named.SETS)
        raise PrincipalsError(f"{path}: no such file or folder, and not a named set ({sets})")
