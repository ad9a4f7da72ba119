"""Tiny defects, each in the middle of a patch of its own: spots, nicks, spurs and scratches."""

from collections.abc import Callable

import torch
from torch import Tensor

from principals.methods.synthesis.defects import shade, smear, stain
from principals.methods.synthesis.drawing import around, field, log_uniform, placed, uniform, warp

RADII = (1.2, 5.0)  # in pixels


def swap(x: Tensor) -> Tensor:
    """Another patch."""
    return x.roll(1, 0)


def flood(x: Tensor) -> Tensor:
    """One shade from another patch."""
    return swap(x)[:, :, x.shape[2] // 2, x.shape[3] // 2, None, None].expand_as(x)


def displace(x: Tensor) -> Tensor:
    return warp(x, around(x, 0.2), shift=0.5)


FILLINGS: tuple[Callable[[Tensor], Tensor], ...] = (swap, flood, displace, stain, smear, shade)


def speck(x: Tensor, reach: float) -> Tensor:
    """A soft mask within `reach` pixels of the middle: a ragged spot, or sometimes a line."""
    half = x.shape[2] / 2
    along, aside = (half * axis for axis in placed(x, reach / half))
    radius, is_line = log_uniform(x, *RADII), uniform(x) < 0.25
    stretch = torch.where(uniform(x) < 0.5, log_uniform(x, 1, 2.2), 1)
    length = torch.where(is_line, log_uniform(x, half / 2, 2 * half), radius * stretch)
    width = torch.where(is_line, log_uniform(x, 0.5, 1.5), radius / stretch)
    bent = aside + around(x, 0.6) * along**2 / length.clamp(min=4)
    inside = 1 - ((along / length) ** 2 + (bent / width) ** 2).sqrt() + 0.25 * field(x, 5)
    return (inside * width * log_uniform(x, 0.5, 2) + 0.5).clamp(0, 1) * (inside > -0.6)


def add_specks(good: Tensor, reach: float, contrast: float) -> Tensor:
    """The patches with a speck each, less those whose speck came out fainter than `contrast`."""
    parts = zip(FILLINGS, good.tensor_split(len(FILLINGS)), strict=True)
    filling = torch.cat([fill(part) for fill, part in parts]).clamp(0, 1)
    change = (filling - good) * speck(good, reach)
    strength = change.abs().flatten(1).topk(4).values.mean(1)
    return (good + change)[strength >= strength.quantile(0.9).clamp(max=contrast)]
