"""Sources to batches, in order and in bounded memory."""

import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from principals.data.pixels import BIT_DEPTHS, to_unit
from principals.data.sources import Failure, ImageFiles, Picture, Source, Stream
from principals.data.splits import evenly, size, take
from principals.errors import PrincipalsError
from principals.progress import track

BATCH_IMAGES = 256
BATCH_VALUES = 1 << 21  # a batch of this many floats stays within a processor's cache
_BURST_VALUES = 1 << 24
_THREADS = min(8, os.cpu_count() or 1)

Loaded = tuple[Picture, Tensor] | Failure


@dataclass(frozen=True)
class Reading:
    """How a model wants its files read."""

    bit_depth: int = 8  # of the camera; says where white is in 16-bit files
    fps: float | None = None  # set for video models: a folder or array is then a clip at this rate
    lags: tuple[float, ...] = (0.0,)  # seconds back to each frame of a window, oldest first

    def __post_init__(self) -> None:
        if self.bit_depth not in BIT_DEPTHS:
            raise PrincipalsError(f"the bit depth must be one of {BIT_DEPTHS}")
        if self.fps is not None and not 0.01 <= self.fps <= 1000:
            raise PrincipalsError("the frame rate must lie between 0.01 and 1000")
        if not self.lags or not all(0 <= lag <= 1000 for lag in self.lags):
            raise PrincipalsError("a window's lags must lie between 0 and 1000 seconds")

    def opens(self, item: "Item") -> bool:
        """Whether a frame is so early in its clip that its window reaches back past the start."""
        return item.time is not None and item.time < max(self.lags) - 1e-6

    @classmethod
    def from_json(cls, text: str) -> "Reading":
        """Read the fields as an exported model's metadata holds them."""
        try:
            fields = json.loads(text)
            return cls(fields["bit_depth"], fields["fps"], tuple(fields["lags"]))
        except (KeyError, TypeError, ValueError) as error:
            raise PrincipalsError(f"the model's metadata is damaged: {error}") from None


class Item(NamedTuple):
    """Where one row of a batch came from."""

    source: Source
    position: int  # within the source
    path: str
    time: float | None
    fps: float | None
    size: tuple[int, int]  # as stored

    @property
    def frame(self) -> int | None:
        """The index within a clip; None for a still."""
        return None if self.time is None else self.position

    @property
    def anomalous(self) -> bool:
        """The test label."""
        return self.source.label(self.position)


class Batch(NamedTuple):
    """Pictures, or windows of them, of one size."""

    pixels: Tensor
    items: list[Item]
    opening: bool  # see Reading.opens

    def labels(self) -> Tensor:
        """Which rows are anomalous."""
        return torch.tensor([item.anomalous for item in self.items], device=self.pixels.device)


def count(sources: Sequence[Source]) -> int | None:
    """How many pictures there are, or None if that cannot be told without reading them."""
    try:
        return size(sources)
    except PrincipalsError:
        return None


def length(batch: Batch | Failure) -> int:
    """How many pictures a batch accounts for."""
    return 1 if isinstance(batch, Failure) else len(batch.items)


def loaded(source: Source, indices: Iterable[int]) -> Iterator[Loaded]:
    """Decode pictures in order, several files at a time. A failure stops only a video."""
    try:
        pictures = source.pictures(indices)
        if isinstance(source, ImageFiles):
            yield from _in_bursts(_load_in_threads(pictures))
        else:
            yield from map(_load, pictures)
    except PrincipalsError as error:
        yield Failure(source.name, str(error))


def _load_in_threads(pictures: Iterable[Picture]) -> Iterator[Loaded]:
    with ThreadPoolExecutor(_THREADS) as pool:
        ahead: deque[Future[Loaded]] = deque()
        for picture in pictures:
            ahead.append(pool.submit(_load, picture))
            if len(ahead) > 4 * _THREADS:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def _in_bursts(results: Iterable[Loaded]) -> Iterator[Loaded]:
    """Decoding and scoring each use every core, so they are faster in turns than side by side."""
    burst, values = [], 0
    for result in results:
        burst.append(result)
        values += 0 if isinstance(result, Failure) else result[1].numel()
        if values >= _BURST_VALUES or len(burst) >= BATCH_IMAGES:
            yield from burst
            burst, values = [], 0
    yield from burst


def _load(picture: Picture) -> Loaded:
    try:
        return picture, picture.load()
    except PrincipalsError as error:
        return Failure(picture.path, str(error))


