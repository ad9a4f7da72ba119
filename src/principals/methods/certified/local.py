"""Local defects on parts and textures: is any patch unlike the good ones?"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from principals.data.splits import evenly
from principals.methods.certified.drawing import (
    around,
    blur,
    field,
    log_uniform,
    normal,
    placed,
    sharpen,
    stroke,
    uniform,
    warp,
)
from principals.methods.certified.recipe import Loss, PatchRecipe
from principals.methods.spec import Spec
from principals.nn.interval import BoundedConv, BoundedNet

TILE = 128  # defects are drawn tile by tile, so their size in working pixels is fixed
DEFECTS = 4  # blobs in each tile, beside one crack
BATCH_PIXELS = 8 * TILE**2
ALIGNED = 0.9  # the share of variance that the mean image explains in aligned data
TEXTURE = 0.15  # and in a texture, which has no layout
VISIBLE = 0.025  # the least change, beyond eps, that counts as a defect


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


class Local(PatchRecipe):
    """A wide bank of filters, pooled, and two convolutions; each logit sees 42 pixels across."""

    side, max_side = 128, 1024
    default_steps, learning_rate = 2000, 8e-3
    orthogonal = True
    stride, coverage = 8, 1 / 16
    normal_weight, hard_weight = 2.0, 0.3
    aligned = texture = False

    @classmethod
    def network(cls, spec: Spec) -> BoundedNet:
        wide = spec.width
        quarter, eighth = ((spec.size[0] // by, spec.size[1] // by) for by in (4, 8))
        if spec.revision == 1:  # as saved in format 1
            stem = [
                BoundedConv(spec.channels, wide, 4, 2, 1, signed=True),
                BoundedConv(wide, 2 * wide, 4, 2, 1, grid=quarter),
                BoundedConv(2 * wide, 3 * wide, 4, 2, 1, grid=eighth),
            ]
        else:
            stem = [
                BoundedConv(spec.channels, 4 * wide, 6, 4, 1, signed=True, grid=quarter),
                BoundedConv(4 * wide, 4 * wide, 1, grid=eighth, pooled=True),
                BoundedConv(4 * wide, 3 * wide, 3, 1, 1),
            ]
        head = BoundedConv(3 * wide, 1, 1, grid=eighth)
        return BoundedNet([*stem, BoundedConv(3 * wide, 3 * wide, 3, 1, 1), head])

    @classmethod
    def steps_for(cls, eps: float) -> int:
        """Large budgets switch off units as training goes on, so they stop sooner."""
        return cls.default_steps if eps <= 4 / 255 else cls.default_steps * 3 // 4

    def prepare(self) -> Loss:
        x = self._sample()
        features = self.scorer.features
        variance, mean = torch.var_mean(x, 0, correction=0, keepdim=True)
        explained = 1 - variance.mean() / (x.var((0, 2, 3)).mean() + 1e-9) * len(x) / (len(x) - 1)
        self.aligned, self.texture = bool(explained > ALIGNED), bool(explained < TEXTURE)
        if self.aligned:
            # Aligned parts: look at what departs from the mean, most closely where little does.
            spread = blur(variance.mean(1, keepdim=True).sqrt(), 2)
            gain = 1 / (spread + 0.3 * spread.mean() + 1e-3)
            features.usual.copy_(mean)
            features.gain.copy_(gain / gain.mean())
        else:
            features.usual.copy_(self.scorer.frontend.blank(mean.mean((2, 3), keepdim=True)))
        return self.patch_loss(BATCH_PIXELS)

    def radius(self) -> float:
        return self.lesson.eps + min(0.3 * self.lesson.eps, 0.5 / 255)

    def ramp(self) -> float:
        """Without a mean image to subtract, features form slowly, and early bounds kill them."""
        return 0.4 if self.aligned else 0.7

    def finish(self) -> None:
        """On aligned parts, level the logits, or the restless places would hide the quiet ones."""
        scorer, place = self.scorer, self.scorer.net.layers()[-1].place
        if self.aligned and place is not None:
            boxes = (scorer.box(x, self.lesson.eps) for x in self._sample().split(16))
            level = torch.cat([scorer.logit_bounds(box).high for box in boxes]).quantile(0.95, 0)
            place.copy_((level.max() - level).view(place.shape))
            scorer.usual_energy.copy_(scorer.energy(self._sample()).mean())

    def _sample(self) -> Tensor:
        rows = self.typical_rows()
        return self.inputs(rows[evenly(len(rows), 256)])

    def spoil(self, count: int, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        good = self._good(count)
        spoiled = _by_tile(good, lambda tiles: self._add_defects(tiles, turn))
        change = (spoiled - good).abs().amax(1, keepdim=True)
        # A change counts for up to four times its area if it is strong, so that cracks count too.
        strength = change / (VISIBLE + self.lesson.eps)
        return spoiled, (strength > 1) * (strength / 8).clamp(0.25, 1), change > 1 / 255

    def _good(self, count: int) -> Tensor:
        """Training images, varied as far as their kind allows, so that none is memorised."""
        x, other = (self.lesson.images[self.draw(count)].float() for _ in range(2))
        if self.aligned:
            moved = warp(x.lerp(other, around(x, 0.6)), around(x, 0.03), 0.01, 0.01)
        elif self.texture:
            moved = warp(x, around(x, 0.1), 0.1, 0.5, mirror=True, padding="reflection")
        else:
            moved = warp(x, around(x, 0.1), 0.05, 0.1, padding="reflection")
        x = torch.where(uniform(x) < 0.4, x, sharpen(moved, 0.5))
        return (x * (1 + around(x, 0.05))).clamp(0, 1)

    @staticmethod
    def _add_defects(good: Tensor, turn: int) -> Tensor:
        x = good
        for at in range(turn * DEFECTS, (turn + 1) * DEFECTS):
            filling = FILLINGS[at % len(FILLINGS)](good).clamp(0, 1)
            x = x.lerp(filling, blob(x) * (uniform(x) < 0.85))
        return x.lerp(mark(good).clamp(0, 1), crack(x) * (uniform(x) < 0.85))


def _by_tile(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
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
