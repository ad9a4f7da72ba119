"""Teaches a copy of a scorer that some pictures are good, without its first training set."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from principals import selfcheck
from principals.data.reader import Batch
from principals.errors import PrincipalsError
from principals.explaining import Conditions
from principals.nn.scorer import Scorer

_CHECKED = 4  # pictures, for the self-check


@dataclass(frozen=True)
class Update:
    """What `Model.update` did."""

    pictures: int
    false_alarms: int  # of those, how many were flagged before
    dulled: float  # at least this share of the picture is now harder to flag provably
    self_check: selfcheck.SelfCheck  # on the new pictures

    def __str__(self) -> str:
        return f"all {self.pictures} pictures now pass; {self.false_alarms} were flagged before"


@dataclass
class Student:
    """A scorer's copy, and what it has been taught."""

    scorer: Scorer
    conditions: Conditions
    examples: Tensor
    marks: list[int] = field(default_factory=list)
    false_alarms: int = 0
    dulled: float = 0.0

    def checked(self, threshold: float, kind: str) -> Update:
        """Refuse a scorer that has gone blind."""
        good = self.examples[torch.arange(_CHECKED) % len(self.examples)]
        found = selfcheck.check(self.scorer, good, threshold, kind, self.scorer.frontend.keep)
        if not any(found.flagged["strong"]) and kind == "local":
            raise PrincipalsError(
                "after learning these pictures the model would miss even large marks on them, so "
                "it was left as it is. Fit again, with them and the earlier good pictures"
            )
        return Update(len(self.marks), self.false_alarms, self.dulled, found)


@torch.no_grad()
def teach(
    scorer: Scorer, conditions: Conditions, good: Iterable[Batch], threshold: float, eps: float
) -> Student:
    """Pardon each picture in a copy of `scorer`."""
    student = Student(copy.deepcopy(scorer), conditions, torch.zeros(0))
    for batch in good:
        x, channels = batch.pixels, scorer.frontend.channels
        if odd := next((item for item in batch.items if item.mismatch), None):
            raise PrincipalsError(f"{odd.path}: {odd.mismatch}")
        if batch.warmup:  # such a window looks frozen, and must not teach that
            continue
        student.false_alarms += int((scorer(x) > threshold).sum())
        student.dulled = max(student.dulled, student.scorer.pardon(x, threshold, eps))
        if not (passes := student.scorer(x) <= threshold).all():
            raise PrincipalsError(
                f"{batch.items[int(passes.int().argmin())].path} is too unlike the first good "
                "pictures to be learned on its own. Fit again, with it and with them"
            )
        student.conditions = student.conditions.joined(Conditions.of(x[:, -channels:]))
        student.marks += [item.mark for item in batch.items if item.mark is not None]
        student.examples = torch.cat([x, student.examples.to(x)])[:_CHECKED]
    if not student.marks:
        raise PrincipalsError("the footage is too short to learn from")
    return student
