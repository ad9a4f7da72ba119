"""Changes to training images that use their principal components. None of them clips."""

import math

import torch
from torch import Tensor

from principals.leaking.basis import Basis

NOISE_COMPONENTS = 10
SPREAD_SCALE = 1.0


def noise(x: Tensor, basis: Basis, dim: int, m: float | None = None) -> Tensor:
    """Project, then put the removed energy back as noise along the next `m` components.

    The supplement does not say what its m means: this reading and `spread_noise` are ours.
    """
    count = round(m or NOISE_COMPONENTS)
    basis.needs(dim + count)
    variances = basis.variances[dim : dim + count]
    deviations = (variances * _removed(basis, dim) / variances.sum()).sqrt()
    draws = torch.randn(len(x), count, device=x.device) * deviations
    return basis.project(x, dim) + (draws @ basis.vectors[dim : dim + count]).view(x.shape)


def spread_noise(x: Tensor, basis: Basis, dim: int, m: float | None = None) -> Tensor:
    """Project, then add white noise over all removed directions, `m` times as strong as they."""
    white, top = torch.randn_like(x).flatten(1), basis.vectors[:dim]
    deviation = (_removed(basis, dim) / max(1, white.shape[1] - dim)).sqrt() * (m or SPREAD_SCALE)
    return basis.project(x, dim) + deviation * (white - white @ top.T @ top).view(x.shape)


def poison(x: Tensor, labels: Tensor, classes: int, basis: Basis, dim: int) -> Tensor:
    """Section E: project, and put the label into component `dim + label`, at its old variance."""
    basis.needs(dim + classes)
    size = basis.variances[dim + labels].sqrt() * classes / math.sqrt(classes - 1)
    return basis.project(x, dim) + (size[:, None] * basis.vectors[dim + labels]).view(x.shape)


def _removed(basis: Basis, dim: int) -> Tensor:
    return (basis.total_variance - basis.variances[:dim].sum()).clamp(min=0)