def batches(
    sources: Sequence[Source],
    reading: Reading,
    convert: Callable[[Tensor], Tensor],
    scale: float = 1.0,
    most: int = BATCH_IMAGES,
) -> Iterator[Batch | Failure]:
    """Read `sources` as floats in [0, 1]. `convert` acts on pictures before they form windows.

    A batch has at most `most` pictures and BATCH_VALUES values, each times `scale`.
    """
    for source in sources:
        try:
            needed = _with_history(source, reading)
        except PrincipalsError as error:
            yield Failure(source.name, str(error))
            continue
        window = _Window(reading, None if source.only is None else {*source.only})
        limit = 0 if isinstance(source, Stream) else scale  # a live feed must not wait for a batch
        for group in _groups(loaded(source, needed), reading, limit, most):
            if isinstance(group, Failure):
                yield group
                continue
            items = [
                Item(source, p.index, p.path, p.time, p.fps, (raw.shape[1], raw.shape[2]))
                for p, raw in group
            ]
            x = convert(to_unit(torch.stack([raw for _, raw in group])))
            yield from (
                window.batches(x, items) if len(reading.lags) > 1 else [Batch(x, items, False)]
            )


def readable(found: Iterable[Batch | Failure]) -> Iterator[Batch]:
    """The batches, raising at the first file that could not be read."""
    for batch in found:
        if isinstance(batch, Failure):
            raise PrincipalsError(str(batch))
        yield batch


def stills(
    sources: Sequence[Source], convert: Callable[[Tensor], Tensor], most: int | None = None
) -> Iterator[Tensor]:
    """Plain batches of every picture, or of `most` spread evenly. All must be readable."""
    sources = sources if most is None else take(sources, evenly(size(sources), most))
    found = readable(batches(sources, Reading(), convert))
    return track((batch.pixels for batch in found), "images", size(sources), len)


def _with_history(source: Source, reading: Reading) -> Sequence[int]:
    if source.only is None or len(reading.lags) == 1:
        return source.indices()
    back = math.ceil(max(reading.lags) * (source.rate() or 1))
    return sorted({at for index in source.only for at in range(max(0, index - back), index + 1)})


def _groups(
    results: Iterable[Loaded], reading: Reading, scale: float, most: int
) -> Iterator[list[tuple[Picture, Tensor]] | Failure]:
    """Gather neighbours of one shape and type. 8-bit pixels stay so, to be scaled all at once."""
    group: list[tuple[Picture, Tensor]] = []
    for result in results:
        if not isinstance(result, Failure) and result[1].dtype == torch.uint16:
            try:
                result = result[0], to_unit(result[1], reading.bit_depth)
            except PrincipalsError as error:
                result = Failure(result[0].path, str(error))
        if group and (isinstance(result, Failure) or not _alike(result[1], group[0][1])):
            yield group
            group = []
        if isinstance(result, Failure):
            yield result
            continue
        group.append(result)
        if len(group) >= scale * min(most, BATCH_VALUES / result[1].numel()):
            yield group
            group = []
    if group:
        yield group


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype


class _Window:
    """Stacks each frame on earlier ones. The first frame stands in for any before it."""

    def __init__(self, reading: Reading, wanted: set[int] | None) -> None:
        self.reading, self.wanted = reading, wanted
        self.past: deque[tuple[float, Tensor]] = deque()

    def batches(self, frames: Tensor, items: list[Item]) -> Iterator[Batch]:
        """The windows that end on the next frames of the clip."""
        windows = []
        for frame, item in zip(frames, items, strict=True):
            if self.past and frame.shape != self.past[0][1].shape:
                raise PrincipalsError(f"{item.path}: its size differs from the frame before it")
            now = item.time or 0.0
            self.past.append((now, frame))
            while len(self.past) > 1 and self.past[1][0] <= now - max(self.reading.lags):
                self.past.popleft()
            if self.wanted is None or item.position in self.wanted:
                windows.append((item, [self._nearest(now - lag) for lag in self.reading.lags]))
        for opening, group in groupby(windows, lambda window: self.reading.opens(window[0])):
            kept, parts = zip(*group, strict=True)
            pixels = torch.cat([frame for part in parts for frame in part])
            yield Batch(pixels.unflatten(0, (len(kept), -1)), list(kept), opening)

    def _nearest(self, time: float) -> Tensor:
        return min(self.past, key=lambda seen: round(abs(seen[0] - time), 6))[1]
