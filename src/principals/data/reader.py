"""Sources to batches, in order and in bounded memory."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from principals.data.input_spec import InputSpec
from principals.data.pixels import fingerprints, to_unit
from principals.data.sources import Failure, ImageFiles, Picture, Source, Stream
from principals.data.splits import evenly, size, take
from principals.data.windows import stack_windows
from principals.errors import PrincipalsError
from principals.support.progress import track
from principals.support.runtime import reuse_freed_memory

BATCH_IMAGES = 256
BATCH_VALUES = 1 << 21  # a batch of this many floats stays within a processor's cache
_BURST_VALUES = 1 << 24
_THREADS = min(8, os.cpu_count() or 1)

Loaded = tuple[Picture, Tensor] | Failure


class Item(NamedTuple):
    """Where one row of a batch came from."""

    source: Source
    position: int  # within the source
    path: str
    time: float | None
    fps: float | None
    size: tuple[int, int]  # as stored
    mark: int | None = None  # a hash of the stored pixels, if it was asked for
    mismatch: str | None = None  # why it is not the sort of picture that the model learned from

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
    warmup: bool  # see InputSpec.in_warmup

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
    input_spec: InputSpec,
    convert: Callable[[Tensor], Tensor],
    scale: float = 1.0,
    most: int = BATCH_IMAGES,
    marks: bool = False,
) -> Iterator[Batch | Failure]:
    """Read `sources` as floats in [0, 1]. `convert` acts on pictures before they form windows.

    A batch has at most `most` pictures and BATCH_VALUES values, each times `scale`.
    With `marks`, each item has one.
    """
    reuse_freed_memory()
    for source in sources:
        try:
            needed = _with_history(source, input_spec)
        except PrincipalsError as error:
            yield Failure(source.name, str(error))
            continue
        history = _History(input_spec, None if source.only is None else {*source.only})
        limit = 0 if isinstance(source, Stream) else scale  # a live feed must not wait for a batch
        for group in _groups(loaded(source, needed), input_spec, limit, most):
            if isinstance(group, Failure):
                yield group
                continue
            items = [
                Item(source, p.index, p.path, p.time, p.fps, (raw.shape[1], raw.shape[2]))
                for p, raw in group
            ]
            x = to_unit(torch.stack([raw for _, raw in group]))
            if marks:  # one channel, so that grey pixels get the same mark when stored as RGB
                found = fingerprints(x[:, x.shape[1] // 2])
                items = [item._replace(mark=mark) for item, mark in zip(items, found, strict=True)]
            x = convert(x)
            yield from (
                history.batches(x, items) if len(input_spec.lags) > 1 else [Batch(x, items, False)]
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
    found = readable(batches(sources, InputSpec(), convert))
    return track((batch.pixels for batch in found), "images", size(sources), len)


def _with_history(source: Source, input_spec: InputSpec) -> Sequence[int]:
    if source.only is None or len(input_spec.lags) == 1:
        return source.indices()
    back = math.ceil(max(input_spec.lags) * (source.rate() or 1))
    return sorted({at for index in source.only for at in range(max(0, index - back), index + 1)})


def _groups(
    results: Iterable[Loaded], input_spec: InputSpec, scale: float, most: int
) -> Iterator[list[tuple[Picture, Tensor]] | Failure]:
    """Gather neighbours of one shape and type. 8-bit pixels stay so, to be scaled all at once."""
    group: list[tuple[Picture, Tensor]] = []
    for result in results:
        if not isinstance(result, Failure) and result[1].dtype == torch.uint16:
            try:
                result = result[0], to_unit(result[1], input_spec.bit_depth)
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


class _History:
    """The last frames of a clip, as far back as its next windows can reach."""

    def __init__(self, input_spec: InputSpec, wanted: set[int] | None) -> None:
        self.input_spec, self.wanted = input_spec, wanted
        self.lags = torch.tensor(input_spec.lags, dtype=torch.float64)
        self.frames: Tensor | None = None
        self.times = torch.zeros(0, dtype=torch.float64)

    def batches(self, frames: Tensor, items: list[Item]) -> Iterator[Batch]:
        """The windows that end on the next frames of the clip."""
        if self.frames is not None:
            if frames.shape[1:] != self.frames.shape[1:]:
                raise PrincipalsError(f"{items[0].path}: its size differs from the frame before it")
            frames = torch.cat([self.frames, frames])
        times = torch.cat([self.times, self.times.new_tensor([i.time or 0.0 for i in items])])
        rows = [
            (row, item)
            for row, item in enumerate(items, len(self.times))
            if self.wanted is None or item.position in self.wanted
        ]
        first = max(0, int((times <= times[-1] - self.lags.max()).sum()) - 1)
        self.frames, self.times = frames[first:], times[first:]
        for warmup, group in groupby(rows, lambda row: self.input_spec.in_warmup(row[1].time)):
            ends, kept = zip(*group, strict=True)
            windows = stack_windows(frames, times, torch.tensor(ends), self.lags)
            yield Batch(windows, list(kept), warmup)
