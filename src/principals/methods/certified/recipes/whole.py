"""Whole-image novelty: is this the kind of thing that was learned?

The network has one output for each way of spoiling an image, which makes it notice more than one
output would. After training they are averaged into one.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.certified.features import StillFeatures
from principals.methods.certified.guard import Guard
from principals.methods.certified.heat import ResidualHeat
from principals.methods.certified.pooling import Pooling
from principals.methods.certified.recipes.base import NO_LAYOUT, Loss, Recipe
from principals.methods.certified.scorer import CertifiedScorer
from principals.methods.synthesis.drawing import (
    around,
    rows_of,
    sharpen,
    some_of,
    uniform,
    warp,
)
from principals.methods.synthesis.novelties import EXPOSURES, NOVELTIES
from principals.methods.training_data import TrainingData
from principals.nn import Frontend
from principals.nn.interval import BoundedConv, BoundedNet

BATCH = 64  # normal images, and as many spoiled
HIDDEN = 192
COMPONENTS = 16  # of the principal subspace behind the heat map
_CHUNK = 64


class Whole(Recipe):
    """Two strided convolutions and two dense layers."""

    side, max_side = 32, 128
    default_steps, learning_rate = 2500, 6e-3

    @classmethod
    def untrained(cls, frontend: Frontend, width: int) -> CertifiedScorer:
        channels, size = frontend.channels, frontend.size
        layers = [
            BoundedConv(channels, width, 4, 2, 1, signed=True),
            BoundedConv(width, 2 * width, 4, 2, 1),
            BoundedConv(2 * width, HIDDEN, (size[0] // 4, size[1] // 4)),
            BoundedConv(HIDDEN, HIDDEN, 1),
            BoundedConv(HIDDEN, 1, 1),
        ]
        return CertifiedScorer(
            frontend,
            StillFeatures(torch.zeros(1, channels, *size)),
            BoundedNet(layers),
            Pooling(cls.smoothing),
            Guard(frontend, grain=False),
            ResidualHeat(torch.zeros(channels * math.prod(size), COMPONENTS)),
        )

    @classmethod
    def steps_for(cls, data: TrainingData) -> int:
        """With no layout to learn, a long fit ends up passing whatever has strong contrast."""
        return round(cls.default_steps * (0.36 if data.layout < NO_LAYOUT else 1))

    def radius(self) -> float:
        """Small budgets are doubled: on varied images, that tightens bounds at little cost."""
        return max(1.1 * self.data.eps, min(2 * self.data.eps, 16 / 255))

    def prepare(self) -> Loss:
        self._fit_subspace()
        novelties = [*NOVELTIES, *(EXPOSURES if self.data.layout < NO_LAYOUT else ())]
        if (outliers := self.data.outliers) is not None:
            novelties += [lambda x: some_of(outliers, len(x)).float()] * len(novelties)
        kinds, device = len(novelties), self.data.images.device
        self.scorer.net[-1] = BoundedConv(HIDDEN, kinds, 1).to(device)
        chunks = max(2, self.steps // 2 // kinds)

        def every_kind(_: int) -> Tensor:
            """The kinds in turn, so that a row's number says which kind it is."""
            drawn = [sharpen(synthesize(self._good()), 2.5) for synthesize in novelties]
            return torch.stack(drawn, 1).flatten(0, 1)

        bad = self.bank(every_kind, chunks)
        good = self.bank(lambda _: sharpen(self._good(), 0.9), max(2, self.steps // 4))

        def loss(radius: Tensor) -> Tensor:
            rows = rows_of(bad, BATCH)
            x = torch.cat([some_of(good, BATCH), bad[rows]]) / 255
            low, high = self.scorer.logit_bounds(self.scorer.box(x, radius))
            own = rows[:, None] % kinds == torch.arange(kinds, device=device)
            misses = F.softplus(-low[BATCH:].flatten(1)) * own
            return F.softplus(high[:BATCH]).mean() + misses.sum() / BATCH

        return loss

    @torch.no_grad()
    def finish(self) -> None:
        """Average the outputs, trusting each the more the less an attacker can move it."""
        low, high = self.scorer.logit_bounds(
            self.scorer.box(self.inputs(rows_of(self.data.images, 512)), self.radius())
        )
        widths = (high - low).mean((0, 2, 3))
        trust = 1 / (widths + 0.2 * widths.mean())
        trust /= trust.sum()
        heads, head = self.scorer.net.layers()[-1], BoundedConv(HIDDEN, 1, 1)
        head.weight.copy_((trust @ heads.weight.flatten(1)).view(head.weight.shape))
        head.bias.copy_(trust @ heads.bias)
        self.scorer.net[-1] = head.to(heads.bias.device)

    def _good(self) -> Tensor:
        """Training images, half of them nudged."""
        x = some_of(self.data.images, _CHUNK).float()
        nudged = warp(x, around(x, 0.08), 0.04, 0.04, bend=0.02)
        return torch.where(uniform(x) < 0.5, x, nudged)

    def _fit_subspace(self) -> None:
        x = self.inputs(rows_of(self.data.images, 1024))
        self.scorer.features = StillFeatures(x.mean(0, keepdim=True))
        self.scorer.heat = ResidualHeat(torch.pca_lowrank(x.flatten(1), COMPONENTS)[2].contiguous())
