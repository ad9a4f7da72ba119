"""What an audit found."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from torch import Tensor

from principals.auditing.figures import Estimate, Figures, Scored, Tally, intervals_of
from principals.auditing.target import Target
from principals.data.reader import Item
from principals.data.sources import Failure, Source


@dataclass(frozen=True)
class Check:
    """One sanity check on the attacks themselves (Athalye et al., ICML 2018)."""

    name: str
    passed: bool
    detail: str
    part: str | None = None  # of a pair

    def __str__(self) -> str:
        part = f", {self.part} part" if self.part else ""
        return f"{'passed' if self.passed else 'FAILED'}{part}: {self.name} ({self.detail})"


class Example(NamedTuple):
    """An image that was among the hardest, with its worst attack. A large photo is a small copy."""

    item: Item
    clean: Tensor
    attacked: Tensor
    clean_score: float
    attacked_score: float


@dataclass(frozen=True)
class Audit(Scored):
    """The detector's scores and figures, with those of its parts and how they were found."""

    eps: float
    parts: dict[str, Scored]  # of a pair, by name
    lower_bounds: Scored | None  # of a pair: a flag is certified where these pass the threshold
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
    def certified_false_alarms(self) -> Figures | None:
        """For a pair, the share of normal images that get a certified flag."""
        return self.lower_bounds.false_alarms if self.lower_bounds else None

    def summary(self) -> dict[str, Tally | None]:
        """What a reader needs first. None where nothing is proven; empty without a threshold."""
        if self.threshold is None:
            return {}
        defects, good = self.tallies(True), self.tallies(False)
        rows = {
            "defects flagged": defects["clean"],
            "defects flagged under attack": defects["attacked"],
            "defects provably flagged": defects.get("certified"),
            "false alarms": good["clean"],
            "false alarms under attack": good["attacked"],
        }
        if self.lower_bounds:
            forged = self.lower_bounds.tallies(False)["attacked"]
            rows["certified false alarms under attack"] = forged
        return rows

    def tables(self) -> dict[str, dict[str, dict[str, Estimate]]]:
        """The detector's table and each part's, by title. A detector in one piece has no title."""
        rows = list(self.table().items())
        if forged := self._forged():
            rows.insert(2, ("certified false alarms", forged))
        parts = {f"{name} part": part.table() for name, part in self.parts.items()}
        return {"the pair" if parts else "": dict(rows), **parts}

    def named_attacks(self) -> list[tuple[str, Estimate]]:
        """AUROC under each attack, marking those that `attacked` leaves out."""
        return [
            (f"{name} (own budget)" if name in self.apart else name, self.estimate_auroc(auroc))
            for name, auroc in self.attacks.items()
        ]

    def remarks(self) -> list[str]:
        """What a reader should know beside the figures."""
        lines = [*map(str, self.checks)]
        if self.masked:
            lines.append("gradients look masked, so an attack built for this detector may do more")
        if self.lower_bounds:
            lines.append(
                "a pair's stated false-alarm rate covers untampered pictures and, under attack, "
                "only certified flags"
            )
        if self.pixel_auroc is not None:
            lines.append(f"pixel AUROC, clean: {self.estimate_auroc(self.pixel_auroc)}")
        if self.settings["each_window_attacked_alone"]:
            lines.append(
                "each window was attacked on its own, which is more than an attacker can do"
            )
        if self.settings["attacked_through_copies"]:
            lines.append("attacks on large photos were found on small copies, and scored in full")
        if self.target.model and self.target.model.origin.outliers:
            lines.append("this model was trained with outliers")
        if self.threshold is None:
            lines.append("give a threshold to count the defects flagged and the false alarms")
        return [*lines, self.about_intervals(), "FPR at 95% TPR takes normal as the positive class"]

    def to_json(self) -> dict[str, Any]:
        """The record that `audit --json` writes."""
        figures, forged = super().to_json(), self.certified_false_alarms
        attacks = {name: self.estimate_auroc(auroc) for name, auroc in self.attacks.items()}
        figures["intervals"]["attacks"] = intervals_of(attacks)
        if self.pixel_auroc is not None:  # a picture's pixels are alike, so pictures are counted
            figures["intervals"]["pixel_auroc"] = [*self.estimate_auroc(self.pixel_auroc).interval]
        if forged:
            figures["intervals"]["certified_false_alarms"] = intervals_of(self._forged())
        summary = {
            name.replace(" ", "_"): tally and tally.to_json()
            for name, tally in self.summary().items()
        }
        return {
            "format": 1,
            "summary": summary or None,
            "eps": self.eps,
            **figures,
            "certified_false_alarms": forged and asdict(forged),
            "parts": {name: part.to_json() for name, part in self.parts.items()},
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

    def _forged(self) -> dict[str, Estimate]:
        tallies = self.lower_bounds.tallies(False) if self.lower_bounds else {}
        return {kind: tally.share for kind, tally in tallies.items()}
