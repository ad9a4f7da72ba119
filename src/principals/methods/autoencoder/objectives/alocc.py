"""ALOCC (Sabokrou et al., CVPR 2018): a denoising auto-encoder as the generator of a GAN."""

import torch
from torch import Tensor

from principals.methods.autoencoder.objectives.critics import GAN_WEIGHT, image_critic
from principals.methods.autoencoder.pieces import TrainingObjective, mse
from principals.methods.autoencoder.settings import Settings
from principals.nn import AutoEncoder

NOISE = 0.155


class ALOCC(TrainingObjective):
    """Noise is added in training only."""

    def __init__(self, spec: Settings, eps: float) -> None:
        super().__init__(spec, eps)
        self.critic = image_critic(spec)

    def loss(self, net: AutoEncoder, x: Tensor) -> Tensor:
        output = net(x + NOISE * torch.randn_like(x))
        return mse(output, x) + GAN_WEIGHT * self.critic.fool(output) + self.critic.learn(x, output)
