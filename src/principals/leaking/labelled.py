"""Images with class labels: a ten-class named set, or a tree with one folder for each class."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from principals.data import named, splits
from principals.data.classes import read_classes
from principals.data.discovery import Data
from principals.data.folders import clip_sources, media_files, subfolders
from principals.data.reader import stills
from principals.data.sources import InMemory, Source
from principals.errors import PrincipalsError
from principals.nn import Frontend
from principals.support.progress import log

MAX_BYTES = 1 << 32  # of images held at once; a larger set is sampled evenly
_TEST_EVERY = 5  # in a tree with no test part of its own


def class_sources(data: Data, split: str) -> list[list[Source]]:
    """The sources of each class, in label order, for `train` or `test`.

    A tree has `train/` beside `val/` or `test/` (ImageNet), or only class folders (CASIA), of
    whose images every fifth is for testing.
    """
    if isinstance(known := named.parse(data), named.Classes):
        images, labels = read_classes(known.name, split)
        rows = ((labels == label).nonzero()[0].tolist() for label in known.normal)
        return [[InMemory(name=known.name, images=images, only=own)] for own in rows]
    if not isinstance(data, str | Path) or not Path(data).is_dir():
        raise PrincipalsError(f"{data} is neither a ten-class set nor a folder of class folders")
    root = Path(data)
    parts = {part.name: part for part in subfolders(root)}
    test = parts.get("val") or parts.get("test")
    if "train" in parts and test:
        names = sorted(part.name for part in subfolders(parts["train"]))
        return [_files((parts["train"] if split == "train" else test) / name) for name in names]
    if len(parts) < 2:
        raise PrincipalsError(f"{root} needs a folder for each class, and two classes or more")
    classes = [_files(parts[name]) for name in sorted(parts)]
    return [splits.take(own, _part(splits.size(own), split)) for own in classes]


def _files(folder: Path) -> list[Source]:
    return list(clip_sources(media_files(folder), None))


def _part(count: int, split: str) -> Iterable[int]:
    return (at for at in range(count) if (at % _TEST_EVERY == _TEST_EVERY - 1) == (split == "test"))


@dataclass(frozen=True)
class Labelled:
    """Images as bytes, and their classes."""

    images: Tensor
    labels: Tensor
    classes: int

    @classmethod
    def read(
        cls,
        data: Data,
        split: str,
        frontend: Frontend,
        device: torch.device,
        most: int | None = None,
    ) -> Labelled:
        """One split at the frontend's size, or an even sample of `most` of its images."""
        classes = class_sources(data, split)
        sources = [source for own in classes for source in own]
        labels = torch.arange(len(classes)).repeat_interleave(
            torch.tensor([*map(splits.size, classes)])
        )
        shape = (frontend.channels, *frontend.size)
        room = MAX_BYTES // (shape[0] * shape[1] * shape[2])
        if room < min(len(labels), most or len(labels)):
            log.info("using %d of %d images, to stay within 4 GiB", room, len(labels))
        chosen = splits.evenly(len(labels), min(room, most or room))
        if not chosen:
            raise PrincipalsError(f"{data} has no {split} images")
        images, done = torch.empty(len(chosen), *shape, dtype=torch.uint8), 0
        for x in stills(sources, frontend.convert, len(chosen)):
            images[done : done + len(x)] = (x * 255).round()
            done += len(x)
        return cls(images.to(device), labels[chosen].to(device), len(classes))

    def batches(self, size: int = 250) -> list[tuple[Tensor, Tensor]]:
        """As floats in [0, 1]."""
        pairs = zip(self.images.split(size), self.labels.split(size), strict=True)
        return [(x / 255, y) for x, y in pairs]
