"""A 3x3 convolution of a small map, as products of spectra.

On a map one cell larger each way, a cyclic convolution equals the zero-padded one. Each pair of
conjugate frequencies then takes three real products (Gauss's trick), so a 4x4 map needs 37 products
for each pair of channels, not 144. The transforms are nearly orthogonal, so unlike Winograd's they
are accurate in bfloat16.
"""

import math
from functools import cache

import torch
from torch import Tensor


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)`."""
    count, inputs, height, width = x.shape
    of_map, of_kernel, back = (matrix.to(x) for matrix in _transforms(height, width))
    maps = of_map @ x.permute(2, 3, 0, 1).reshape(height * width, -1)
    kernels = of_kernel @ weight.to(x).permute(2, 3, 0, 1).reshape(9, -1)
    products = maps.view(-1, count, inputs) @ kernels.view(-1, len(weight), inputs).mT
    y = (back @ products.flatten(1)).view(height, width, count, -1).permute(2, 3, 0, 1)
    y = y.contiguous(memory_format=torch.channels_last)
    return y if bias is None else y + bias.to(y)[:, None, None]


@cache
@torch.inference_mode(False)
def _transforms(height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices from a map to its factors, from a kernel to its own, and from products to a map."""
    period = torch.tensor([height + 1, width + 1])
    frequencies = _grid(0, height + 1, width + 1)
    opposite = -frequencies % period
    # One of each conjugate pair. It counts twice, unless it is its own conjugate.
    order = ((opposite - frequencies) * torch.tensor([width + 1, 1])).sum(1)
    frequencies, paired = frequencies[order >= 0], order[order >= 0] > 0
    share = (1 + paired[:, None]) / period.prod()

    def waves(places: Tensor) -> tuple[Tensor, Tensor]:
        angles = 2 * math.pi * (frequencies / period.double()) @ places.double().T
        return angles.cos(), angles.sin()

    (a, b), (c, d) = waves(_grid(0, height, width)), waves(-_grid(-1, 2, 2))
    of_map = torch.cat([a + b, a[paired], b[paired]])
    of_kernel = torch.cat([c, (d - c)[paired], (c + d)[paired]])
    back = torch.cat([share * (a + b), (share * b)[paired], -(share * a)[paired]])
    return of_map, of_kernel, back.T


def _grid(start: int, rows: int, columns: int) -> Tensor:
    return torch.cartesian_prod(torch.arange(start, rows), torch.arange(start, columns))
