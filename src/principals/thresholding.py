"""A threshold from good pictures that a scorer had not seen, by the split conformal rank rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from principals.errors import PrincipalsError

GOOD_SUSPECTS = 0.01  # about this share of good pictures can look defective by chance
SECOND_PART_SHARE = 0.25  # of a pair's false alarms, for its certified part
# With few scores the rank rule promises little. So that the certified part does not then raise all
# the false alarms that it is allowed, its threshold rises by up to this many logits, which halve
# once it has this many scores.
CAUTION, CAUTION_SCORES = 6.0, 3


@dataclass(frozen=True)
class Calibration:
    """A threshold, and what is known about its false alarms."""

    threshold: float
    asked: float = 0.0
    images: int = 0  # none, for a threshold set by hand; a burst counts as one
    rate: float | None = None  # at most, on average over fits; None for video
    rate_95: float | None = None  # this threshold's own rate is below this, with 95% confidence
    under_attack: bool = False  # set on upper bounds, so the rate holds for tampered images too
    hours: float | None = None  # video: length of the held-out footage
    alarms_per_hour: float | None = None  # video: measured on that footage
    suspects: int = 0  # of the images: left out of the threshold, but counted in the rates
    source: str = "set by hand"  # of a threshold that no images stand behind

    def __post_init__(self) -> None:
        if not math.isfinite(self.threshold):
            raise PrincipalsError("the threshold must be a finite number")

    def __str__(self) -> str:
        return " ".join(self.sentences())

    def sentences(self) -> list[str]:
        """For an operator, with one figure in each."""
        start = f"threshold {self.threshold:.6g}"
        if not self.images:
            return [f"{start}, {self.source}"]
        if self.rate is None or self.rate_95 is None:
            return [
                f"{start}, from {self.images} held-out frames.",
                f"On {60 * (self.hours or 0):.1f} minutes of them it gave "
                f"{self.alarms_per_hour:.1f} alarms per hour, which is no guarantee.",
            ]
        attacks = ", even under attack" if self.under_attack else ""
        found = [
            f"{start}, from {self.images} good pictures.",
            f"Expect it to flag at most {_odds(self.rate)} good pictures{attacks}.",
            f"With 95% confidence, it flags no more than {_odds(self.rate_95)}.",
        ]
        if self.suspects:
            found.append(f"That holds even if what was left out ({self.suspects}) is good.")
        elif self.rate > self.asked * 1.001:
            found.append(f"To promise the {_odds(self.asked)} that was asked, calibrate with more.")
        return found


def _odds(rate: float) -> str:
    """Rounded towards the higher rate."""
    if rate > 1 / 10:
        return f"{math.ceil(100 * rate - 1e-6)} in 100"
    return f"1 in {math.floor(1 / rate + 1e-6):,}"


@dataclass(frozen=True)
class Evidence:
    """What a threshold rests on. A model keeps it, so that `calibrate` can add to it."""

    scores: tuple[Tensor, ...]  # for each part, of good pictures that it had not seen
    floors: tuple[float | None, ...]  # for each part, the least threshold within the tolerance
    suspects: int  # pictures whose scores were left out
    trained: Tensor  # marks of the pictures that were learned from
    counted: Tensor  # marks of the other pictures that were looked at

    @classmethod
    def none(cls, floors: Sequence[float | None], trained: Tensor) -> Evidence:
        """Before any score."""
        return cls((torch.zeros(0),) * len(floors), tuple(floors), 0, trained, trained[:0])

    def plus(self, values: Tensor, suspects: Tensor, marks: Tensor) -> Evidence:
        """With more (N, parts) values, which are NaN where a part had seen the picture."""
        columns = zip(self.scores, values[~suspects].cpu().T, strict=True)
        return replace(
            self,
            scores=tuple(torch.cat([old, new[~new.isnan()]]) for old, new in columns),
            suspects=self.suspects + int(suspects.sum()),
            counted=torch.cat([self.counted, marks]),
        )


def images_needed(rate: float) -> int:
    """The fewest held-out images that support a false-alarm rate."""
    return math.ceil(1 / rate - 1e-9) - 1


def conformal(evidence: Evidence, rate: float) -> tuple[list[float], Calibration]:
    """A threshold for each part, and the false-alarm rates of a flag from any of them.

    A part takes the k-th largest of its n scores. A new picture that is exchangeable with the n
    exceeds that with probability at most k / (n + 1); given the n, that probability is
    Beta(k, n + 1 - k). The first part's suspects lie above its threshold, so they add to its k and
    its n. Passing them over picks a threshold just below a gap in the scores, which raises its
    rate a little; counting one more suspect covers that. Parts' rates add, and a floor can only
    lower them.
    """
    from scipy.special import betaincinv

    parts = len(evidence.scores)
    thresholds, mean, bound = [0.0] * parts, 0.0, 0.0
    counted = evidence.suspects + bool(evidence.suspects)
    for part in reversed(range(parts)):
        scores, floor = evidence.scores[part], evidence.floors[part]
        if not (n := len(scores)):
            raise PrincipalsError("no good pictures are left to set a threshold on")
        allowed = SECOND_PART_SHARE * rate if part else rate - mean
        # A few suspects are likely to be good, so they use up some of the allowed false alarms.
        spent = 0 if part else min(counted, round(GOOD_SUSPECTS * n))
        k = min(n, max(1, math.floor(allowed * (n + 1) + 1e-9) - spent))
        level = max(float(scores.sort().values[n - k]), -math.inf if floor is None else floor)
        thresholds[part] = level + (CAUTION / (1 + (n / CAUTION_SCORES) ** 2) if part else 0)
        if not part:
            k, n = min(k + counted, n + evidence.suspects), n + evidence.suspects
        mean += k / (n + 1)
        bound += float(betaincinv(k, n + 1 - k, 1 - 0.05 / parts))
    rates = min(mean, 1.0), min(bound, 1.0)
    return thresholds, Calibration(thresholds[0], rate, n, *rates, suspects=evidence.suspects)
