"""APAE (Goodge et al., IJCAI 2020): approximate projection and feature weighting."""

import torch
from torch import Tensor

from principals.attacks.gradient import value_and_gradient
from principals.methods.autoencoder.pieces import Defence
from principals.nn import AutoEncoder, Frontend
from principals.nn.quantise import straight_through
from principals.nn.scorer import Reconstruction

STEPS, STEP_SIZE, FLOOR = 5, 0.01, 1e-3
_MEDIAN_IMAGES = 1024


class Projected(Reconstruction):
    """Refines the latent for each image, then weights each pixel by its usual error.

    Gradients pass straight through the refinement (BPDA).
    """

    optimises = True
    reference: Tensor

    def __init__(self, frontend: Frontend, net: AutoEncoder) -> None:
        super().__init__(frontend, net)
        self.register_buffer("reference", torch.zeros(1, frontend.channels, *frontend.size))

    def errors(self, x: Tensor) -> Tensor:
        return self.projected_errors(x) / (FLOOR + self.reference)

    def projected_errors(self, x: Tensor) -> Tensor:
        """The squared errors after projection, before weighting."""

        def errors(z: Tensor, target: Tensor) -> Tensor:
            return self.frontend.blank(self.net.reconstruct(z) - target).square()

        start = self.net.encode(x)
        z = start.detach()
        for _ in range(STEPS):
            gradient = value_and_gradient(lambda z: errors(z, x.detach()).sum((1, 2, 3)), z)[1]
            z = z - STEP_SIZE * gradient
        return errors(straight_through(z, start), x)


class APAE(Defence):
    """Training is natural; only scoring changes."""

    @classmethod
    def scorer(cls, frontend: Frontend, net: AutoEncoder) -> Reconstruction:
        return Projected(frontend, net)

    @torch.no_grad()
    def finish(self, scorer: Reconstruction, images: Tensor) -> None:
        assert isinstance(scorer, Projected)
        some = images[:: -(-len(images) // _MEDIAN_IMAGES)]
        errors = torch.cat([scorer.projected_errors(x.float()) for x in some.split(128)])
        scorer.reference.copy_(errors.cpu().median(0).values)
