"""One pass over labelled data, which gives each picture the verdict that `score` would."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from principals.auditing import sides
from principals.auditing.figures import Scored
from principals.data import splits, truth
from principals.data.discovery import Data
from principals.data.reader import Item
from principals.data.sources import Failure, Source
from principals.errors import PrincipalsError
from principals.evaluating.mistakes import gathered
from principals.evaluating.result import Evaluation
from principals.metrics import PixelMetrics
from principals.model import Model, load
from principals.support.progress import log
from principals.support.storage import PathLike
from principals.verdicts import Verdict


def evaluate(
    model: Model | PathLike,
    data: Data = None,
    anomalous: Data = None,
    *,
    normal: Data = None,
    labels: PathLike | None = None,
    masks: PathLike | None = None,
    threshold: float | None = None,
) -> Evaluation:
    """Measure a model on labelled pictures, with no attack. The model is left as it is.

    Give `normal` and `anomalous`, or else `data`: a folder with `good/` and a folder for each type
    of defect, a named set, or videos whose `labels` are in a CSV. `masks` is a folder of defect
    masks, for the pixel figures. `threshold` replaces the model's own.
    """
    if (data is None) == (normal is None) or (normal is not None and anomalous is None):
        raise PrincipalsError("give either labelled data, or both normal and anomalous data")
    if not isinstance(model, Model | str | os.PathLike):
        raise PrincipalsError("evaluate takes a model or its file; audit takes other detectors too")
    model = replace(model) if isinstance(model, Model) else load(model)
    if threshold is not None:
        model.threshold = threshold
    first = normal if data is None else data
    given = sides.labelled(first, anomalous, labels, model.input_spec.fps, model.spec.channels)
    _check_sides_differ(given)
    sources, failures = splits.countable(given)
    sources = truth.with_masks(sources, None if masks is None else Path(masks))
    _check_both_labels(splits.labels(sources).tolist(), failures)
    found = _Findings(model, truth.has_masks(sources), failures)
    for batch in model.batches(sources, marks=True):
        if isinstance(batch, Failure):
            failures.append(batch)
            continue
        for item, result in zip(batch.items, model.judge(batch, found.has_masks), strict=True):
            found.add(item, result)
    for failure in failures:
        log.warning("no verdict on %s", failure)
    _check_both_labels([item.anomalous for item in found.items], failures)
    return found.evaluation()


class _Findings:
    """What is kept as verdicts go by. No heat map is."""

    def __init__(self, model: Model, has_masks: bool, failures: list[Failure]) -> None:
        self.model, self.has_masks, self.failures = model, has_masks, failures
        self.items, self.scores, self.bounds = list[Item](), list[float](), list[float]()
        self.wrong: dict[bool, list[tuple[Item, Verdict]]] = {False: [], True: []}
        self.pixels, self.masked = PixelMetrics(), 0

    def add(self, item: Item, verdict: Verdict | Failure) -> None:
        if isinstance(verdict, Failure):
            self.failures.append(verdict)
            return
        self.items.append(item)
        self.scores.append(verdict.score)
        if (bound := verdict.lower if item.anomalous else verdict.upper) is not None:
            self.bounds.append(bound)
        if verdict.anomalous != item.anomalous:
            self.wrong[item.anomalous].append((item, replace(verdict, heat=None, mask=None)))
        if verdict.heat is not None:
            mask = truth.defects(item, item.size)
            self.masked += mask is not None
            if mask is not None or not item.anomalous:
                self.pixels.add(verdict.heat, mask)

    def evaluation(self) -> Evaluation:
        kinds = {"clean": self.scores, "certified": self.bounds}
        scores = {kind: np.array(values, np.float32) for kind, values in kinds.items() if values}
        evidence = self.model.evidence
        known = {*evidence.trained.tolist(), *evidence.counted.tolist()}
        return Evaluation(
            model=self.model,
            scored=Scored(self.items, scores, self.model.threshold),
            misses=gathered(self.wrong[True]),
            false_rejects=gathered(self.wrong[False]),
            failures=self.failures,
            pixel_auroc=self.pixels.auroc(),
            aupro=self.pixels.aupro(),
            masked=self.masked,
            familiar=sum(item.mark in known for item in self.items if not item.anomalous),
        )


def _check_sides_differ(sources: Sequence[Source]) -> None:
    good, bad = (
        {os.path.abspath(file) for s in sources if s.anomalous is label for file in s.files()}
        for label in (False, True)
    )
    if both := good & bad:
        raise PrincipalsError(f"{min(both)} is given as both normal and anomalous")


def _check_both_labels(labels: Sequence[bool], failures: Sequence[Failure]) -> None:
    for label, name in ((False, "normal"), (True, "anomalous")):
        if label not in labels:
            cause = f" that gets a verdict; {failures[0]}" if failures else ""
            raise PrincipalsError(
                f"an evaluation needs both labels, but has no {name} picture{cause}"
            )
