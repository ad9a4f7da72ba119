"""The variational auto-encoder (Kingma and Welling, ICLR 2014). It scores with the mean code."""

from typing import ClassVar

import torch
from torch import Tensor

from principals.methods.autoencoder.pieces import TrainingObjective, mse
from principals.nn import AutoEncoder


class VAE(TrainingObjective):
    """Summed squared error plus summed KL, both divided by the number of pixels."""

    options: ClassVar = {"variational": True}

    def loss(self, net: AutoEncoder, x: Tensor) -> Tensor:
        assert net.log_variance is not None
        trunk = net.trunk(x)
        mean, log_variance = net.down[3](trunk).float(), net.log_variance(trunk).float()
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        kl: Tensor = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return mse(net.reconstruct(net.activate(code)), x) + kl / x.numel()
