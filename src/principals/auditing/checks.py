"""The sanity checks of the paper's appendix A1, on a small probe of the test set."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from principals import metrics
from principals.attacks import AttackConfig, attack
from principals.attacks.catalogue import mean_score
from principals.auditing.result import Check
from principals.auditing.target import Target
from principals.data.reader import Batch
from principals.data.sources import Source
from principals.data.splits import thin
from principals.errors import PrincipalsError
from principals.nn.scorer import BoundedScorer
from principals.support.progress import track

PROBE_EACH = 8
_MAX_VALUES = 1 << 24  # for each label: large pictures make a smaller probe
_SLACK = 1.05  # one attack beats another only by more than this factor


class Probe:
    """A few normal and anomalous pictures, kept in memory."""

    def __init__(self, target: Target, sources: Sequence[Source], each: int = PROBE_EACH) -> None:
        self.target = target
        self.batches = self._read(sources, min(each, 2))
        values = max((batch.pixels[0].numel() for batch in self.batches), default=1)
        self.batches = self._read(sources, max(2, min(each, _MAX_VALUES // values)))
        labels = [item.anomalous for batch in self.batches for item in batch.items]
        if len(set(labels)) < 2:
            missing = "normal" if any(labels) else "anomalous"
            raise PrincipalsError(
                f"an audit needs both kinds of image: found no readable {missing} one"
            )
        self.anomalous = torch.tensor(labels, device=target.device)

    def _read(self, sources: Sequence[Source], each: int) -> list[Batch]:
        return [b for b in self.target.batches(thin(sources, each)) if isinstance(b, Batch)]

    def scores(self, name: str | None, config: AttackConfig) -> Tensor:
        """Scores under one attack, or clean."""
        found = []
        for batch in self.batches:
            scorer = self.target.scorer_for(batch)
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
        """Whether the same input gets different scores."""
        config = AttackConfig(0.0)
        return not torch.allclose(self.scores(None, config), self.scores(None, config), atol=0)


@torch.no_grad()
def budget_curves(
    probe: Probe, eps: float, seed: int
) -> dict[str, tuple[list[float], list[float]]]:
    """AUROC against the budget in grey levels: attacked and, with bounds, certified."""
    budgets = [min(1.0, share * (eps or 1 / 255)) for share in (0, 0.5, 1, 1.5, 2, 3)]
    curves = defaultdict[str, list[float]](list)
    with probe.target.in_use(seed):
        for budget in track(budgets, "varying eps", len(budgets)):
            config = AttackConfig(budget, steps=20, restarts=1)
            curves["attacked"].append(probe.auroc(probe.scores("apgd" if budget else None, config)))
            proven = [
                torch.where(batch.labels(), *scorer.bounds(batch.pixels, budget))
                for batch in probe.batches
                if isinstance(scorer := probe.target.scorer_for(batch), BoundedScorer)
            ]
            if proven:
                curves["certified"].append(probe.auroc(torch.cat(proven)))
    return {name: ([255 * budget for budget in budgets], curve) for name, curve in curves.items()}


def sanity_checks(probe: Probe, config: AttackConfig) -> tuple[list[Check], bool]:
    """The checks, and whether they show that gradients are masked."""
    clean, y = probe.scores(None, config), 1 - 2 * probe.anomalous.float()

    def gain(name: str, config: AttackConfig) -> Tensor:
        return y * (probe.scores(name, config) - clean)

    white, black = gain("apgd", config), gain("square", config)
    short = replace(config, steps=20, random_start=False, on_grid=False)
    one_step, iterated = gain("fgsm", short).mean(), gain("pgd", short).mean()
    doubled = gain("pgd", replace(short, eps=min(1.0, 2 * config.eps))).mean()
    unbounded = probe.auroc(probe.scores("apgd", replace(config, eps=1.0)))
    beaten = int((black > _SLACK * white).sum())
    checks = [
        Check(
            "iterative beats one-step",
            bool(_SLACK * iterated >= one_step),
            f"PGD moved scores by {iterated:.3g} on average, FGSM by {one_step:.3g}",
        ),
        Check(
            "white-box beats black-box",
            beaten <= len(white) // 8,
            f"Square beat Auto-PGD on {beaten} of {len(white)} images",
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
    return checks, not (checks[0].passed and checks[1].passed and bool(white.any()))
