"""Named sets: each brings its own split, test protocol and budgets."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from principals.data import truth
from principals.data.classes import CLASS_SETS, read_classes
from principals.data.downloads import data_root, fetch_archive
from principals.data.folders import clip_sources, media_files, subfolders
from principals.data.labels import label_clips
from principals.data.masks import read_mask
from principals.data.sources import DEFAULT_FPS, ImageFiles, InMemory, Source
from principals.errors import PrincipalsError


@dataclass(frozen=True)
class Budgets:
    """What the paper allows an attacker: L-infinity, MultAdv's ratio, and Framing's L-infinity."""

    eps: float
    ratio: float
    frame: float

    @classmethod
    def like(cls, eps: float) -> Budgets:
        """The paper's pattern: a ratio of 1.08 and a frame of 80/255 go with 8/255."""
        ratio = 1 + 2.55 * eps
        frame = np.interp(255 * eps, (0, 8, 16, 25, 255), (0, 80, 120, 160, 255)) / 255
        return cls(eps, ratio, float(frame))


# Name -> default eps, in grey levels. The paper's, but for Ped2, which it does not use.
SETS = {"mnist": 25, "fashion-mnist": 16, "cifar10": 8, "mvtec": 2, "shanghaitech": 8, "ped2": 2}


@dataclass(frozen=True)
class NamedSet(ABC):
    """A data set with a choice of normal classes."""

    name: str

    @property
    def eps(self) -> float:
        """The default budget."""
        return SETS[self.name] / 255

    @abstractmethod
    def train(self) -> list[Source]:
        """Normal data to learn from."""

    @abstractmethod
    def test(self, balanced: bool = False) -> list[Source]:
        """Labelled test data. `balanced` asks for the paper's protocol where that differs."""


