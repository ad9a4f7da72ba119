"""Local defects on parts and textures: is any patch unlike the good ones?"""

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.certified.features import StillFeatures
from principals.methods.certified.guard import Guard
from principals.methods.certified.heat import DimmedHeat, energy
from principals.methods.certified.pooling import Pooling
from principals.methods.certified.recipes.base import (
    ALIGNED,
    LARGE_EPS,
    NO_LAYOUT,
    Loss,
    PatchRecipe,
)
from principals.methods.certified.scorer import CertifiedScorer
from principals.methods.synthesis.defects import TILE, add_defects, by_tile
from principals.methods.synthesis.drawing import (
    around,
    blur,
    rows_of,
    sharpen,
    some_of,
    uniform,
    warp,
)
from principals.methods.synthesis.transplants import nudged, transplanted
from principals.methods.synthesis.variation import jostled, varied
from principals.methods.training_data import TrainingData
from principals.nn import Frontend
from principals.nn.interval import BoundedConv, BoundedNet

BATCH_PIXELS = 8 * TILE**2
FEW = 16  # pictures
TRANSPLANTED = 0.4  # the share of real defects that move to a good picture, unless aligned
VISIBLE = 0.025  # the least change, beyond eps, that counts as a defect


class Local(PatchRecipe):
    """A wide bank of filters, pooled, and two convolutions; each logit sees 42 pixels across."""

    side, detail, max_side = 128, 256, 1024
    default_steps, learning_rate = 2000, 1e-2
    hurried = True
    stride, coverage = 8, 1 / 16
    normal_weight, hard_weight = 2.0, 0.3
    defects: Tensor | None = None  # real ones, each with its mask as one more channel

    @classmethod
    def untrained(cls, frontend: Frontend, width: int) -> CertifiedScorer:
        channels, size = frontend.channels, frontend.size
        quarter, eighth = ((size[0] // by, size[1] // by) for by in (4, 8))
        stem = [
            BoundedConv(channels, 4 * width, 6, 4, 1, signed=True, grid=quarter),
            BoundedConv(4 * width, 4 * width, 1, grid=eighth, pooled=True),
            BoundedConv(4 * width, 3 * width, 3, 1, 1),
        ]
        head = BoundedConv(3 * width, 1, 1, grid=eighth)
        return CertifiedScorer(
            frontend,
            StillFeatures(torch.zeros(1, channels, *size)),
            BoundedNet([*stem, BoundedConv(3 * width, 3 * width, 3, 1, 1), head]),
            Pooling(cls.smoothing),
            Guard(frontend, grain=True),
            DimmedHeat(torch.zeros(())),
        )

    @classmethod
    def steps_for(cls, data: TrainingData) -> int:
        return cls.default_steps if data.eps <= LARGE_EPS else cls.default_steps * 3 // 4

    @property
    def aligned(self) -> bool:
        """Whether the part lies in the same place in every picture."""
        return self.data.layout > ALIGNED

    @property
    def texture(self) -> bool:
        """Whether one place is like any other."""
        return self.data.layout < NO_LAYOUT

    def prepare(self) -> Loss:
        self.defects = self.data.split_outliers()[0]
        if self.aligned:
            variance, mean = torch.var_mean(self._varied(), 0, correction=0, keepdim=True)
            # Aligned parts: look at what departs from the mean, most closely where little does.
            spread = blur(variance.mean(1, keepdim=True).sqrt(), 2)
            gain = 1 / (spread + 0.3 * spread.mean() + 1e-3)
            self.scorer.features = StillFeatures(mean, gain / gain.mean())
        else:
            x = self.inputs(rows_of(self.data.images, 256))
            colour = x.mean((0, 2, 3), keepdim=True).repeat(1, 1, *x.shape[2:])
            self.scorer.features = StillFeatures(self.scorer.frontend.blank(colour))
        return self.patch_loss(BATCH_PIXELS)

    def optimiser(self) -> tuple[float, bool]:
        return self.learning_rate, True

    def ramp(self) -> float:
        """Without a mean image to subtract, features form slowly, and early bounds kill them.

        With one, or with few pictures, late bounds would let it learn the pictures by heart.
        """
        return 0.4 if self.aligned or len(self.data.images) < FEW else 0.9

    def finish(self) -> None:
        """On aligned parts, level the logits, or the restless places would hide the quiet ones."""
        if not self.aligned:
            return
        scorer, sample = self.scorer, self._varied()
        boxes = (scorer.box(x, self.data.eps) for x in sample.split(16))
        level = torch.cat([scorer.logit_bounds(box).high for box in boxes]).quantile(0.95, 0)
        scorer.net.layers()[-1].position_bias = (level.max() - level)[..., None]  # (1, h, w, 1)
        scorer.heat = DimmedHeat(energy(scorer.features(sample, sample), DimmedHeat.CELL).mean())

    def _varied(self) -> Tensor:
        """Enough moved and relit copies to show how each place varies."""
        return self.scorer.frontend.blank(self._drifted(some_of(self.data.images, 256).float()))

    def synthesize(self, count: int, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        good = self._good(count)
        if self.defects is not None and turn % 2:
            return self._real(some_of(self.defects, count).float(), good)
        spoiled = by_tile(good, lambda tiles: add_defects(tiles, turn))
        change = (spoiled - good).abs().amax(1, keepdim=True)
        # A change counts for up to four times its area if it is strong, so that cracks count too.
        strength = change / (VISIBLE + self.data.eps)
        return spoiled, (strength > 1) * (strength / 8).clamp(0.25, 1), change > 1 / 255

    def _real(self, defects: Tensor, good: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same from real defects. Their masks are rough, so a wide rim is left unlabelled."""
        whole = nudged(
            defects, *((0.03, 0.03, False) if self.aligned else (0.1, 0.15, self.texture))
        )
        moves = uniform(good) < (0 if self.aligned else TRANSPLANTED)
        found = torch.where(moves, transplanted(defects, good), whole)
        masks = found[:, -1:]
        return found[:, :-1], masks, F.max_pool2d(masks, 9, 1, 4) > 0.05

    def _good(self, count: int) -> Tensor:
        """Training images, varied as far as their kind allows, so that none is memorised."""
        x, other = (some_of(self.data.images, count).float() for _ in range(2))
        if self.aligned:
            moved = warp(x.lerp(other, around(x, 0.6)), around(x, 0.03), 0.01, 0.01)
        elif self.texture:
            moved = warp(x, around(x, 0.1), 0.1, 0.5, mirror=True, padding="reflection")
        else:
            moved = jostled(x)
        x = torch.where(uniform(x) < 0.4, x, sharpen(moved, 0.5))
        return self._drifted((x * (1 + around(x, 0.05))).clamp(0, 1))

    def _drifted(self, x: Tensor) -> Tensor:
        """Many are at the ends of the tolerance, since those set the least threshold."""
        return varied(x, self.data.tolerance, extreme=0.5)
