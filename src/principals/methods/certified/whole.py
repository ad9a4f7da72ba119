"""Whole-image novelty: is this the kind of thing that was learned?

The network has one output for each way of spoiling an image, which makes it notice more than one
output would. After training they are averaged into one.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.certified.drawing import (
    around,
    blur,
    coordinates,
    field,
    log_uniform,
    normal,
    rotated,
    sharpen,
    stroke,
    uniform,
    warp,
)
from principals.methods.certified.recipe import Loss, Recipe
from principals.methods.certified.scorer import COMPONENTS
from principals.methods.spec import Spec
from principals.nn.interval import BoundedConv, BoundedNet

BATCH = 64  # normal images, and as many spoiled
HIDDEN = 192
_CHUNK = 64


def _quarters(x: Tensor, least: int) -> Tensor:
    return uniform(x, least, 4).floor() * math.pi / 2


def turn(x: Tensor) -> Tensor:
    return warp(x, uniform(x, 0.7, 2 * math.pi - 0.7), 0.3, 0.15, mirror=True)


def quarter_turn(x: Tensor) -> Tensor:
    return warp(x, _quarters(x, 1), 0.05, 0.05, mirror=True)


def bend(x: Tensor) -> Tensor:
    return warp(x, around(x, 0.3), 0.3, 0.1, bend=0.22)


def blend(x: Tensor) -> Tensor:
    return x.lerp(turn(x).roll(1, 0), (4 * field(x, 3)).sigmoid())


def splice(x: Tensor) -> Tensor:
    """One side of a random line comes from a moved copy."""
    side = rotated(*coordinates(x), around(x, math.pi))[0] - uniform(x, -0.15, 0.2)
    moved = warp(x, _quarters(x, 0) + around(x, 0.4), 0.25, 0.35, bend=0.1, mirror=True)
    return x.lerp(moved, (12 * side).sigmoid())


def shift(x: Tensor) -> Tensor:
    return warp(x, around(x, 0.1), 0.1, 0.6, padding="reflection")


def shrink(x: Tensor) -> Tensor:
    scale = uniform(x, 1.4, 2.2)
    return warp(x, around(x, 0.3), (scale, scale), 0.35, padding="reflection")


def scribble(x: Tensor) -> Tensor:
    """The image's own pixels, laid out again along random curves."""
    busy = blur(x.std(0, correction=0).mean(0)[None, None], 2)
    layout = busy / (busy.max() + 1e-6) * uniform(x, 1.5, 4) - field(x, 4).abs()
    by_brightness = x.flatten(2).take_along_dim(x.mean(1, keepdim=True).flatten(2).argsort(), 2)
    ranks = layout.flatten(2).argsort().argsort()
    return blur(by_brightness.take_along_dim(ranks, 2).view(x.shape), 0.5)


def erase(x: Tensor) -> Tensor:
    hole = stroke(x, uniform(x, 0.4, 0.9), uniform(x, 0.2, 0.4), 0.55)
    return x.lerp(x.amin((2, 3), keepdim=True).expand_as(x), (3 * hole).clamp(0, 1))


def relight(x: Tensor) -> Tensor:
    mean = x.mean((2, 3), keepdim=True)
    light = 0.12 * normal(x) + 0.05 * normal(x, x.shape[1])
    return (turn(x) - mean) * log_uniform(x, 0.5, 2.2) + mean + light


def recolour(x: Tensor) -> Tensor:
    """Mix the colours at random, and shift them. On grey images only the shift remains."""
    grey, channels = x.mean(1, keepdim=True), x.shape[1]
    mixing = normal(x, channels**2).view(len(x), channels, channels)
    colours = (mixing @ (x - grey).flatten(2)).view(x.shape)
    return grey + colours - colours.mean(1, keepdim=True) + 0.06 * normal(x, channels)


def invert(x: Tensor) -> Tensor:
    return 1 - warp(x, around(x, 0.3), 0.1, 0.1, mirror=True)


