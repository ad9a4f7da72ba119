"""Training a classifier: ordinarily, against leaking, adversarially, or on poisoned data."""

import math
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.attacks.gradient import pgd
from principals.attacks.threats import Box
from principals.data.discovery import Data
from principals.errors import PrincipalsError, one_of
from principals.leaking import subspace
from principals.leaking.basis import Basis, fit_basis
from principals.leaking.classifier import Classifier, Design
from principals.leaking.labelled import Labelled, class_sources
from principals.leaking.measurement import Batches, leak_on
from principals.nn.training import shuffled_batches, training_steps, trapezoid
from principals.support.progress import log, track
from principals.support.runtime import Device, frozen, mixed_precision, pick_device, seeded

TRAININGS = ("ordinary", "pca", "noise", "spread-noise", "poison")
BATCH, LEARNING_RATE, WEIGHT_DECAY = 128, 3e-3, 0.05
TRACKED_IMAGES = 250


@dataclass(frozen=True)
class Course:
    """How a classifier is trained. MMC-P is `loss="mmc"` with `training="pca"`."""

    network: str = "small"
    loss: str = "sce"
    training: str = "ordinary"
    dim: int = 300  # of the subspace, for all but ordinary training
    m: float | None = None  # of the two kinds of noise
    eps: float = 0.0  # above zero: L-infinity adversarial training (SCE-AT, MMC-AT)
    attack_steps: int = 10
    epochs: int = 20
    layer: str = "none"
    k_v: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        one_of("training", self.training, TRAININGS)
        if min(self.epochs, self.attack_steps) < 1:
            raise PrincipalsError("epochs and attack steps must be 1 or more")

    def design(self, classes: int, basis: Basis) -> Design:
        """The classifier to train, at the basis's size."""
        channels, height, width = basis.mean.shape
        return Design(
            self.network, self.loss, classes, channels, height, width, self.layer, self.k_v
        )

    def shown(self, x: Tensor, labels: Tensor, classes: int, basis: Basis) -> Tensor:
        """What the network sees of a training batch."""
        match self.training:
            case "pca":
                return basis.project(x, self.dim)
            case "noise":
                return subspace.noise(x, basis, self.dim, self.m)
            case "spread-noise":
                return subspace.spread_noise(x, basis, self.dim, self.m)
            case "poison":
                return subspace.poison(x, labels, classes, basis, self.dim)
        return x

    def tested_on(self, data: Labelled, basis: Basis) -> Batches:
        """Raw test images, unless the data itself is poisoned."""
        if self.training != "poison":
            return data.batches()
        return [(self.shown(x, y, data.classes, basis), y) for x, y in data.batches()]


def _jitter(x: Tensor) -> Tensor:
    """Shift each image by up to an eighth of its side, and mirror half of the colour ones."""
    count, channels, height, width = x.shape
    for axis, side in ((2, height), (3, width)):
        pad, shape = side // 8, [count, 1, 1, 1]
        at = torch.arange(side, device=x.device) + torch.randint(
            2 * pad + 1, (count, 1), device=x.device
        )
        shape[axis] = side
        padding = (0, 0, pad, pad) if axis == 2 else (pad, pad, 0, 0)
        x = F.pad(x, padding, mode="reflect").take_along_dim(at.view(shape), axis)
    if channels == 1:  # grey sets are often writing, which a mirror would spoil
        return x
    return torch.where(torch.rand(count, 1, 1, 1, device=x.device) < 0.5, x, x.flip(3))


def train(data: Data, basis: Basis | None, course: Course, device: Device = "auto") -> Classifier:
    """Train at the size of `basis`, which is found first if it is None.

    The projection is not part of the returned model.
    `history["alpha"]` has the test gradients' alpha at `course.dim`, after each epoch.
    """
    where = pick_device(device)
    if basis is None:
        classes = class_sources(data, "train")
        spare = max(len(classes), round(course.m or subspace.NOISE_COMPONENTS))
        basis = fit_basis(classes, course.dim + spare, seed=course.seed, device=where)
    basis, frontend = basis.to(where), basis.frontend
    basis.needs(course.dim)
    examples = Labelled.read(data, "train", frontend, where)
    tracked = course.tested_on(Labelled.read(data, "test", frontend, where, TRACKED_IMAGES), basis)
    design = course.design(examples.classes, basis)
    epoch = math.ceil(len(examples.images) / BATCH)
    steps, alphas = course.epochs * epoch, []
    with seeded(course.seed, where):
        net = Classifier(design).to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
        batches = shuffled_batches(len(examples.images), BATCH, steps, where)
        with torch.no_grad():  # a principal latent space needs components before the first attack
            net(examples.images[batches[0]] / 255)

        def loss(step: int) -> Tensor:
            rows = batches[step]
            labels = examples.labels[rows]
            x = course.shown(_jitter(examples.images[rows] / 255), labels, design.classes, basis)
            with mixed_precision(where):
                if course.eps:
                    with frozen(net):
                        box, attack = Box.around(x, course.eps), course.attack_steps
                        x = pgd(lambda x: net.loss(net(x), labels), box, attack, random_start=True)
                return torch.mean(net.loss(net(x), labels))

        rates = trapezoid(steps)
        run = training_steps(net, loss, rates, LEARNING_RATE, WEIGHT_DECAY, decoupled=True)
        for done in track(run, "training", steps):
            if done % epoch == 0:
                with frozen(net):
                    alphas.append(
                        leak_on(net, tracked, basis, False).alpha("gradients", course.dim)
                    )
                log.info("epoch %d: alpha_%d %.3f", done // epoch, course.dim, alphas[-1])
    classifier: Classifier = net.requires_grad_(False)
    classifier.history = {"course": asdict(course), "images": len(examples.images), "alpha": alphas}
    return classifier
