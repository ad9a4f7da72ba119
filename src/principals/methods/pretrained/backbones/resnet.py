"""ResNet (He et al., CVPR 2016), up to its third stage."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.methods.pretrained.backbones.base import Backbone, FixedConv, Weights

STAGES = 3


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> FixedConv:
    return FixedConv(inputs, outputs, kernel, stride, kernel // 2)


def _adopt(conv: nn.Module, weights: Weights, prefix: str) -> None:
    """Take a convolution's weights, with the batch norm after it folded in."""
    names = ("weight", "bias", "running_mean", "running_var")
    scale, shift, mean, variance = (weights[f"{prefix}.normalization.{name}"] for name in names)
    gain = scale * (variance + 1e-5).rsqrt()
    assert isinstance(conv, FixedConv)
    conv.adopt(
        weights[f"{prefix}.convolution.weight"] * gain.view(-1, 1, 1, 1), shift - gain * mean
    )


class ResidualBlock(nn.Module):
    """A basic block, or a bottleneck."""

    def __init__(self, inputs: int, outputs: int, stride: int, config: Mapping[str, Any]) -> None:
        super().__init__()
        if config["layer_type"] == "basic":
            body = [_conv(inputs, outputs, 3, stride), _conv(outputs, outputs, 3)]
        else:
            first, second = (stride, 1) if config["downsample_in_bottleneck"] else (1, stride)
            inner = outputs // 4
            body = [_conv(inputs, inner, 1, first), _conv(inner, inner, 3, second)]
            body.append(_conv(inner, outputs, 1))
        self.body = nn.ModuleList(body)
        self.shortcut = (
            _conv(inputs, outputs, 1, stride) if (inputs, stride) != (outputs, 1) else None
        )

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.body
        y = x
        for conv in hidden:
            y = conv(y).relu_()
        return last(y).add_(x if self.shortcut is None else self.shortcut(x)).relu_()

    def adopt(self, weights: Weights, prefix: str) -> None:
        """Take the weights of one block of a hub checkpoint."""
        for at, conv in enumerate(self.body):
            _adopt(conv, weights, f"{prefix}.layer.{at}")
        if self.shortcut is not None:
            _adopt(self.shortcut, weights, f"{prefix}.shortcut")


class ResNet(Backbone):
    """Patches join the second and third stages; the picture's description is the third's mean."""

    architecture: ClassVar = {
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }

    def __init__(self, config: Mapping[str, Any], grid: tuple[int, int]) -> None:
        super().__init__(config, grid)
        widths = [config["embedding_size"], *config["hidden_sizes"][:STAGES]]
        self.width, self.picture_width = widths[2] + widths[3], widths[3]
        self.stem, self.stages = _conv(3, widths[0], 7, 2), nn.ModuleList()
        for stage in range(STAGES):
            stride = 2 if stage or config["downsample_in_first_stage"] else 1
            inputs, outputs = widths[stage : stage + 2]
            blocks = [ResidualBlock(inputs, outputs, stride, config)]
            for _ in range(min(config["depths"][stage], 64) - 1):
                blocks.append(ResidualBlock(outputs, outputs, 1, config))
            self.stages.append(nn.Sequential(*blocks))

    @staticmethod
    def cell(config: Mapping[str, Any]) -> int:
        return 32 if config["downsample_in_first_stage"] else 16

    def adopt(self, weights: Weights) -> None:
        _adopt(self.stem, weights, "embedder.embedder")
        for name, block in self.stages.named_modules():
            if isinstance(block, ResidualBlock):  # named stage.block
                block.adopt(weights, "encoder.stages." + name.replace(".", ".layers."))

    def encode(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        fine = F.max_pool2d(self.stem(x.to(dtype)), 3, 2, 1).relu_()
        fine = self.stages[1](self.stages[0](fine))
        coarse = self.stages[2](fine)
        cells = torch.cat([F.avg_pool2d(fine, 3, 2, 1, count_include_pad=False), coarse], 1)
        return cells.flatten(2).mT, coarse.mean((2, 3))