def defocus(x: Tensor) -> Tensor:
    return blur(x, math.sqrt(x[0, 0].numel()) / 10)


def clouds(x: Tensor) -> Tensor:
    """Noise with a spectrum like a photograph's, from nearly flat to strong."""
    noise = 0.12 * normal(x) + 0.06 * normal(x, x.shape[1])
    for cells, strength in ((2, 0.12), (4, 0.14), (8, 0.11), (16, 0.06)):
        noise = noise + strength * (field(x, cells) + 0.3 * field(x, cells, x.shape[1]))
    return 0.47 + uniform(x, 0.1, 1.3) * noise


SPOILERS: tuple[Callable[[Tensor], Tensor], ...] = (
    *(turn, bend, splice, scribble, recolour) * 2,
    *(quarter_turn, blend, shift, shrink, erase, relight, invert, defocus, clouds),
)


class Whole(Recipe):
    """Two strided convolutions and two dense layers."""

    side, max_side = 32, 128
    default_steps, learning_rate = 2500, 6e-3

    @classmethod
    def network(cls, spec: Spec) -> BoundedNet:
        return BoundedNet(
            [
                BoundedConv(spec.channels, spec.width, 4, 2, 1, signed=True),
                BoundedConv(spec.width, 2 * spec.width, 4, 2, 1),
                BoundedConv(2 * spec.width, HIDDEN, (spec.size[0] // 4, spec.size[1] // 4)),
                BoundedConv(HIDDEN, HIDDEN, 1),
                BoundedConv(HIDDEN, 1, 1),
            ]
        )

    def radius(self) -> float:
        """Small budgets are doubled: on varied images, that tightens bounds at little cost."""
        return max(1.1 * self.lesson.eps, min(2 * self.lesson.eps, 16 / 255))

    def prepare(self) -> Loss:
        self._fit_subspace()
        spoilers = list(SPOILERS)
        if (outliers := self.lesson.outliers) is not None:
            spoilers += [lambda x: outliers[self.draw(len(x), outliers)].float()] * len(spoilers)
        kinds, device = len(spoilers), self.lesson.images.device
        self.scorer.net[-1] = BoundedConv(HIDDEN, kinds, 1).to(device)
        chunks = max(2, self.steps // 2 // kinds)
        # A chunk has every kind, in turn, so that a row's number says which kind it is.
        bad = self.bank(
            lambda _: torch.stack([sharpen(s(self._good()), 2.5) for s in spoilers], 1).flatten(
                0, 1
            ),
            chunks,
        )
        good = self.bank(lambda _: sharpen(self._good(), 0.9), max(2, self.steps // 4))

        def loss(radius: Tensor) -> Tensor:
            rows = self.draw(BATCH, bad)
            x = torch.cat([good[self.draw(BATCH, good)], bad[rows]]) / 255
            low, high = self.scorer.logit_bounds(self.scorer.box(x, radius))
            own = rows[:, None] % kinds == torch.arange(kinds, device=device)
            misses = F.softplus(-low[BATCH:].flatten(1)) * own
            return F.softplus(high[:BATCH]).mean() + misses.sum() / BATCH

        return loss

    @torch.no_grad()
    def finish(self) -> None:
        """Average the outputs, trusting each the more the less an attacker can move it."""
        low, high = self.scorer.logit_bounds(
            self.scorer.box(self.inputs(self.draw(512)), self.radius())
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
        x = self.lesson.images[self.draw(_CHUNK)].float()
        nudged = warp(x, around(x, 0.08), 0.04, 0.04, bend=0.02)
        return torch.where(uniform(x) < 0.5, x, nudged)

    def _fit_subspace(self) -> None:
        x = self.inputs(self.draw(1024))
        self.scorer.features.usual.copy_(x.mean(0))
        assert self.scorer.basis is not None
        self.scorer.basis.copy_(torch.pca_lowrank(x.flatten(1), COMPONENTS)[2])
