"""The figures that follow from one scorer's scores, each with its confidence interval."""

from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from principals import metrics
from principals.auditing import uncertainty
from principals.auditing.uncertainty import Range
from principals.data.reader import Item

KINDS = ("clean", "attacked", "certified")
# From each measure's name in Python and JSON to its name for people, in the order shown.
MEASURES = {
    "detections": "defects flagged",
    "false_alarms": "false alarms",
    "auroc": "AUROC",
    "fpr_at_95_tpr": "FPR at 95% TPR",
}


@dataclass(frozen=True)
class Figures:
    """One measure three ways. An attack gives a ceiling on robustness; a certificate, a floor."""

    clean: float
    attacked: float
    certified: float | None

    @classmethod
    def of(cls, values: dict[str, float]) -> Figures:
        """From values by kind."""
        return cls(values["clean"], values["attacked"], values.get("certified"))

    def values(self) -> tuple[float, float, float | None]:
        """In that order."""
        return self.clean, self.attacked, self.certified


class Estimate(NamedTuple):
    """A figure and its 95% confidence interval."""

    value: float
    interval: Range

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.range()})"

    def range(self) -> str:
        """The interval alone."""
        return "{:.2f} to {:.2f}".format(*self._outwards())

    def percent(self) -> str:
        """The same, for a share."""
        return "{:.0%} to {:.0%}".format(*self._outwards())

    def _outwards(self) -> Range:
        """Rounded so that the interval shown is never narrower than the true one."""
        return np.floor(100 * self.interval[0]) / 100, np.ceil(100 * self.interval[1]) / 100


class Tally(NamedTuple):
    """How many pictures of one label are flagged."""

    flagged: int
    of: int
    share: Estimate

    def cells(self) -> tuple[str, str, str]:
        """The count, the share and its interval, for a table."""
        share = self.share
        return f"{self.flagged} of {self.of}", f"{share.value:.1%}", f"({share.percent()})"

    def to_json(self) -> dict[str, Any]:
        """With the share and its interval side by side."""
        share, interval = self.share
        return {"flagged": self.flagged, "of": self.of, "share": share, "interval": [*interval]}


@dataclass(frozen=True)
class Scored:
    """Scores for each test image, and the figures that follow from them.

    `scores` maps `clean`, `attacked` and, with bounds, `certified` to the least favourable score of
    that kind: the highest for a normal image, the lowest for an anomaly.
    """

    items: list[Item]
    scores: dict[str, NDArray[np.float32]]
    threshold: float | None  # None for someone else's detector, unless one was given

    @cached_property
    def anomalous(self) -> NDArray[np.bool_]:
        """The true labels."""
        return np.array([item.anomalous for item in self.items])

    @cached_property
    def independent(self) -> tuple[int, int]:
        """The normal and anomalous samples that intervals rest on.

        Neighbouring frames are alike, so each stretch of a clip with one label counts once.
        """
        stretches = groupby(
            self.items,
            lambda i: (i.anomalous, id(i.source), i.position if i.time is None else None),
        )
        labels = [key[0] for key, _ in stretches]
        return labels.count(False), labels.count(True)

    def about_intervals(self) -> str:
        """What a reader should know of them."""
        text = "ranges are 95% confidence intervals"
        if sum(self.independent) < len(self.items):
            return f"{text}, which count each stretch of video with one label as one sample"
        return text

    def take(self, rows: list[int]) -> Scored:
        """Some of the pictures."""
        scores = {kind: values[rows] for kind, values in self.scores.items()}
        return Scored([self.items[row] for row in rows], scores, self.threshold)

    @property
    def auroc(self) -> Figures:
        """The chance that an anomaly outscores a normal image."""
        return Figures.of({k: metrics.auroc(self.anomalous, s) for k, s in self.scores.items()})

    @property
    def fpr_at_95_tpr(self) -> Figures:
        """The share of anomalies passed when 95% of normal images pass."""
        labels = self.anomalous
        return Figures.of({k: metrics.fpr_at_95_tpr(labels, s) for k, s in self.scores.items()})

    @property
    def detections(self) -> Figures | None:
        """The share of anomalies flagged at the threshold."""
        return self._shares(True)

    @property
    def false_alarms(self) -> Figures | None:
        """The share of normal images flagged at the threshold."""
        return self._shares(False)

    def tallies(self, anomalous: bool) -> dict[str, Tally]:
        """Flags on one label, by kind of score. Empty without a threshold."""
        if self.threshold is None:
            return {}
        found, rows = {}, self.anomalous == anomalous
        for kind, scores in self.scores.items():
            flags = scores[rows].astype(np.float64) > self.threshold
            share = float(flags.mean())
            interval = uncertainty.of_share(share, self.independent[anomalous])
            found[kind] = Tally(int(flags.sum()), len(flags), Estimate(share, interval))
        return found

    def estimate_auroc(self, auroc: float) -> Estimate:
        """An AUROC that was measured on these pictures, with its interval."""
        return Estimate(auroc, uncertainty.of_auroc(auroc, *self.independent))

    @cached_property
    def estimates(self) -> dict[str, dict[str, Estimate]]:
        """By measure, and then by kind of score. Measures that do not apply are left out."""
        found: dict[str, dict[str, Estimate]] = {name: {} for name in MEASURES}
        for name, side in (("detections", True), ("false_alarms", False)):
            found[name] = {kind: tally.share for kind, tally in self.tallies(side).items()}
        labels, auroc, fpr = self.anomalous, self.auroc, self.fpr_at_95_tpr
        for kind, scores in self.scores.items():
            found["auroc"][kind] = self.estimate_auroc(getattr(auroc, kind))
            ends = uncertainty.of_fpr_at_95_tpr(scores[~labels], scores[labels], *self.independent)
            found["fpr_at_95_tpr"][kind] = Estimate(getattr(fpr, kind), ends)
        return {name: kinds for name, kinds in found.items() if kinds}

    def table(self) -> dict[str, dict[str, Estimate]]:
        """The same, under names for people."""
        return {MEASURES[name]: kinds for name, kinds in self.estimates.items()}

    def to_json(self) -> dict[str, Any]:
        """Each measure's figures, and beside them their intervals."""
        figures = {name: getattr(self, name) for name in MEASURES}
        return {
            **{name: found and asdict(found) for name, found in figures.items()},
            "intervals": {name: intervals_of(kinds) for name, kinds in self.estimates.items()},
        }

    def _shares(self, anomalous: bool) -> Figures | None:
        shares = {kind: tally.share.value for kind, tally in self.tallies(anomalous).items()}
        return Figures.of(shares) if shares else None


def intervals_of(estimates: dict[str, Estimate]) -> dict[str, list[float]]:
    """As JSON holds them."""
    return {name: [*estimate.interval] for name, estimate in estimates.items()}
