"""Sources to batches, in order and in bounded memory."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import batched, groupby, repeat
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from principals.data.input_spec import InputSpec
from principals.data.pixels import Levels, fingerprints, plain_stack, scaled
from principals.data.sources import Failure, ImageFiles, InMemory, Picture, Source, Stream
from principals.data.splits import evenly, size, take
from principals.data.windows import stack_windows
from principals.errors import PrincipalsError
from principals.support.pictures import to_image
from principals.support.progress import track
from principals.support.runtime import reuse_freed_memory

BATCH_IMAGES = 256
BATCH_VALUES = 1 << 21  # a batch of this many floats stays within a processor's cache
LARGE_PIXELS = 1 << 22  # a larger picture is shrunk one plane at a time, if the caller can do so
SHOWN_SIDE = 2048  # a larger picture is shrunk for people to look at
_AHEAD_BYTES = 1 << 27  # of decoded files, however many threads there are; or one larger file
_BURST_BYTES = 1 << 24  # enough, once every thread has a file: more would leave the cache
_AHEAD_FILES = 64  # each is open until it is decoded
_THREADS = min(8, os.process_cpu_count() or 1)

Loaded = tuple[Picture, Tensor] | Failure
Convert = Callable[[Tensor], Tensor]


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
    picture: Image.Image | None = None  # for people to look at, if it was asked for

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
    """About how many pictures there are, or None if that cannot be told without reading them."""
    try:
        return sum(source.estimate() for source in sources)
    except PrincipalsError:
        return None


def length(batch: Batch | Failure) -> int:
    """How many pictures a batch accounts for."""
    return 1 if isinstance(batch, Failure) else len(batch.items)


def loaded(source: Source, indices: Iterable[int]) -> Iterator[Loaded]:
    """Decode pictures in order, several files at a time. A damaged video ends in a failure."""
    try:
        pictures = source.pictures(indices)
        if isinstance(source, ImageFiles):
            yield from _load_in_bursts(pictures)
        else:
            yield from map(_load, pictures)
    except PrincipalsError as error:
        yield Failure(source.name, str(error))


def _load_in_bursts(pictures: Iterable[Picture | Failure]) -> Iterator[Loaded]:
    """Decoding and scoring each use every core, so they are faster in turns than side by side."""
    with ThreadPoolExecutor(_THREADS) as pool:
        burst, held = deque[Future[Loaded]](), 0
        for picture in pictures:
            weight = 0 if isinstance(picture, Failure) else picture.weight
            enough = held >= _BURST_BYTES and len(burst) >= _THREADS
            if enough or held + weight > _AHEAD_BYTES or len(burst) == _AHEAD_FILES:
                yield from _finished(burst)
                held = 0
            if weight > _AHEAD_BYTES:  # not in the pool, where each thread keeps what it frees
                yield _load(picture)
            else:
                burst.append(pool.submit(_load, picture))
                held += weight
        yield from _finished(burst)


def _finished(burst: deque[Future[Loaded]]) -> Iterator[Loaded]:
    wait(burst)
    while burst:
        yield burst.popleft().result()


def _load(picture: Picture | Failure) -> Loaded:
    if isinstance(picture, Failure):
        return picture
    try:
        pixels, white = picture.load()
    except PrincipalsError as error:
        return Failure(picture.path, str(error))
    return replace(picture, white=white) if white else picture, pixels


def batches(
    sources: Sequence[Source],
    input_spec: InputSpec,
    convert: Convert,
    scale: float = 1.0,
    most: int = BATCH_IMAGES,
    marks: bool = False,
    shrink: Convert | None = None,
    pictures: bool = False,
) -> Iterator[Batch | Failure]:
    """Read `sources` as floats in [0, 1]. `convert` acts on pictures before they form windows.

    A batch has at most `most` pictures and BATCH_VALUES values, each times `scale`.
    With `marks` or `pictures`, each item has one. `shrink` resizes each (B, 1, H, W) plane of a
    picture with over LARGE_PIXELS before `convert` gets it, which takes a third of the memory.
    """
    reuse_freed_memory()
    for source in sources:
        try:
            input_spec.check_fast_enough(source.rate())
            needed = _with_history(source, input_spec)
        except PrincipalsError as error:
            yield Failure(source.name, str(error))
            continue
        history = _History(input_spec, None if source.only is None else {*source.only})
        limit = 0 if isinstance(source, Stream) else scale  # a live feed must not wait for a batch
        for group in _read(source, needed, input_spec, limit, most):
            if isinstance(group, Failure):
                yield group
                continue
            items = _items(source, group, input_spec, marks)
            if pictures:
                items = [i._replace(picture=p) for i, p in zip(items, _shown(group), strict=True)]
            x = convert(_floats(group, shrink))
            del group  # before the next is decoded
            yield from (
                history.batches(x, items) if len(input_spec.lags) > 1 else [Batch(x, items, False)]
            )
            del x


class _Group(NamedTuple):
    """Neighbouring pictures that are stored alike."""

    pictures: list[Picture]
    stored: Tensor  # (B, C, H, W)
    levels: Levels


def _items(source: Source, group: _Group, input_spec: InputSpec, marks: bool) -> list[Item]:
    pictures, stored, levels = group
    _, channels, height, width = stored.shape
    # One channel, so that grey pixels get the same mark when stored as RGB.
    found = fingerprints(scaled(stored[:, channels // 2], levels)) if marks else repeat(None)
    return [
        Item(source, p.index, p.path, p.time, p.fps, (height, width), mark, cause)
        for p, mark, cause in zip(
            pictures, found, input_spec.mismatches(stored, levels), strict=False
        )
    ]


def _floats(group: _Group, shrink: Convert | None) -> Tensor:
    if shrink is None or math.prod(group.stored.shape[2:]) <= LARGE_PIXELS:
        return scaled(group.stored, group.levels)
    return torch.cat([shrink(scaled(plane, group.levels)) for plane in group.stored.split(1, 1)], 1)


def _shown(group: _Group) -> list[Image.Image]:
    by = math.ceil(max(group.stored.shape[2:]) / SHOWN_SIDE)
    planes = (scaled(plane, group.levels) for plane in group.stored.split(1, 1))
    return [*map(to_image, torch.cat([F.avg_pool2d(p, by, ceil_mode=True) for p in planes], 1))]


def readable(found: Iterable[Batch | Failure]) -> Iterator[Batch]:
    """The batches, raising at the first file that could not be read."""
    for batch in found:
        if isinstance(batch, Failure):
            raise PrincipalsError(str(batch))
        yield batch


def stills(
    sources: Sequence[Source], convert: Convert, most: int | None = None
) -> Iterator[Tensor]:
    """Plain batches of every picture, or of `most` spread evenly. All must be readable."""
    sources = sources if most is None else take(sources, evenly(size(sources), most))
    found = readable(batches(sources, InputSpec(), convert))
    return track((batch.pixels for batch in found), "images", size(sources), len)


def _with_history(source: Source, input_spec: InputSpec) -> Sequence[int]:
    if source.only is None:
        return source.every_index()
    if len(input_spec.lags) == 1:
        return source.only
    back = math.ceil(max(input_spec.lags) * (source.rate() or 1))
    return sorted({at for index in source.only for at in range(max(0, index - back), index + 1)})


def _room(values: int, scale: float, most: int) -> float:
    """How many pictures, of so many values each, fill a batch."""
    return scale * min(most, BATCH_VALUES / values)


def _read(
    source: Source, indices: Sequence[int], input_spec: InputSpec, scale: float, most: int
) -> Iterator[_Group | Failure]:
    """A stack in memory is read by the slice, since small pictures take longer to check singly."""

    def singly(part: Sequence[int]) -> Iterator[_Group | Failure]:
        return _groups(loaded(source, part), input_spec, scale, most)

    if not isinstance(source, InMemory) or (stack := source.stack()) is None:
        yield from singly(indices)
        return
    room = math.ceil(_room(math.prod(stack.shape[1:]), scale, most))
    for part in batched(indices, room, strict=False):
        (first,) = singly(part[:1])  # which checks the shape and the type for them all
        if len(part) == 1:
            yield first
        elif isinstance(first, Failure) or (stored := plain_stack(stack[[*part]])) is None:
            yield from singly(part)
        else:
            yield _Group([*source.pictures(part)], stored, first.levels)


def _groups(
    results: Iterable[Loaded], input_spec: InputSpec, scale: float, most: int
) -> Iterator[_Group | Failure]:
    """Gather neighbours of one shape, type and range, to be scaled all at once."""
    pictures, stored, kind = list[Picture](), list[Tensor](), None
    levels: Levels = (0, 1)

    def gathered() -> _Group:
        group = _Group(pictures.copy(), _stacked(stored), levels)
        pictures.clear()
        stored.clear()
        return group

    for result in results:
        own = result if isinstance(result, Failure) else _levels(*result, input_spec)
        if isinstance(own, Failure):
            if stored:
                yield gathered()
            yield own
            continue
        assert not isinstance(result, Failure)
        if kind != (stored_as := (result[1].shape, result[1].dtype, own)) and stored:
            yield gathered()
        kind, levels = stored_as, own
        pictures.append(result[0])
        stored.append(result[1])
        del result  # so that a large picture is freed before the next is decoded
        if len(stored) >= _room(stored[0].numel(), scale, most):
            yield gathered()
    if stored:
        yield gathered()


def _stacked(pictures: list[Tensor]) -> Tensor:
    if len(pictures) == 1:  # it may be too large to copy
        return pictures[0][None]
    # NumPy keeps interleaved colours as they lie, which is the quickest way to copy them.
    return torch.from_numpy(np.stack([picture.numpy() for picture in pictures]))


def _levels(picture: Picture, pixels: Tensor, input_spec: InputSpec) -> Levels | Failure:
    try:
        if input_spec.appearance:
            input_spec.appearance.check_not_flattened((pixels.shape[1], pixels.shape[2]))
        return input_spec.levels_of(pixels, picture.white)
    except PrincipalsError as error:
        return Failure(picture.path, str(error))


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
