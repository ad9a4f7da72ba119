"""A first look at training data, to choose the kind and working size, and how to read files."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.data import levels
from principals.data.appearance import Appearance, Size, chroma
from principals.data.input_spec import InputSpec
from principals.data.pixels import BIT_DEPTHS, Levels, extremes, in_unit_range, is_grey, thinned
from principals.data.reader import Loaded, loaded
from principals.data.sources import Failure, ImageFiles, Source, VideoFile
from principals.data.splits import evenly, take
from principals.data.splits import size as count_pictures
from principals.errors import PrincipalsError

_LOOKS, _CLOSER_LOOKS = 48, 128
_EARLY_FRAMES = 900  # a video is decoded from its start, so a later look costs more
_MOSTLY = 0.9  # with a smaller share of deep pictures, they must agree with the 8-bit ones
_SMALL_SIDE = 40  # pixels: too few for a defect to be local
_VARIED = 0.14  # spread of 8x8 thumbnails; photographs pass it, parts on a line do not
_SMOOTH = 0.4  # neighbouring frames differ by less than this share of what distant ones do
_CUT = 0.7  # and no one step makes up this share, as the step from one burst to the next does
_RUN, _RUNS = 8, 12  # steps from a frame to a distant one, and how many such runs are tried


@dataclass(frozen=True)
class Survey:
    """What a few dozen pictures show."""

    size: tuple[int, int]
    channels: int
    deep: bool  # whether any has more than 8 bits, and is not floats in [0, 1]
    spread: float

    @property
    def still_kind(self) -> str:
        """`whole` for small or very varied images, `local` for parts and textures."""
        small = math.prod(self.size) <= _SMALL_SIDE**2
        return "whole" if small or self.spread > _VARIED else "local"


class _Look(NamedTuple):
    """One picture, in its own units."""

    size: Size
    grey: bool
    floats: bool
    fixed: Levels | None  # for 8 bits and floats in [0, 1], whose white needs no learning
    extremes: Levels  # without stuck pixels; not measured for 8 bits
    thumbnail: Tensor
    chroma: float


def survey(sources: Sequence[Source]) -> Survey:
    """Look at pictures spread through the sources; in an 8-bit video, through its early part."""
    looks = _look(sources, _LOOKS, (8, 8))
    learned = _levels(looks)
    thumbnails = torch.stack([look.thumbnail / _span(look, learned) for look in looks])
    if learned and not levels.is_full_scale(learned):  # a sensor's drift is not variety
        thumbnails -= thumbnails.mean((1, 2), keepdim=True)
    spread = thumbnails.var(0, correction=0).mean().sqrt()
    typical = sorted((look.size for look in looks), key=math.prod)[len(looks) // 2]
    channels = 1 if all(look.grey for look in looks) else 3
    return Survey(typical, channels, learned is not None, float(spread))


def learn_input(
    base: InputSpec,
    sources: Sequence[Source],
    channels: int,
    size: Size,
    eps: float,
    bit_depth: int | None,
) -> InputSpec:
    """Add to `base` the range of the training pictures' values, and what sort of picture they are.

    `channels` and `size` are the model's. A `bit_depth` sets the range instead.
    """
    base = replace(base, bit_depth=bit_depth or 8)
    looks = _look(sources, _CLOSER_LOOKS, size)
    learned = _levels(looks)
    if bit_depth and (learned or bit_depth > 8):
        learned = _given_levels(looks, bit_depth)
    elif learned:
        depth = next((bits for bits in BIT_DEPTHS[1:] if learned[1] < 1 << bits), 16)
        base = replace(base, bit_depth=depth)
    chromas = [look.chroma / _span(look, learned) for look in looks]
    return replace(
        base,
        levels=learned,
        measured_floats=any(look.floats and not look.fixed for look in looks),
        appearance=Appearance.learn([look.size for look in looks], chromas, channels, size, eps),
    )


def _look(sources: Sequence[Source], most: int, size: Size) -> list[_Look]:
    looks, failure = [], None
    for source in take(sources, evenly(count_pictures(sources), most)):
        for result in loaded(source, _affordable(source)):
            if isinstance(result, Failure):
                failure = result
            else:
                looks.append(_measured(result[1], size))
    if not looks:
        raise PrincipalsError(f"no image could be read; for one, {failure}")
    if any(look.floats and not look.fixed for look in looks):
        return [look._replace(fixed=None) if look.floats else look for look in looks]
    return looks


def _affordable(source: Source) -> Sequence[int]:
    """A deep video is read to its end, since its range may drift."""
    indices = source.indices()
    if isinstance(source, VideoFile) and not source.probe().deep and indices[-1] >= _EARLY_FRAMES:
        return evenly(_EARLY_FRAMES, len(indices))
    return indices


def _measured(pixels: Tensor, size: Size) -> _Look:
    floats = pixels.is_floating_point()
    fixed: Levels | None = (0, 255)
    whole = robust = (0.0, 255.0)
    if pixels.dtype != torch.uint8:
        whole, robust = extremes(pixels), levels.robust_extremes(pixels)
        fixed = (0, 1) if floats and in_unit_range(*whole) else None
    span = whole[1] - whole[0]
    colour = span * float(chroma(pixels[None], whole, size)) if span else 0.0
    shape = (pixels.shape[1], pixels.shape[2])
    return _Look(shape, is_grey(pixels), floats, fixed, robust, _thumbnail(pixels, 8), colour)


def _span(look: _Look, learned: Levels | None) -> float:
    black, white = look.fixed or learned or (0, 1)
    return white - black


def _levels(looks: list[_Look]) -> Levels | None:
    deep = [look.extremes for look in looks if not look.fixed]
    if not deep:
        return None
    low, high = levels.usual_extremes(deep)
    if len(deep) < _MOSTLY * len(looks) and low >= 0 and (white := levels.full_scale(high)):
        return 0.0, float(white)
    return levels.with_headroom(low, high)


def _given_levels(looks: list[_Look], bit_depth: int) -> Levels:
    white = (1 << bit_depth) - 1
    if deep := [look.extremes for look in looks if not look.fixed]:
        low, high = levels.usual_extremes(deep)
        if low < 0 or high > white:
            raise PrincipalsError(
                f"the pictures' values run from {low:g} to {high:g}, which {bit_depth} bits "
                "cannot hold; leave out --bit-depth, and the range is taken from them"
            )
    return 0.0, float(white)


def looks_like_frames(sources: Sequence[Source]) -> bool:
    """Whether these are numbered files in which each picture follows on from the one before."""
    files = [source for source in sources if isinstance(source, ImageFiles)]
    if len(files) < len(sources):
        return False
    longest = max(files, key=ImageFiles.total)
    paths = longest.paths
    if len(paths) < 20 or len({re.sub(r"\d+", "#", path.stem) for path in paths}) > 1:
        return False
    runs = (loaded(longest, range(at, at + _RUN + 1)) for at in evenly(len(paths) - _RUN, _RUNS))
    broken = (run for run in runs if not _is_gradual(run))
    return next(islice(broken, _RUNS // 4 - 1, None), None) is None  # fewer than a quarter


def _is_gradual(run: Iterator[Loaded]) -> bool:
    """Whether a run of pictures changes a little at each step."""
    views = [_thumbnail(result[1], 32) for result in run if not isinstance(result, Failure)]
    if len(views) < 3:
        return False
    steps = torch.stack(views).diff(dim=0).flatten(1).norm(dim=1)
    far = (views[-1] - views[0]).norm()
    return bool(steps[0] < _SMOOTH * far and steps.max() < _CUT * far)


def working_size(native: tuple[int, int], side: int, multiple: int) -> tuple[int, int]:
    """About `side` squared pixels, with the aspect ratio of `native`."""
    scale = side / math.sqrt(math.prod(native))
    short = max(8, multiple * round(min(native) * scale / multiple))
    long = max(short, multiple * round(min(max(native) * scale, side**2 / 8) / multiple))
    return (short, long) if native[0] <= native[1] else (long, short)


def _thumbnail(pixels: Tensor, side: int) -> Tensor:
    return F.adaptive_avg_pool2d(thinned(pixels, (512, 512)).float(), side).mean(0)
