"""Sources: ordered runs of pictures that are read lazily, one at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from principals.data import pixels
from principals.errors import PrincipalsError

DEFAULT_FPS = 10.0  # for folders of frames and arrays, which carry no rate of their own


@dataclass(frozen=True)
class Failure:
    """A file that could not be read."""

    path: str
    error: str

    def __str__(self) -> str:
        return f"{self.path}: {self.error}"


@dataclass(frozen=True)
class Picture:
    """One image or frame. `load` decodes it, and raises PrincipalsError if it cannot."""

    path: str
    index: int  # within its source
    load: Callable[[], Tensor]
    time: float | None = None  # seconds; None for a still
    fps: float | None = None


@dataclass(kw_only=True, eq=False)
class Source(ABC):
    """Stills, or the frames of one clip when `fps` is set."""

    name: str
    fps: float | None = None
    only: Sequence[int] | None = None  # the ascending indices in use; None for all
    anomalous: NDArray[np.bool_] | bool | None = None  # test labels, by index or for all

    @abstractmethod
    def total(self) -> int:
        """How many pictures there are, whatever `only` says."""

    def indices(self) -> Sequence[int]:
        """The indices in use."""
        return range(self.total()) if self.only is None else self.only

    @abstractmethod
    def pictures(self, indices: Iterable[int]) -> Iterator[Picture]:
        """The pictures at some ascending indices."""

    def _stamped(self, index: int, path: str, load: Callable[[], Tensor]) -> Picture:
        return Picture(path, index, load, index / self.fps if self.fps else None, self.fps)

    def label(self, index: int) -> bool:
        """Whether a test picture is anomalous."""
        labels = self.anomalous
        return bool(labels[index] if isinstance(labels, np.ndarray) else labels)

    def rate(self) -> float | None:
        """Frames per second; None for stills."""
        return self.fps

    def files(self) -> Sequence[Path]:
        """The files behind this source."""
        return ()


@dataclass(kw_only=True, eq=False)
class ImageFiles(Source):
    """Image files, with a defect mask for any that have one."""

    paths: Sequence[Path]
    masks: dict[int, Path] = field(default_factory=dict)

    def total(self) -> int:
        return len(self.paths)

    def pictures(self, indices: Iterable[int]) -> Iterator[Picture]:
        for index in indices:
            path = self.paths[index]
            yield self._stamped(index, str(path), partial(pixels.read_image, path))

    def files(self) -> Sequence[Path]:
        return self.paths


@dataclass(kw_only=True, eq=False)
class InMemory(Source):
    """Arrays, tensors or PIL images."""

    images: Sequence[Any] | NDArray[Any] | Tensor

    def total(self) -> int:
        return len(self.images)

    def pictures(self, indices: Iterable[int]) -> Iterator[Picture]:
        for index in indices:
            load = partial(_convert, self.images[index])
            yield self._stamped(index, f"{self.name}[{index}]", load)


@dataclass(kw_only=True, eq=False)
class Stream(Source):
    """An iterator of images, which may never end and can be read only once."""

    images: Iterator[Any]

    def total(self) -> int:
        raise PrincipalsError("an iterator can be scored, but fitting and auditing need a list")

    def indices(self) -> Sequence[int]:
        return range(1 << 62)

    def pictures(self, indices: Iterable[int]) -> Iterator[Picture]:
        for index, image in zip(indices, self.images, strict=False):
            yield self._stamped(index, f"{self.name}[{index}]", partial(_convert, image))


@dataclass(kw_only=True, eq=False)
class VideoFile(Source):
    """One video file. It is decoded from its start, since few formats seek exactly."""

    path: Path
    probed: tuple[int, float] | None = None  # a field, so that copies need not probe again

    def _probe(self) -> tuple[int, float]:
        from principals.data import video

        self.probed = self.probed or video.probe(self.path)
        return self.probed

    def total(self) -> int:
        return self._probe()[0]

    def rate(self) -> float:
        return self._probe()[1]

    def pictures(self, indices: Iterable[int]) -> Iterator[Picture]:
        from principals.data import video

        frames, position = video.decode(self.path, self.rate()), 0
        for index in indices:
            found = next(itertools.islice(frames, index - position, None), None)
            if found is None:
                raise PrincipalsError(f"truncated or damaged: frame {index} cannot be decoded")
            position = index + 1
            yield Picture(self.name, index, found[1].detach, found[0], self.rate())

    def files(self) -> Sequence[Path]:
        return (self.path,)


def _convert(image: Any) -> Tensor:
    if isinstance(image, Image.Image):
        return pixels.from_pil(image)
    if isinstance(image, np.ndarray | Tensor):
        return pixels.from_array(image)
    if isinstance(image, str | Path):
        return pixels.read_image(Path(image))
    raise PrincipalsError(f"a {type(image).__name__} is not an image")
