"""Two methods with one score: an accurate one, and a certified one whose flags cannot be hidden."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from principals.data.survey import Survey
from principals.methods.base import SMALL_PICTURE, Fitted, Method, Request
from principals.methods.certified import Certified
from principals.methods.pretrained import Pretrained
from principals.methods.training_data import TrainingData
from principals.nn import Frontend
from principals.nn.frontend import resize
from principals.nn.scorer import BoundedScorer, Scorer

CAP = 0.1  # the accurate part's scores are squashed to within this of the threshold, which is zero
# Each logit by which the certified part flags a picture adds this much. So its narrow flags, which
# are the likeliest to be false, rank below the accurate part's clear ones.
FLAG_SLOPE = 0.05
HEAT_SPAN = 5.0
SECOND_HEAT = 0.4  # more would blur the pretrained part's finer heat
LOCAL_STEPS = 900  # under half of what the certified part takes alone, for nearly as many proofs


class Part(Scorer):
    """One of the pair's scorers, taking the pair's input and measured from its own threshold."""

    level: Tensor

    def __init__(self, frontend: Frontend, inner: Scorer) -> None:
        super().__init__()
        self.frontend, self.inner = frontend, inner
        self.register_buffer("level", torch.zeros(()))

    def prepared(self, x: Tensor) -> Tensor:
        """The pair's working picture, or as many of its latest frames as this part takes."""
        planes = self.inner.frontend.frames * self.frontend.channels
        return self.frontend.within_range(x)[:, -planes:]

    @abstractmethod
    def scaled(self, scores: Tensor) -> Tensor:
        """From the inner scorer's scale to the pair's."""

    @abstractmethod
    def unscaled(self, score: float) -> float:
        """How far the inner scorer is above its own threshold, at this score of the pair's."""

    def forward(self, x: Tensor) -> Tensor:
        return self.scaled(self.inner(self.prepared(x)))

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, heat = self.inner.explain(self.prepared(x))
        return self.scaled(scores), heat - self.level

    def heat_range(self, threshold: float) -> tuple[float, float]:
        return -HEAT_SPAN, HEAT_SPAN

    def pardon(self, x: Tensor, threshold: float, eps: float) -> float:
        """Clean scores are all that must pass, since no normal verdict of a pair is certified."""
        return self.inner.pardon(
            self.prepared(x), float(self.level) + self.unscaled(threshold), 0.0
        )

    def warmup(self) -> Self:
        twin = type(self)(self.frontend, self.inner.warmup())
        twin.level = self.level
        return twin


class SquashedPart(Part):
    """Whatever an attacker does, it stays within CAP of zero."""

    def scaled(self, scores: Tensor) -> Tensor:
        excess = scores - self.level
        return CAP * (excess / (excess.abs() + HEAT_SPAN))

    def unscaled(self, score: float) -> float:
        return HEAT_SPAN * score / max(CAP - abs(score), 1e-3 * CAP)


