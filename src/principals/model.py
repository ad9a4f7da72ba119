"""A fitted model: a scorer, its threshold, and the file that holds them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from principals import methods, model_file
from principals.alarms import Alarms
from principals.calibration import Calibration, conformal, count_strays
from principals.data.discovery import Data, find
from principals.data.input_spec import InputSpec
from principals.data.pixels import fingerprints
from principals.data.reader import Batch, Item, batches, count, length, readable
from principals.data.sources import Failure, Source
from principals.data.splits import MARGIN_SECONDS
from principals.errors import PrincipalsError
from principals.methods import Method
from principals.nn.frontend import resize
from principals.nn.scorer import BoundedScorer, Scorer
from principals.support import storage
from principals.support.options import parse_eps, parse_rate, show_eps
from principals.support.progress import log, track
from principals.support.runtime import Device, device_of, pick_device

_BISECTIONS = 14
_CACHED_ACTIVATIONS = 1 << 21  # a batch's working pixels times width; more would not fit in cache

Scores = NDArray[np.float32]


@dataclass(frozen=True)
class Verdict:
    """What a model says of one image or frame. Bounds are None where it has none."""

    path: str
    score: float
    threshold: float
    frame: int | None = None
    time: float | None = None
    fps: float | None = None
    clip: str | None = None  # the video file or folder of frames
    lower: float | None = None
    upper: float | None = None
    heat: Scores | None = None

    @property
    def anomalous(self) -> bool:
        """Whether the score is above the threshold."""
        return self.score > self.threshold

    @property
    def certified(self) -> bool | None:
        """Whether no change within eps can alter the verdict."""
        if self.lower is None or self.upper is None:
            return None
        return self.lower > self.threshold or self.upper <= self.threshold

    def record(self, alarms: Alarms) -> None:
        """Add this frame to `alarms`, if it is flagged."""
        if self.anomalous and self.frame is not None and self.time is not None and self.fps:
            end = self.time + 1 / self.fps
            alarms.flag(self.clip or self.path, self.frame, self.time, end, self.score)


@dataclass(frozen=True)
class Origin:
    """How a model came to be."""

    version: str
    seed: int
    images: int
    outliers: int


@dataclass(eq=False)
class Model:
    """Made by `principals.fit` or `principals.load`.

    Methods take any DATA: paths, a named set, arrays, tensors, PIL images or an iterator. Those
    that return arrays raise PrincipalsError on an unreadable file; `verdicts` carries on.
    """

    scorer: Scorer
    spec: Method
    eps: float
    calibration: Calibration
    origin: Origin
    seen: Tensor  # fingerprints of the training pictures
    # Findings of `fit` about the user's files. They are not saved.
    least_normal: Sequence[Verdict] = ()
    skipped: Sequence[Failure] = ()

    def __repr__(self) -> str:
        return f"Model({self.spec}, eps={self.eps:.4g}, threshold={self.threshold:.6g})"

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

    def score(self, data: Data) -> Scores:
        """One score for each image or frame. Higher is more anomalous."""
        with torch.no_grad():
            return _joined([self.scorer_for(batch)(batch.pixels) for batch in self._strict(data)])

    def predict(self, data: Data) -> NDArray[np.bool_]:
        """True for each anomalous image or frame."""
        return self.score(data).astype(np.float64) > self.threshold

    def heatmap(self, data: Data) -> Scores | list[Scores]:
        """Heat at each input's own size: (N, H, W), or a list where sizes differ."""
        maps = [heat for batch in self._strict(data) for heat in self._heat(batch)]
        return np.stack(maps) if len({heat.shape for heat in maps}) == 1 else maps

    def bounds(self, data: Data, eps: float | str | None = None) -> tuple[Scores, Scores]:
        """Scores that no change within `eps` can get below, and above."""
        eps = self.eps if eps is None else parse_eps(eps)
        pairs = [self._bounds(batch, eps) for batch in self._strict(data)]
        return _joined([low for low, _ in pairs]), _joined([high for _, high in pairs])

    def radius(self, data: Data) -> Scores:
        """The largest eps at which each verdict is certified, to within 1/64 of a grey level."""
        radii = []
        for batch in self._strict(data):
            proven = batch.pixels.new_zeros(len(batch.items))
            for halvings in range(1, _BISECTIONS + 1):
                trial = proven + 0.5**halvings
                low, high = (bound.double() for bound in self._bounds(batch, trial))
                holds = (low > self.threshold) | (high <= self.threshold)
                proven = torch.where(holds, trial, proven)
            radii.append(proven)
        return _joined(radii)

    def sources(self, data: Data, fps: float | None = None) -> list[Source]:
        """`data` as this model reads it. `fps` is the rate of any folders or arrays of frames."""
        return find(data, fps=replace(self.input_spec, fps=fps or self.input_spec.fps).fps)

    def verdicts(self, data: Data, heat: bool = False) -> Iterator[Verdict | Failure]:
        """Score lazily and in steady memory, yielding a Failure for each unreadable file."""
        for batch in self._batches(self.sources(data)):
            yield from [batch] if isinstance(batch, Failure) else self.judge(batch, heat)

    @torch.no_grad()
    def judge(self, batch: Batch, heat: bool = False) -> list[Verdict]:
        """The verdicts on one batch that is already at working size."""
        columns: dict[str, Any] = {"score": self.scorer_for(batch)(batch.pixels).tolist()}
        if isinstance(self.scorer, BoundedScorer):
            columns["lower"], columns["upper"] = (b.tolist() for b in self._bounds(batch, self.eps))
        if heat:
            columns["heat"] = self._heat(batch)
        return [
            self._verdict(item, {name: column[row] for name, column in columns.items()})
            for row, item in enumerate(batch.items)
        ]

    def calibrate(self, data: Data, false_alarms: float = 0.01) -> list[Failure]:
        """Set the threshold from good data, and return the files that could not be read.

        Pictures that the model was trained on are left out: they would set it too low.
        """
        sources = find(data, "train", self.input_spec.fps)
        results = self.set_threshold(sources, parse_rate(false_alarms), set(self.seen.tolist()))
        failures = [result for result in results if isinstance(result, Failure)]
        for failure in failures:
            log.warning("skipped %s", failure)
        return failures

    def set_threshold(
        self, sources: Sequence[Source], rate: float, seen: set[int]
    ) -> list[Verdict | Failure]:
        """Calibrate on all pictures but those in `seen`, and return what was found."""
        good, failures, familiar = list[Verdict](), list[Failure](), 0
        last_seen: Item | None = None
        for batch in self._batches(sources):
            if isinstance(batch, Failure):
                failures.append(batch)
                continue
            marks = fingerprints(batch.pixels[:, -self.spec.channels :])
            for item, verdict, mark in zip(batch.items, self.judge(batch), marks, strict=True):
                last_seen = item if mark in seen else last_seen
                if last_seen is item or _neighbours(item, last_seen):
                    familiar += 1
                else:
                    good.append(verdict)
        if not good:
            cause = "the model was trained on all of them" if familiar else failures[0]
            raise PrincipalsError(f"no pictures are left to set a threshold on: {cause}")
        if familiar:
            log.info("left out %d pictures that the model was trained on", familiar)
        self.calibration = _calibration(good, rate, self.scorer)
        return [*(replace(verdict, threshold=self.threshold) for verdict in good), *failures]

    def scorer_for(self, batch: Batch) -> Scorer:
        """`scorer`, or its variant for the first frames of a clip."""
        return self.scorer.warmup() if batch.warmup else self.scorer

    def describe(self) -> dict[str, Any]:
        """The metadata of the model's file."""
        return {
            "eps": self.eps,
            "spec": asdict(self.spec),
            "reading": asdict(self.input_spec),
            "calibration": asdict(self.calibration),
            "origin": asdict(self.origin),
        }

    def summary(self) -> dict[str, str]:
        """The same, for people."""
        spec, origin, input_spec = self.spec, self.origin, self.input_spec
        outliers = f" and {origin.outliers} outliers" if origin.outliers else ""
        rows = {
            "method": spec.title,
            "kind": spec.kind,
            "working size": "{}x{}, ".format(*spec.size)
            + ("grey" if spec.channels == 1 else "RGB"),
            "eps": show_eps(self.eps),
            "calibration": str(self.calibration),
            "bit depth": str(input_spec.bit_depth),
            "trained on": f"{origin.images} pictures{outliers}",
            **spec.summary(),
            "recipe": f"seed {origin.seed}, principals {origin.version}",
        }
        if input_spec.fps:
            lags = ", ".join(f"{lag:.3g}" for lag in input_spec.lags)
            rows["video"] = f"{input_spec.fps:g} frames a second; a window looks back {lags} s"
        if (keep := self.scorer.frontend.keep) is not None:
            rows["ignored"] = f"{1 - keep.mean():.0%} of the picture"
        return rows

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file, atomically."""
        model_file.write(path, self.describe(), {**self.scorer.state_dict(), "seen": self.seen})

    def _batches(self, sources: Sequence[Source]) -> Iterator[Batch | Failure]:
        device = device_of(self.scorer)
        found = batches(
            sources,
            self.input_spec,
            lambda x: self.scorer.frontend.convert(x.to(device)),
            scale=1 if device.type == "cpu" else 16,
            most=math.ceil(_CACHED_ACTIVATIONS / self.spec.footprint),
        )
        return track(found, "scoring", count(sources), length)

    def _strict(self, data: Data) -> Iterator[Batch]:
        return readable(self._batches(self.sources(data)))

    @torch.no_grad()
    def _bounds(self, batch: Batch, eps: float | Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(scorer := self.scorer_for(batch), BoundedScorer):
            raise PrincipalsError("only --method certified has bounds")
        return scorer.bounds(batch.pixels, eps, batch.items[0].size)

    @torch.no_grad()
    def _heat(self, batch: Batch) -> Scores:
        heat = self.scorer_for(batch).explain(batch.pixels)[1]
        return resize(heat, batch.items[0].size)[:, 0].cpu().numpy()

    def _verdict(self, item: Item, values: dict[str, Any]) -> Verdict:
        if item.frame is not None:
            values |= {"frame": item.frame, "time": item.time, "fps": item.fps}
            values["clip"] = item.source.name
        return Verdict(item.path, threshold=self.threshold, **values)


def load(path: storage.PathLike, device: Device = "auto") -> Model:
    """Open a model file. It needs no network, and nothing in it is executed."""
    description, tensors = model_file.read(path)
    with storage.blaming(path):
        spec, seen = methods.from_json(description["spec"]), tensors.pop("seen")
        with torch.random.fork_rng([]):  # building draws weights, which the file then replaces
            scorer = spec.build()
        scorer.load_state_dict(tensors)
        scorer.input_spec = InputSpec.from_json(description["reading"])
        if len(scorer.input_spec.lags) != scorer.frontend.frames:
            raise ValueError("its window does not fit its network")
        calibration, origin = (
            Calibration(**description["calibration"]),
            Origin(**description["origin"]),
        )
        model = Model(scorer, spec, parse_eps(description["eps"]), calibration, origin, seen)
    scorer.eval().requires_grad_(False).to(pick_device(device))
    return model


def _joined(parts: list[Tensor]) -> Scores:
    return torch.cat(parts).cpu().numpy() if parts else np.zeros(0, np.float32)


def _neighbours(item: Item, earlier: Item | None) -> bool:
    if earlier is None or item.time is None or earlier.time is None:
        return False
    return item.source is earlier.source and item.time - earlier.time < MARGIN_SECONDS


def _calibration(good: list[Verdict], rate: float, scorer: Scorer) -> Calibration:
    scores = np.array([verdict.score for verdict in good], np.float32)
    worst = np.array([v.score if v.upper is None else v.upper for v in good], np.float32)
    # One defective image among the good must not lift the threshold over every other defect.
    strays = count_strays(scores, worst, lambda threshold: scorer.heat_range(threshold)[1])
    found = conformal(worst, rate, good[0].upper is not None, strays)
    if not all(verdict.fps for verdict in good):
        return found
    alarms = Alarms()
    for verdict in good:
        replace(verdict, threshold=found.threshold).record(alarms)
    hours = sum(1 / (verdict.fps or 1) for verdict in good) / 3600
    per_hour = len(alarms.intervals) / hours
    return replace(found, rate=None, rate_95=None, hours=hours, alarms_per_hour=per_hour)
