"""DINOv2 (Oquab et al., TMLR 2024), with or without registers."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.errors import PrincipalsError
from principals.methods.pretrained.backbones.base import Backbone, FixedConv, Weights

# Patches are the mean of the blocks between these shares of the depth. Earlier blocks miss faults
# of shape; later ones add time, and know more of what a thing is than of how it looks.
PATCH_BLOCKS = (1 / 4, 2 / 3)
FEW_CELLS = 100  # so cheap that every block runs, which describes the whole picture better
TILE_CELLS = 1100  # attention costs the square of this, so larger grids are cut into tiles


def _tiles(grid: tuple[int, int]) -> tuple[int, int]:
    """The fewest tiles, down and across, that keep each within TILE_CELLS."""
    down = across = 1
    while grid[0] * grid[1] > TILE_CELLS * down * across:
        down, across = (
            (down + 1, across) if grid[0] * across > grid[1] * down else (down, across + 1)
        )
    return down, across


class TokenLinear(FixedConv):
    """A linear layer on (B, tokens, channels). On processors, convolutions have faster kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0]


class Block(nn.Module):
    """A transformer block, with its norms' gains and its layer scales folded into the weights."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend, self.merge = TokenLinear(width, 3 * width), TokenLinear(width, width)
        self.widen, self.narrow = TokenLinear(width, hidden), TokenLinear(hidden, width)

    def forward(self, tokens: Tensor, normed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The tokens after this block, and the same normalised. Both stay in float32."""
        projected = self.attend(normed.to(dtype)).unflatten(2, (3, self.heads, -1))
        attended = _attention(*projected.permute(2, 0, 3, 1, 4).unbind())
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        tokens = tokens + self.narrow(F.gelu(self.widen(_normed(tokens).to(dtype))))
        return tokens, _normed(tokens)

    def adopt(self, weights: Weights, prefix: str) -> None:
        """Take the weights of one block of a hub checkpoint."""

        def layer(*names: str) -> tuple[Tensor, Tensor]:
            weight = torch.cat([weights[f"{prefix}.{name}.weight"] for name in names])
            return weight, torch.cat([weights[f"{prefix}.{name}.bias"] for name in names])

        def after(norm: str, *names: str) -> tuple[Tensor, Tensor]:
            (gain, shift), (weight, bias) = layer(norm), layer(*names)
            return weight * gain, bias + weight @ shift

        def before(scale: str, name: str) -> tuple[Tensor, Tensor]:
            gain, (weight, bias) = weights[f"{prefix}.{scale}.lambda1"], layer(name)
            return weight * gain[:, None], bias * gain

        projections = (f"attention.attention.{name}" for name in ("query", "key", "value"))
        self.attend.adopt(*after("norm1", *projections))
        self.merge.adopt(*before("layer_scale1", "attention.output.dense"))
        self.widen.adopt(*after("norm2", "mlp.fc1"))
        self.narrow.adopt(*before("layer_scale2", "mlp.fc2"))


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each is (B, heads, tokens, width). In bfloat16, plain products beat the fused kernel."""
    if query.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(query, key, value)
    heads = zip(
        (query * query.shape[3] ** -0.5).unbind(1), key.unbind(1), value.unbind(1), strict=True
    )
    return torch.stack([(q @ k.mT).softmax(2) @ v for q, k, v in heads], 2).transpose(1, 2)


def _normed(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:], eps=1e-6)


class Dinov2(Backbone):
    """A vision transformer. The picture's description is its class token."""

    architecture: ClassVar = {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "mlp_ratio": 4,
        "patch_size": 14,
        "num_register_tokens": 0,
        "use_swiglu_ffn": False,
    }
    positions: Tensor  # (1, cells of a tile, width)
    extras: Tensor  # the class token, then any registers

    def __init__(self, config: Mapping[str, Any], grid: tuple[int, int]) -> None:
        super().__init__(config, grid)
        if config["use_swiglu_ffn"]:
            raise PrincipalsError("DINOv2-giant is not supported; use the small, base or large one")
        self.width = self.picture_width = width = config["hidden_size"]
        depth = min(config["num_hidden_layers"], 64)
        self.first, self.last = (round(share * depth) for share in PATCH_BLOCKS)
        self.tiles = _tiles(grid)
        self.tile = (grid[0] // self.tiles[0], grid[1] // self.tiles[1])
        self.embed = FixedConv(3, width, self.cell(config), self.cell(config))
        self.blocks = nn.ModuleList(
            Block(width, config["num_attention_heads"], int(config["mlp_ratio"] * width))
            for _ in range(depth if math.prod(grid) <= FEW_CELLS else self.last)
        )
        self.register_buffer("positions", torch.empty(1, math.prod(self.tile), width))
        self.register_buffer("extras", torch.empty(1, 1 + config["num_register_tokens"], width))

    @staticmethod
    def cell(config: Mapping[str, Any]) -> int:
        return int(config["patch_size"])

    @staticmethod
    def fitted(grid: tuple[int, int]) -> tuple[int, int]:
        while True:  # rounding up to whole tiles can call for another tile
            down, across = _tiles(grid)
            whole = (grid[0] + -grid[0] % down, grid[1] + -grid[1] % across)
            if whole == grid:
                return grid
            grid = whole

    def adopt(self, weights: Weights) -> None:
        projection = "embeddings.patch_embeddings.projection"
        self.embed.adopt(weights[f"{projection}.weight"], weights[f"{projection}.bias"])
        learned, has_registers = weights["embeddings.position_embeddings"], self.extras.shape[1] > 1
        square = learned[:, 1:].mT.unflatten(2, (math.isqrt(learned.shape[1]), -1))
        resized = F.interpolate(square, self.tile, mode="bicubic", antialias=has_registers)
        self.positions.copy_(resized.flatten(2).mT)
        self.extras[:, :1] = weights["embeddings.cls_token"] + learned[:, :1]
        if has_registers:
            self.extras[:, 1:] = weights["embeddings.register_tokens"]
        for at, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            block.adopt(weights, f"encoder.layer.{at}")

    def encode(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        (down, across), (rows, columns), width = self.tiles, self.tile, self.width
        cells = self.embed(x).permute(0, 2, 3, 1).reshape(-1, down, rows, across, columns, width)
        tokens = cells.transpose(2, 3).reshape(-1, rows * columns, width) + self.positions
        tokens = torch.cat([self.extras.expand(tokens.shape[0], -1, -1), tokens], 1)
        normed, total = _normed(tokens), torch.zeros_like(tokens)
        for at, block in enumerate(self.blocks):
            tokens, normed = block(tokens, normed, dtype)
            if self.first <= at < self.last:
                total = total + normed
        cells = total[:, -rows * columns :].reshape(-1, down, across, rows, columns, width)
        patches = cells.transpose(2, 3).reshape(-1, math.prod(self.grid), width)
        return patches, normed[:, 0].reshape(-1, down * across, width).mean(1)
