"""A score of patches that no change of pixels can move by more than a known multiple of itself.

A bank of filters measures a patch. An *envelope* gives each filter a highest and a lowest response,
and so describes one kind of good patch. The score is how far the patch lies outside the envelope
that fits it best: a minimum over envelopes of a maximum over filters.

Both are taken softly, as logarithms of sums of exponentials. That makes the maximum for every
envelope at once a single matrix product, of positive terms, which rounds well. And neither moves
by more than its inputs do, so the bound is the filters' largest L1 norm times eps, however many
filters and envelopes there are.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.nn.interval import convolve, rounding

PATCH, STRIDE = 16, 4
_LIMIT = 40.0  # on exponents, so that float32 holds any sum of products of two powers


class Envelopes(nn.Module):
    """Grey pictures (B, 1, H, W) to the score of each patch, (B, 1, H / STRIDE, W / STRIDE)."""

    filters: Tensor  # (filters, 1, PATCH, PATCH)
    limits: Tensor  # (envelopes, 2 * filters): of each response, and then of its negative
    grey: Tensor  # taken from each pixel first, so that responses stay near zero
    gain: Tensor
    position_bias: Tensor

    def __init__(self, size: tuple[int, int], filters: int, envelopes: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.zeros(filters, 1, PATCH, PATCH))
        self.register_buffer("limits", torch.zeros(envelopes, 2 * filters))
        self.register_buffer("grey", torch.zeros(()))
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("position_bias", torch.zeros([side // STRIDE for side in size]))

    def forward(self, x: Tensor) -> Tensor:
        found = excess(padded(x) - self.grey, self.filters, self.limits, sound=True)
        return self.gain * found + self.position_bias

    def reach(self, eps: float | Tensor) -> Tensor:
        """The most that a score, as computed, moves if each pixel in [0, 1] moves by `eps`."""
        norm, of_filter = self.filters.abs().sum((1, 2, 3)).max(), rounding(PATCH**2)
        responses = norm * (eps + of_filter * (2 + self.grey.abs()))
        # Relative errors of sums and powers are absolute errors of their logarithm.
        logarithm = rounding(sum(self.limits.shape) + 64) + rounding(24) * 3 * _LIMIT
        moved = self.gain.abs() * (responses + logarithm) * (1 + of_filter)
        return moved + rounding(4) * self.position_bias.abs().max()


def padded(x: Tensor) -> Tensor:
    """With a rim of repeated pixels, so that the middles of its patches cover the picture."""
    return F.pad(x, [(PATCH - STRIDE) // 2] * 4, mode="replicate")


def excess(x: Tensor, filters: Tensor, limits: Tensor, *, sound: bool) -> Tensor:
    """How far each patch lies outside its best envelope, in the units of the filters' responses."""
    x = x.contiguous(memory_format=torch.channels_last)
    powers = convolve(x, filters, stride=STRIDE, sound=sound).clamp(-_LIMIT, _LIMIT).exp()
    weights = (-limits.clamp(-_LIMIT, _LIMIT)).exp()[:, :, None, None]
    worst = convolve(torch.cat([powers, powers.reciprocal()], 1), weights, sound=sound)
    return -worst.reciprocal().sum(1, keepdim=True).log()
