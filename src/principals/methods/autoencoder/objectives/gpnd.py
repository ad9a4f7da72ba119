"""GPND (Pidhorskyi et al., NeurIPS 2018): an AAE whose prior draws must also decode to images."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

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
            code = net.latent(net.activate(torch.randn(len(x), *net.latent_shape, device=x.device)))
        # With running statistics, fooling the critic would move each layer's mean, which the
        # reconstruction loss cannot see. Those statistics would then be stale when scoring.
        with _unrecorded(net):
            drawn = net.decode(code)
        critic = self.image_critic
        return loss + GAN_WEIGHT * critic.fool(drawn) + critic.learn(x, drawn)

    def error(self, output: Tensor, x: Tensor) -> Tensor:
        """Twice the binary cross-entropy."""
        p = output.float().clamp(1e-6, 1 - 1e-6)
        return -2 * (x * p.log() + (1 - x) * (1 - p).log()).mean()


@contextmanager
def _unrecorded(net: AutoEncoder) -> Iterator[None]:
    """Let batch norm use a batch's own statistics, and keep no trace of them."""
    norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.track_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True
