"""`fit`: read the data, train, set the threshold, and check the result."""

import heapq
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from principals import calibrating, screening, selfcheck
from principals.data import named, splits
from principals.data.discovery import Data, find
from principals.data.input_spec import InputSpec
from principals.data.reader import Batch
from principals.data.sources import Source
from principals.data.survey import learn_input, survey
from principals.errors import PrincipalsError
from principals.explaining import Conditions
from principals.fitting import outliers as known_defects
from principals.fitting import preparing
from principals.fitting.sample import Sample
from principals.methods import Fitted, Method, TrainingData
from principals.methods.base import frame_stride
from principals.model import Model, Origin
from principals.support.options import DEFAULT_EPS, Size, parse_eps, parse_rate
from principals.support.progress import log
from principals.support.runtime import Device, pick_device, seeded
from principals.thresholding import Calibration, Evidence
from principals.version import VERSION

LEAST_NORMAL = 5
LOCATOR_PICTURES = 64
MAX_TOLERANCE = 5
CHECKED_PICTURES = (4, 32)  # for the self-check: more where scoring is cheap


def fit(
    *data: Data,
    method: str | None = None,
    eps: float | str | None = None,
    size: Size | None = None,
    false_alarms: float = 0.01,
    tolerance: float = 1.0,
    keep_suspects: bool = False,
    seed: int = 0,
    device: Device = "auto",
    kind: str | None = None,
    ignore: Data = None,
    outliers: Data = None,
    fps: float | None = None,
    bit_depth: int | None = None,
    **options: Any,
) -> Model:
    """Learn what is normal from good images or video, and set a threshold on unseen ones.

    `method` is `paired` for stills larger than 40x40, and `certified` for other data. `options` are
    the method's own, such as `backbone`, `steps` or `defence`. `principals fit --help` lists all.
    """
    options = {name: value for name, value in options.items() if value is not None}
    known = named.parse(data)
    eps = parse_eps(eps if eps is not None else known.eps if known else DEFAULT_EPS)
    rate, where = parse_rate(false_alarms), pick_device(device)
    if not 0 <= tolerance <= MAX_TOLERANCE:
        raise PrincipalsError(f"the tolerance must lie between 0 and {MAX_TOLERANCE}; 1 is usual")
    with torch.inference_mode(False), seeded(seed, where):  # training needs gradients
        sources, skipped = splits.countable(find(data, "train", video_fps=fps))
        seen = survey(sources)
        spec = preparing.plan(sources, seen, method, kind, size, fps, ignore is not None, options)
        if outliers is not None and not spec.learns_from_outliers:
            raise PrincipalsError(f"--method {spec.method} does not learn from outliers")
        frontend = spec.build().frontend  # which checks its limits before any data is read
        input_spec = spec.input_spec(preparing.frame_rate(sources, spec.kind, fps))
        sources = [replace(source, fps=source.fps or input_spec.fps) for source in sources]
        input_spec = learn_input(input_spec, sources, spec.channels, spec.size, eps, bit_depth)
        for name, row in (spec.summary() | input_spec.summary(eps)).items():
            log.info("%s: %s", name, row)
        in_memory, others = preparing.split(sources, spec, input_spec.fps, rate, seed)
        keep = None if ignore is None else preparing.kept_pixels(ignore, seen, spec).to(where)
        sample = Sample.read(in_memory, input_spec, frontend)
        if len(sample.items) < splits.MIN_IMAGES:
            raise PrincipalsError(
                f"fitting needs {splits.MIN_IMAGES} good images or more, not {len(sample.items)}"
            )
        training = TrainingData(sample.images.to(where), eps, keep=keep)
        if outliers is not None:
            bad = known_defects.read(outliers, spec, input_spec, frontend)
            training = replace(training, outliers=bad.images.to(where))
            skipped += bad.failures
            if spec.kind == "local" and spec.locator:
                some = sample.images[splits.evenly(len(sample.items), LOCATOR_PICTURES)]
                settings = {"backbone": options.get("backbone"), "seed": seed, "device": where}
                settings["ignore"] = ignore
                locator = partial(fit, some.float().clamp(0, 1), method=spec.locator, kind="local")
                masks = known_defects.places(bad, partial(locator, **settings))
                training = replace(training, outlier_masks=masks.to(where))
        if sample.items[0].fps:
            training = replace(
                training, starts=sample.starts(frame_stride(input_spec.fps)).to(where)
            )
        else:
            likeness = screening.compare(screening.thumbnails(sample.images))
            held_out = preparing.hold_out(likeness, splits.size(others), rate, seed).to(where)
            training = replace(training, tolerance=tolerance, held_out=held_out, likeness=likeness)
        if keep_suspects:
            training = replace(training, known_suspects=training.none())
        job = _Job(spec, input_spec, sample, training, others, rate, keep_suspects)
        model = job.checked(seed, may_fail="steps" in options)
    model.skipped = [*skipped, *sample.failures, *model.skipped]
    for failure in model.skipped:
        log.warning("skipped %s", failure)
    return model


