"""The pretrained scorer."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.pretrained.backbones import Backbone
from principals.methods.pretrained.memory import Memory, PictureTerm, top_mean
from principals.nn import Frontend
from principals.nn.scorer import Scorer
from principals.support.runtime import full_precision, only_float32, quick_type

RELATIVE_DOUBT = 0.02  # rounding grows with a score, so this share of the threshold adds to `doubt`
PARDON_REACH = 3.0  # units below the threshold
HEAT_SPAN = 6.0  # units from the threshold to either end of the colour scale


class PretrainedScorer(Scorer):
    """The mean of the top few patch scores."""

    least_gap = 2.0
    threshold: Tensor
    # A score that bfloat16 puts this near to the threshold is computed again in float32, so that a
    # verdict does not depend on the processor. Zero: its fit did not show bfloat16 to be safe.
    doubt: Tensor

    def __init__(
        self, frontend: Frontend, backbone: Backbone, memory: Memory, picture_term: PictureTerm
    ) -> None:
        super().__init__()
        self.frontend, self.backbone, self.memory = frontend, backbone, memory
        self.picture_term = picture_term
        self.register_buffer("threshold", memory.typical.new_tensor(-1e9))
        self.register_buffer("doubt", memory.typical.new_zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return top_mean(self._patch_scores(x))

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        patches = self._patch_scores(x)
        heat = patches.unflatten(1, (1, *self.backbone.grid))
        smooth = F.avg_pool2d(heat, 3, 1, 1, count_include_pad=False)
        return top_mean(patches), heat.lerp(smooth, 0.5)

    def heat_range(self, threshold: float) -> tuple[float, float]:
        return threshold - HEAT_SPAN, threshold + HEAT_SPAN

    def adopt(self, thresholds: Sequence[float]) -> float:
        self.threshold = self.threshold.new_tensor(thresholds[0])
        return thresholds[0]

    def pardon(self, x: Tensor, threshold: float, eps: float) -> float:
        # Patches that merely come close are kept too, since the next such picture will differ.
        with nullcontext() if self.doubt else only_float32():
            for picture in x.split(1):
                features = self.backbone(self.frontend(picture))
                self.memory.pardon(features, self.picture_term, threshold - PARDON_REACH)
        return 0.0

    def _patch_scores(self, x: Tensor) -> Tensor:
        with full_precision(x.device):
            x = self.frontend(x)
            if quick_type(x.device) == torch.float32 or not self.doubt:
                return self._in_float32(x)
            patches = self.memory(self.backbone(x), self.picture_term)
            doubt = self.doubt + RELATIVE_DOUBT * self.threshold.abs()
            close = (top_mean(patches) - self.threshold).abs() < doubt
            if not close.any():
                return patches
            return patches.index_put((close,), self._in_float32(x[close]))

    def _in_float32(self, x: Tensor) -> Tensor:
        with only_float32():
            return self.memory(self.backbone(x), self.picture_term)
