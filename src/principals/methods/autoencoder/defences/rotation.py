"""The two defences that learn which way is up."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.attacks.gradient import pgd
from principals.attacks.threats import Box
from principals.errors import PrincipalsError
from principals.methods.autoencoder.defences.adversarial import PGDAT
from principals.methods.autoencoder.pieces import Defence
from principals.methods.autoencoder.settings import Settings
from principals.nn import AutoEncoder, Frontend
from principals.nn.quantise import straight_through
from principals.nn.scorer import Reconstruction
from principals.support.runtime import frozen

ROTATION_WEIGHT = 0.01  # the published 0.5 would swamp a mean squared error
PURIFIER_STEPS = 5


def quarter_turns(x: Tensor) -> Tensor:
    """All four rotations of a batch, one whole batch after another."""
    if x.shape[2] != x.shape[3]:
        raise PrincipalsError("rotnet-at and soap need a square working size")
    return torch.cat([x.rot90(turns, (2, 3)) for turns in range(4)])


class RotationHead(nn.Linear):
    """Predicts the rotation of `quarter_turns` images from their pooled latent."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 4)

    def guess(self, net: AutoEncoder, turned: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and the right answers as one-hot rows."""
        truth = torch.eye(4, device=turned.device).repeat_interleave(len(turned) // 4, 0)
        return self(net.encode(turned).mean((2, 3))).float(), truth

    def loss(self, net: AutoEncoder, turned: Tensor) -> Tensor:
        """Each image's cross-entropy."""
        return F.cross_entropy(*self.guess(net, turned), reduction="none")


class RotNetAT(PGDAT):
    """Hendrycks et al., NeurIPS 2019: also predict the rotation of four attacked copies."""

    def __init__(self, spec: Settings, eps: float) -> None:
        super().__init__(spec, eps)
        self.head = RotationHead(8 * spec.width)

    def loss(self, scorer: Reconstruction, clean: Tensor, steps: int) -> Tensor:
        with frozen(scorer):
            box = Box.around(quarter_turns(clean), self.eps)
            turned = pgd(lambda x: self.head.loss(scorer.net, x), box, steps)
            return ROTATION_WEIGHT * self.head.loss(scorer.net, turned).mean()


class Purified(Reconstruction):
    """Before scoring, nudges the image until its rotations are easy to tell apart.

    Gradients pass straight through the purifier (BPDA), so gradient attacks see the real score.
    """

    optimises = True
    radius: Tensor

    def __init__(self, frontend: Frontend, net: AutoEncoder) -> None:
        super().__init__(frontend, net)
        self.head = RotationHead(net.latent_shape[0])
        self.register_buffer("radius", torch.zeros(()))

    def errors(self, x: Tensor) -> Tensor:
        def ease(image: Tensor) -> Tensor:
            logits, truth = self.head.guess(self.net, quarter_turns(image))
            return -(logits.softmax(1) - truth).square().view(4, len(image), 4).sum((0, 2))

        purified = pgd(ease, Box.around(x.detach(), float(self.radius)), PURIFIER_STEPS)
        return self.plain_errors(straight_through(self.frontend.blank(purified), x))


class SOAP(Defence):
    """Shi et al., ICLR 2021: learn rotations on noisy images, and purify at test time."""

    @classmethod
    def scorer(cls, frontend: Frontend, net: AutoEncoder) -> Reconstruction:
        return Purified(frontend, net)

    def perturb(self, scorer: Reconstruction, x: Tensor) -> Tensor:
        return (x + self.eps * torch.randn_like(x)).clamp(0, 1)

    def loss(self, scorer: Reconstruction, clean: Tensor, steps: int) -> Tensor:
        assert isinstance(scorer, Purified)
        with frozen(scorer):
            turned = quarter_turns(self.perturb(scorer, clean))
            return ROTATION_WEIGHT * scorer.head.loss(scorer.net, turned).mean()

    def finish(self, scorer: Reconstruction, images: Tensor) -> None:
        assert isinstance(scorer, Purified)
        scorer.radius.fill_(self.eps)
