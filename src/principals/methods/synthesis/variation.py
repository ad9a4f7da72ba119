"""What an ordinary line does to a good picture: it moves a little, and the light drifts."""

import torch
from torch import Tensor

from principals.methods.synthesis.drawing import around, uniform, warp

SHIFT = 0.03  # of the picture's width and height, at a tolerance of 1
LIGHT = 0.10


def varied(x: Tensor, tolerance: float, extreme: float = 0.0) -> Tensor:
    """Each picture shifted by whole pixels, which blurs nothing, and lit more or less brightly.

    The amounts are anywhere within the tolerance or, as `extreme` rises to 1, mostly at its ends.
    """
    if not tolerance:
        return x

    def amount(most: float) -> Tensor:
        share = around(x, 1)
        if extreme:
            share = torch.where(uniform(x) < 0.7 * extreme, share.sign(), share)
        return most * tolerance * share

    count, _, height, width = x.shape
    rows, columns = (
        (
            torch.arange(n, device=x.device) + (n * amount(SHIFT)).round().long().view(count, 1)
        ).clamp(0, n - 1)
        for n in (height, width)
    )
    moved = x.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None, :], 3)
    return (moved * (1 + amount(LIGHT))).clamp(0, 1)


def jostled(x: Tensor) -> Tensor:
    """Each picture turned, scaled and moved a little, as a loose part might lie."""
    return warp(x, around(x, 0.1), 0.05, 0.1, padding="reflection")
