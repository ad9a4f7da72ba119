"""A second opinion from plain statistics, for what the network never saw spoiled.

A network trained on spoiled copies can pass a black, flat or foreign frame. The guard flags any
picture whose brightness, sharpness, layout or motion is well outside the training range.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from principals.nn import Frontend
from principals.nn.interval import Interval, rounding

PROTOTYPES = 32
_CELLS = 8  # a thumbnail has about this many along each side
_EDGE = 0.05  # a step between pixels that is larger counts no more towards graininess
_TINY = 1e-12  # keeps the gradient of a square root finite


def _rms(x: Tensor) -> Tensor:
    """Over the last three axes."""
    rows = x.flatten(-3)
    return (torch.linalg.vector_norm(rows, dim=-1).square() / rows.shape[-1] + _TINY).sqrt()


def _grain(steps: Tensor) -> Tensor:
    """Noise raises this, where the RMS step, which edges dominate, hardly moves."""
    return steps.clamp(max=_EDGE).mean((1, 2, 3)) / _EDGE


def _gap(a: Interval, b: Interval) -> Interval:
    """The range of |a - b|."""
    above, below = a.low - b.high, b.low - a.high
    return Interval(torch.maximum(above, below).relu_(), torch.minimum(above, below).neg_())


class Guard(nn.Module):
    """Scores by the worst of several statistics, each through a steep line on either side.

    The statistics are: each channel's mean; the RMS step between neighbouring pixels, across and
    down; with `grain`, the mean capped step; the distance of a thumbnail to the nearest of a few
    from training; and, in video, the RMS change over the window.
    """

    prototypes: Tensor
    slopes: Tensor  # (2, statistics): for being too low, and too high
    offsets: Tensor

    def __init__(self, frontend: Frontend, grain: bool) -> None:
        super().__init__()
        channels, size = frontend.channels, frontend.size
        self.channels, self.moves, self.grain = channels, frontend.frames > 1, grain
        self.layout = channels + 2 + grain  # where the distance is among the statistics
        self.cell = tuple(max(1, side // _CELLS) for side in size)
        self.terms = channels * math.prod(size)
        cells = (side // cell for side, cell in zip(size, self.cell, strict=True))
        self.register_buffer("prototypes", torch.zeros(PROTOTYPES, channels, *cells))
        self.register_buffer("slopes", torch.zeros(2, self.layout + 1 + self.moves))
        self.register_buffer("offsets", torch.full((2, self.layout + 1 + self.moves), -1e4))

    def statistics(self, x: Tensor) -> Tensor:
        """(B, statistics), none of them negative."""
        now = x[:, -self.channels :].contiguous()
        thumbnail = self._thumbnail(now)
        found = [
            *thumbnail.mean((2, 3)).unbind(1),
            _rms(now[..., 1:] - now[..., :-1]),
            _rms(now[..., 1:, :] - now[..., :-1, :]),
            *([_grain((now[..., 1:] - now[..., :-1]).abs())] if self.grain else []),
            _rms(thumbnail[:, None] - self.prototypes).amin(1),
        ]
        if self.moves:
            found.append(_rms(now - x[:, : self.channels]))
        return torch.stack(found, 1)

    def statistic_bounds(self, x: Interval) -> Interval:
        """Where `statistics` can lie."""
        now = Interval(*(end[:, -self.channels :].contiguous() for end in x))
        # Pixels lie in [0, 1], so an absolute margin covers the rounding of their means.
        margin = rounding(math.prod(self.cell))
        thumbnail = Interval(self._thumbnail(now.low) - margin, self._thumbnail(now.high) + margin)
        prototypes = Interval(self.prototypes, self.prototypes)
        apart = _gap(thumbnail.part(np.s_[:, None]), prototypes)
        across = _gap(now.part(np.s_[..., 1:]), now.part(np.s_[..., :-1]))
        found: list[Iterable[Tensor]] = [
            *zip(*(end.mean((2, 3)).unbind(1) for end in thumbnail), strict=True),
            map(_rms, across),
            map(_rms, _gap(now.part(np.s_[..., 1:, :]), now.part(np.s_[..., :-1, :]))),
            *([map(_grain, across)] if self.grain else []),
            (_rms(end).amin(1) for end in apart),
        ]
        if self.moves:
            found.append(map(_rms, _gap(now, x.part(np.s_[:, : self.channels]))))
        ends = (torch.stack(end, 1) for end in zip(*found, strict=True))
        return Interval(*ends).widened(self.terms)

    def forward(self, x: Tensor, warmup: bool = False) -> Tensor:
        statistics = self.statistics(x)
        return self._worst(statistics, statistics, warmup)

    def bounds(self, x: Interval, warmup: bool = False) -> Interval:
        """Where the output of `forward` can lie."""
        low, high = self.statistic_bounds(x)
        return Interval(self._worst(high, low, warmup), self._worst(low, high, warmup))

    def _thumbnail(self, x: Tensor) -> Tensor:
        """Block means. With so few channels, this is several times faster than average pooling."""
        (rows, columns), (tall, wide) = self.prototypes.shape[2:], self.cell
        bands = x[:, :, : rows * tall, : columns * wide].unflatten(2, (rows, tall)).mean(3)
        return bands.unflatten(3, (columns, wide)).mean(4)

    def _worst(self, falling: Tensor, rising: Tensor, warmup: bool) -> Tensor:
        too_low = self.offsets[0] - self.slopes[0].abs() * falling
        too_high = self.offsets[1] + self.slopes[1].abs() * rising
        lines = torch.maximum(too_low, too_high)
        # A clip's first frame stands in for missing history, so its opening would look frozen.
        return (lines[:, :-1] if warmup and self.moves else lines).amax(1)

    def choose_prototypes(self, images: Tensor) -> None:
        """Keep thumbnails of some training images."""
        chosen = images[torch.arange(PROTOTYPES) % len(images)]
        self.prototypes.copy_(self._thumbnail(chosen))

    def admit(self, x: Interval, level: float) -> None:
        """Move each line outwards until it is no higher than `level` anywhere in these boxes."""
        low, high = self.statistic_bounds(x)
        reach = self.slopes.abs() * torch.stack([low.amin(0), -high.amax(0)])
        self.offsets.copy_(self.offsets.minimum(level + reach))

    def set_range(self, seen: Interval, scores: Interval, independent: int) -> None:
        """Place the lines from the bounds of training pictures' statistics and network scores.

        Each line is below every such score at the edge of the training range, and passes the
        highest of them a margin beyond it. Fewer `independent` pictures get a wider margin.
        """
        low, high = _extremes(seen.low)[0], _extremes(seen.high)[1]
        low[self.layout + 1 :] = seen.low[:, self.layout + 1 :].amin(0)  # a quiet spell is normal
        spread = torch.maximum(*(most - least for least, most in map(_extremes, seen)))
        margin = spread * max(0.25, 3 / math.sqrt(independent))
        above, below = margin + 0.03 + 0.05 * high, torch.minimum(margin + 0.1 * low, low / 2)
        floor, level = scores.low.min() - 1, _extremes(scores.high[:, None])[1] + 1
        slopes = (level - floor) / torch.stack([below.clamp(min=1e-4), above])
        slopes[0] *= low > 1e-3  # nothing can fall well below a range that reaches zero
        slopes[0, self.layout] = 0  # being near a prototype is normal
        slopes[1, self.layout + 1 :] = 0  # much motion is for the network to judge
        self.slopes.copy_(slopes)
        self.offsets.copy_(floor + slopes * torch.stack([low, -high]))


def _extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's range, without the gross outliers that a "good" folder may hold."""
    ordered = values.sort(0).values
    lower, upper = ordered[len(values) // 10], ordered[-1 - len(values) // 10]
    reach = 2 * (upper - lower)
    usual = (values >= lower - reach) & (values <= upper + reach)
    return torch.where(usual, values, upper).amin(0), torch.where(usual, values, lower).amax(0)
