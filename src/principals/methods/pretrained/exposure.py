"""How a picture is lit and focused. Backbones are trained to ignore both."""

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.nn.frontend import resize

_GRID = 3
WIDTH = _GRID**2 + 1
# A picture may be this much further from the nearest good one than most good pictures are. It
# allows for resampling, and for a change in light of about a third.
SLACK, USUAL_QUANTILE, USUAL_TIMES = 0.3, 0.9, 1.5
WEIGHT = 60.0  # units of score, for each unit of distance beyond that


def describe(x: Tensor) -> Tensor:
    """(B, WIDTH), in logarithms: the brightness of each cell of a coarse grid, and the focus.

    Focus is fine detail beside coarse detail. Even the fine is taken at half the size, where
    resampling and JPEG change it little.
    """
    grey = F.avg_pool2d(x.mean(1, keepdim=True), 2)
    light = resize(grey, (_GRID, _GRID)).flatten(1) + 0.03
    focus = (_detail(grey) + 1e-4) / (_detail(F.avg_pool2d(grey, 4)) + 1e-3)
    return torch.cat([light.log() / _GRID, focus.log()], 1)


def _detail(grey: Tensor) -> Tensor:
    residual = grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)
    return (residual.square().mean((2, 3)) + 1e-12).sqrt()


def gaps(own: Tensor, good: Tensor, barred: Tensor | None = None) -> Tensor:
    """(B, 2): the distance in light, and in focus, to the nearest good picture not `barred`."""
    apart = (own[:, None] - good).square()
    squares = torch.stack([apart[..., :-1].sum(2), apart[..., -1]], 1)
    squares = squares if barred is None else squares.masked_fill(barred, 1e4)
    return (squares.amin(2) + 1e-12).sqrt()
