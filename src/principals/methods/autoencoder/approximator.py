"""The gradient approximator of the paper's appendix A4."""

import math

import torch
from torch import Tensor, nn

from principals.attacks.threats import Box
from principals.methods.autoencoder.pieces import mse
from principals.nn import VectorQuantiser
from principals.nn.scorer import Reconstruction
from principals.nn.training import shuffled_batches, training_steps, trapezoid

WIDTH, STEPS, BATCH = 512, 200, 64


class StandIn(nn.Module):
    """Four dense layers, on each position's vector or, with `whole`, on the entire latent."""

    def __init__(self, shape: tuple[int, int, int], whole: bool) -> None:
        super().__init__()
        self.features = math.prod(shape) if whole else shape[0]
        self.layers = nn.Sequential(
            *(nn.Linear(self.features, WIDTH), nn.ReLU()),
            *(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
            *(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
            nn.Linear(WIDTH, self.features),
        )

    def forward(self, z: Tensor) -> Tensor:
        vectors = z.permute(0, 2, 3, 1)
        output: Tensor = self.layers(vectors.reshape(-1, self.features))
        return output.view(vectors.shape).permute(0, 3, 1, 2)


def learn_stand_in(scorer: Reconstruction, images: Tensor, eps: float) -> StandIn:
    """Imitate the scorer's latent layer on clean and perturbed `images`, at working size."""
    net, device = scorer.net, images.device
    stand_in = StandIn(net.latent_shape, not isinstance(net.latent, VectorQuantiser)).to(device)
    batches = shuffled_batches(len(images), BATCH // 2, STEPS, device)

    def loss(step: int) -> Tensor:
        with torch.no_grad():
            x = images[batches[step]].float()
            z = net.encode(torch.cat([x, Box.around(x, eps).random()]))
        return mse(stand_in(z), net.latent(z))

    for _ in training_steps(stand_in, loss, trapezoid(STEPS), 1e-3):
        pass
    return stand_in.requires_grad_(False)
