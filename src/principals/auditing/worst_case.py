"""One batch's worst case: every image that any attack finds is scored by every part."""

from dataclasses import replace

import torch
from torch import Tensor

from principals.attacks import ATTACKS, AttackConfig, Outcome, attack
from principals.attacks.catalogue import mean_score
from principals.attacks.objectives import ScoreFn
from principals.auditing.canvas import Canvas, Rows
from principals.errors import PrincipalsError
from principals.nn.scorer import BoundedScorer, Scorer

# Besides the parts' own names, the things that are scored.
WHOLE = "whole"
CERTIFIED_FLAG = "certified flag"  # a pair's lower bound, which certifies a flag when it is high

Scores = dict[str, Tensor]


def parts_of(scorer: ScoreFn) -> dict[str, Scorer]:
    """Empty for a scorer in one piece."""
    return scorer.parts() if isinstance(scorer, Scorer) else {}


class WorstCase:
    """Runs attacks on a batch, and keeps each image's least favourable scores.

    `flag_eps` is the budget at which a pair certifies its flags.
    """

    def __init__(
        self, scorer: ScoreFn, x: Tensor, anomalous: Tensor, config: AttackConfig, flag_eps: float
    ) -> None:
        self.anomalous, self.y, self.config = anomalous, 1.0 - 2.0 * anomalous, config
        self.parts, self.canvas = parts_of(scorer), Canvas(scorer, x)
        self.scorers: dict[str, ScoreFn] = {WHOLE: scorer, **self.parts}
        self.bounds = {
            name: _finite_bounds(part, x, config.eps)
            for name, part in self.scorers.items()
            if isinstance(part, BoundedScorer)
        }
        proving = {n: part for n, part in self.parts.items() if isinstance(part, BoundedScorer)}
        if proving:
            self.scorers[CERTIFIED_FLAG] = lambda x: _largest(
                [part.bounds(x, flag_eps)[0] for part in proving.values()]
            )
        self.clean = self._score(x, {})
        if proving:
            # A tampered image's box holds a picture within `beyond` of the untampered one, and its
            # lower bound cannot exceed that picture's score.
            beyond = config.eps - flag_eps
            ceilings = [
                _finite_bounds(part, x, beyond)[1] if beyond > 0 else self.clean[name]
                for name, part in proving.items()
            ]
            self.bounds[CERTIFIED_FLAG] = torch.full_like(self.y, -torch.inf), _largest(ceilings)
        self.attacked = {name: scores.clone() for name, scores in self.clean.items()}
        self.alone: Scores = {}  # the whole's worst scores under each attack
        # The images, on the canvas, that did the whole most harm, of those that may be saved.
        self.found = Outcome(self.canvas.pixels.clone(), self.clean[WHOLE].clone())
        if config.on_grid:
            self.found.scores[:] = self._score(self.images(), {})[WHOLE]

    def run(
        self, name: str, aim: str, rows: Tensor, config: AttackConfig, listed_as: str = ""
    ) -> Tensor:
        """Attack one scorer on some rows. Returns the harm to it there, and -inf elsewhere."""
        harm = torch.full_like(self.y, -torch.inf)
        if not rows.any():
            return harm
        chosen: Rows = slice(None) if rows.all() else rows  # a slice copies nothing
        within_eps = ATTACKS[name].within_eps
        on_copy = self.canvas.reduced and within_eps
        start = self.canvas.pixels if within_eps else self.canvas.stored
        effort = replace(config, on_grid=config.on_grid and not on_copy)
        images, known = attack(
            name, self.scorers[aim], start[chosen], self.anomalous[chosen], effort
        )
        if on_copy:
            scores = self._score(self.canvas.restore(images, chosen, config), {})
        else:
            scores = self._score(images, {aim: known})
        listed = self.alone.setdefault(listed_as or name, self.clean[WHOLE].clone())
        listed[chosen] = self._worse(listed[chosen], scores[WHOLE], chosen)
        if within_eps:
            self._keep(images, scores, chosen)
        harm[chosen] = self.y[chosen] * scores[aim]
        return harm

    def images(self) -> Tensor:
        """`found`, at the stored size."""
        return self.canvas.restore(self.found.images, slice(None), self.config)

    def scores(self, aim: str) -> Scores:
        """One scorer's least favourable scores: clean, attacked and, with bounds, certified."""
        found = {"clean": self.clean[aim], "attacked": self.attacked[aim]}
        if aim in self.bounds:
            found["certified"] = torch.where(self.anomalous, *self.bounds[aim])
        return found

    def _score(self, x: Tensor, known: Scores) -> Scores:
        """A pair's score is the largest of its parts', so it needs no pass of its own."""
        scores = {
            name: known[name] if name in known else mean_score(scorer, x, self.config.draws)
            for name, scorer in self.scorers.items()
            if name != WHOLE or not self.parts
        }
        if self.parts:
            scores[WHOLE] = _largest([scores[name] for name in self.parts])
        return scores

    def _worse(self, a: Tensor, b: Tensor, rows: Rows) -> Tensor:
        return torch.where(self.y[rows] * b > self.y[rows] * a, b, a)

    def _keep(self, images: Tensor, scores: Scores, rows: Rows) -> None:
        for name, (low, high) in self.bounds.items():
            if not ((low[rows] <= scores[name]) & (scores[name] <= high[rows])).all():
                raise AssertionError(
                    "an attack passed a certified bound; please report this as a bug"
                )
        for name, kept in self.attacked.items():
            kept[rows] = self._worse(kept[rows], scores[name], rows)
        worse = self.y[rows] * scores[WHOLE] > self.y[rows] * self.found.scores[rows]
        at = torch.arange(len(self.y), device=self.y.device)[rows][worse]
        self.found.images[at], self.found.scores[at] = images[worse], scores[WHOLE][worse]


def _largest(scores: list[Tensor]) -> Tensor:
    return torch.stack(scores).amax(0)


@torch.no_grad()
def _finite_bounds(scorer: BoundedScorer, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    low, high = scorer.bounds(x, eps)
    if not (low.isfinite() & high.isfinite()).all():
        raise PrincipalsError("the detector returned NaN or infinite bounds")
    return low, high
