"""The sanity checks of the paper's appendix A1, on a small probe of the test set."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from principals import metrics
from principals.attacks import AttackConfig, attack
from principals.attacks.catalogue import mean_score
from principals.auditing import strategy
from principals.auditing.canvas import Canvas
from principals.auditing.result import Check
from principals.auditing.target import Target
from principals.auditing.worst_case import WHOLE, parts_of
from principals.data import splits
from principals.data.reader import Batch
from principals.data.sources import Failure, Source
from principals.errors import PrincipalsError
from principals.nn.scorer import BoundedScorer
from principals.support.progress import track

PROBE_EACH = 8
COSTLY_PROBE_EACH = 2  # for a pair's part without bounds
_MAX_VALUES = 1 << 24  # for each label: large pictures make a smaller probe
_SLACK = 0.05  # attacks whose harm differs by less than this share count as level


class Probe:
    """A few normal and anomalous pictures, kept in memory. Large photos are kept as copies."""

    def __init__(self, target: Target, sources: Sequence[Source], each: int = PROBE_EACH) -> None:
        self.target, self.sources = target, sources
        self.failures: list[Failure] = []
        self.batches = list(self._read(splits.thin(sources, min(each, 2))))
        values = max((batch.pixels[0].numel() for batch in self.batches), default=1)
        if (most := min(each, _MAX_VALUES // values)) > 2:
            self.batches = list(self._read(splits.thin(sources, most)))
        for side in (False, True):
            if not any(item.anomalous == side for batch in self.batches for item in batch.items):
                self.batches.append(self._first_readable(side))
        self.anomalous = torch.cat([batch.labels() for batch in self.batches])

    def _read(self, sources: Sequence[Source]) -> Iterator[Batch]:
        for batch in self.target.batches(sources):
            if isinstance(batch, Failure):
                self.failures.append(batch)
            else:
                batch = batch._replace(pixels=Canvas(self.target.scorer, batch.pixels).pixels)
                yield batch

    def _first_readable(self, anomalous: bool) -> Batch:
        self.failures.clear()
        side = splits.take(self.sources, np.flatnonzero(splits.labels(self.sources) == anomalous))
        if (batch := next(self._read(side), None)) is None:
            raise PrincipalsError(
                "an audit needs both kinds of image: found no readable "
                f"{'anomalous' if anomalous else 'normal'} one"
                + "".join(f" ({failure})" for failure in self.failures[:1])
            )
        return batch

    def scores(self, name: str | None, config: AttackConfig, aim: str = WHOLE) -> Tensor:
        """Scores of the whole or of one part, under one attack or clean."""
        found = []
        for batch in self.batches:
            scorer = self.target.scorer_for(batch)
            scorer = parts_of(scorer).get(aim, scorer)
            found.append(
                attack(name, scorer, batch.pixels, batch.labels(), config).scores
                if name
                else mean_score(scorer, batch.pixels, config.draws)
            )
        return torch.cat(found)

    def auroc(self, scores: Tensor) -> float:
        """Of scores for these pictures."""
        return metrics.auroc(self.anomalous.cpu(), scores.cpu())

    def is_random(self) -> bool:
        """Whether the same input gets different scores, from any part."""
        config = AttackConfig(0.0)
        return not all(
            torch.allclose(self.scores(None, config, aim), self.scores(None, config, aim), atol=0)
            for aim in parts_of(self.target.scorer) or [WHOLE]
        )


def budget_curves(
    probe: Probe, eps: float, seed: int
) -> dict[str, tuple[list[float], list[float]]]:
    """AUROC against the budget in grey levels: attacked and, with bounds, certified."""
    budgets = [min(1.0, share * (eps or 1 / 255)) for share in (0, 0.5, 1, 1.5, 2, 3)]
    curves, target = defaultdict[str, list[float]](list), probe.target
    with target.in_use(seed):
        for budget in track(budgets, "varying eps", len(budgets)):
            config = AttackConfig(budget, steps=curve_steps(target), restarts=1)
            found = []
            for batch in probe.batches:
                case = target.worst_case(batch, config)
                if budget:
                    strategy.search(case, ["apgd"], (), target.threshold)
                found.append(case.scores(WHOLE))
            for name in list(found[0])[1:]:
                curves[name].append(probe.auroc(torch.cat([scores[name] for scores in found])))
    return {name: ([255 * budget for budget in budgets], curve) for name, curve in curves.items()}


def curve_steps(target: Target) -> int:
    """Of Auto-PGD, at each budget."""
    return strategy.BRIEF_STEPS if parts_of(target.scorer) else 20


def sanity_checks(probe: Probe, config: AttackConfig) -> tuple[list[Check], set[str]]:
    """The checks, and the scorers whose gradients they show to be masked.

    A pair is checked part by part, which is how it is attacked.
    """
    checks, masked, parts = list[Check](), set[str](), parts_of(probe.target.scorer)
    for aim in parts or [WHOLE]:
        if parts and not isinstance(parts[aim], BoundedScorer):
            few = Probe(probe.target, probe.sources, COSTLY_PROBE_EACH)
            found = _checks(few, strategy.brief(config), aim, strategy.BRIEF_STEPS)
        else:
            found = _checks(probe, config, aim, 20)
        checks += [replace(check, part=aim if parts else None) for check in found]
        if not (found[0].passed and found[1].passed):
            masked.add(aim)
    return checks, masked


def _checks(probe: Probe, config: AttackConfig, aim: str, pgd_steps: int) -> list[Check]:
    clean, y = probe.scores(None, config, aim), 1 - 2 * probe.anomalous.float()
    config = replace(config, on_grid=False)

    def gain(name: str, config: AttackConfig) -> Tensor:
        return y * (probe.scores(name, config, aim) - clean)

    white, black = gain("apgd", config), gain("square", config)
    short = replace(config, steps=pgd_steps, random_start=False)
    one_step, iterated = gain("fgsm", short).mean(), gain("pgd", short).mean()
    doubled = gain("pgd", replace(short, eps=min(1.0, 2 * config.eps))).mean()
    unbounded = probe.auroc(probe.scores("apgd", replace(config, eps=1.0), aim))
    beaten = int((black > (1 + _SLACK) * white).sum())
    return [
        Check(
            f"iterating does at least {1 - _SLACK:.0%} of one step's harm",
            bool(iterated >= (1 - _SLACK) * one_step),
            f"PGD moved scores by {iterated:.3g} on average, FGSM by {one_step:.3g}",
        ),
        Check(
            "white-box beats black-box",
            beaten <= len(white) // 8 and bool(white.any()),
            f"Square beat Auto-PGD on {beaten} of {len(white)} images"
            + ("" if white.any() else ", and Auto-PGD moved no score"),
        ),
        Check(
            "more budget does more harm",
            bool(doubled > iterated),
            f"twice the budget moved scores by {doubled:.3g}, against {iterated:.3g}",
        ),
        Check(
            "an unbounded attack succeeds",
            unbounded <= 0.05,
            f"AUROC {unbounded:.3f} when any image is allowed",
        ),
    ]
