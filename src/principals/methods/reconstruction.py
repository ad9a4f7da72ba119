"""Composes a detector and a defence into an auto-encoder scorer, and trains it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from principals.attacks.gradient import pgd
from principals.attacks.threats import Box
from principals.errors import PrincipalsError, one_of
from principals.methods.defences import DEFENCES
from principals.methods.detectors import DETECTORS
from principals.methods.spec import Lesson, Spec
from principals.nn import AutoEncoder, Frontend, PrincipaLS
from principals.nn.scorer import Reconstruction
from principals.runtime import frozen, mixed_precision
from principals.training import (
    Clock,
    run_training,
    shuffled_batches,
    staircase,
    training_steps,
    trapezoid,
)


@dataclass(frozen=True)
class Recipe:
    """How an auto-encoder is trained."""

    width: int
    batch: int
    learning_rate: float
    weight_decay: float
    attack_steps: int
    code_noise: float = 0.0  # of a principal latent space; not in the paper


RECIPES = {
    "paper": Recipe(64, batch=128, learning_rate=5e-5, weight_decay=1e-4, attack_steps=5),
    "quick": Recipe(
        24, batch=64, learning_rate=2e-3, weight_decay=1e-4, attack_steps=2, code_noise=0.5
    ),
}
QUICK_STEPS = 900
PAPER_EPOCHS, PAPER_VIDEO_EPOCHS, PAPER_DROPS = 50, 10, (20, 40)


def build(spec: Spec) -> Reconstruction:
    """An untrained scorer."""
    detector = DETECTORS[one_of("method", spec.method, DETECTORS)]
    defence = DEFENCES[one_of("defence", spec.defence, DEFENCES)]
    options = detector.options | defence.options
    spec.check_area(64 if "denoise" in options else 256)  # attention grows as the area squared
    if spec.size[0] % 8 or spec.size[1] % 8:
        raise PrincipalsError("an auto-encoder's working size must be a multiple of 8")
    net = AutoEncoder(
        spec.channels, spec.size, spec.width, literal_output=spec.literal_output, **options
    )
    layers = [
        layer for piece in (detector, defence) if (layer := piece.latent(spec, net.latent_shape))
    ]
    net.latent = layers[0] if len(layers) == 1 else nn.Sequential(*layers)
    return defence.scorer(Frontend(spec.channels, spec.size, masked=spec.masked), net)


def schedule(spec: Spec, lesson: Lesson) -> Tensor:
    """The share of the learning rate at each step."""
    if lesson.preset == "quick":
        return trapezoid(lesson.steps or QUICK_STEPS)
    epoch = math.ceil(len(lesson.images) / RECIPES["paper"].batch)
    epochs = PAPER_VIDEO_EPOCHS if spec.kind == "video" else PAPER_EPOCHS
    return staircase(lesson.steps or epochs * epoch, [drop * epoch for drop in PAPER_DROPS])


def steps(scorer: Reconstruction, spec: Spec, lesson: Lesson) -> Iterator[int]:
    """Train `scorer` in place, yielding after each step."""
    recipe, images, rates = RECIPES[lesson.preset], lesson.images, schedule(spec, lesson)
    detector = DETECTORS[spec.method](spec, lesson.eps)
    defence = DEFENCES[spec.defence](spec, lesson.eps)
    everything = nn.ModuleList([scorer, detector, defence]).to(images.device)
    everything.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    batch = recipe.batch
    if lesson.preset == "quick":  # keep a step's cost level as the working size grows
        batch = max(16, min(batch, batch * 32 * 32 // math.prod(spec.size)))
    batches = shuffled_batches(len(images), batch, len(rates), images.device)
    attack_steps = recipe.attack_steps if defence.adversarial and lesson.adversarial else 0
    principal = [layer for layer in scorer.modules() if isinstance(layer, PrincipaLS)]
    for layer in principal:
        layer.warm_up, layer.noise = lesson.preset == "quick", recipe.code_noise
    with torch.no_grad():  # the first attack needs components to work with
        scorer.net.train()(images[batches[0]].float())

    def loss(clock: Clock) -> Tensor:
        clean = x = images[clock.row(batches)].float()
        for layer in principal:
            layer.pace.copy_(clock.rate)
        with mixed_precision(images.device):
            if attack_steps:
                with frozen(scorer):
                    x = pgd(scorer, Box.around(clean, lesson.eps), attack_steps)
            x = scorer.frontend.blank(defence.perturb(scorer, x))
            return detector.loss(scorer.net, x) + defence.loss(scorer, clean, attack_steps)

    yield from training_steps(everything, loss, rates, recipe.learning_rate, recipe.weight_decay)
    defence.finish(scorer, images)


def train(scorer: Reconstruction, spec: Spec, lesson: Lesson) -> None:
    """Train `scorer` in place."""
    run_training(steps(scorer, spec, lesson), len(schedule(spec, lesson)))
