"""Choosing pictures from sources, without reading them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from principals.data.sources import Failure, Source, Stream
from principals.errors import PrincipalsError
from principals.thresholding import images_needed

MIN_IMAGES = 4
HELD_OUT_IMAGES = 2000  # at most, unless the false-alarm rate needs more
HELD_OUT_FRAMES = 30_000
MIN_CLIPS = 4  # with fewer, blocks are held out instead of whole clips
BLOCK_SECONDS, MARGIN_SECONDS = 10, 1


def take(sources: Sequence[Source], positions: Iterable[int]) -> list[Source]:
    """Keep the pictures at these positions, counted through all the sources."""
    chosen, start, kept = np.sort(np.fromiter(positions, np.intp)), 0, []
    for source in sources:
        indices = source.indices()
        first, last = np.searchsorted(chosen, (start, start + len(indices)))
        if last > first:
            own = (chosen[first:last] - start).tolist()
            kept.append(replace(source, only=[indices[at] for at in own]))
        start += len(indices)
    return kept


def size(sources: Sequence[Source]) -> int:
    """How many pictures are in use."""
    return sum(source.total() if source.only is None else len(source.only) for source in sources)


def countable(sources: Sequence[Source]) -> tuple[list[Source], list[Failure]]:
    """Set aside the videos that cannot be opened."""
    usable, failures = [], []
    for source in sources:
        try:
            source.total()
            usable.append(source)
        except PrincipalsError as error:
            if isinstance(source, Stream):
                raise
            failures.append(Failure(source.name, str(error)))
    if not usable:
        raise PrincipalsError(str(failures[0]))
    return usable, failures


def evenly(total: int, most: int) -> list[int]:
    """Up to `most` positions, spread over `total`."""
    most = min(most, total)
    return [(2 * at + 1) * total // (2 * most) for at in range(most)]


def thin(sources: Sequence[Source], each: int) -> list[Source]:
    """Up to `each` normal pictures and as many anomalous ones, spread evenly."""
    anomalous = labels(sources)
    sides = np.flatnonzero(~anomalous), np.flatnonzero(anomalous)
    return take(sources, (int(side[at]) for side in sides for at in evenly(len(side), each)))


def normal(sources: Sequence[Source]) -> list[Source]:
    """The pictures that are not labelled anomalous."""
    return take(sources, np.flatnonzero(~labels(sources)))


def labels(sources: Sequence[Source]) -> NDArray[np.bool_]:
    """Whether each picture in use is anomalous."""
    return np.array([source.label(at) for source in sources for at in source.indices()], bool)


def to_hold_out(total: int, rate: float) -> int:
    """How many of `total` images to keep back for the threshold."""
    needed = images_needed(rate)
    held = min(total // 4, max(2 * needed, min(total // 10, HELD_OUT_IMAGES)))
    return needed if held < needed <= total // 3 else max(1, held)


def sample_images(
    sources: Sequence[Source], rate: float, room: int, rng: np.random.Generator
) -> tuple[list[Source], list[Source]]:
    """At most `room` random images to hold in memory and, of any others, some for the threshold."""
    total = size(sources)
    order = rng.permutation(total)
    return take(sources, order[:room]), take(sources, order[room:][: to_hold_out(total, rate)])


def hold_out_footage(
    clips: Sequence[Source], room: int, stride: int, rng: np.random.Generator
) -> tuple[list[Source], list[Source]]:
    """Hold out a fifth of the clips or, where there are few, of their blocks.

    Training takes every `stride`-th frame of whole blocks, up to `room` frames, and no frame that
    is within a second of a held-out one.
    """
    blocks, start = [], 0  # (clip, positions)
    fps, total = clips[0].rate() or 1, size(clips)
    length = max(2, min(round(BLOCK_SECONDS * fps), total // 5, room * stride // 4))
    for at, clip in enumerate(clips):
        frames = size([clip])
        pieces = np.array_split(np.arange(start, start + frames), max(1, frames // length))
        blocks += [(at, piece) for piece in pieces]
        start += frames
    by_clip = len(clips) >= MIN_CLIPS
    units = len(clips) if by_clip else len(blocks)
    chosen = set(rng.permutation(units)[: max(1, round(units / 5))].tolist())
    is_held = [(clip if by_clip else at) in chosen for at, (clip, _) in enumerate(blocks)]
    margin = min(math.ceil(MARGIN_SECONDS * fps), length // 3)
    train, held = list[int](), list[int]()
    for at in rng.permutation(len(blocks)).tolist():
        own, piece = blocks[at]
        if is_held[at]:
            held += piece.tolist() if len(held) < HELD_OUT_FRAMES else []
            continue
        before, after = (
            margin * (0 <= other < len(blocks) and is_held[other] and blocks[other][0] == own)
            for other in (at - 1, at + 1)
        )
        piece = piece[before : len(piece) - after]
        train += piece[piece % stride == 0][: room - len(train)].tolist()
    if len(train) < MIN_IMAGES:
        raise PrincipalsError(f"{total} frames are too few to fit on")
    return take(clips, train), take(clips, held)
