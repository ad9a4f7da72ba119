"""The attacks by name, and the one place that enforces their budgets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from principals.attacks import objectives
from principals.attacks.gradient import Best, Objective, auto_pgd, pgd
from principals.attacks.objectives import ScoreFn
from principals.attacks.search import square, sweep
from principals.attacks.threats import Box, RatioBox, per_image
from principals.data.named import Budgets
from principals.errors import PrincipalsError, one_of
from principals.nn.scorer import Reconstruction


@dataclass(frozen=True)
class AttackConfig:
    """An attacker's budget and effort. The defaults are those of an audit."""

    eps: float
    steps: int = 50
    random_start: bool = True
    keep_worst: bool = True  # otherwise report the last iterate, as the paper does
    restarts: int = 2  # Auto-PGD
    queries: int = 1000  # Square
    draws: int = 1  # EOT: calls averaged for each gradient and each final score
    weight: float = 1.0  # lambda, in the knowledgeable attacks
    frame_eps: float | None = None  # Framing's own budget; by default the paper's for this eps
    substitute: ScoreFn | None = None  # the transfer attack's model
    stand_in: ScoreFn | None = None  # the approximator of the latent layer
    on_grid: bool = False  # allow only images that an 8-bit file can hold

    @classmethod
    def paper(cls, eps: float) -> AttackConfig:
        """Five steps from the clean image, and the last iterate."""
        return cls(eps, steps=5, random_start=False, keep_worst=False)


class Job(NamedTuple):
    """What an attack is given."""

    scorer: ScoreFn
    box: Box
    y: Tensor
    config: AttackConfig

    @property
    def objective(self) -> Objective:
        """The score itself, signed."""
        return objectives.score(self.scorer, self.y)

    @property
    def autoencoder(self) -> Reconstruction:
        """The scorer, for attacks that reach inside it."""
        if not isinstance(self.scorer, Reconstruction):
            raise PrincipalsError(
                "this attack reaches into an auto-encoder, and the model has none"
            )
        return self.scorer

    def climb(self, objective: Objective, momentum: float = 0.0, restart: bool = False) -> Tensor:
        """PGD with this job's effort."""
        config = self.config
        return pgd(
            objective,
            self.box,
            config.steps,
            random_start=restart or config.random_start,
            momentum=momentum,
            keep_best=config.keep_worst,
            draws=config.draws,
        )


def _linf(x: Tensor, config: AttackConfig) -> Box:
    return Box.around(x, config.eps)


@dataclass(frozen=True)
class Attack:
    """A way to propose images, within a threat model."""

    propose: Callable[[Job], Tensor]
    threat: Callable[[Tensor, AttackConfig], Box] = _linf

    @property
    def within_eps(self) -> bool:
        """Whether the budget is `eps`. Attacks with a budget of their own stand apart."""
        return self.threat is _linf


def _pgd(job: Job) -> Tensor:
    return job.climb(job.objective)


def _one_side(job: Job, side: int) -> Tensor:
    return torch.where(per_image(job.y == side), _pgd(job), job.box.origin)


def _needs(helper: ScoreFn | None, what: str) -> ScoreFn:
    if helper is None:
        raise PrincipalsError(f"this attack needs {what}")
    return helper


def _transfer(job: Job) -> Tensor:
    substitute = _needs(job.config.substitute, "a substitute model")
    return job.climb(objectives.score(substitute, job.y), momentum=1)


def _approximator(job: Job) -> Tensor:
    stand_in = _needs(job.config.stand_in, "a stand-in for the latent layer")
    return job.climb(objectives.approximated(job.autoencoder, job.y, stand_in))


def _knowledgeable(job: Job, clean: Tensor | None) -> Tensor:
    return job.climb(objectives.knowledgeable(job.autoencoder, job.y, job.config.weight, clean))


def _square_and_sweep(job: Job) -> Tensor:
    start = square(job.objective, job.box, job.config.queries)
    return sweep(job.objective, job.box, start, 4 * job.config.queries)


ATTACKS = {
    "fgsm": Attack(lambda j: pgd(j.objective, j.box, 1, share=1, draws=j.config.draws)),
    "pgd": Attack(_pgd),
    "mi-fgsm": Attack(lambda j: j.climb(j.objective, momentum=1)),
    "multadv": Attack(_pgd, lambda x, s: RatioBox.around(x, Budgets.like(s.eps).ratio)),
    "framing": Attack(  # a black border is a local optimum, so start elsewhere
        lambda j: j.climb(j.objective, restart=True),
        lambda x, s: Box.frame(x, s.frame_eps or Budgets.like(s.eps).frame),
    ),
    "transfer": Attack(_transfer),
    "knowledgeable-a": Attack(lambda j: _knowledgeable(j, None)),
    "knowledgeable-b": Attack(lambda j: _knowledgeable(j, j.box.origin)),
    "pgd-normal": Attack(lambda j: _one_side(j, 1)),
    "pgd-anomalous": Attack(lambda j: _one_side(j, -1)),
    "pgd-latent": Attack(  # the gradient is zero at the clean image, so start elsewhere
        lambda j: j.climb(objectives.latent(j.autoencoder, j.y, j.box.origin), restart=True)
    ),
    "pgd-clean": Attack(
        lambda j: j.climb(objectives.clean_target(j.autoencoder, j.y, j.box.origin))
    ),
    "pgd-oblivious": Attack(lambda j: j.climb(objectives.oblivious(j.autoencoder, j.y))),
    "pgd-approximator": Attack(_approximator),
    "apgd": Attack(
        lambda j: auto_pgd(j.objective, j.box, j.config.steps, j.config.restarts, j.config.draws)
    ),
    "square": Attack(lambda j: square(j.objective, j.box, j.config.queries)),
    "square-sweep": Attack(_square_and_sweep),
}


class Outcome(NamedTuple):
    """Images within budget, and the scores that they really get."""

    images: Tensor
    scores: Tensor


@torch.no_grad()
def mean_score(scorer: ScoreFn, x: Tensor, draws: int = 1) -> Tensor:
    """Score with fresh randomness, so that a random scorer's lucky draws are not kept."""
    scores = torch.stack([scorer(x) for _ in range(draws)]).mean(0)
    if not scores.isfinite().all():  # a NaN loses every comparison, and so would pass for robust
        raise PrincipalsError("the detector returned NaN or infinite scores")
    return scores


def attack(
    name: str, scorer: ScoreFn, x: Tensor, anomalous: Tensor, config: AttackConfig
) -> Outcome:
    """Run one attack on a batch: normal images are pushed up, anomalies down.

    Whatever the attack proposes is projected onto its budget and scored again. With
    `config.keep_worst`, an image that it failed to make worse comes back clean.
    """
    method = ATTACKS[one_of("attack", name, ATTACKS)]
    box, y = method.threat(x, config), 1.0 - 2.0 * anomalous
    images = box.project(method.propose(Job(scorer, box, y, config)).detach())
    if config.on_grid:
        images, x = box.on_grid(images), box.on_grid(x)
    scores = mean_score(scorer, images, config.draws)
    if not config.keep_worst:
        return Outcome(images, scores)
    worst = Best(x, y * mean_score(scorer, x, config.draws))
    worst.offer(images, y * scores)
    return Outcome(worst.x, y * worst.value)
