"""More pictures from the good ones: their symmetries, and synthetic defects."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.synthesis.defects import add_defects, by_tile
from principals.methods.synthesis.drawing import sharpen, uniform, warp

SPOILED_TILES = 0.6  # the share of a picture's tiles that get defects
VISIBLE = 0.04  # the least change in a pixel that counts as a defect
COVERAGE = 0.05  # the share of a cell's pixels that must show one

Symmetry = Callable[[Tensor], Tensor]


def _turn(x: Tensor) -> Tensor:
    """By any angle that is well away from none."""
    return sharpen(warp(x, uniform(x, 0.4, 2 * math.pi - 0.4)), 0.5).clamp(0, 1)


def candidates(size: tuple[int, int]) -> dict[str, Symmetry]:
    """The symmetries that pictures of this size could have."""
    found: dict[str, Symmetry] = {
        "left-right flips": lambda x: x.flip(3),
        "top-bottom flips": lambda x: x.flip(2),
        "half turns": lambda x: x.flip(2, 3),
    }
    if size[0] == size[1]:
        found |= {"quarter turns": lambda x: x.rot90(1, (2, 3)), "any turn": _turn}
    return found


def shuffled(x: Tensor, symmetries: Sequence[Symmetry]) -> Tensor:
    """Each picture through a random half of the symmetries."""
    for symmetry in symmetries:
        x = torch.where(uniform(x) < 0.5, symmetry(x), x)
    return x


def spoiled(x: Tensor, turn: int) -> Tensor:
    """The pictures with small defects here and there."""

    def some(tiles: Tensor) -> Tensor:
        chosen = uniform(tiles)
        chosen = (chosen < SPOILED_TILES) | (chosen == chosen.min())
        return torch.where(chosen, add_defects(tiles, turn), tiles)

    return by_tile(x, some)


def defective_cells(good: Tensor, bad: Tensor, grid: tuple[int, int]) -> Tensor:
    """(B, cells): where a change is plain to see."""
    visible = (bad - good).abs().amax(1, keepdim=True) > VISIBLE
    return F.adaptive_avg_pool2d(visible.float(), grid).flatten(1) > COVERAGE
