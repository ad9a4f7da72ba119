"""Interval bound propagation (Gowal et al., 2018) that also covers float32 rounding.

A sum of n products, rounded in any order, is within about n * 2^-24 * sum(|w| |x|) of its true
value. Each layer widens its interval by twice that: once for the scorer's own arithmetic, and
once for the arithmetic of the bound. Steps that are increasing and act on one value at a time need
no margin, because rounding is increasing too.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.support.arithmetic import UNIT_ROUNDOFF, Arithmetic, sound_arithmetic

_UNDERFLOW = 1e-30  # covers sums of values too small for float32 to hold to full precision
_POSITION_PACE = 0.3  # of the learning rate, since each place sees few patches in a step


class Interval(NamedTuple):
    """Each value lies between its ends."""

    low: Tensor
    high: Tensor

    def magnitude(self) -> Tensor:
        """The largest absolute value."""
        return torch.maximum(self.high, -self.low)

    def part(self, index: Any) -> Interval:
        """The same slice of both ends."""
        return Interval(self.low[index], self.high[index])

    def widened(self, terms: int) -> Interval:
        """Leave room for the rounding of any weighted mean of `terms` of these values."""
        margin = self.magnitude() * rounding(terms) + _UNDERFLOW
        return Interval(self.low - margin, self.high + margin)


def rounding(terms: int) -> float:
    """The relative margin for a sum of `terms` products, with a few roundings around it."""
    error = (terms + 8) * UNIT_ROUNDOFF
    return 2.1 * error / (1 - 2 * error)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    *,
    sound: bool,
) -> Tensor:
    """`F.conv2d`. If `sound`, it runs where, and in a type in which, `rounding` covers it."""
    given = way = Arithmetic(x.device, x.dtype)
    if sound and not torch.compiler.is_exporting():
        way = sound_arithmetic(x.device)
        way = way._replace(dtype=torch.promote_types(way.dtype, x.dtype))
    if way != given:  # move first, since the device that a tensor leaves may lack the type
        x, weight = (tensor.to(way.device).to(way.dtype) for tensor in (x, weight))
        bias = None if bias is None else bias.to(way.device).to(way.dtype)
    if x.shape[2:] == weight.shape[2:] and not padding:  # a dense layer
        rows = [tensor.permute(0, 2, 3, 1).flatten(1) for tensor in (x, weight)]
        y = F.linear(rows[0], rows[1], bias)[:, :, None, None]
    else:
        y = F.conv2d(x, weight, bias, stride, padding)
    return y if way == given else y.to(given.dtype).to(given.device)


def _pool(x: Tensor) -> Tensor:
    """The largest value of each 2x2 block, and then the mean, as twice the channels."""
    return torch.cat([F.max_pool2d(x, 2), F.avg_pool2d(x, 2)], 1)


class BoundedConv(nn.Module):
    """A convolution that maps points, or intervals.

    `signed` says that its input may be negative. With `grid`, the size of its output, each position
    has a bias of its own, so that a patch knows where in the picture it is. With `pooled`, it first
    halves a non-negative input by pooling, which unlike a learned stride never widens an interval.

    Between `start` and `finish` it has batch norm, without which interval training collapses (Shi
    et al., NeurIPS 2021), and its position bias is a smooth function of a few parameters.
    """

    position_bias: Tensor | None

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int | tuple[int, int],
        stride: int = 1,
        padding: int = 0,
        signed: bool = False,
        grid: tuple[int, int] | None = None,
        pooled: bool = False,
    ) -> None:
        super().__init__()
        self.pooled, inputs = pooled, 2 * inputs if pooled else inputs
        shape = (kernel, kernel) if isinstance(kernel, int) else kernel
        self.stride, self.padding, self.signed = stride, padding, signed
        self.terms = inputs * shape[0] * shape[1]
        # Scaled by 1 / terms rather than its root, or radii would explode from the first step.
        weight = torch.randn(outputs, inputs, *shape) * (2.5 / self.terms)
        self.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("position_bias", grid and torch.zeros(1, *grid, outputs))
        self.norm: _Norm | None = None
        self.coarse: _Coarse | None = None

    def forward(self, x: Tensor) -> Tensor:
        y = self._convolve(_pool(x) if self.pooled else x, self.weight, self.bias)
        return y if self.position_bias is None else y.add_(self.position_bias.permute(0, 3, 1, 2))

    def bounds(self, x: Interval) -> Interval:
        """Where the output of `forward` can lie."""
        half, margin = self.weight / 2, rounding(self.terms + 4 * self.pooled)
        if self.pooled:
            x = Interval(*map(_pool, x))
        if self.norm is None:
            centre = self._convolve(x.high + x.low, half, self.bias)
        else:
            centre, gain = self.norm(self._convolve(x.high + x.low, half, None), self.bias)
            half = half * gain[:, None, None, None]
        # Twice (radius + margin * magnitude); a non-negative input's magnitude is its high end.
        if self.signed:
            width, scale = (x.high - x.low).add(x.magnitude(), alpha=2 * margin), 1.0
        else:
            width, scale = x.high.sub(x.low, alpha=1 / (1 + 2 * margin)), 1 + 2 * margin
        constant = self.bias.abs()
        if self.position_bias is not None:  # one more term of the sum, in whatever order
            constant = constant + self.position_bias.abs().amax((0, 1, 2))
        radius = self._convolve(width, half.abs() * scale, margin * constant + _UNDERFLOW)
        if self.position_bias is not None:
            bias = self.coarse() if self.coarse else self.position_bias
            centre = centre + bias.to(centre).permute(0, 3, 1, 2)
        return Interval(centre - radius, centre + radius)

    def start(self) -> None:
        """Add the parts that only training needs."""
        self.norm = _Norm(len(self.bias))
        self.coarse = None if self.position_bias is None else _Coarse(*self.position_bias.shape[1:])
        self.to(self.bias.device)

    @torch.no_grad()
    def finish(self) -> None:
        """Fold those parts into the weights."""
        if self.coarse is not None and self.position_bias is not None:
            self.position_bias.copy_(self.coarse())
            self.coarse = None
        if self.norm is not None:
            gain = self.norm.gain(self.norm.variance)
            self.weight.mul_(gain[:, None, None, None])
            self.bias.sub_(gain * self.norm.mean)
            self.norm = None

    @torch.no_grad()
    def take_bias(self) -> Tensor:
        """Remove the bias, and return it."""
        bias = self.bias.clone()
        self.bias.zero_()
        return bias

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(x, weight, bias, self.stride, self.padding, sound=not self.training)


class _Coarse(nn.Module):
    """A (1, H, W, channels) bias, interpolated from an 8x8 grid."""

    rows: Tensor
    columns: Tensor

    def __init__(self, height: int, width: int, channels: int) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.zeros(8, 8, channels))
        for name, side in (("rows", height), ("columns", width)):
            self.register_buffer(name, F.interpolate(torch.eye(8)[None], side, mode="linear")[0])

    def forward(self) -> Tensor:
        wide = self.columns.T @ (_POSITION_PACE * self.values)
        return (self.rows.T @ wide.flatten(1)).unflatten(1, wide.shape[1:])[None]


class _Norm(nn.Module):
    """Batch norm on interval centres, which also reports the gain that radii must share."""

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))

    def gain(self, variance: Tensor) -> Tensor:
        return self.scale * (variance + 1e-7).rsqrt()

    def forward(self, x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        rows = x.permute(0, 2, 3, 1).flatten(0, 2)
        mean = rows.mean(0)
        rows = rows - mean
        variance = (rows * rows).mean(0).float()
        self.mean.lerp_(mean.detach().float(), 0.1)
        self.variance.lerp_(variance.detach(), 0.1)
        gain = self.gain(variance)
        normed = torch.addcmul(bias.to(x), rows, gain.to(x))
        return normed.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2), gain


class BoundedNet(nn.ModuleList):
    """Convolutions with a ReLU between each and the next."""

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.layers()
        x = first(x.contiguous(memory_format=torch.channels_last))
        for layer in rest:
            x = layer(x.relu_())
        return x

    def bounds(self, x: Interval) -> Interval:
        """Where the output of `forward` can lie."""
        first, *rest = self.layers()
        x = first.bounds(Interval(*(e.contiguous(memory_format=torch.channels_last) for e in x)))
        for layer in rest:
            x = layer.bounds(Interval(x.low.relu_(), x.high.relu_()))
        return x

    def layers(self) -> list[BoundedConv]:
        """The convolutions, in order."""
        return [layer for layer in self if isinstance(layer, BoundedConv)]
