"""Builds and trains the certified scorer for any kind of data."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from principals.data.splits import evenly
from principals.data.survey import working_size
from principals.errors import PrincipalsError
from principals.methods.base import Method, Request
from principals.methods.certified.detail import ENVELOPES, FILTERS, FLOOR, DetailedScorer
from principals.methods.certified.pooling import Pooling
from principals.methods.certified.recipes.base import Recipe
from principals.methods.certified.recipes.detail import learn_envelopes
from principals.methods.certified.recipes.local import Local
from principals.methods.certified.recipes.video import Video
from principals.methods.certified.recipes.whole import Whole
from principals.methods.certified.scorer import CertifiedScorer
from principals.methods.synthesis.variation import varied
from principals.methods.training_data import TrainingData
from principals.nn import Frontend
from principals.nn.envelopes import Envelopes
from principals.nn.interval import Interval
from principals.nn.training import run_training, training_steps, trapezoid
from principals.support.runtime import mixed_precision

RECIPES: dict[str, type[Recipe]] = {"whole": Whole, "local": Local, "video": Video}
WEIGHT_DECAY = 0.1
DETAIL_STEPS = 700  # at most; envelopes gain nothing from more
_GUARD_PICTURES = 2000
_VARIED_COPIES = 200  # at least, so that the guard sees the whole tolerance


@dataclass(frozen=True, kw_only=True)
class Certified(Method):
    """Interval bound propagation, on a network that learns from synthetic anomalies."""

    width: int = 16  # channels after the first convolution
    steps: int | None = None  # overrides the recipe
    coarse: tuple[int, int] | None = None  # the network's size, if envelopes look closer

    options = ("steps",)
    learns_from_outliers, locator = True, "pretrained"
    limits: ClassVar = {"width": 256, "steps": 10**9}

    def __post_init__(self) -> None:
        super().__post_init__()
        sides = zip(self.coarse or self.size, self.size, strict=True)
        if not all(type(side) is int and 8 <= side <= most for side, most in sides):
            raise PrincipalsError("the network's size must lie between 8 and the working size")

    @classmethod
    def plan(cls, request: Request, **options: Any) -> Self:
        recipe = RECIPES[request.kind]
        size = request.working_size(min(request.side, recipe.detail or recipe.side), recipe.stride)
        if recipe.detail:  # the network keeps to its own side, or to that share of a larger size
            side = max(recipe.side, round(math.sqrt(math.prod(size)) * recipe.side / recipe.detail))
            options["coarse"] = tuple(
                map(min, size, working_size(size, side, recipe.stride), strict=True)
            )
        return cls(**request.shared(size), **options)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        coarse = saved.get("coarse")
        return super().from_json(saved | {"coarse": coarse and tuple(coarse)})

    @property
    def lags(self) -> tuple[int, ...]:
        return RECIPES[self.kind].lags

    @property
    def footprint(self) -> int:
        return self.width * math.prod(self.size)

    def summary(self) -> dict[str, str]:
        return {"network": "at {}x{}".format(*self.coarse)} if self.coarse else {}

    def build(self) -> CertifiedScorer | DetailedScorer:
        self.check_area(RECIPES[self.kind].max_side)
        if self.coarse is None:
            return self._network()
        return self._detailed(self._network(), Envelopes(self.size, FILTERS, ENVELOPES))

    def learn(self, data: TrainingData) -> CertifiedScorer | DetailedScorer:
        steps = self.steps or RECIPES[self.kind].steps_for(data)
        if self.coarse is None:
            return self._trained_network(data, steps)
        envelopes, highest = learn_envelopes(data, min(steps, DETAIL_STEPS))
        network = self._trained_network(data.resized(self.coarse), steps, highest - FLOOR)
        scorer = self._detailed(network, envelopes)
        scorer.frontend.ignore(data.keep)
        return scorer

    def _network(self) -> CertifiedScorer:
        frontend = Frontend(self.channels, self.coarse or self.size, len(self.lags), self.masked)
        return RECIPES[self.kind].untrained(frontend, self.width)

    def _detailed(self, network: CertifiedScorer, envelopes: Envelopes) -> DetailedScorer:
        frontend = Frontend(self.channels, self.size, masked=self.masked)
        return DetailedScorer(frontend, network, envelopes)

    def _trained_network(
        self, data: TrainingData, steps: int, headroom: float = 0.0
    ) -> CertifiedScorer:
        """Its guard's flags clear the good pictures by `headroom` more, for what is added later."""
        scorer = self._network().to(data.images.device)
        scorer.frontend.ignore(data.keep)
        recipe = RECIPES[self.kind](scorer, data, steps)
        with torch.no_grad():
            loss = recipe.prepare()
        hidden = scorer.net.layers()[:-1]
        for layer in hidden:
            layer.start()
        progress = torch.arange(steps, device=data.images.device) / steps
        radii = recipe.radius() * (progress / recipe.ramp()).clamp(max=1) ** 2

        def at_step(step: int) -> Tensor:
            with mixed_precision(data.images.device) if recipe.hurried else nullcontext():
                return loss(radii[step])

        learning_rate, by_muon = recipe.optimiser()
        run = training_steps(
            scorer,
            at_step,
            trapezoid(steps),
            learning_rate,
            WEIGHT_DECAY,
            decoupled=True,
            orthogonal=[layer.weight for layer in hidden if by_muon],
        )
        run_training(run, steps)
        with torch.no_grad():
            for layer in hidden:
                layer.finish()
            recipe.finish()
            offset = scorer.eval().net.layers()[-1].take_bias()[0]
            scorer.pooling = Pooling(recipe.smoothing, offset)
            _set_guard(recipe, headroom)
        return scorer


def _set_guard(recipe: Recipe, headroom: float) -> None:
    scorer, data = recipe.scorer, recipe.data
    rows = recipe.typical_rows()
    rows = rows[evenly(len(rows), _GUARD_PICTURES)]
    # Few enough that most pictures are not prototypes, and so show the usual distance to one.
    chosen = rows[evenly(len(rows), min(len(scorer.guard.prototypes), len(rows) // 4 + 1))]
    scorer.guard.choose_prototypes(recipe.inputs(chosen)[:, -scorer.frontend.channels :])
    seen, scores = [], []
    for part in rows.repeat(_VARIED_COPIES // len(rows) + 1).split(16):
        box = scorer.box(varied(recipe.inputs(part), data.tolerance, extreme=1), data.eps)
        seen.append(scorer.guard.statistic_bounds(box))
        scores.append(scorer.net_bounds(box))
    independent = len(rows) if data.starts is None else len(data.starts.unique())
    low, high = _joined(scores)
    scorer.guard.set_range(_joined(seen), Interval(low, high + headroom), independent)


def _joined(parts: list[Interval]) -> Interval:
    return Interval(*(torch.cat(ends) for ends in zip(*parts, strict=True)))
