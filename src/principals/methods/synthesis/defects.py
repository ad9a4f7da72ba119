"""Local defects: blobs with many kinds of filling, and hairline cracks."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from principals.methods.synthesis.drawing import (
    around,
    blur,
    field,
    log_uniform,
    normal,
    placed,
    stroke,
    uniform,
    warp,
)

TILE = 128  # defects are drawn tile by tile, so their size in working pixels is fixed
DEFECTS = 4  # blobs in each tile, beside one crack


def _tint(x: Tensor, strength: float) -> Tensor:
    colour = 0.5 * normal(x, x.shape[1]) * (uniform(x) < 0.5)
    return log_uniform(x, strength / 6, strength) * (around(x, 1).sign() + colour)


def paste(x: Tensor) -> Tensor:
    """Another picture, moved and turned."""
    moved = warp(x.roll(1, 0), around(x, math.pi), 0.3, 0.5, padding="reflection")
    return moved + around(x, 0.1)


def slide(x: Tensor) -> Tensor:
    return warp(x, around(x, 0.2), 0.1, 0.15, bend=0.05, cells=12, padding="reflection")


def stain(x: Tensor) -> Tensor:
    return x + _tint(x, 0.4) * (1 + 0.3 * field(x, 16))


def roughen(x: Tensor) -> Tensor:
    grain = field(x, 32) + field(x, 64) * uniform(x)
    return x + _tint(x, 0.15) + log_uniform(x, 0.03, 0.2) * grain


def smear(x: Tensor) -> Tensor:
    return blur(x, 4) + _tint(x, 0.08)


def paint(x: Tensor) -> Tensor:
    colour = uniform(x) + 0.12 * normal(x, x.shape[1]) + 0.08 * field(x, 24)
    return x.lerp(colour, uniform(x, 0.2, 1))


def shade(x: Tensor) -> Tensor:
    return x * _tint(x, 1.0).exp()


def contrast(x: Tensor) -> Tensor:
    """The same pattern, much fainter or much stronger."""
    gain = torch.where(uniform(x) < 0.5, uniform(x, 0, 0.4), uniform(x, 1.7, 3))
    return blur(x, 3).lerp(x, gain) + _tint(x, 0.06)


def mark(x: Tensor) -> Tensor:
    """Much darker or much lighter."""
    darker, lighter = x * uniform(x, 0, 0.7), 1 - (1 - x) * uniform(x, 0.2, 0.85)
    colour = 0.05 * normal(x, x.shape[1]) * (uniform(x) < 0.5)
    return torch.where(uniform(x) < 0.5, darker, lighter) + colour


FILLINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    *(slide, paint, smear, stain, contrast, paste, roughen, shade, slide),
)


def blob(x: Tensor) -> Tensor:
    """A soft mask: ragged, and often drawn out."""
    radius = log_uniform(x, 0.05, 0.3)
    stretch = torch.where(uniform(x) < 0.4, log_uniform(x, 1, 4), 1)
    shape = stroke(x, radius * stretch, (radius / stretch).clamp(min=0.015), 0.9)
    return ((shape + 0.35 * field(x, 16)) * log_uniform(x, 1.3, 12)).clamp(0, 1)


def crack(x: Tensor) -> Tensor:
    """A soft mask: a wandering line, a pixel or three wide."""
    (along, aside), length = placed(x, 0.85), log_uniform(x, 0.08, 0.6)
    wobble = uniform(x, 0, 0.06) * (along * uniform(x, 5, 25) + around(x, math.pi)).sin()
    pixels = math.sqrt(x[0, 0].numel()) / 2  # in one unit of the coordinates
    distance = (aside + around(x, 0.6) * along**2 / length + wobble).abs() * pixels
    ends = (30 * (length - along.abs())).clamp(0, 1)
    return (log_uniform(x, 0.3, 1.5) + 0.5 - distance).clamp(0, 1) * ends


def add_defects(good: Tensor, turn: int) -> Tensor:
    """A few blobs and a crack on each picture. Successive turns run through the fillings."""
    x = good
    for at in range(turn * DEFECTS, (turn + 1) * DEFECTS):
        filling = FILLINGS[at % len(FILLINGS)](good).clamp(0, 1)
        x = x.lerp(filling, blob(x) * (uniform(x) < 0.85))
    return x.lerp(mark(good).clamp(0, 1), crack(x) * (uniform(x) < 0.85))


def by_tile(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `change` to tiles of about TILE squared pixels, cut at a random offset."""
    count, channels, height, width = x.shape
    rows = max(1, round(height / max(TILE, TILE**2 / width)))
    columns = max(1, round(width / max(TILE, TILE**2 / height)))
    if rows == columns == 1:
        return change(x)
    tall, wide = height // rows, width // columns
    offset = (
        int(torch.randint(height, ())) * (rows > 1),
        int(torch.randint(width, ())) * (columns > 1),
    )
    x = x.roll(offset, (2, 3))
    tiles = x.unfold(2, tall, tall).unfold(3, wide, wide).permute(0, 2, 3, 1, 4, 5)  # a view of x
    tiles.copy_(change(tiles.flatten(0, 2)).view(count, rows, columns, channels, tall, wide))
    return x.roll((-offset[0], -offset[1]), (2, 3))
