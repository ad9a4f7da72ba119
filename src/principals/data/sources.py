"""Sources: ordered runs of pictures that are read lazily, one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from principals.alarms import Alarms
from principals.data import pixels
from principals.data.files import Encoded, as_bytes, holds_bytes
from principals.data.pixels import Stored
from principals.errors import PrincipalsError
from principals.support.progress import log

if TYPE_CHECKING:
    from principals.data.video import Recording

DEFAULT_FPS = 10.0  # for folders of frames and arrays, which carry no rate of their own
_ENDLESS = range(1 << 62)


@dataclass(frozen=True)
class Failure:
    """A file that could not be read."""

    path: str
    error: str

    def __str__(self) -> str:
        return f"{self.path}: {self.error}"

    def record(self, alarms: Alarms) -> None:
        """Warn of this frame, so that a loop which records a live feed's verdicts goes on."""
        log.warning("cannot read %s", self)


@dataclass(frozen=True)
class Picture:
    """One image or frame. `load` decodes it, and raises PrincipalsError if it cannot."""

    path: str
    index: int  # within its source
    load: Callable[[], Stored]
    time: float | None = None  # seconds; None for a still
    fps: float | None = None
    weight: int = 0  # the bytes that loading it will take, for a file
    white: int | None = None  # once it is loaded; see Raster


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

    def every_index(self) -> Sequence[int]:
        """All indices, or more than all where only reading shows how many there are."""
        return range(self.total())

    def estimate(self) -> int:
        """About how many pictures are in use, without decoding any."""
        return self.total() if self.only is None else len(self.only)

    @abstractmethod
    def pictures(self, indices: Iterable[int]) -> Iterator[Picture | Failure]:
        """The pictures at some ascending indices. Each is to be loaded exactly once."""

    def _stamped(
        self, index: int, path: str, load: Callable[[], Stored], weight: int = 0
    ) -> Picture:
        return Picture(path, index, load, index / self.fps if self.fps else None, self.fps, weight)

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

    def pictures(self, indices: Iterable[int]) -> Iterator[Picture | Failure]:
        for index in indices:
            path = self.paths[index]
            try:
                weight, load = pixels.open_image(path)
            except PrincipalsError as error:
                yield Failure(str(path), str(error))
            else:
                yield self._stamped(index, str(path), load, weight)

    def files(self) -> Sequence[Path]:
        return self.paths


@dataclass(kw_only=True, eq=False)
class InMemory(Source):
    """Arrays, tensors, PIL images or encoded pictures."""

    images: Sequence[Any] | NDArray[Any] | Tensor

    def total(self) -> int:
        return len(self.images)

    def stack(self) -> NDArray[Any] | Tensor | None:
        """The images, if they are the rows of one array."""
        images = self.images
        if isinstance(images, np.ndarray | Tensor) and images.ndim > 2 and all(images.shape):
            return images
        return None

    def pictures(self, indices: Iterable[int]) -> Iterator[Picture]:
        for index in indices:
            yield self._stamped(index, f"{self.name}[{index}]", partial(self._load, index))

    def _load(self, index: int) -> Stored:
        return _convert(self.images[index])


@dataclass(kw_only=True, eq=False)
class Stream(Source):
    """An iterator of images, which may never end and can be read only once."""

    images: Iterator[Any]

    def total(self) -> int:
        raise PrincipalsError("an iterator can be scored, but fitting and auditing need a list")

    def indices(self) -> Sequence[int]:
        return _ENDLESS

    def every_index(self) -> Sequence[int]:
        return _ENDLESS

    def pictures(self, indices: Iterable[int]) -> Iterator[Picture]:
        for index, image in zip(indices, self.images, strict=False):
            yield self._stamped(index, f"{self.name}[{index}]", partial(_convert, image))


@dataclass(kw_only=True, eq=False)
class VideoFile(Source):
    """One video file. It is decoded from its start, since few formats seek exactly."""

    path: Encoded
    forced_fps: float | None = None  # overrides the file's own times
    found: dict[str, Any] = field(default_factory=dict)  # shared, so copies need not probe again

    def probe(self) -> Recording:
        """What the file's packets show."""
        from principals.data import video

        if "probe" not in self.found:
            self.found["probe"] = probed = video.probe(self.path)
            if not probed.timed and not self.forced_fps:
                log.warning(
                    "%s states no frame rate: taking %g; --fps overrides", self.name, probed.fps
                )
        return self.found["probe"]

    def total(self) -> int:
        from principals.data import video

        if "frames" not in self.found:
            self.found["frames"] = video.count_frames(self.path, self.probe())
        if not self.found["frames"]:
            raise PrincipalsError(video.NO_FRAMES)
        return self.found["frames"]

    def every_index(self) -> Sequence[int]:
        return _ENDLESS

    def estimate(self) -> int:
        return self.probe().packets if self.only is None else len(self.only)

    def rate(self) -> float:
        return self.forced_fps or self.probe().fps

    def pictures(self, indices: Iterable[int]) -> Iterator[Picture]:
        from principals.data import video

        probed, rate, (wanted, positions) = self.probe(), self.rate(), tee(indices)
        frames = video.decode(self.path, probed.fps, wanted)
        for (time, frame), index in zip(frames, positions, strict=False):
            time = index / rate if self.forced_fps else time
            yield Picture(self.name, index, partial(Stored, frame, probed.white), time, rate)
        if probed.damage:
            raise PrincipalsError(probed.damage)

    def files(self) -> Sequence[Path]:
        return (self.path,) if isinstance(self.path, Path) else ()


def _convert(image: Any) -> Stored:
    if isinstance(image, np.ndarray | Tensor):
        return Stored(pixels.from_array(image))
    if isinstance(image, Image.Image):
        return Stored(pixels.from_pil(image))
    if isinstance(image, str | Path) or holds_bytes(image):
        return pixels.open_image(as_bytes(image) if holds_bytes(image) else Path(image))[1]()
    raise PrincipalsError(f"a {type(image).__name__} is not an image")
