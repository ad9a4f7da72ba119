"""What an ordinary line does to a good picture: it moves a little, and the light drifts."""

import torch
from torch import Tensor

from principals.methods.synthesis.drawing import around, uniform

SHIFT = 0.03  # of the picture's width and height, at a tolerance of 1
LIGHT = 0.10


def varied(x: Tensor, tolerance: float, extreme: bool = False) -> Tensor:
    """Each picture shifted by whole pixels, which blurs nothing, and lit more or less brightly.

    The amounts are anywhere within the tolerance or, with `extreme`, mostly at its ends.
    """
    if not tolerance:
        return x

    def amount(most: float) -> Tensor:
        share = around(x, 1)
        return (
            most
            * tolerance
            * (torch.where(uniform(x) < 0.7, share.sign(), share) if extreme else share)
        )

    count, _, height, width = x.shape
    rows, columns = (
        (
            torch.arange(n, device=x.device) + (n * amount(SHIFT)).round().long().view(count, 1)
        ).clamp(0, n - 1)
        for n in (height, width)
    )
    moved = x.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None, :], 3)
    return (moved * (1 + amount(LIGHT))).clamp(0, 1)
