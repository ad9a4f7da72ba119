"""Trains and measures a detector as the paper does: all at 32x32, attacked after resizing."""

import base64
import io
import time
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from principals import methods, metrics
from principals.attacks import AttackConfig, attack
from principals.attacks.objectives import distance
from principals.auditing import audit
from principals.bench.cells import DetectorCell, Measure, Result
from principals.bench.fingerprints import fingerprint
from principals.bench.runs import Run, Weights
from principals.data import named, splits
from principals.data.input_spec import InputSpec
from principals.data.reader import batches, readable, stills
from principals.data.survey import survey
from principals.errors import PrincipalsError
from principals.fitting import Sample
from principals.methods import Method, Request, TrainingData, certified
from principals.methods.autoencoder import PRESETS
from principals.methods.autoencoder import method as autoencoding
from principals.methods.autoencoder.approximator import learn_stand_in
from principals.nn import Frontend, VectorQuantiser
from principals.nn.scorer import BoundedScorer, Reconstruction, Scorer
from principals.support.pictures import to_image
from principals.support.runtime import seeded

SIZE = (32, 32)
CODEBOOKS = {"mnist": 4, "fashion-mnist": 8, "cifar10": 256}  # appendix A4
_TRAINED_BY = (  # and by the method's own package
    *("methods.base", "methods.synthesis", "methods.training_data", "nn"),
    *("attacks.gradient", "attacks.objectives", "attacks.threats"),
)


@dataclass(frozen=True)
class Task:
    """A named set at the paper's size."""

    train: Tensor
    test: Tensor
    stored: Tensor | None  # the test images before resizing, for the ten-class sets
    anomalous: Tensor
    eps: float
    video: bool


def _known(data: str) -> named.NamedSet:
    if (known := named.parse(data)) is None:
        raise PrincipalsError(f"{data} is not a named set")
    return known


@lru_cache(maxsize=2)
def paper_task(data: str, device: torch.device) -> Task:
    """The training and test pictures of a named set, by the paper's protocol."""
    known = _known(data)
    sources = known.train()
    frontend = Frontend(survey(sources).channels, SIZE)
    test = known.test(balanced=True)
    tested = list(readable(batches(test, InputSpec(), frontend.convert)))
    small = isinstance(known, named.Classes)
    return Task(
        Sample.read(sources, InputSpec(), frontend).images.to(device),
        torch.cat([batch.pixels for batch in tested]).clamp(0, 1).contiguous().to(device),
        torch.cat(list(stills(test, torch.clone))).contiguous().to(device) if small else None,
        torch.cat([batch.labels() for batch in tested]).to(device),
        known.eps,
        sources[0].rate() is not None,
    )


@lru_cache
def _images(data: str) -> int:
    return splits.size(_known(data).train())


def _method(cell: DetectorCell, task: Task) -> Method:
    family = methods.METHODS[cell.method]
    settings = asdict(cell) | {"codebook": CODEBOOKS.get(_known(cell.data).name)}
    options = {name: settings[name] for name in family.options if settings.get(name) is not None}
    # Pictures are single frames here, so `video` only selects the paper's shorter schedule.
    kind = "video" if task.video and "preset" in options else "whole"
    return family.plan(Request(cell.method, kind, task.train.shape[1], SIZE, SIZE), **options)


