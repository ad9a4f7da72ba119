"""Whitening, a coreset of good patches, and distances to it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.support.runtime import quick_type

COMPONENTS = 128  # that the bank keeps; more are no better, and each costs as much time
_SKETCH = 64  # dimensions of the random projection in which the coreset is chosen
_CENTRES_AT_ONCE = 64
_ROWS_AT_ONCE = 256


class Whitening(nn.Module):
    """Turns to principal components, and shrinks those along which good patches vary most."""

    mean: Tensor
    matrix: Tensor  # (width, width), strongest component first

    def __init__(self, mean: Tensor, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("matrix", matrix)

    @classmethod
    def of(cls, rows: Tensor) -> Whitening:
        """Each component is divided by the root of its variance plus the mean variance."""
        mean = rows.mean(0)
        covariance = (rows - mean).T @ (rows - mean) / len(rows)
        variances, axes = (part.flip(-1) for part in torch.linalg.eigh(covariance.double().cpu()))
        # The floor is for pictures that do not vary at all.
        matrix = axes * (variances + variances.mean().clamp(min=1e-8)).rsqrt()
        return cls(mean, matrix.to(rows))

    def forward(self, patches: Tensor) -> Tensor:
        dtype = quick_type(patches.device)
        return ((patches - self.mean).to(dtype) @ self.matrix.to(dtype)).float()


def coreset(rows: Tensor, count: int) -> Tensor:
    """The numbers of about `count` rows that leave no other far away: greedy k-centre.

    Each round takes a random few of the farthest rows, so the work is in matrix products.
    """
    if len(rows) <= count + 8 * _CENTRES_AT_ONCE:
        return torch.arange(len(rows), device=rows.device)
    sketch = rows @ torch.randn(rows.shape[1], _SKETCH, device=rows.device)
    sketch = sketch.to(quick_type(rows.device))
    gaps = torch.full((len(rows),), torch.inf, device=rows.device)
    chosen = [torch.randperm(len(rows), device=rows.device)[:_CENTRES_AT_ONCE]]
    lengths = sketch.float().square().sum(1)
    while len(chosen) * _CENTRES_AT_ONCE < count:
        last = chosen[-1]
        centres, offsets = -2 * sketch[last], lengths[last, None].to(sketch.dtype)
        squares = [torch.addmm(offsets, centres, part.T).amin(0) for part in sketch.split(4096)]
        gaps = gaps.minimum(torch.cat(squares) + lengths).index_fill_(0, last, -torch.inf)
        farthest = gaps.topk(8 * _CENTRES_AT_ONCE).indices
        chosen.append(farthest[torch.randperm(len(farthest))[:_CENTRES_AT_ONCE]])
    return torch.cat(chosen)


@torch.no_grad()
def nearest(rows: Tensor, bank: Tensor, barred: Tensor | None = None) -> Tensor:
    """For each of `rows`, the number of the nearest row of `bank` that is not `barred`."""
    lengths, dtype = bank.square().sum(1), quick_type(rows.device)
    lengths = lengths if barred is None else lengths.masked_fill(barred, torch.inf)
    queries, keys, lengths = (-2 * rows).to(dtype), bank.to(dtype), lengths.to(dtype)
    parts = [queries] if torch.compiler.is_exporting() else queries.split(_ROWS_AT_ONCE)
    return torch.cat([_least(F.linear(part, keys, lengths).float()) for part in parts])


def distances(x: Tensor, bank: Tensor, barred: Tensor | None = None) -> Tensor:
    """From each vector of `x` to the `nearest` row of `bank`.

    The bank may have only the leading components, and then stands at zero in the others. The
    search has no gradient; the distance to what it finds has.
    """
    rows, kept = x.flatten(0, -2), bank.shape[1]
    found = bank[nearest(rows[:, :kept], bank, barred)]
    squares = (rows[:, :kept] - found).square().sum(1) + rows[:, kept:].square().sum(1)
    return (squares + 1e-12).sqrt().view(x.shape[:-1])


def _least(values: Tensor) -> Tensor:
    """`argmin` along rows. NumPy's is vectorised, and many times as fast as PyTorch's."""
    if torch.compiler.is_exporting() or values.device.type != "cpu":
        return values.argmin(1)
    return torch.from_numpy(values.numpy().argmin(1))
