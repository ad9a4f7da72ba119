"""VQ-VAE (van den Oord et al., NeurIPS 2017), the comparison of the paper's appendix A4."""

from torch import Tensor, nn

from principals.methods.autoencoder.pieces import TrainingObjective, mse
from principals.methods.autoencoder.settings import Settings
from principals.nn import AutoEncoder, VectorQuantiser

COMMITMENT = 0.25


class VQVAE(TrainingObjective):
    """The codebook is a moving average, so the loss has no codebook term."""

    @classmethod
    def latent(cls, spec: Settings, shape: tuple[int, int, int]) -> nn.Module:
        return VectorQuantiser(shape[0], spec.codebook)

    def loss(self, net: AutoEncoder, x: Tensor) -> Tensor:
        z = net.encode(x)
        quantised = net.latent(z)
        return mse(net.decode(quantised), x) + COMMITMENT * mse(z, quantised.detach())
