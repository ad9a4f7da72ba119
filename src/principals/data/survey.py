"""A first look at training data, to choose the kind, working size, channels and bit depth."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.data.pixels import depth_used, is_grey, to_unit
from principals.data.reader import loaded
from principals.data.sources import Failure, ImageFiles, Source, VideoFile
from principals.data.splits import evenly, size, take
from principals.errors import PrincipalsError

_LOOKS = 48
_SMALL_SIDE = 40  # pixels: too few for a defect to be local
_VARIED = 0.14  # spread of 8x8 thumbnails; photographs pass it, parts on a line do not
_SMOOTH = 0.4  # neighbouring frames differ by less than this share of what distant ones do


@dataclass(frozen=True)
class Survey:
    """What a few dozen pictures show."""

    size: tuple[int, int]
    channels: int
    deep: bool  # whether any is 16-bit
    spread: float

    @property
    def still_kind(self) -> str:
        """`whole` for small or very varied images, `local` for parts and textures."""
        small = math.prod(self.size) <= _SMALL_SIDE**2
        return "whole" if small or self.spread > _VARIED else "local"


def survey(sources: Sequence[Source]) -> Survey:
    """Look at pictures spread through the sources; in a video file, only near its start."""
    sizes, thumbnails, grey, deep, failure = [], [], True, False, None
    for source in take(sources, evenly(size(sources), _LOOKS)):
        for result in loaded(source, [0] if isinstance(source, VideoFile) else source.indices()):
            if isinstance(result, Failure):
                failure = result
                continue
            pixels = result[1]
            sizes.append((pixels.shape[1], pixels.shape[2]))
            thumbnails.append(_thumbnail(pixels, 8))
            grey, deep = grey and is_grey(pixels), deep or pixels.dtype == torch.uint16
    if not sizes:
        raise PrincipalsError(f"no image could be read; for one, {failure}")
    spread = torch.stack(thumbnails).var(0, correction=0).mean().sqrt()
    typical = sorted(sizes, key=math.prod)[len(sizes) // 2]
    return Survey(typical, 1 if grey else 3, deep, float(spread))


def bit_depth(sources: Sequence[Source]) -> int:
    """The smallest camera range that holds every 16-bit picture."""
    results = (result for source in sources for result in loaded(source, source.indices()))
    return max((depth_used(r[1]) for r in results if not isinstance(r, Failure)), default=8)


def looks_like_frames(sources: Sequence[Source]) -> bool:
    """Whether these are numbered files in which each picture follows on from the one before."""
    files = [source for source in sources if isinstance(source, ImageFiles)]
    if len(files) < len(sources):
        return False
    longest = max(files, key=ImageFiles.total)
    paths, ratios = longest.paths, []
    if len(paths) < 20 or len({re.sub(r"\d+", "#", path.stem) for path in paths}) > 1:
        return False
    for at in evenly(len(paths) - 8, 12):
        results = list(loaded(longest, (at, at + 1, at + 8)))
        views = [_thumbnail(r[1], 32) for r in results if not isinstance(r, Failure)]
        if len(views) == 3:
            near, far = (float((view - views[0]).norm()) for view in views[1:])
            ratios.append(near / far if far else 1.0)
    return bool(ratios) and sorted(ratios)[3 * len(ratios) // 4] < _SMOOTH


def working_size(native: tuple[int, int], side: int, multiple: int) -> tuple[int, int]:
    """About `side` squared pixels, with the aspect ratio of `native`."""
    scale = side / math.sqrt(math.prod(native))
    short = max(8, multiple * round(min(native) * scale / multiple))
    long = max(short, multiple * round(min(max(native) * scale, side**2 / 8) / multiple))
    return (short, long) if native[0] <= native[1] else (long, short)


def _thumbnail(pixels: Tensor, side: int) -> Tensor:
    unit = to_unit(pixels, depth_used(pixels))
    return F.adaptive_avg_pool2d(unit, side).mean(0)
