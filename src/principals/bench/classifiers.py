"""Trains and measures a classifier: the supplement's experiments, and the paper's Table 8."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch

from principals import leaking
from principals.bench.cells import ClassifierCell, HubCell, Measure, Result
from principals.bench.fingerprints import fingerprint
from principals.bench.runs import Run, Weights
from principals.data import splits
from principals.leaking import Basis, Classifier, evaluation, learning
from principals.leaking.labelled import Labelled, class_sources
from principals.leaking.measurement import IMAGES, leak_on
from principals.support.runtime import seeded

COMPONENTS = 2048
PGD_EPS = 8 / 255
_TRAINED_BY = (
    *("nn", "attacks.gradient", "attacks.threats", "leaking.basis", "leaking.classifier"),
    *("leaking.labelled", "leaking.learning", "leaking.networks", "leaking.subspace"),
)
_EARLY_COMPONENTS, _EVERY = 20, 10  # curves keep the first components, then block means


@lru_cache(maxsize=2)
def basis_of(data: str, device: torch.device) -> Basis:
    """The components of a set's training images."""
    return leaking.fit_basis(class_sources(data, "train"), COMPONENTS, device=device)


@lru_cache
def training_images(data: str) -> int:
    """How many there are."""
    return sum(map(splits.size, class_sources(data, "train")))


class ClassifierRun(Run[ClassifierCell]):
    """One of our own classifiers."""

    module: Classifier

    def __init__(
        self, cell: ClassifierCell, device: torch.device, weights: Weights | None = None
    ) -> None:
        self.cell, self.course, self.device = cell, cell.course, device
        self.basis = basis_of(cell.data, device).to(device)
        if weights is None:
            self.module = leaking.train(cell.data, self.basis, self.course, device)
            self.module.register_buffer("alphas", torch.tensor(self.module.history["alpha"]))
        else:
            classes = len(class_sources(cell.data, "train"))
            self.module = Classifier(self.course.design(classes, self.basis))
            self.module.register_buffer("alphas", weights["alphas"])
            self.module.eval().requires_grad_(False).to(device).load_state_dict(weights)

    @staticmethod
    def context(cell: ClassifierCell) -> dict[str, Any]:
        recipe = [learning.BATCH, learning.LEARNING_RATE, learning.WEIGHT_DECAY, COMPONENTS]
        code = fingerprint(*_TRAINED_BY)
        return {"recipe": recipe, "code": code, "training_images": training_images(cell.data)}

    def measure(self, measure: Measure, substitute: object) -> Result:
        net, most = self.module, measure.images or IMAGES
        data = Labelled.read(self.cell.data, "test", self.basis.frontend, self.device, most)
        pairs = self.course.tested_on(data, self.basis)
        with seeded(self.course.seed, self.device):
            match measure.name:
                case "attacks":
                    return evaluation.under_attack(net, pairs)
                case "summary":
                    return evaluation.summary(net, pairs, self.basis, summary_dims(self.cell.data))
                case "linf":
                    attacked = evaluation.linf_pgd(net, pairs, PGD_EPS)
                    return {"clean": evaluation.clean(net, pairs), "pgd": attacked}
                case _:
                    leak = leak_on(net, pairs, self.basis, self.course.training != "poison")
                    return {**curves(leak), "epochs": net.get_buffer("alphas").tolist()}


def summary_dims(data: str) -> list[int]:
    """Subspace sizes for a set: the supplement's for CIFAR-10 and CASIA, fewer for a small set."""
    images = training_images(data)
    if images <= COMPONENTS:
        return [images // 8, images // 4, images // 2]
    return [300, 500, 800] if data == "cifar10" else [600, 1200, 2000]


def curves(leak: leaking.Leak) -> Result:
    """Alpha and beta against d, thinned so that a record stays small."""
    count = len(leak.beta["gradients"])
    edges = sorted({*range(min(count, _EARLY_COMPONENTS)), *range(0, count, _EVERY), count})
    found: Result = {"d": edges[1:]}
    for name, (_, beta) in leak.beta_series().items():
        blocks = list(pairwise(edges))
        found[f"alpha {name}"] = [float(f"{beta[:end].sum():.4g}") for _, end in blocks]
        found[f"beta {name}"] = [float(f"{beta[start:end].mean():.3g}") for start, end in blocks]
    return found


class HubRun(Run[HubCell]):
    """A classifier from the hub. There is nothing to train."""

    def __init__(self, cell: HubCell, device: torch.device, weights: Weights | None = None) -> None:
        self.cell, self.device, self.module = cell, device, torch.nn.Identity()

    @staticmethod
    def context(cell: HubCell) -> dict[str, Any]:
        return {"recipe": [COMPONENTS], "training_images": training_images(cell.data)}

    def measure(self, measure: Measure, substitute: object) -> Result:
        """Alpha and beta of its gradients."""
        cell, basis = self.cell, basis_of(self.cell.data, self.device)
        sources = class_sources(cell.data, "test")
        most = measure.images or IMAGES
        return curves(leaking.measure(cell.name, sources, basis, most, False, self.device))
