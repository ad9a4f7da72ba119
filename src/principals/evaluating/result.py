"""What an evaluation found."""

import os
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from principals import metrics
from principals.auditing import uncertainty
from principals.auditing.figures import Estimate, Scored, Tally, intervals_of
from principals.data.sources import Failure, ImageFiles, Source
from principals.errors import PrincipalsError
from principals.evaluating import tradeoff
from principals.evaluating.mistakes import Mistake
from principals.evaluating.tradeoff import ThresholdRow
from principals.model import Model
from principals.thresholding import Calibration


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Made by `principals.evaluate`. Pictures in `failures` are in none of its figures."""

    model: Model  # a copy that keeps the threshold that was evaluated
    scored: Scored  # `clean` scores and, for a model with bounds, `certified` ones
    misses: list[Mistake]
    false_rejects: list[Mistake]
    failures: list[Failure]
    pixel_auroc: float | None
    aupro: float | None
    masked: int  # anomalous pictures that have a mask
    familiar: int  # good pictures that the model was fitted or calibrated on

    def __repr__(self) -> str:
        return (
            f"Evaluation(auroc={self.auroc:.4f}, detected={self.detected}, missed={self.missed}, "
            f"false_alarms={self.false_alarms})"
        )

    @property
    def anomalous(self) -> int:
        """How many anomalous pictures got a verdict."""
        return int(self.scored.anomalous.sum())

    @property
    def normal(self) -> int:
        """How many normal pictures got a verdict."""
        return len(self.scored.items) - self.anomalous

    @property
    def auroc(self) -> float:
        """The chance that an anomaly outscores a normal picture."""
        return metrics.auroc(self.scored.anomalous, self.scored.scores["clean"])

    @property
    def average_precision(self) -> float:
        """The area under the curve of precision against recall."""
        return metrics.average_precision(self.scored.anomalous, self.scored.scores["clean"])

    @property
    def detected(self) -> int:
        """How many anomalous pictures are flagged."""
        return self.summary["defects flagged"].flagged

    @property
    def missed(self) -> int:
        """How many anomalous pictures pass."""
        return self.anomalous - self.detected

    @property
    def false_alarms(self) -> int:
        """How many normal pictures are flagged."""
        return self.summary["false alarms"].flagged

    @cached_property
    def summary(self) -> dict[str, Tally]:
        """The counts that a reader needs first. Only a model with bounds proves any flag."""
        defects, good = self.scored.tallies(True), self.scored.tallies(False)
        proven = {"defects provably flagged": defects["certified"]} if len(defects) > 1 else {}
        return {"defects flagged": defects["clean"], **proven, "false alarms": good["clean"]}

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """AUROC and average precision, which is a mean over the anomalies and so like a share."""
        precision, anomalies = self.average_precision, self.scored.independent[1]
        return {
            "auroc": self.scored.estimate_auroc(self.auroc),
            "average_precision": Estimate(precision, uncertainty.of_share(precision, anomalies)),
        }

    def measures(self) -> dict[str, str]:
        """Those and the pixel figures as text, under names for people."""
        auroc, precision = self.estimates.values()
        pixels = {"pixel AUROC": self.pixel_auroc, "AUPRO": self.aupro}
        found = {name: f"{value:.3f}" for name, value in pixels.items() if value is not None}
        return {"AUROC": str(auroc), "average precision": str(precision), **found}

    @cached_property
    def by_type(self) -> dict[str, Tally]:
        """Flags on each type of defect: its folder or, where frames have labels, its clip."""
        scored, rows = self.scored, defaultdict[Source, list[int]](list)
        for row in np.flatnonzero(scored.anomalous):
            rows[scored.items[row].source].append(int(row))
        types = defaultdict[str, list[int]](list)
        for source, name in _type_names([*rows]).items():
            types[name] += rows[source]
        return {name: scored.take(own).tallies(True)["clean"] for name, own in types.items()}

    @cached_property
    def thresholds(self) -> list[ThresholdRow]:
        """The thresholds that are worth a choice, lowest first."""
        scored = self.scored
        # At a higher threshold, a picture of the wrong sort gets no verdict. It never passes.
        never_passes = [bool(item.mismatch) for item in scored.items]
        scores = np.where(never_passes, np.inf, scored.scores["clean"].astype(np.float64))
        good, bad = scores[~scored.anomalous], scores[scored.anomalous]
        return tradeoff.table(good, bad, tradeoff.reach(self.model.scorer))

    def threshold_table(self) -> list[tuple[str, str, str, str]]:
        """The same as text, with the evaluated threshold in its place as the row `now`."""
        now = ThresholdRow(None, self.model.threshold, self.missed, self.false_alarms)
        return [
            (
                str(row.row or "now"),
                f"{row.threshold:.{15 if row.row else 6}g}",
                f"{row.escapes} ({row.escapes / self.anomalous:.1%})",
                f"{row.false_rejects} ({row.false_rejects / self.normal:.1%})",
            )
            for row in sorted([*self.thresholds, now], key=lambda row: row.threshold)
        ]

    def calibration(self, row: int) -> Calibration:
        """A row of `thresholds`, counted from 1, to be assigned to `model.calibration`."""
        if not 1 <= row <= (rows := len(self.thresholds)):
            raise PrincipalsError(f"there is no row {row}: the table of thresholds has {rows}")
        chosen = self.thresholds[row - 1]
        source = (
            f"from row {row} of an evaluation on {self.normal} good and {self.anomalous} defective "
            f"pictures, where it flagged {chosen.false_rejects} of the good and passed "
            f"{chosen.escapes} of the defective. That is no guarantee for new pictures."
        )
        return Calibration(chosen.threshold, source=source)

    def remarks(self) -> list[str]:
        """What a reader should know beside the figures."""
        lines = []
        if self.failures:
            lines.append(f"no figure includes the {len(self.failures)} that got no verdict")
        if self.familiar:
            lines.append(
                f"the model was fitted or calibrated on {self.familiar} of the good pictures, "
                "so new ones may raise more false alarms"
            )
        if 0 < self.masked < self.anomalous:
            lines.append(
                f"pixel figures leave out the {self.anomalous - self.masked} anomalous pictures "
                "that have no mask"
            )
        if self.model.scorer.parts():
            lines.append(
                "a pair's rows move its pretrained part most, and its certified part a little"
            )
        if self.model.origin.outliers:
            lines.append("this model was trained with outliers")
        return [*lines, self.scored.about_intervals()]

    def to_json(self) -> dict[str, Any]:
        """The record that `evaluate --json` writes."""
        shares = {name.replace(" ", "_"): tally.to_json() for name, tally in self.summary.items()}
        return {
            "format": 1,
            **{name: estimate.value for name, estimate in self.estimates.items()},
            "intervals": intervals_of(self.estimates),
            "pixel_auroc": self.pixel_auroc,
            "aupro": self.aupro,
            "threshold": self.model.threshold,
            "normal": self.normal,
            "anomalous": self.anomalous,
            "masked": self.masked,
            "familiar": self.familiar,
            "detected": self.detected,
            "missed": self.missed,
            "false_alarms": self.false_alarms,
            "summary": shares,
            "by_type": {name: tally.to_json() for name, tally in self.by_type.items()},
            "thresholds": [asdict(row) for row in self.thresholds],
            "misses": [mistake.to_json() for mistake in self.misses],
            "false_rejects": [mistake.to_json() for mistake in self.false_rejects],
            "no_verdict": [asdict(failure) for failure in self.failures],
            "model": self.model.summary(),
        }


def _type_names(sources: list[Source]) -> dict[Source, str]:
    """Each one's folder or clip, without the folders that all of them share."""
    places = {source: Path(os.path.abspath(source.name)) for source in sources if source.files()}
    for source, place in places.items():
        if source.anomalous is True and not isinstance(source, ImageFiles):
            places[source] = place.parent  # a video in a folder of defects
    shared = len(Path(os.path.commonpath([*places.values()])).parts) if places else 0
    names = {source: "/".join(p.parts[shared:]) or p.name for source, p in places.items()}
    return {source: names.get(source, source.name) for source in sources}
