"""What every backbone gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.methods.pretrained import exposure
from principals.nn.frontend import resize
from principals.support.runtime import quick_type

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # mean and deviation, for both families

Weights = Mapping[str, Tensor]


class Embeddings(NamedTuple):
    """Descriptions to be compared by their distance. The first two have unit length."""

    patches: Tensor  # (B, rows * columns, width)
    picture: Tensor  # (B, picture_width)
    exposure: Tensor  # (B, exposure.WIDTH)


class Backbone(nn.Module, ABC):
    """Describes each cell of a `grid` over the picture, and the picture as a whole."""

    architecture: ClassVar[dict[str, Any]]  # the hub settings that it reads, with their defaults
    width: int
    picture_width: int
    mean: Tensor
    deviation: Tensor

    def __init__(self, config: Mapping[str, Any], grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid, cell = grid, self.cell(config)
        self.size = (grid[0] * cell, grid[1] * cell)
        for name, values in zip(("mean", "deviation"), _IMAGENET, strict=True):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    @staticmethod
    @abstractmethod
    def cell(config: Mapping[str, Any]) -> int:
        """The side of a cell, in pixels."""

    @staticmethod
    def fitted(grid: tuple[int, int]) -> tuple[int, int]:
        """The nearest grid that this family can work on."""
        return grid

    @abstractmethod
    def adopt(self, weights: Weights) -> None:
        """Take the weights of a hub checkpoint."""

    @abstractmethod
    def encode(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Patches and picture at any length, from normalised RGB at `size`, in `dtype`."""

    def forward(self, x: Tensor) -> Embeddings:
        rgb = (resize(x, self.size) - self.mean) / self.deviation  # grey broadcasts
        found = self.encode(rgb.contiguous(memory_format=torch.channels_last), quick_type(x.device))
        patches, picture = (F.normalize(part.float(), dim=-1) for part in found)
        return Embeddings(patches, picture, exposure.describe(x))


class FixedConv(nn.Module):
    """A convolution whose weights are only ever loaded, so that building it takes no time."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, padding: int = 0
    ) -> None:
        super().__init__()
        self.stride, self.padding = stride, padding
        shape = (outputs, inputs, kernel, kernel)
        self.register_buffer("weight", torch.empty(shape, memory_format=torch.channels_last))
        self.register_buffer("bias", torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """In the type of `x`."""
        weight, bias = self._halved if x.dtype == torch.bfloat16 else (self.weight, self.bias)
        return F.conv2d(x, weight, bias, self.stride, self.padding)

    @cached_property
    def _halved(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):  # or no later attack could use them
            return self.weight.bfloat16(), self.bias.bfloat16()

    def adopt(self, weight: Tensor, bias: Tensor) -> None:
        """Take weights with as many values as its own."""
        self.weight.copy_(weight.reshape(self.weight.shape))
        self.bias.copy_(bias)
