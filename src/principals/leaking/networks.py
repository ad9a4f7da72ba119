"""Convolutional trunks for classifiers. Each returns its layers and its final width."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

Trunk = tuple[nn.Sequential, int]


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return _conv(inputs, outputs, kernel, stride).append(nn.ReLU())


def _stem(channels: int, width: int, side: int) -> nn.Sequential:
    """Larger images are halved at once."""
    return _unit(channels, width) if side <= 48 else _unit(channels, width, 5, 2)


class Residual(nn.Module):
    """He et al., CVPR 2016: a basic block, or a bottleneck that ends four times as wide."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [_unit(inputs, width, 1), _unit(width, width, 3, stride)]
            self.body = nn.Sequential(*layers, _conv(width, self.outputs, 1))
        else:
            self.body = nn.Sequential(_unit(inputs, width, 3, stride), _conv(width, width))
        same = stride == 1 and inputs == self.outputs
        self.skip = nn.Identity() if same else _conv(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.skip(x))


class Dense(nn.Module):
    """Huang et al., CVPR 2017: a layer that adds its channels to its input's."""

    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_unit(inputs, 4 * growth, 1), _unit(4 * growth, growth))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], 1)


def small(channels: int, side: int) -> Trunk:
    """Four convolutions: minutes on a laptop."""
    pool = nn.MaxPool2d(2)
    layers = _stem(channels, 32, side), pool, _unit(32, 64), pool, _unit(64, 128), pool
    return nn.Sequential(*layers, _unit(128, 256)), 256


def resnet(
    channels: int, side: int, depths: Sequence[int], width: int = 64, bottleneck: bool = False
) -> Trunk:
    """Stages of residual blocks, each at half the size and twice the width of the last."""
    layers, inputs = nn.Sequential(_stem(channels, width, side)), width
    for stage, depth in enumerate(depths):
        for at in range(depth):
            block = Residual(inputs, width << stage, 2 if stage and not at else 1, bottleneck)
            layers, inputs = layers.append(block), block.outputs
    return layers, inputs


def dense(channels: int, side: int, growth: int = 12, depth: int = 8) -> Trunk:
    """Three dense blocks with bottlenecks, and compression between them."""
    layers, width = nn.Sequential(_stem(channels, 2 * growth, side)), 2 * growth
    for block in range(3):
        for _ in range(depth):
            layers.append(Dense(width, growth))
            width += growth
        if block < 2:
            layers.extend([_unit(width, width // 2, 1), nn.AvgPool2d(2)])
            width //= 2
    return layers, width


NETWORKS: dict[str, Callable[[int, int], Trunk]] = {
    "small": small,
    "resnet18": partial(resnet, depths=(2, 2, 2, 2)),
    "resnet50": partial(resnet, depths=(3, 4, 6, 3), bottleneck=True),
    "wide": partial(resnet, depths=(2, 2, 2), width=128),
    "dense": dense,
}
