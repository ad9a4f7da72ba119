"""The two kinds of piece that an auto-encoder method is made of.

Any objective composes with any defence. Each is a module, so that whatever it trains alongside the
auto-encoder (a discriminator, say) is optimised with it and left out of the saved scorer.
"""

from typing import ClassVar

from torch import Tensor, nn

from principals.methods.autoencoder.settings import Settings
from principals.nn import AutoEncoder, Frontend
from principals.nn.scorer import Reconstruction


def mse(a: Tensor, b: Tensor) -> Tensor:
    """The mean squared error, in float32 whatever the precision of training."""
    return (a.float() - b.float()).square().mean()


class Piece(nn.Module):
    """An objective or a defence."""

    options: ClassVar[dict[str, bool]] = {}  # what it asks of AutoEncoder

    def __init__(self, spec: Settings, eps: float) -> None:
        super().__init__()
        self.eps = eps

    @classmethod
    def latent(cls, spec: Settings, shape: tuple[int, int, int]) -> nn.Module | None:
        """A layer to put between encoder and decoder."""
        return None


class TrainingObjective(Piece):
    """Says what the auto-encoder is trained to do. This one is the plain auto-encoder."""

    def loss(self, net: AutoEncoder, x: Tensor) -> Tensor:
        """The training loss. It makes exactly one pass through `net` in training mode."""
        return mse(net(x), x)


class Defence(Piece):
    """Says how training and scoring resist attack. This one is no defence."""

    adversarial = False  # whether batches are replaced by PGD examples

    @classmethod
    def scorer(cls, frontend: Frontend, net: AutoEncoder) -> Reconstruction:
        """The module that users run."""
        return Reconstruction(frontend, net)

    def perturb(self, scorer: Reconstruction, x: Tensor) -> Tensor:
        """A last change to the batch before the objective sees it."""
        return x

    def loss(self, scorer: Reconstruction, clean: Tensor, steps: int) -> Tensor | float:
        """A term to add to the objective's. `steps` is the strength of any inner attack."""
        return 0.0

    def finish(self, scorer: Reconstruction, images: Tensor) -> None:
        """Anything to learn once the weights are fixed."""
