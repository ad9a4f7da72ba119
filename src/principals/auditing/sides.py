"""Labelled test data, from any of the ways to give it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from principals.data import named, splits
from principals.data.discovery import Data, find
from principals.data.labels import label_clips, label_folders
from principals.data.sources import DEFAULT_FPS, Source
from principals.errors import PrincipalsError
from principals.support.storage import PathLike


def labelled(
    normal: Data, anomalous: Data, labels: PathLike | None, fps: float | None, channels: int | None
) -> list[Source]:
    """Two sides, videos with a label file, a named set, or folders sorted by label."""
    if anomalous is not None:
        if labels is not None:
            raise PrincipalsError("give either a label file or anomalous data, not both")
        _check_classes_differ(normal, anomalous)
        return [*_side(normal, False, fps, channels), *_side(anomalous, True, fps, channels)]
    if labels is not None:
        return label_clips(find(normal, fps=fps or DEFAULT_FPS), Path(labels))
    given = normal if isinstance(normal, list | tuple) and normal else [normal]
    sources = [source for data in given for source in _self_labelled(data, fps)]
    if any(source.anomalous is None for source in sources):
        raise PrincipalsError(
            "this needs labels: a folder with good/ and a folder for each type of defect, "
            "a named set, --normal with --anomalous, or videos with --labels"
        )
    return sources


def _self_labelled(data: Data, fps: float | None) -> list[Source]:
    if isinstance(data, str | os.PathLike) and not named.parse(data):
        for folder in (Path(data) / "test", Path(data)):
            if folder.is_dir() and (sources := label_folders(folder, fps)):
                return sources
    return find(data, fps=fps)


def _side(data: Data, anomalous: bool, fps: float | None, channels: int | None) -> Iterator[Source]:
    """A named set gives only the pictures that belong on this side."""
    sources: list[Source] = []
    if known := named.parse(data):
        # `mnist:7` names the digit 7 on either side, and its own test split labels that normal.
        wanted = anomalous and not isinstance(known, named.Classes)
        test = known.test()
        sources = splits.take(test, np.flatnonzero(splits.labels(test) == wanted))
    elif any(_named_sets(data)):
        sources = [source for part in data for source in _side(part, anomalous, fps, channels)]
    else:
        sources = find(data, fps=fps, channels=channels)
    return (replace(source, anomalous=anomalous) for source in sources)


def _named_sets(data: Data) -> Iterator[named.NamedSet]:
    if isinstance(data, list | tuple):
        for part in data:
            yield from _named_sets(part)
    elif known := named.parse(data):
        yield known


def _check_classes_differ(normal: Data, anomalous: Data) -> None:
    good, bad = (
        {
            f"{known.name}:{label}"
            for known in _named_sets(side)
            if isinstance(known, named.Classes)
            for label in known.normal
        }
        for side in (normal, anomalous)
    )
    if both := good & bad:
        raise PrincipalsError(f"{min(both)} is given as both normal and anomalous")
