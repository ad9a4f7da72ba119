"""Builds and trains the certified scorer for any kind of data."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from principals.data.splits import evenly
from principals.methods.base import Method, Request
from principals.methods.certified.pooling import Pooling
from principals.methods.certified.recipes.base import Recipe
from principals.methods.certified.recipes.local import Local
from principals.methods.certified.recipes.video import Video
from principals.methods.certified.recipes.whole import Whole
from principals.methods.certified.scorer import CertifiedScorer
from principals.methods.synthesis.variation import varied
from principals.methods.training_data import TrainingData
from principals.nn import Frontend
from principals.nn.interval import Interval
from principals.nn.training import run_training, training_steps, trapezoid

RECIPES: dict[str, type[Recipe]] = {"whole": Whole, "local": Local, "video": Video}
WEIGHT_DECAY = 0.1
_GUARD_PICTURES = 2000
_VARIED_COPIES = 200  # at least, so that the guard sees the whole tolerance


@dataclass(frozen=True, kw_only=True)
class Certified(Method):
    """Interval bound propagation, on a network that learns from synthetic anomalies."""

    width: int = 16  # channels after the first convolution
    steps: int | None = None  # overrides the recipe

    options = ("steps",)
    learns_from_outliers, locator = True, "pretrained"
    limits: ClassVar = {"width": 256, "steps": 10**9}

    @classmethod
    def plan(cls, request: Request, **options: Any) -> Self:
        recipe = RECIPES[request.kind]
        size = request.working_size(min(request.side, recipe.side), recipe.stride)
        return cls(**request.shared(size), **options)

    @property
    def lags(self) -> tuple[int, ...]:
        return RECIPES[self.kind].lags

    @property
    def footprint(self) -> int:
        return self.width * math.prod(self.size)

    def build(self) -> CertifiedScorer:
        recipe = RECIPES[self.kind]
        self.check_area(recipe.max_side)
        frontend = Frontend(self.channels, self.size, len(self.lags), self.masked)
        return recipe.untrained(frontend, self.width)

    def learn(self, data: TrainingData) -> CertifiedScorer:
        scorer = self.build().to(data.images.device)
        scorer.frontend.ignore(data.keep)
        steps = self.steps or RECIPES[self.kind].steps_for(data.eps)
        recipe = RECIPES[self.kind](scorer, data, steps)
        with torch.no_grad():
            loss = recipe.prepare()
        hidden = scorer.net.layers()[:-1]
        for layer in hidden:
            layer.start()
        progress = torch.arange(steps, device=data.images.device) / steps
        radii = recipe.radius() * (progress / recipe.ramp()).clamp(max=1) ** 2
        run = training_steps(
            scorer,
            lambda step: loss(radii[step]),
            trapezoid(steps),
            recipe.learning_rate,
            WEIGHT_DECAY,
            decoupled=True,
            orthogonal=[layer.weight for layer in hidden if recipe.orthogonal],
        )
        run_training(run, steps)
        with torch.no_grad():
            for layer in hidden:
                layer.finish()
            recipe.finish()
            offset = scorer.eval().net.layers()[-1].take_bias()[0]
            scorer.pooling = Pooling(recipe.smoothing, offset)
            _set_guard(recipe)
        return scorer


def _set_guard(recipe: Recipe) -> None:
    scorer, data = recipe.scorer, recipe.data
    rows = recipe.typical_rows()
    rows = rows[evenly(len(rows), _GUARD_PICTURES)]
    # Few enough that most pictures are not prototypes, and so show the usual distance to one.
    chosen = rows[evenly(len(rows), min(len(scorer.guard.prototypes), len(rows) // 4 + 1))]
    scorer.guard.choose_prototypes(recipe.inputs(chosen)[:, -scorer.frontend.channels :])
    seen, scores = [], []
    for part in rows.repeat(_VARIED_COPIES // len(rows) + 1).split(16):
        box = scorer.box(varied(recipe.inputs(part), data.tolerance, extreme=True), data.eps)
        seen.append(scorer.guard.statistic_bounds(box))
        scores.append(scorer.net_bounds(box))
    independent = len(rows) if data.starts is None else len(data.starts.unique())
    scorer.guard.set_range(_joined(seen), _joined(scores), independent)


def _joined(parts: list[Interval]) -> Interval:
    return Interval(*(torch.cat(ends) for ends in zip(*parts, strict=True)))
