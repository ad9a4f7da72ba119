"""What an audit found."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from principals import metrics
from principals.auditing.target import Target
from principals.data.reader import Item
from principals.data.sources import Failure, Source


@dataclass(frozen=True)
class Figures:
    """One measure three ways. An attack gives a ceiling on robustness; a certificate, a floor."""

    clean: float
    attacked: float
    certified: float | None

    def values(self) -> tuple[float, float, float | None]:
        """In that order."""
        return self.clean, self.attacked, self.certified


@dataclass(frozen=True)
class Check:
    """One sanity check on the attacks themselves (Athalye et al., ICML 2018)."""

    name: str
    passed: bool
    detail: str


class Example(NamedTuple):
    """An image that was among the hardest, with its worst attack."""

    item: Item
    clean: Tensor
    attacked: Tensor
    clean_score: float
    attacked_score: float


@dataclass(frozen=True)
class Audit:
    """Scores for each test image, and the figures that follow from them.

    `scores` maps `clean`, `attacked` and, with bounds, `certified` to the least favourable score of
    that kind: the highest for a normal image, the lowest for an anomaly.
    """

    eps: float
    items: list[Item]
    scores: dict[str, NDArray[np.float32]]
    attacks: dict[str, float]  # AUROC under each attack alone
    apart: list[str]  # those with a budget of their own, which `attacked` leaves out
    checks: list[Check]
    masked: bool  # whether gradients look masked
    pixel_auroc: float | None
    settings: dict[str, Any]
    failures: list[Failure]
    examples: list[Example]
    target: Target
    sources: list[Source]

    def __repr__(self) -> str:
        return f"Audit(eps={self.eps:.4g}, auroc={self.auroc}, attacks={self.attacks})"

    @property
    def threshold(self) -> float | None:
        """None for a detector that is not one of our models."""
        return self.target.model.threshold if self.target.model else None

    @property
    def anomalous(self) -> NDArray[np.bool_]:
        """The true labels."""
        return np.array([item.anomalous for item in self.items])

    @property
    def auroc(self) -> Figures:
        """The chance that an anomaly outscores a normal image."""
        return self._figures({k: metrics.auroc(self.anomalous, s) for k, s in self.scores.items()})

    @property
    def fpr_at_95_tpr(self) -> Figures:
        """The share of anomalies passed when 95% of normal images pass."""
        labels = self.anomalous
        return self._figures({k: metrics.fpr_at_95_tpr(labels, s) for k, s in self.scores.items()})

    @property
    def detections(self) -> Figures | None:
        """The share of anomalies flagged at the model's threshold."""
        return self._flagged(self.anomalous)

    @property
    def false_alarms(self) -> Figures | None:
        """The share of normal images flagged at the model's threshold."""
        return self._flagged(~self.anomalous)

    def measures(self) -> dict[str, Figures]:
        """The figures that apply, under names for people."""
        found = {
            "AUROC": self.auroc,
            "FPR at 95% TPR": self.fpr_at_95_tpr,
            "detections": self.detections,
            "false alarms": self.false_alarms,
        }
        return {name: figures for name, figures in found.items() if figures}

    def named_attacks(self) -> list[tuple[str, float]]:
        """AUROC under each attack, marking those that `attacked` leaves out."""
        return [
            (f"{name} (own budget)" if name in self.apart else name, auroc)
            for name, auroc in self.attacks.items()
        ]

    def remarks(self) -> list[str]:
        """What a reader should know beside the figures."""
        lines = [
            f"{'passed' if c.passed else 'FAILED'}: {c.name} ({c.detail})" for c in self.checks
        ]
        if self.masked:
            lines.append("gradients look masked, so an attack built for this detector may do more")
        if self.pixel_auroc is not None:
            lines.append(f"pixel AUROC, clean: {self.pixel_auroc:.3f}")
        if len(self.target.input_spec.lags) > 1:
            lines.append(
                "each window was attacked on its own, which is more than an attacker can do"
            )
        if self.target.model and self.target.model.origin.outliers:
            lines.append("this model was trained with outliers")
        return [*lines, "FPR at 95% TPR takes normal as the positive class"]

    def to_json(self) -> dict[str, Any]:
        """The record that `audit --json` writes."""
        names = ("auroc", "fpr_at_95_tpr", "detections", "false_alarms")
        figures = {name: getattr(self, name) for name in names}
        return {
            "format": 1,
            "eps": self.eps,
            **{name: found and asdict(found) for name, found in figures.items()},
            "attacks": self.attacks,
            "attacks_apart": self.apart,
            "pixel_auroc": self.pixel_auroc,
            "threshold": self.threshold,
            "normal": int((~self.anomalous).sum()),
            "anomalous": int(self.anomalous.sum()),
            "gradients_masked": self.masked,
            "checks": [asdict(check) for check in self.checks],
            "unreadable": [asdict(failure) for failure in self.failures],
            "settings": self.settings,
        }

    def _flagged(self, rows: NDArray[np.bool_]) -> Figures | None:
        if self.threshold is None:
            return None
        scores = {name: values[rows].astype(np.float64) for name, values in self.scores.items()}
        return self._figures({k: float((s > self.threshold).mean()) for k, s in scores.items()})

    @staticmethod
    def _figures(values: dict[str, float]) -> Figures:
        return Figures(values["clean"], values["attacked"], values.get("certified"))
