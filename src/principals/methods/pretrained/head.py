"""A small network that tells good patches from those of synthetic defects.

Distance says that a patch is new. This says whether it is new in the way that defects are.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.nn.training import training_steps
from principals.support.runtime import mixed_precision

HIDDEN = 64
STEPS, LEARNING_RATE = 250, 4e-3
GOOD_BATCH, DEFECT_BATCH = 512, 128
GOOD_WEIGHT = 4.0  # a picture has hundreds of good patches, and any one can raise a false alarm
NOISE = 0.3  # on defects, in whitened units, so that the few there are cover more ground


class Heads(nn.Module):
    """One perceptron for each fold, trained without that fold's pictures."""

    def __init__(self, width: int, folds: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(folds, width, HIDDEN) * (3 * width) ** -0.5)
        self.hidden_bias = nn.Parameter(torch.zeros(folds, 1, HIDDEN))
        self.output = nn.Parameter(torch.randn(folds, HIDDEN, 1) * (3 * HIDDEN) ** -0.5)
        self.output_bias = nn.Parameter(torch.zeros(folds, 1, 1))

    def forward(self, rows: Tensor, folds: slice = slice(None)) -> Tensor:
        """Logits of shape (folds, rows), from the same rows for all or (folds, rows, width)."""
        hidden = (rows @ self.hidden[folds] + self.hidden_bias[folds]).relu()
        return (hidden @ self.output[folds] + self.output_bias[folds])[..., 0]

    def learn(self, good: Tensor, good_folds: Tensor, bad: Tensor, bad_folds: Tensor) -> None:
        """Train on whitened patches, each with the fold that its picture is in."""

        def batches(folds: Tensor, size: int) -> Tensor:
            """(steps, folds, size) row numbers. A head with no other rows makes do with its own."""
            weights = (folds != torch.arange(len(self.hidden)).to(folds)[:, None]) + 1e-12
            drawn = torch.multinomial(weights, STEPS * size, replacement=True)
            return drawn.view(-1, STEPS, size).transpose(0, 1)

        good_rows, bad_rows = batches(good_folds, GOOD_BATCH), batches(bad_folds, DEFECT_BATCH)

        def loss(step: int) -> Tensor:
            defects = bad[bad_rows[step]]
            with mixed_precision(good.device):
                misses = F.softplus(-self(defects + NOISE * torch.randn_like(defects)).float())
                alarms = F.softplus(self(good[good_rows[step]].float()).float())
            return misses.mean() + GOOD_WEIGHT * alarms.mean()

        rates = torch.linspace(1, 0, STEPS)
        for _ in training_steps(self, loss, rates, LEARNING_RATE, 0.1, decoupled=True):
            pass
