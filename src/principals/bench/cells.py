"""The units of the grid: a `Cell` is trained once, and a `Measure` is taken of it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from principals.leaking import Course

Result = dict[str, Any]


@dataclass(frozen=True)
class Measure:
    """An attack by name, `clean`, or one of the others that `detectors` and `classifiers` know."""

    name: str
    steps: int = 5
    random_start: bool = False
    eps: float | None = None  # the data set's own, unless given
    weight: float = 1.0
    images: int | None = None  # test images, at most
    queries: int = 1000

    def __str__(self) -> str:
        changed = ((f.name, getattr(self, f.name), f.default) for f in fields(self)[1:])
        return " ".join([self.name, *(f"{k}={v:g}" for k, v, usual in changed if v != usual)])


@dataclass(frozen=True)
class Cell:
    """One trained detector or, with a `course`, classifier."""

    data: str  # a named set with its normal classes, or a folder
    method: str = "ae"
    defence: str = "none"
    preset: str = "quick"
    steps: int | None = None
    seed: int = 0
    adversarial: bool = True
    k_v: int = 1
    k_s: int = 8
    course: Course | None = None

    @property
    def variant(self) -> str:
        """The defence, with whatever departs from its usual settings."""
        parts = [self.defence, "" if self.adversarial else "natural"]
        parts += [f"k_v={self.k_v}"] * (self.k_v != 1) + [f"k_s={self.k_s}"] * (self.k_s != 8)
        return " ".join(filter(None, parts))

    @property
    def substitute(self) -> "Cell":
        """The transfer attack's model: a naturally trained GPND with another seed."""
        return Cell(self.data, "gpnd", "none", self.preset, self.steps, self.seed + 1)

    def key(self, context: Mapping[str, Any]) -> str:
        """A file name that changes with any setting, or with the recipe and data behind them."""
        settings = json.dumps([asdict(self), context], sort_keys=True)
        return hashlib.sha256(settings.encode()).hexdigest()[:16]

    def natural(self) -> "Cell":
        """The same without adversarial training, if it had any."""
        return (
            self if self.defence in ("none", "soap", "apae") else replace(self, adversarial=False)
        )
