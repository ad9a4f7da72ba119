"""From a map of logits to one score. Every step rises with each logit, so bounds pass through."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOP_PATCHES = 3


class Pooling(nn.Module):
    """Smooths the map with `passes` of a 3x3 mean, averages its top few, and adds `offset`.

    The offset comes last, where it needs no rounding margin: scores that provably tie still do.
    """

    offset: Tensor

    def __init__(self, passes: int, offset: Tensor | None = None) -> None:
        super().__init__()
        self.passes = passes
        self.terms = 9 * passes + TOP_PATCHES + 4  # roundings on the way to a score
        self.register_buffer("offset", torch.zeros(()) if offset is None else offset)

    def smooth(self, logits: Tensor) -> Tensor:
        """(B, 1, h, w) to the same shape."""
        logits = logits.clone(memory_format=torch.contiguous_format)  # this layout pools faster
        for _ in range(self.passes):
            logits = F.avg_pool2d(logits, 3, 1, 1, count_include_pad=False)
        return logits

    def forward(self, smoothed: Tensor) -> Tensor:
        flat = smoothed.flatten(1)
        return flat.topk(min(TOP_PATCHES, flat.shape[1])).values.mean(1) + self.offset