@dataclass(frozen=True)
class _Job:
    """All that a fit needs but its seed."""

    spec: Method
    input_spec: InputSpec
    sample: Sample
    training: TrainingData
    others: list[Source]  # held-out pictures that are not in memory
    rate: float
    keep_suspects: bool

    def checked(self, seed: int, may_fail: bool) -> Model:
        """A model that passed its self-check, unless the user set how long to train."""
        for attempt in (seed, (seed + 1) % 2**63):
            with seeded(attempt, self.training.images.device):
                model = self._model(attempt)
            assert model.self_check is not None
            if model.self_check.passed:
                return model
            log.warning("this fit learned nothing: %s", model.self_check)
            if may_fail:
                return model
        raise PrincipalsError(
            "two fits learned nothing from these pictures. Try a smaller --eps, another --kind or "
            "--method, or more good pictures"
        )

    def _model(self, seed: int) -> Model:
        data, items = self.training, self.sample.items
        fitted = self.spec.validate(data)
        scorer = fitted.scorer.eval().requires_grad_(False)
        scorer.input_spec = self.input_spec
        sampled = calibrating.Examined(items, fitted.scores, fitted.unseen, torch.zeros(0))
        marks, trained, suspects = sampled.marks(), fitted.trained.cpu(), fitted.suspects.cpu()
        evidence = Evidence.none(fitted.floors, marks[trained])
        if data.likeness is not None:  # frames of the training footage show nothing
            leaders = data.likeness.groups == torch.arange(len(items))
            evidence = evidence.plus(
                fitted.unseen.cpu()[leaders], suspects[leaders], marks[~trained]
            )
        outliers = 0 if data.outliers is None else len(data.outliers)
        origin = Origin(VERSION, seed, int(trained.sum()), outliers, data.tolerance)
        conditions = Conditions.of(data.only(~fitted.suspects).images)
        model = Model(scorer, self.spec, data.eps, Calibration(0.0), evidence, origin, conditions)

        extra = calibrating.examine(scorer, data.eps, model.batches(self.others, marks=True), set())
        if extra.items:
            known = data.likeness and data.likeness.thumbnails
            model.evidence, more = calibrating.admit(
                evidence, extra, scorer.least_gap, self.keep_suspects, known
            )
            suspects = torch.cat([suspects, more])
        model.calibration = calibrating.calibration(scorer, model.evidence, self.rate, extra)
        verdicts = [
            v for found in (sampled, extra) for v in found.verdicts(scorer, model.threshold)
        ]
        model.suspects, model.skipped = list(compress(verdicts, suspects)), extra.failures
        rest = compress(verdicts, ~suspects)
        model.least_normal = heapq.nlargest(LEAST_NORMAL, rest, key=lambda verdict: verdict.score)
        model.self_check = self._self_check(model, fitted)
        return model

    def _self_check(self, model: Model, fitted: Fitted) -> selfcheck.SelfCheck:
        data, scorer, batch = self.training, model.scorer, self.spec.batch
        count = min(max(2 * batch, CHECKED_PICTURES[0]), CHECKED_PICTURES[1])
        rows = (~fitted.unseen.isnan().any(1) & ~fitted.suspects).nonzero()[:, 0]
        in_memory = data.likeness is not None and len(rows) > 0
        if in_memory:
            rows = rows[
                torch.arange(count) % len(rows)
                if len(rows) < count
                else splits.evenly(len(rows), count)
            ]
            good = data.images[rows].float()
        else:
            some = splits.take(self.others, splits.evenly(splits.size(self.others), count))
            good = torch.cat([b.pixels for b in model.batches(some) if isinstance(b, Batch)])

        def score(x: Tensor) -> Tensor:
            if in_memory:
                return scorer.combined(fitted.blind(x, rows))
            return torch.cat([*map(scorer.warmup(), x.split(batch))])

        return selfcheck.check(score, good, model.threshold, self.spec.kind, data.keep)
