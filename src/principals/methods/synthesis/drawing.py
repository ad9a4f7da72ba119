"""Random warps, fields and shapes, a batch at a time, from which anomalies are made up.

Each takes a batch `x` of shape (N, C, H, W) and draws afresh for each image. Coordinates run from
-1 to 1 across the picture.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def rows_of(x: Tensor, count: int) -> Tensor:
    """Random row numbers, with repeats."""
    return torch.randint(len(x), (count,), device=x.device)


def some_of(x: Tensor, count: int) -> Tensor:
    """Random rows, with repeats."""
    return x[rows_of(x, count)]


def uniform(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """One number for each image, as (N, 1, 1, 1)."""
    return torch.rand(len(x), 1, 1, 1, device=x.device) * (high - low) + low


def around(x: Tensor, reach: float) -> Tensor:
    """One number for each image, within `reach` of zero."""
    return uniform(x, -reach, reach)


def log_uniform(x: Tensor, low: float, high: float) -> Tensor:
    """One number for each image, with every scale as likely."""
    return uniform(x, math.log(low), math.log(high)).exp()


def normal(x: Tensor, channels: int = 1) -> Tensor:
    """Standard normal numbers, as (N, channels, 1, 1)."""
    return torch.randn(len(x), channels, 1, 1, device=x.device)


def field(x: Tensor, cells: int, channels: int = 1) -> Tensor:
    """Smooth noise of about unit variance, with `cells` bumps along each side."""
    coarse = torch.randn(len(x), channels, cells, cells, device=x.device)
    unit = torch.eye(cells, device=x.device)[None, None]
    rows, columns = (F.interpolate(unit, (n, cells), mode="bicubic")[0, 0] for n in x.shape[2:])
    return rows @ coarse @ columns.T


def coordinates(x: Tensor) -> tuple[Tensor, Tensor]:
    """Pixel centres, across and down."""
    down, across = ((2 * torch.arange(n, device=x.device) + 1) / n - 1 for n in x.shape[2:])
    return across.view(1, 1, 1, -1), down.view(1, 1, -1, 1)


def rotated(across: Tensor, down: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Coordinates in a turned frame."""
    return angle.cos() * across - angle.sin() * down, angle.sin() * across + angle.cos() * down


def warp(
    x: Tensor,
    angle: Tensor,
    scale: float | tuple[Tensor, Tensor] = 0.0,
    shift: float = 0.0,
    bend: float = 0.0,
    cells: int = 4,
    mirror: bool = False,
    padding: str = "border",
) -> Tensor:
    """Turn by `angle`, and scale, shift, bend and mirror at random by up to the amounts given."""
    if not isinstance(scale, tuple):
        scale = around(x, scale).exp(), around(x, scale).exp()
    across, down = coordinates(x)
    across = across * scale[0] * (around(x, 1).sign() if mirror else 1)
    across, down = rotated(across, down * scale[1], angle)
    grid = torch.cat([across + around(x, shift), down + around(x, shift)], 1)
    if bend:
        grid += bend * field(x, cells, 2)
    return F.grid_sample(x, grid.permute(0, 2, 3, 1), padding_mode=padding, align_corners=False)


def blur(x: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur, with `sigma` in pixels."""

    def weights(n: int) -> Tensor:
        at = torch.arange(n, device=x.device)
        distance = (at[:, None] - at) / sigma
        kernel = torch.where(distance.abs() < 5, (-(distance**2) / 2).exp(), 0)
        return kernel / kernel.sum(1, keepdim=True)

    return weights(x.shape[2]) @ x @ weights(x.shape[3]).T


def sharpen(x: Tensor, most: float) -> Tensor:
    """Warping blurs. Without this, a network learns to tell warped pictures by that alone."""
    return x + uniform(x, 0, most) * (x - blur(x, 0.8))


def placed(x: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Coordinates along and across a random line, from a point within `reach` of the middle."""
    across, down = coordinates(x)
    aspect = math.sqrt(x.shape[3] / x.shape[2])  # so that a round shape is round on a strip
    across, down = (across - around(x, reach)) * aspect, (down - around(x, reach)) / aspect
    return rotated(across, down, around(x, math.pi))


def stroke(x: Tensor, length: Tensor, width: Tensor, reach: float) -> Tensor:
    """A bent ellipse, centred within `reach` of the middle: 1 at its centre, below 0 outside."""
    along, aside = placed(x, reach)
    return 1 - (along / length) ** 2 - ((aside + around(x, 1.2) * along**2) / width) ** 2
