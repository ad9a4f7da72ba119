"""ARAE (Salehi et al., Neural Networks 2021): undo the change that moves the latent most."""

from torch import Tensor

from principals.attacks.gradient import pgd
from principals.attacks.objectives import distance
from principals.attacks.threats import Box
from principals.methods.autoencoder.pieces import TrainingObjective, mse
from principals.nn import AutoEncoder
from principals.support.runtime import frozen

GAMMA = 0.1
STEPS = 5


class ARAE(TrainingObjective):
    """The radius of its inner attack is the model's eps."""

    def loss(self, net: AutoEncoder, x: Tensor) -> Tensor:
        with frozen(net):
            anchor = net.encode(x).detach()
            moved = pgd(
                lambda image: distance(net.encode(image), anchor),
                Box.around(x, self.eps),
                STEPS,
                random_start=True,  # the gradient is zero at x itself
            )
            # Both latents from the same batch-norm statistics, or the gap would measure those.
            drift = mse(net.encode(moved), net.encode(x))
        return mse(net(moved), x) + GAMMA * drift
