"""The units of the grid: a `Cell` is trained once, and a `Measure` is taken of it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar

from principals.bench.fingerprints import fingerprint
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
    """One model on one data set. Each kind of model has a subclass."""

    data: str  # a named set with its normal classes, or a folder

    measured_by: ClassVar[tuple[str, ...]] = ()  # the code behind its measures

    def key(self, context: Mapping[str, Any]) -> str:
        """A file name that changes with any setting, or with the code and data behind them."""
        settings = json.dumps([type(self).__name__, asdict(self), context], sort_keys=True)
        return hashlib.sha256(settings.encode()).hexdigest()[:16]

    def result_key(self, measure: Measure) -> str:
        """A result's name in the record. It changes with the attacks, and the weights are kept."""
        return f"{measure} @{fingerprint('attacks', 'metrics', *self.measured_by)}"


@dataclass(frozen=True)
class ClassifierCell(Cell):
    """A classifier, trained on a `course`."""

    course: Course

    measured_by = ("leaking", "bench.classifiers")


@dataclass(frozen=True)
class HubCell(Cell):
    """A classifier from the hub, which needs no training."""

    name: str

    measured_by = ("leaking", "bench.classifiers")


@dataclass(frozen=True)
class DetectorCell(Cell):
    """A trained detector."""

    method: str = "ae"
    defence: str = "none"
    preset: str = "fair"
    steps: int | None = None
    seed: int = 0
    adversarial: bool = True
    k_v: int = 1
    k_s: int = 8

    measured_by = ("auditing", "bench.detectors")

    def result_key(self, measure: Measure) -> str:
        """A transfer attack also changes with its substitute, which may be another method's."""
        key = super().result_key(measure)
        return key + fingerprint("methods.autoencoder") if measure.name == "transfer" else key

    @property
    def variant(self) -> str:
        """The defence, with whatever departs from its usual settings."""
        parts = [self.defence, "" if self.adversarial else "natural"]
        parts += [f"k_v={self.k_v}"] * (self.k_v != 1) + [f"k_s={self.k_s}"] * (self.k_s != 8)
        return " ".join(filter(None, parts))

    @property
    def substitute(self) -> DetectorCell:
        """The transfer attack's model: a naturally trained GPND with another seed."""
        return DetectorCell(self.data, "gpnd", "none", self.preset, self.steps, self.seed + 1)

    def natural(self) -> DetectorCell:
        """The same without adversarial training, if it had any."""
        return (
            self if self.defence in ("none", "soap", "apae") else replace(self, adversarial=False)
        )
