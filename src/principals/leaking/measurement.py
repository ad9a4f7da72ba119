"""Alpha and beta: how much of a gradient's energy lies along the data's principal components."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from principals.attacks.gradient import Objective, pgd, value_and_gradient
from principals.attacks.threats import Ball
from principals.auditing.checks import Probe
from principals.auditing.target import open_detector
from principals.data.discovery import Data, find
from principals.data.reader import stills
from principals.errors import PrincipalsError
from principals.leaking.basis import Basis, decompose
from principals.leaking.classifier import Classifier, log_odds
from principals.leaking.labelled import Labelled
from principals.leaking.pretrained import HubClassifier, is_hub_name
from principals.model import Model
from principals.support import storage
from principals.support.runtime import Device, device_of, frozen

IMAGES = 1000
BIM_RADIUS, BIM_STEPS = 1.0, 10
_BATCH = 16

Network = Callable[[Tensor], Tensor]
Batches = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Leak:
    """Beta for each component, averaged over images: of images, gradients and perturbations."""

    beta: dict[str, NDArray[np.float64]]
    features: int  # D: a random direction has alpha d / D
    images: int
    dropped: int  # for having no gradient

    def alpha(self, of: str, dim: int) -> float:
        """The share of energy in the first `dim` components. One minus it is the leak."""
        return float(self.beta[of][:dim].sum())

    def alpha_series(self) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
        """Alpha against d, for plotting."""
        return {name: (d, beta.cumsum()) for name, (d, beta) in self.beta_series().items()}

    def beta_series(self) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
        """Beta against d, for plotting."""
        d = np.arange(len(self.beta["gradients"])) + 1
        curves = {**self.beta, "random direction": np.full(len(d), 1 / self.features)}
        return {name: (d, beta) for name, beta in curves.items()}

    def to_json(self) -> dict[str, Any]:
        """The record that `leak measure --json` writes."""
        return {
            "format": 1,
            "features": self.features,
            "images": self.images,
            "dropped": self.dropped,
            "alpha": {name: beta.cumsum().tolist() for name, beta in self.beta.items()},
            "beta": {name: beta.tolist() for name, beta in self.beta.items()},
        }


def loss_of(network: Network, x: Tensor, labels: Tensor | None) -> Objective:
    """A detector's score, or a classifier's loss on `labels`, which default to its own answers."""
    with torch.no_grad():
        output = network(x)
    if output.numel() == len(x):
        return lambda x: network(x).flatten()
    targets = output.argmax(1) if labels is None else labels
    if isinstance(network, Classifier) and network.centres is not None:
        return lambda x: network.loss(network(x), targets)
    return lambda x: log_odds(network(x), targets)


def leak_on(
    network: Network,
    pairs: Iterable[tuple[Tensor, Tensor | None]],
    basis: Basis,
    perturbations: bool = True,
) -> Leak:
    """Measure on batches of images at the basis's size, with or without labels."""
    sums, counts = defaultdict[str, Tensor | float](float), defaultdict[str, int](int)
    total = 0
    for x, labels in pairs:
        objective = loss_of(network, x, labels)
        found = {"images": x - basis.mean, "gradients": value_and_gradient(objective, x)[1]}
        if perturbations:
            found["perturbations"] = pgd(objective, Ball(x, BIM_RADIUS), BIM_STEPS) - x
        for name, directions in found.items():
            moved = directions[directions.flatten(1).any(1)]
            sums[name] += basis.beta(moved).double().sum(0)
            counts[name] += len(moved)
        total += len(x)
    if not counts["gradients"]:
        raise PrincipalsError("this model has no gradient with respect to its input")
    beta = {k: torch.as_tensor(s / counts[k]).cpu().numpy() for k, s in sums.items() if counts[k]}
    return Leak(beta, basis.mean.numel(), total, total - counts["gradients"])


def open_network(name: str, device: Device = "auto") -> Any:
    """One of our classifiers or detectors, a `module:factory`, or a Hugging Face model."""
    if storage.kind_of(Path(name)) == "classifier":
        return Classifier.load(name, device)
    return HubClassifier(name, device) if is_hub_name(name) else open_detector(name, device)


def measure(
    model: Model | Network | str | Path,
    data: Data,
    basis: Basis | storage.PathLike,
    limit: int = IMAGES,
    perturbations: bool = True,
    device: Device = "auto",
) -> Leak:
    """Measure on up to `limit` test images, brought to the basis's size.

    Our classifiers are given the true labels; other classifiers, their own answers.
    """
    opened = open_network(str(model), device) if isinstance(model, str | Path) else model
    network = opened.scorer if isinstance(opened, Model) else opened
    where = device_of(network)
    basis = (basis if isinstance(basis, Basis) else Basis.load(basis)).to(where)
    if isinstance(opened, Model) and (frames := opened.scorer.frontend.frames) > 1:
        raise PrincipalsError(f"this model scores {frames} frames at once; see `audit --report`")
    pairs: Iterable[tuple[Tensor, Tensor | None]]
    if isinstance(network, Classifier):
        pairs = Labelled.read(data, "test", basis.frontend, where, limit).batches()
    else:
        found = stills(find(data), basis.frontend.convert, limit)
        pairs = ((part.to(where), None) for x in found for part in x.split(_BATCH))
    with frozen(network):
        return leak_on(network, pairs, basis, perturbations)


def leak_of_detector(probe: Probe) -> Leak | None:
    """For a report: components from half of the probe's normal pictures, measured on the rest."""
    normal = [batch.pixels[~batch.labels()] for batch in probe.batches if not batch.warmup]
    x = torch.cat(
        [part for part in normal if part.shape[1:] == normal[0].shape[1:]] or [torch.empty(0)]
    )
    if len(x) < 8:
        return None
    first, rest = x[: len(x) // 2], x[len(x) // 2 :]
    with probe.target.in_use(0):
        basis = decompose(lambda: iter([first.flatten(1)]), x.shape[1:], len(first), len(first))
        try:
            return leak_on(
                probe.target.scorer, ((p, None) for p in rest.split(_BATCH)), basis, False
            )
        except PrincipalsError:  # no gradients
            return None
