"""Composes an objective and a defence into an auto-encoder scorer, and trains it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from principals.attacks.gradient import pgd
from principals.attacks.threats import Box
from principals.errors import PrincipalsError, one_of
from principals.methods.autoencoder.defences import DEFENCES
from principals.methods.autoencoder.objectives import OBJECTIVES
from principals.methods.autoencoder.settings import PRESETS, Settings
from principals.methods.base import Request
from principals.methods.training_data import TrainingData
from principals.nn import AutoEncoder, Frontend, PrincipaLS
from principals.nn.scorer import Reconstruction
from principals.nn.training import (
    run_training,
    shuffled_batches,
    staircase,
    training_steps,
    trapezoid,
)
from principals.support.runtime import frozen, mixed_precision

PAPER_SIZE = (32, 32)
QUICK_STEPS = 900
PAPER_EPOCHS, PAPER_VIDEO_EPOCHS, PAPER_DROPS = 50, 10, (20, 40)


class AutoEncoding(Settings):
    """Scores by the error of a reconstruction."""

    @classmethod
    def plan(cls, request: Request, **options: Any) -> Self:
        if request.method == "principals":  # short for `ae` with that defence
            if options.setdefault("defence", "principals") != "principals":
                raise PrincipalsError("--method principals takes no --defence; try --method ae")
            request = replace(request, method="ae")
        preset = PRESETS[one_of("preset", options.get("preset", cls.preset), PRESETS)]
        size = request.working_size(PAPER_SIZE[0], 8) if request.size else PAPER_SIZE
        return cls(**request.shared(size), width=preset.width, **options)

    @property
    def title(self) -> str:
        return self.method if self.defence == "none" else f"{self.method} with {self.defence}"

    @property
    def footprint(self) -> int:
        return self.width * math.prod(self.size)

    @property
    def batch(self) -> int:
        """Wide layers gain more from folding and packing their weights less often."""
        return super().batch * math.ceil(self.width / 32) ** 2

    def summary(self) -> dict[str, str]:
        return {"preset": self.preset}

    def build(self) -> Reconstruction:
        objective = OBJECTIVES[one_of("method", self.method, OBJECTIVES)]
        defence = DEFENCES[one_of("defence", self.defence, DEFENCES)]
        options = objective.options | defence.options
        self.check_area(64 if "denoise" in options else 256)  # attention grows as the area squared
        if self.size[0] % 8 or self.size[1] % 8:
            raise PrincipalsError("an auto-encoder's working size must be a multiple of 8")
        net = AutoEncoder(
            self.channels, self.size, self.width, literal_output=self.literal_output, **options
        )
        found = (piece.latent(self, net.latent_shape) for piece in (objective, defence))
        layers = [layer for layer in found if layer]
        net.latent = layers[0] if len(layers) == 1 else nn.Sequential(*layers)
        return defence.scorer(Frontend(self.channels, self.size, masked=self.masked), net)

    def learn(self, data: TrainingData) -> Reconstruction:
        scorer = self.build().to(data.images.device)
        scorer.frontend.ignore(data.keep)
        run_training(self.training_steps(scorer, data), len(self.schedule(len(data.images))))
        return scorer

    def schedule(self, images: int) -> Tensor:
        """The share of the learning rate at each step."""
        if (preset := PRESETS[self.preset]).short:
            return trapezoid(self.steps or QUICK_STEPS)
        epoch = math.ceil(images / preset.batch)
        epochs = PAPER_VIDEO_EPOCHS if self.kind == "video" else PAPER_EPOCHS
        return staircase(self.steps or epochs * epoch, [drop * epoch for drop in PAPER_DROPS])

    def training_steps(self, scorer: Reconstruction, data: TrainingData) -> Iterator[int]:
        """Train `scorer` in place, yielding after each step."""
        preset, images = PRESETS[self.preset], data.images
        rates = self.schedule(len(images)).to(images.device)
        objective = OBJECTIVES[self.method](self, data.eps)
        defence = DEFENCES[self.defence](self, data.eps)
        everything = nn.ModuleList([scorer, objective, defence]).to(images.device)
        everything.to(memory_format=torch.channels_last)
        batch = preset.batch
        if preset.short:  # keep a step's cost level as the working size grows
            batch = max(16, min(batch, batch * math.prod(PAPER_SIZE) // math.prod(self.size)))
        batches = shuffled_batches(len(images), batch, len(rates), images.device)
        attack_steps = preset.attack_steps if defence.adversarial and self.adversarial else 0
        principal = [layer for layer in scorer.modules() if isinstance(layer, PrincipaLS)]
        for layer in principal:
            layer.warm_up, layer.noise = preset.short, preset.code_noise
        clean = images[batches[0]].float()
        with torch.no_grad():  # the first attack needs components to work with
            scorer.net.train()(clean)

        def load(step: int) -> None:
            clean.copy_(images[batches[step]])
            for layer in principal:
                layer.pace.copy_(rates[step])

        def loss(_: int) -> Tensor:
            x = clean
            with mixed_precision(images.device):
                if attack_steps:
                    with frozen(scorer):
                        x = pgd(scorer, Box.around(clean, data.eps), attack_steps)
                x = scorer.frontend.blank(defence.perturb(scorer, x))
                return objective.loss(scorer.net, x) + defence.loss(scorer, clean, attack_steps)

        yield from training_steps(
            everything, loss, rates, preset.learning_rate, preset.weight_decay, load=load
        )
        defence.finish(scorer, images)
