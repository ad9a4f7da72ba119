"""The adversarial auto-encoder (Makhzani et al., 2016): a critic pulls codes towards a prior."""

from torch import Tensor

from principals.methods.autoencoder.objectives.critics import GAN_WEIGHT, latent_critic, prior_like
from principals.methods.autoencoder.pieces import TrainingObjective, mse
from principals.methods.autoencoder.settings import Settings
from principals.nn import AutoEncoder


class AAE(TrainingObjective):
    """The critic sees the code before its activation, which could never look Gaussian after."""

    def __init__(self, spec: Settings, eps: float) -> None:
        super().__init__(spec, eps)
        self.latent_critic = latent_critic(spec)

    def loss(self, net: AutoEncoder, x: Tensor) -> Tensor:
        code = net.code(x)
        return (
            self.error(net.reconstruct(net.activate(code)), x)
            + GAN_WEIGHT * self.latent_critic.fool(code)
            + self.latent_critic.learn(prior_like(code), code)
        )

    def error(self, output: Tensor, x: Tensor) -> Tensor:
        """The reconstruction term."""
        return mse(output, x)
