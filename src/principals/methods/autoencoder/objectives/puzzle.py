"""Puzzle-AE (Salehi et al., 2020): put a shuffled, damaged and attacked image back together."""

import torch
from torch import Tensor

from principals.attacks.gradient import pgd
from principals.attacks.objectives import distance
from principals.attacks.threats import Box
from principals.methods.autoencoder.objectives.critics import image_critic
from principals.methods.autoencoder.pieces import TrainingObjective, mse
from principals.methods.autoencoder.settings import Settings
from principals.nn import AutoEncoder
from principals.support.runtime import frozen

FEATURE_WEIGHT = 0.02


def puzzle(x: Tensor) -> Tensor:
    """Shuffle each image's four tiles, and blank one (grey images) or drain its colour.

    A quarter of the batch is left whole, since scoring shows the network whole images.
    """
    count, channels, height, width = x.shape
    tiles = x.reshape(count, channels, 2, height // 2, 2, width // 2).permute(0, 2, 4, 1, 3, 5)
    order = torch.rand(count, 4, device=x.device).argsort(1)[:, :, None, None, None]
    tiles = tiles.flatten(1, 2).take_along_dim(order, 1)
    damaged = order == torch.randint(4, (count, 1, 1, 1, 1), device=x.device)
    tiles = torch.where(damaged, tiles.mean(2, keepdim=True) * (channels > 1), tiles)
    shuffled = tiles.unflatten(1, (2, 2)).permute(0, 3, 1, 4, 2, 5).reshape(x.shape)
    return torch.cat([x[: count // 4], shuffled[count // 4 :]])


class PuzzleAE(TrainingObjective):
    """Uses the plain backbone: a U-Net's skip connections would bypass any latent defence."""

    def __init__(self, spec: Settings, eps: float) -> None:
        super().__init__(spec, eps)
        self.critic = image_critic(spec)

    def loss(self, net: AutoEncoder, x: Tensor) -> Tensor:
        with frozen(net):
            box = Box.around(puzzle(x), self.eps)
            hard = pgd(lambda image: distance(net(image), x), box, 1, share=1, random_start=True)
        output = net(hard)
        matching = mse(self.critic.features(output), self.critic.features(x))
        return mse(output, x) + FEATURE_WEIGHT * matching + self.critic.learn(x, output)