def spread(groups: Sequence[int], wanted: int) -> list[NDArray[np.intp]]:
    """Draw `wanted` members as evenly as groups of these sizes allow; the same every time."""
    rng, left, shares = np.random.default_rng(0), wanted, [0] * len(groups)
    for done, at in enumerate(np.argsort(groups, kind="stable").tolist()):
        shares[at] = min(groups[at], left // (len(groups) - done))
        left -= shares[at]
    return [np.sort(rng.permutation(n)[:share]) for n, share in zip(groups, shares, strict=True)]


@dataclass(frozen=True)
class Classes(NamedSet):
    """Some of ten classes are normal. Tests have as many anomalies, spread over the others."""

    normal: tuple[int, ...]

    def _source(self, split: str, rows: NDArray[np.intp], anomalous: bool | None) -> Source:
        images = read_classes(self.name, split)[0]
        name = f"{self.name}/{split}"
        return InMemory(name=name, images=images, only=rows.tolist(), anomalous=anomalous)

    def train(self) -> list[Source]:
        labels = read_classes(self.name, "train")[1]
        return [self._source("train", np.flatnonzero(np.isin(labels, self.normal)), None)]

    def test(self, balanced: bool = False) -> list[Source]:
        labels = read_classes(self.name, "test")[1]
        normal = np.flatnonzero(np.isin(labels, self.normal))
        sources = [self._source("test", normal, False)]
        if others := [np.flatnonzero(labels == c) for c in range(10) if c not in self.normal]:
            picks = spread([len(rows) for rows in others], len(normal))
            novel = np.concatenate([rows[pick] for rows, pick in zip(others, picks, strict=True)])
            sources.append(self._source("test", np.sort(novel), True))
        return sources


@dataclass(frozen=True)
class MVTec(NamedSet):
    """Folders with `train/good`, `test/<good or defect>` and `ground_truth/<defect>`."""

    folders: tuple[Path, ...]

    def train(self) -> list[Source]:
        good = [folder / "train/good" for folder in self.folders]
        return [source for path in good for source in clip_sources(media_files(path), None)]

    def test(self, balanced: bool = False) -> list[Source]:
        sources: list[Source] = []
        for folder in self.folders:
            parts = truth.with_masks([*map(self._defect, subfolders(folder / "test"))], None)
            good = [part for part in parts if not part.anomalous]
            bad = [part for part in parts if part.anomalous]
            if balanced:
                picks = spread([part.total() for part in bad], sum(part.total() for part in good))
                bad = [replace(p, only=pick.tolist()) for p, pick in zip(bad, picks, strict=True)]
            sources += good + bad
        return sources

    @staticmethod
    def _defect(folder: Path) -> ImageFiles:
        return ImageFiles(
            name=str(folder), paths=media_files(folder), anomalous=folder.name != "good"
        )


@dataclass(frozen=True)
class ShanghaiTech(NamedSet):
    """The official layout: training videos, test frames, and a label array for each test clip."""

    folder: Path

    def train(self) -> list[Source]:
        return list(clip_sources(media_files(self.folder / "training/videos"), None))

    def test(self, balanced: bool = False) -> list[Source]:
        clips = list(clip_sources(media_files(self.folder / "testing/frames"), 24.0))
        for clip in clips:
            file = self.folder / "testing/test_frame_mask" / f"{Path(clip.name).name}.npy"
            clip.anomalous = labels = np.load(file) > 0
            if labels.shape != (clip.total(),):
                raise PrincipalsError(f"{file} has {labels.size} labels for {clip.total()} frames")
        return clips


@dataclass(frozen=True)
class Ped2(NamedSet):
    """UCSD Ped2: `train/` and `test/` videos with `anomalies.csv`, or the official frames."""

    folder: Path

    def _clips(self, split: str) -> list[Source]:
        folder = next(part for part in subfolders(self.folder) if part.name.lower() == split)
        files = [path for path in media_files(folder) if not path.parent.name.endswith("_gt")]
        return list(clip_sources(files, DEFAULT_FPS))

    def train(self) -> list[Source]:
        return self._clips("train")

    def test(self, balanced: bool = False) -> list[Source]:
        clips = self._clips("test")
        if (table := self.folder / "anomalies.csv").exists():
            return label_clips(clips, table)
        for clip in clips:
            masks = media_files(Path(f"{clip.name}_gt"))
            clip.anomalous = np.array([bool(read_mask(mask).any()) for mask in masks])
        return clips


def parse(data: object) -> NamedSet | None:
    """The named set that `data` means, such as `mnist:0,2` or a folder in MVTec-AD's layout."""
    if isinstance(data, list | tuple) and len(data) == 1:
        return parse(data[0])
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(data)
    if (path / "train/good").is_dir():
        return MVTec("mvtec", (path,))
    name, _, choice = str(data).partition(":")
    if not isinstance(data, str) or name not in SETS:
        return None
    if path.exists() and path.resolve() != (data_root() / name).resolve():
        return None  # the user's own folder of that name
    chosen = [part.strip() for part in choice.split(",")] if choice else []
    if name in CLASS_SETS:
        if not set(chosen) <= set("0123456789"):
            raise PrincipalsError(f"{data}: classes run from 0 to 9, as in {name}:0,2")
        return Classes(name, tuple(sorted({*map(int, chosen)})) or tuple(range(10)))
    if name == "mvtec":
        return _mvtec(chosen)
    if chosen:
        raise PrincipalsError(f"{name} has no classes to choose from")
    return ShanghaiTech(name, _present(name)) if name == "shanghaitech" else _ped2()


def _present(name: str) -> Path:
    if not (folder := data_root() / name).is_dir():
        raise PrincipalsError(
            f"{name} must be obtained from its authors: unpack it as {folder}, "
            "or point PRINCIPALS_DATA at a folder that has it"
        )
    return folder


def _mvtec(chosen: list[str]) -> MVTec:
    found = {folder.name: folder for folder in subfolders(_present("mvtec"))}
    if missing := [name for name in chosen if name not in found]:
        raise PrincipalsError(f"mvtec has no category {missing[0]!r}; it has {', '.join(found)}")
    return MVTec("mvtec", tuple(found[name] for name in chosen or found))


def _ped2() -> Ped2:
    if (data_root() / "ped2").is_dir():
        return Ped2("ped2", data_root() / "ped2")
    official = data_root() / "UCSD_Anomaly_Dataset.v1p2"
    fetch_archive(
        official,
        "http://www.svcl.ucsd.edu/projects/anomaly/UCSD_Anomaly_Dataset.tar.gz",
        "sha256:2329af326951f5097fdd114c50e853957d3e569493a49d22fc082a9fd791915b",
    )
    return Ped2("ped2", official / "UCSDped2")
