"""A fitted model: a scorer and its threshold, applied to a user's data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from principals import calibrating, methods, model_file, updating
from principals.data.discovery import Data, find
from principals.data.input_spec import InputSpec
from principals.data.reader import Batch, Item, batches, count, length, readable
from principals.data.sources import Failure, Source
from principals.errors import PrincipalsError
from principals.explaining import Conditions, Explainer
from principals.methods import Method
from principals.nn.frontend import resize
from principals.nn.scorer import BoundedScorer, Scorer
from principals.selfcheck import SelfCheck
from principals.support import storage
from principals.support.options import parse_eps, parse_rate
from principals.support.progress import log, track
from principals.support.runtime import Device, device_of, pick_device, seeded
from principals.thresholding import Calibration, Evidence
from principals.verdicts import Scores, Verdict

_BISECTIONS = 14
_NOT_FINITE = "its score is not a finite number, so the model is broken; fit it again"


@dataclass(frozen=True)
class Origin:
    """How a model came to be."""

    version: str
    seed: int
    images: int
    outliers: int
    tolerance: float = 0.0
    updates: int = 0  # good pictures that were taught after the fit


@dataclass(eq=False)
class Model:
    """Made by `principals.fit` or `principals.load`.

    Methods take any DATA: paths, a named set, arrays, tensors, PIL images or an iterator. `fps` is
    the rate of frames in it. Those that return arrays raise PrincipalsError on an unreadable file;
    `verdicts` carries on.
    """

    scorer: Scorer
    spec: Method
    eps: float
    calibration: Calibration
    evidence: Evidence
    origin: Origin
    conditions: Conditions
    self_check: SelfCheck | None = None
    # Findings of `fit` or `calibrate` about the user's files. They are not saved.
    suspects: Sequence[Verdict] = ()
    least_normal: Sequence[Verdict] = ()
    skipped: Sequence[Failure] = ()

    def __repr__(self) -> str:
        return f"Model({self.spec.title}, eps={self.eps:.4g}, threshold={self.threshold:.6g})"

    @property
    def input_spec(self) -> InputSpec:
        """How files are read for this model."""
        return self.scorer.input_spec

    @property
    def threshold(self) -> float:
        """Scores above this are anomalous."""
        return self.calibration.threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        self.calibration = Calibration(float(value))

    def thresholds(self) -> dict[str, float]:
        """The threshold by name or, for a pair, that of each part on the part's own scale."""
        levels = {f"{name} part's threshold": level for name, level in self.scorer.levels().items()}
        return levels or {"threshold": self.threshold}

    def score(self, data: Data, fps: float | None = None) -> Scores:
        """One score for each image or frame. Higher is more anomalous."""
        return _joined([scores for _, scores in self._scored(data, fps)])

    def predict(self, data: Data, fps: float | None = None) -> NDArray[np.bool_]:
        """True for each anomalous image or frame, and for each of another sort, with a warning."""
        flags = [
            score > self.threshold or item.mismatch is not None
            for batch, scores in self._scored(data, fps)
            for item, score in zip(batch.items, scores.tolist(), strict=True)
        ]
        return np.array(flags, bool)

    @torch.no_grad()
    def heatmap(self, data: Data, fps: float | None = None) -> Scores | list[Scores]:
        """Heat at each input's own size: (N, H, W), or a list where sizes differ."""
        maps = list[Scores]()
        for batch in self._strict(data, fps):
            _, heat = self.scorer_for(batch).explain(batch.pixels)
            maps.extend(resize(heat, batch.items[0].size)[:, 0].cpu().numpy())
        return np.stack(maps) if len({heat.shape for heat in maps}) == 1 else maps

    def bounds(
        self, data: Data, eps: float | str | None = None, fps: float | None = None
    ) -> tuple[Scores, Scores]:
        """Scores that no change within `eps` can get below, and above."""
        eps = self.eps if eps is None else parse_eps(eps)
        pairs = [self._bounds(batch, eps) for batch in self._strict(data, fps)]
        return _joined([low for low, _ in pairs]), _joined([high for _, high in pairs])

    def radius(self, data: Data, fps: float | None = None) -> Scores:
        """The largest eps at which each verdict is certified, to within 1/64 of a grey level."""
        radii = []
        for batch in self._strict(data, fps):
            proven = batch.pixels.new_zeros(len(batch.items))
            for halvings in range(1, _BISECTIONS + 1):
                trial = proven + 0.5**halvings
                low, high = (bound.double() for bound in self._bounds(batch, trial))
                holds = (low > self.threshold) | (high <= self.threshold)
                proven = torch.where(holds, trial, proven)
            radii.append(proven)
        return _joined(radii)

    def sources(self, data: Data, fps: float | None = None, split: str = "test") -> list[Source]:
        """`data` as this model reads it."""
        rate = replace(self.input_spec, fps=fps or self.input_spec.fps).fps
        return find(data, split, rate, video_fps=fps, channels=self.spec.channels)

    def verdicts(
        self,
        data: Data,
        heat: bool = False,
        fps: float | None = None,
        overlay: bool = False,
        min_area: int = 0,
    ) -> Iterator[Verdict | Failure]:
        """Score lazily and in steady memory. A picture that gets no verdict gives a Failure.

        `heat` adds each verdict's `heat` and `mask`, and `overlay` its `overlay`. Regions of fewer
        than `min_area` pixels are dropped, and a picture that has no others is not flagged.
        """
        for batch in self.batches(self.sources(data, fps), pictures=overlay):
            if isinstance(batch, Failure):
                yield batch
            else:
                yield from self.judge(batch, heat, overlay, min_area)

    @torch.no_grad()
    def judge(
        self, batch: Batch, heat: bool = False, overlay: bool = False, min_area: int = 0
    ) -> list[Verdict | Failure]:
        """The verdicts on one of `batches`, which must have `pictures` for an `overlay`."""
        if min_area < 0:
            raise PrincipalsError("the minimum area is a number of pixels, and cannot be negative")
        scorer, has_places = self.scorer_for(batch), self.spec.kind != "whole"
        figures, maps = self._figures(batch, needs_heat=heat or overlay or has_places)
        names = ("score", "lower", "upper")[: len(figures)]
        rows = [dict(zip(names, row, strict=True)) for row in torch.stack(figures, 1).tolist()]
        verdicts = [
            Verdict.of(item, threshold=self.threshold, min_area=min_area, **row)
            for item, row in zip(batch.items, rows, strict=True)
        ]
        explainer = Explainer(scorer, self.conditions, has_places, heat, overlay)
        verdicts = explainer.explained(verdicts, batch, maps)
        return [
            self._no_verdict(item, verdict.anomalous, *row.values()) or verdict
            for item, verdict, row in zip(batch.items, verdicts, rows, strict=True)
        ]

    def calibrate(
        self,
        data: Data,
        false_alarms: float = 0.01,
        line_changed: bool = False,
        keep_suspects: bool = False,
        fps: float | None = None,
    ) -> list[Failure]:
        """Set the threshold again with more good data, and return the files that could not be read.

        The new pictures join those that the threshold came from or, with `line_changed`, replace
        them. Pictures that the model knows are left out. `suspects` lists any that look defective.
        """
        rate, evidence = parse_rate(false_alarms), self.evidence
        if line_changed:
            evidence = Evidence.none(evidence.floors, evidence.trained)
        found = self.batches(self.sources(data, fps, "train"), marks=True)
        known = {*evidence.trained.tolist(), *evidence.counted.tolist()}
        new = calibrating.examine(self.scorer, self.eps, found, known)
        for failure in new.failures:
            log.warning("skipped %s", failure)
        if new.familiar:
            log.info("left out %d pictures that the model already knows", new.familiar)
        suspects = torch.zeros(0, dtype=torch.bool)
        if new.items:
            if not line_changed:
                calibrating.check_same_line(evidence, self.calibration, new, self.scorer.least_gap)
            evidence, suspects = calibrating.admit(
                evidence, new, self.scorer.least_gap, keep_suspects
            )
        elif not new.familiar or not len(evidence.scores[0]) or self.input_spec.fps:
            cause = "the model already knows all of them" if new.familiar else new.failures[0]
            raise PrincipalsError(f"no pictures are left to set a threshold on: {cause}")
        self.calibration = calibrating.calibration(self.scorer, evidence, rate, new)
        verdicts = new.verdicts(self.scorer, self.threshold)
        self.evidence, self.suspects = evidence, list(compress(verdicts, suspects))
        return new.failures

    def update(self, data: Data, defects: Data = None, fps: float | None = None) -> updating.Update:
        """Learn that these pictures are good: false alarms from the line, or a new variant.

        No score rises, so the stated false-alarm rate still holds. If any of `defects` that is
        flagged now would then pass, or anything else goes wrong, the model stays as it is.
        """
        found = readable(self.batches(self.sources(data, fps, "train"), marks=True))
        with torch.inference_mode(False), seeded(self.origin.seed, device_of(self.scorer)):
            student = updating.teach(self.scorer, self.conditions, found, self.threshold, self.eps)
            report = student.checked(self.threshold, self.spec.kind)
        if defects is not None:
            self._check_still_flagged(replace(self, scorer=student.scorer), defects, fps)
        if report.dulled:
            log.warning(
                "the certified detector is now less sensitive over %.0f%% of the picture or more, "
                "so fewer defects there are provably flagged; fitting again would mend that",
                100 * report.dulled,
            )
        trained = torch.cat([self.evidence.trained, torch.tensor(student.marks)])
        self.scorer, self.conditions = student.scorer, student.conditions
        self.evidence, self.self_check = replace(self.evidence, trained=trained), report.self_check
        self.origin = replace(self.origin, updates=self.origin.updates + report.pictures)
        return report

    def scorer_for(self, batch: Batch) -> Scorer:
        """`scorer`, or its variant for the first frames of a clip."""
        return self.scorer.warmup() if batch.warmup else self.scorer

    def batches(
        self, sources: Sequence[Source], marks: bool = False, pictures: bool = False
    ) -> Iterator[Batch | Failure]:
        """Pictures at working size. Each sort of mismatch among them is named once."""
        device, named = device_of(self.scorer), set[str]()
        found = batches(
            sources,
            self.input_spec,
            lambda x: self.scorer.frontend.convert(x.to(device)),
            scale=1 if device.type == "cpu" else 16,
            most=self.spec.batch,
            marks=marks,
            shrink=lambda plane: resize(plane, self.spec.size),
            pictures=pictures,
        )
        for batch in track(found, "scoring", count(sources), length):
            for item in () if isinstance(batch, Failure) else batch.items:
                if item.mismatch and item.mismatch not in named and len(named) < 10:
                    named.add(item.mismatch)
                    log.warning("%s: %s", item.path, item.mismatch)
            yield batch

    def describe(self) -> dict[str, Any]:
        """The metadata of the model's file."""
        return {
            "eps": self.eps,
            "spec": asdict(self.spec),
            "reading": asdict(self.input_spec),
            "calibration": asdict(self.calibration),
            "evidence": {"floors": self.evidence.floors, "suspects": self.evidence.suspects},
            "origin": asdict(self.origin),
            "conditions": asdict(self.conditions),
            "self_check": self.self_check and asdict(self.self_check),
        }

    def summary(self) -> dict[str, str]:
        """The same, for people."""
        spec, origin, input_spec = self.spec, self.origin, self.input_spec
        outliers = f" and {origin.outliers} outliers" if origin.outliers else ""
        updates = f", and updated with {origin.updates} more" if origin.updates else ""
        rows = {
            "method": spec.title,
            "kind": spec.kind,
            "working size": "{}x{}, {}".format(*spec.size, "grey" if spec.channels == 1 else "RGB"),
            **spec.summary(),
            **input_spec.summary(self.eps),
            "calibration": str(self.calibration),
            "self-check": str(self.self_check or "not run"),
            "trained on": f"{origin.images} pictures{outliers}{updates}",
            "recipe": f"tolerance {origin.tolerance:g}, seed {origin.seed}, "
            f"principals {origin.version}",
        }
        if (keep := self.scorer.frontend.keep) is not None:
            rows["ignored"] = f"{1 - keep.mean():.0%} of the picture"
        return rows

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file, atomically."""
        evidence = self.evidence
        tensors = {f"evidence.scores.{at}": scores for at, scores in enumerate(evidence.scores)}
        tensors |= {"evidence.trained": evidence.trained, "evidence.counted": evidence.counted}
        model_file.write(path, self.describe(), self.scorer.state_dict() | tensors)

    def _strict(self, data: Data, fps: float | None) -> Iterator[Batch]:
        return readable(self.batches(self.sources(data, fps)))

    def _scored(self, data: Data, fps: float | None) -> Iterator[tuple[Batch, Tensor]]:
        for batch in self._strict(data, fps):
            with torch.no_grad():
                scores = self.scorer_for(batch)(batch.pixels)
            if not (finite := scores.isfinite()).all():
                raise PrincipalsError(
                    f"{batch.items[int(finite.int().argmin())].path}: {_NOT_FINITE}"
                )
            yield batch, scores

    def _no_verdict(self, item: Item, flagged: bool, *values: float) -> Failure | None:
        """Where the model cannot tell, it never says that a picture is normal."""
        if not all(map(math.isfinite, values)):
            return Failure(item.path, _NOT_FINITE)
        return Failure(item.path, item.mismatch) if item.mismatch and not flagged else None

    @torch.no_grad()
    def _check_still_flagged(self, other: Model, defects: Data, fps: float | None) -> None:
        lost = list[Item]()
        for batch, before in self._scored(defects, fps):
            after = other.scorer_for(batch)(batch.pixels)
            lost += compress(batch.items, (before > self.threshold) & (after <= self.threshold))
        if lost:
            raise PrincipalsError(
                f"{len(lost)} known defects would no longer be flagged, such as {lost[0].path}, so "
                "the model was left as it is. Check that the new pictures really are good"
            )

    def _figures(self, batch: Batch, needs_heat: bool) -> tuple[list[Tensor], Tensor | None]:
        """The scores, followed by any bounds; and the heat."""
        scorer, x, stored = self.scorer_for(batch), batch.pixels, batch.items[0].size
        if isinstance(scorer, BoundedScorer):
            if not needs_heat:
                return [scorer(x), *scorer.bounds(x, self.eps, stored)], None
            scores, heat, *bounds = scorer.assess(x, self.eps, stored)
            return [scores, *bounds], heat
        scores, maps = scorer.explain(x) if needs_heat else (scorer(x), None)
        return [scores], maps

    @torch.no_grad()
    def _bounds(self, batch: Batch, eps: float | Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(scorer := self.scorer_for(batch), BoundedScorer):
            raise PrincipalsError("only --method certified and --method paired have bounds")
        return scorer.bounds(batch.pixels, eps, batch.items[0].size)


def load(path: storage.PathLike, device: Device = "auto") -> Model:
    """Open a model file. It needs no network, and nothing in it is executed."""
    saved, tensors = model_file.read(path)
    with storage.blaming(path):
        spec, floors = methods.from_json(saved["spec"]), tuple(saved["evidence"]["floors"])
        evidence = Evidence(
            tuple(tensors.pop(f"evidence.scores.{at}") for at in range(len(floors))),
            floors,
            saved["evidence"]["suspects"],
            tensors.pop("evidence.trained"),
            tensors.pop("evidence.counted"),
        )
        with torch.random.fork_rng([]):  # building draws weights, which the file then replaces
            scorer = spec.build()
        scorer.load_state_dict(tensors)
        scorer.input_spec = InputSpec.from_json(saved["reading"])
        if len(scorer.input_spec.lags) != scorer.frontend.frames:
            raise ValueError("its window does not fit its network")
        model = Model(
            scorer,
            spec,
            parse_eps(saved["eps"]),
            Calibration(**saved["calibration"]),
            evidence,
            Origin(**saved["origin"]),
            Conditions.from_json(saved["conditions"]),
            SelfCheck.from_json(saved["self_check"]),
        )
    scorer.eval().requires_grad_(False).to(pick_device(device))
    return model


def _joined(parts: list[Tensor]) -> Scores:
    return torch.cat(parts).cpu().numpy() if parts else np.zeros(0, np.float32)
