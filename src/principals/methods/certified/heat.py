"""Ways to sharpen the network's coarse logits into a heat map. None of them moves a score."""

import torch.nn.functional as F
from torch import Tensor, nn

from principals.nn.frontend import resize

HEAT_SPAN = 4.0  # logits from the threshold to either end of the colour scale


def energy(residual: Tensor, cell: int) -> Tensor:
    """A smooth map of the mean square, in cells of `cell` pixels."""
    cells = F.avg_pool2d(residual.square().mean(1, keepdim=True), cell)
    return F.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)


class Heat(nn.Module):
    """The logits as they are."""

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        return logits


class DimmedHeat(Heat):
    """Dims the logits wherever an aligned part looks as it usually does."""

    CELL = 4
    reference_energy: Tensor  # of good pictures; zero dims nothing

    def __init__(self, reference_energy: Tensor) -> None:
        super().__init__()
        self.register_buffer("reference_energy", reference_energy)

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        found = energy(features, self.CELL)
        dimming = self.reference_energy / (self.reference_energy + found + 1e-12)
        return resize(logits, (found.shape[2], found.shape[3])) - HEAT_SPAN * dimming


class ResidualHeat(Heat):
    """A single logit has no place, so it goes where a principal subspace explains least."""

    basis: Tensor  # (pixels, components)

    def __init__(self, basis: Tensor) -> None:
        super().__init__()
        self.register_buffer("basis", basis)

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        explained = features.flatten(1) @ self.basis @ self.basis.T
        found = energy(features - explained.unflatten(1, features.shape[1:]), 1)
        return logits - 2 * HEAT_SPAN * (1 - found / (found.amax((2, 3), True) + 1e-6))
