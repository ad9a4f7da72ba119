"""Where attacks do their work: on the pictures themselves or, for large photos, on small copies."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.attacks import AttackConfig, Box
from principals.attacks.objectives import ScoreFn
from principals.nn.scorer import Scorer

LARGE_VALUES = 1 << 23  # in one picture; Auto-PGD keeps about a dozen arrays of its size
_COPY_VALUES = 1 << 21
_STRIP_ROWS = 128

Rows = Tensor | slice


class Canvas:
    """A copy keeps at least twice the working size, since resizing averages finer changes away.

    What an attack finds on a copy is only a proposal: `restore` applies it to the stored pixels,
    which are then scored. Nothing is known of another detector's resizing, so it gets no copy.
    """

    def __init__(self, scorer: ScoreFn, stored: Tensor) -> None:
        self.stored = self.pixels = stored
        height, width = stored.shape[2:]
        factor = 1
        if isinstance(scorer, Scorer) and stored[0].numel() > LARGE_VALUES:
            sizes = [part.frontend.size for part in (scorer, *scorer.parts().values())]
            room = min(min(height // rows, width // columns) for rows, columns in sizes) // 2
            factor = min(room, math.ceil(math.sqrt(stored[0].numel() / _COPY_VALUES)))
        self.reduced = factor > 1
        if self.reduced:
            self.pixels = F.interpolate(stored, (height // factor, width // factor), mode="area")

    def restore(self, images: Tensor, rows: Rows, config: AttackConfig) -> Tensor:
        """Attacked copies of some rows, as allowed pictures of the stored size."""
        if not self.reduced and not config.on_grid:
            return images
        stored, change = self.stored[rows], images - self.pixels[rows]
        down, across = (
            (2 * torch.arange(full, device=stored.device) + 1) * small // (2 * full)
            for full, small in zip(stored.shape[2:], change.shape[2:], strict=True)
        )
        restored = torch.empty_like(stored)
        for top in range(0, stored.shape[2], _STRIP_ROWS):
            strip = slice(top, top + _STRIP_ROWS)
            box = Box.around(stored[:, :, strip], config.eps)
            moved = box.project(box.origin + change[:, :, down[strip]][..., across])
            restored[:, :, strip] = box.on_grid(moved) if config.on_grid else moved
        return restored