class DetectorRun(Run[DetectorCell]):
    """One cell's scorer."""

    module: Scorer

    def __init__(
        self, cell: DetectorCell, device: torch.device, weights: Weights | None = None
    ) -> None:
        self.cell, self.task = cell, paper_task(cell.data, device)
        spec = _method(cell, self.task)
        if weights is None:
            self.module = spec.fit(TrainingData(self.task.train, self.task.eps), cell.seed)
        else:
            self.module = spec.build().eval().requires_grad_(False).to(device)
            self.module.load_state_dict(weights)

    @staticmethod
    def context(cell: DetectorCell) -> dict[str, Any]:
        family = methods.METHODS[cell.method]
        if issubclass(family, certified.Certified):
            whole = certified.RECIPES["whole"]
            recipe = {"steps": whole.default_steps, "learning_rate": whole.learning_rate}
        else:
            recipe = asdict(PRESETS[cell.preset]) | {"steps": autoencoding.QUICK_STEPS}
        package = ".".join(family.__module__.split(".")[1:3])  # such as methods.certified
        code = fingerprint(package, *_TRAINED_BY)
        return {"recipe": recipe, "code": code, "training_images": _images(cell.data)}

    def measure(self, measure: Measure, substitute: torch.nn.Module | None) -> Result:
        x, anomalous, scorer = self.task.test, self.task.anomalous, self.module
        name, _, extra = measure.name.partition("+")
        if extra == "stored" and self.task.stored is not None:
            x = self.task.stored
        if measure.images:
            sides = (~anomalous).nonzero()[:, 0], anomalous.nonzero()[:, 0]
            rows = torch.cat(
                [side[splits.evenly(len(side), measure.images // 2)] for side in sides]
            )
            x, anomalous = x[rows], anomalous[rows]
        eps = self.task.eps if measure.eps is None else measure.eps
        config = replace(
            AttackConfig.paper(eps),
            steps=measure.steps,
            random_start=measure.random_start,
            weight=measure.weight,
            frame_eps=measure.eps,
            substitute=substitute,
        )
        if name == "speed":
            return {"speed": _images_per_second(scorer, x)}
        if name == "audit":
            found = audit(scorer, x[~anomalous], x[anomalous], eps=eps, queries=measure.queries)
            return {**asdict(found.auroc), **found.attacks, "masked": found.masked}
        with seeded(self.cell.seed, x.device):
            if name == "pgd-approximator" and isinstance(scorer, Reconstruction):
                config = replace(config, stand_in=learn_stand_in(scorer, self.task.train, eps))
            batch = 128 if x.device.type == "cpu" else 2048
            parts = zip(x.split(batch), anomalous.split(batch), strict=True)
            outcomes = [self._run(name, part, labels, config) for part, labels in parts]
        moved, scores = (torch.cat(column) for column in zip(*outcomes, strict=True))
        labels = anomalous.cpu()
        result: Result = {
            "auroc": metrics.auroc(labels, scores.cpu()),
            "fpr95": metrics.fpr_at_95_tpr(labels, scores.cpu()),
        }
        if extra == "scores":
            result["scores"] = [float(f"{score:.3g}") for score in scores.tolist()]
            result["anomalous"] = labels.int().tolist()
        if isinstance(scorer, Reconstruction):
            result |= _inside(scorer, x, moved, extra)
        return result

    @torch.no_grad()
    def _run(
        self, name: str, x: Tensor, anomalous: Tensor, config: AttackConfig
    ) -> tuple[Tensor, Tensor]:
        if name == "clean":
            return x, self.module(x)
        if name == "certified" and isinstance(self.module, BoundedScorer):
            return x, torch.where(anomalous, *self.module.bounds(x, config.eps))
        return attack(name, self.module, x, anomalous, config)


@torch.no_grad()
def _inside(scorer: Reconstruction, x: Tensor, moved: Tensor, extra: str) -> Result:
    net = scorer.net
    if extra == "latent":
        pairs = zip(x.split(256), moved.split(256), strict=True)
        gaps = [distance(*(net.latent(net.encode(part)) for part in pair)) for pair in pairs]
        return {"latent": float(torch.cat(gaps).mean())}
    if extra == "pictures":
        return {"inputs": [*map(_png, moved)], "reconstructions": [*map(_png, net(moved))]}
    if isinstance(net.latent, VectorQuantiser):  # few entries in use means a collapsed codebook
        return {"entries_used": int((net.latent.usage > 0.1 / len(net.latent.usage)).sum())}
    return {}


def _png(x: Tensor) -> str:
    to_image(x).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


@torch.no_grad()
def _images_per_second(scorer: Scorer, x: Tensor) -> float:
    x, seconds = x[:128] if x.device.type == "cpu" else x, []
    for _ in range(8):
        start = time.perf_counter()
        scorer(x).cpu()
        seconds.append(time.perf_counter() - start)
    return len(x) / sorted(seconds)[len(seconds) // 2]
