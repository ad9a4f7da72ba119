"""GPND (Pidhorskyi et al., NeurIPS 2018): an AAE whose prior draws must also decode to images."""

import torch
from torch import Tensor

from principals.methods.autoencoder.objectives.aae import AAE
from principals.methods.autoencoder.objectives.critics import GAN_WEIGHT, image_critic
from principals.methods.autoencoder.settings import Settings
from principals.nn import AutoEncoder
from principals.support.runtime import frozen


class GPND(AAE):
    """Its own score, a density over the latent, is undefined for a latent larger than the image."""

    def __init__(self, spec: Settings, eps: float) -> None:
        super().__init__(spec, eps)
        self.image_critic = image_critic(spec)

    def loss(self, net: AutoEncoder, x: Tensor) -> Tensor:
        loss = super().loss(net, x)
        with frozen(net):
            prior = torch.randn(len(x), *net.latent_shape, device=x.device)
            drawn = net.reconstruct(net.activate(prior))
        critic = self.image_critic
        return loss + GAN_WEIGHT * critic.fool(drawn) + critic.learn(x, drawn)

    def error(self, output: Tensor, x: Tensor) -> Tensor:
        """Twice the binary cross-entropy."""
        p = output.float().clamp(1e-6, 1 - 1e-6)
        return -2 * (x * p.log() + (1 - x) * (1 - p).log()).mean()
