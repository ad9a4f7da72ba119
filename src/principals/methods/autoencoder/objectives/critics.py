"""Discriminators. Both players step at once, each seeing the other as a constant."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from principals.methods.autoencoder.settings import Settings

GAN_WEIGHT = 0.01  # beside a mean squared error, the published weights would swamp it


class Critic(nn.Sequential):
    """Tells real from fake with one logit, from its last layer."""

    def features(self, x: Tensor) -> Tensor:
        """The last hidden layer. Gradients reach `x` but not this critic's weights."""
        for layer in list(self)[:-1]:
            x = _fixed(layer, x)
        return x

    def learn(self, real: Tensor, fake: Tensor) -> Tensor:
        """The critic's own loss: BCE(D(real), 1) + BCE(D(fake), 0)."""
        return F.softplus(-self(real.detach())).mean() + F.softplus(self(fake.detach())).mean()

    def fool(self, fake: Tensor) -> Tensor:
        """The generator's loss: BCE(D(fake), 1)."""
        return F.softplus(-_fixed(self[-1], self.features(fake))).mean()


def _fixed(layer: nn.Module, x: Tensor) -> Tensor:
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    return functional_call(layer, weights, x)


def latent_critic(spec: Settings) -> Critic:
    """A perceptron on the flattened code."""
    inputs = spec.width * spec.size[0] * spec.size[1] // 8
    return Critic(
        nn.Flatten(),
        *(nn.Linear(inputs, 128), nn.LeakyReLU(0.2)),
        *(nn.Linear(128, 128), nn.LeakyReLU(0.2)),
        nn.Linear(128, 1),
    )


def image_critic(spec: Settings) -> Critic:
    """Four strided convolutions, 16 to 128 wide."""
    widths, layers = (spec.channels, 16, 32, 64, 128), list[nn.Module]()
    for inputs, outputs in pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.LeakyReLU(0.2)]
    cells = -(-spec.size[0] // 16) * -(-spec.size[1] // 16)
    return Critic(*layers, nn.Flatten(), nn.Linear(128 * cells, 1))


def prior_like(code: Tensor) -> Tensor:
    """Draws from the standard normal prior."""
    return torch.randn_like(code, dtype=torch.float32)