class BoundedPart(Part, BoundedScorer):
    """Its bounds are the inner scorer's, with room for the rounding of one more resize."""

    inner: BoundedScorer

    def scaled(self, scores: Tensor) -> Tensor:
        excess = scores - self.level
        return torch.minimum(excess, FLAG_SLOPE * excess)

    def unscaled(self, score: float) -> float:
        return max(score, score / FLAG_SLOPE)

    def bounds(
        self, x: Tensor, eps: float | Tensor, stored: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        # Clamping, and each step of `scaled`, are increasing, rounded or not, so need no margin.
        margin = self.frontend.margin(x, stored)
        low, high = self.inner.bounds(self.prepared(x), eps + margin)
        return self.scaled(low), self.scaled(high)


class PairedScorer(BoundedScorer):
    """The larger of its parts' scores."""

    def __init__(self, pretrained: Part, certified: BoundedPart) -> None:
        super().__init__()
        self.frontend, self.pretrained, self.certified = certified.frontend, pretrained, certified
        self.least_gap = pretrained.inner.least_gap

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(self.pretrained(x), self.certified(x))

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The accurate part's heat, raised a little wherever the other part flags the picture."""
        (first, fine), (second, coarse) = self.pretrained.explain(x), self.certified.explain(x)
        flagged = resize(coarse, (fine.shape[2], fine.shape[3])).clamp(0.0, HEAT_SPAN)
        return torch.maximum(first, second), fine + SECOND_HEAT * flagged

    def bounds(
        self, x: Tensor, eps: float | Tensor, stored: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        low, high = self.certified.bounds(x, eps, stored)
        return low.clamp(min=-CAP), high.clamp(min=CAP)

    def part_scores(self, x: Tensor) -> Tensor:
        return torch.stack([part.inner(part.prepared(x)) for part in self._both()], 1)

    def evidence(
        self, x: Tensor, part_scores: Tensor, eps: float, stored: tuple[int, int] | None = None
    ) -> Tensor:
        """Clean scores will do: a tampered picture has a certified flag only if the clean has."""
        return part_scores

    def adopt(self, thresholds: Sequence[float]) -> float:
        for part, threshold in zip(self._both(), thresholds, strict=True):
            part.level = part.level.new_tensor(part.inner.adopt([threshold]))
        return 0.0

    def levels(self) -> dict[str, float]:
        return {
            name: float(part.level) for name, part in zip(self.parts(), self._both(), strict=True)
        }

    def combined(self, part_scores: Tensor) -> Tensor:
        return torch.maximum(
            *(p.scaled(s) for p, s in zip(self._both(), part_scores.T, strict=True))
        )

    def heat_range(self, threshold: float) -> tuple[float, float]:
        return -HEAT_SPAN, HEAT_SPAN

    def warmup(self) -> PairedScorer:
        return PairedScorer(self.pretrained, self.certified.warmup())

    def pardon(self, x: Tensor, threshold: float, eps: float) -> float:
        return max(part.pardon(x, threshold, eps) for part in self._both())

    def parts(self) -> dict[str, Scorer]:
        return {"pretrained": self.pretrained, "certified": self.certified}

    def typical(self) -> Tensor | None:
        return self.certified.inner.typical()

    def _both(self) -> tuple[Part, Part]:
        return self.pretrained, self.certified


@dataclass(frozen=True, kw_only=True)
class Paired(Method):
    """`kind` and `steps` go to the certified part; `size` and `backbone`, to the pretrained one."""

    pretrained: Pretrained
    certified: Certified

    options = (*Pretrained.options, *Certified.options)
    learns_from_outliers, locator = Certified.learns_from_outliers, Certified.locator

    @classmethod
    def plan(cls, request: Request, **options: Any) -> Self:
        def own(method: type[Method]) -> dict[str, Any]:
            return {name: value for name, value in options.items() if name in method.options}

        if request.kind == "local":
            options = {"steps": LOCAL_STEPS, **options}
        certified = Certified.plan(
            replace(request, method="certified", size=None), **own(Certified)
        )
        pretrained = Pretrained.plan(replace(request, method="pretrained"), **own(Pretrained))
        size = max(pretrained.size, certified.size, key=math.prod)
        return cls(**request.shared(size), pretrained=pretrained, certified=certified)

    @classmethod
    def still_kind(cls, seen: Survey) -> str:
        """The pretrained part notices another kind of thing, so the other looks for defects."""
        return "local" if math.prod(seen.size) > SMALL_PICTURE else "whole"

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        parts: dict[str, type[Method]] = {"pretrained": Pretrained, "certified": Certified}
        return super().from_json(saved | {k: part.from_json(saved[k]) for k, part in parts.items()})

    @property
    def lags(self) -> tuple[int, ...]:
        return self.certified.lags

    @property
    def footprint(self) -> int:
        return max(self.pretrained.footprint, self.certified.footprint)

    @property
    def room(self) -> int:
        return min(self.pretrained.room, self.certified.room)

    def summary(self) -> dict[str, str]:
        return {
            **self.pretrained.summary(),
            "certified part": "at {}x{}".format(*self.certified.size),
        }

    def build(self) -> PairedScorer:
        return self._joined(self.pretrained.build(), self.certified.build())

    def learn(self, data: TrainingData) -> PairedScorer:
        parts = (part.learn(data.resized(part.size)) for part in (self.pretrained, self.certified))
        scorer = self._joined(*parts).to(data.images.device)
        scorer.frontend.ignore(data.keep)
        return scorer

    def validate(self, data: TrainingData) -> Fitted:
        """The accurate part goes first, so that the other never learns from its suspects."""
        first = self.pretrained.validate(data.resized(self.pretrained.size))
        smaller = replace(data.resized(self.certified.size), known_suspects=first.suspects)
        second = self.certified.validate(smaller)
        scorer = self._joined(first.scorer, second.scorer).to(data.images.device)
        scorer.frontend.ignore(data.keep)
        scores = torch.cat([first.scores, second.scores], 1)
        unseen = scores.masked_fill(torch.cat([first.unseen, second.unseen], 1).isnan(), torch.nan)

        def blind(x: Tensor, rows: Tensor) -> Tensor:
            inputs = scorer.pretrained.prepared(x), scorer.certified.prepared(x)
            return torch.cat([first.blind(inputs[0], rows), second.blind(inputs[1], rows)], 1)

        floors = first.floors + second.floors
        return Fitted(scorer, scores, unseen, first.suspects, first.trained, floors, blind)

    def _joined(self, pretrained: Scorer, certified: Scorer) -> PairedScorer:
        frontend = Frontend(self.channels, self.size, len(self.lags), self.masked)
        return PairedScorer(SquashedPart(frontend, pretrained), BoundedPart(frontend, certified))
