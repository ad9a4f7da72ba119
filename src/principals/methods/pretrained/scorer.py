"""The pretrained scorer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.methods.pretrained.backbones import Backbone, Features
from principals.methods.pretrained.bank import COMPONENTS, Whitening, distances
from principals.methods.pretrained.head import Heads
from principals.nn import Frontend
from principals.nn.scorer import Scorer
from principals.support.runtime import full_precision, only_float32, quick_type

TOP_PATCHES = 4
UNIT = 0.04  # of the typical distance: about the deviation of good pictures' scores
HEAD_WEIGHT = 0.55  # units for each logit
# A picture that is a little off all over, as from other light, raises every distance. This share
# of its median distance does not count.
BACKGROUND = 0.4
# bfloat16 moves a score by well under this many units. One that is nearer to the threshold is
# computed again in float32, so that a verdict does not depend on the processor.
DOUBT = 0.3
HEAT_SPAN = 6.0  # units from the threshold to either end of the colour scale


class PictureTerm(NamedTuple):
    """What the whole-picture distance adds to a score. It is counted in typical distances."""

    weight: float
    onset: float  # nearer pictures all get the same

    def __call__(self, distance: Tensor) -> Tensor:
        return self.weight * (distance.clamp(min=self.onset) - max(self.onset, 1))


# On a large picture it blurs the ranking of small defects, so it only counts when it is gross.
# A thumbnail has no room for a local defect, so there it leads.
LARGE_PICTURES, SMALL_PICTURES = PictureTerm(4, onset=3), PictureTerm(20, onset=0)


class Opinions(NamedTuple):
    """The three things that a score is made of."""

    distance: Tensor  # (B, patches), to the nearest good patch
    logit: Tensor  # (B, patches), of being a defect
    picture: Tensor  # (B,), to the nearest good picture

    def contrast(self) -> Tensor:
        """`distance`, less some of the picture's median."""
        upper_half = self.distance.topk(self.distance.shape[1] // 2 + 1).values
        return self.distance - BACKGROUND * upper_half[:, -1:]


def top_mean(patches: Tensor) -> Tensor:
    """One value for each picture, from its highest patches."""
    return patches.topk(min(TOP_PATCHES, patches.shape[1])).values.mean(1)


class Memory(nn.Module):
    """All that is learned from good pictures."""

    bank: Tensor  # (patches, components), whitened
    pictures: Tensor  # (pictures, picture_width)
    typical: Tensor  # of an unseen good picture: top distance, contrast, logit; picture distance

    def __init__(
        self, whitening: Whitening, heads: Heads, bank: Tensor, pictures: Tensor, typical: Tensor
    ) -> None:
        super().__init__()
        self.whitening, self.heads = whitening, heads
        for name, tensor in {"bank": bank, "pictures": pictures, "typical": typical}.items():
            self.register_buffer(name, tensor)

    @classmethod
    def blank(cls, backbone: Backbone, folds: int) -> "Memory":
        """Ready for saved weights, which may have any number of patches and pictures."""
        width = backbone.width
        memory = cls(
            Whitening(torch.zeros(width), torch.zeros(width, width)),
            Heads(width, folds),
            torch.zeros(1, min(width, COMPONENTS)),
            torch.zeros(1, backbone.picture_width),
            torch.ones(4),
        )
        memory.register_load_state_dict_pre_hook(_make_room)
        return memory

    def forward(self, features: Features) -> Opinions:
        white = self.whitening(features.patches)
        logits = self.heads(white.flatten(0, 1)).mean(0).view(white.shape[:2])
        return Opinions(
            distances(white, self.bank), logits, distances(features.picture, self.pictures)
        )

    def patch_scores(self, found: Opinions, picture_term: PictureTerm) -> Tensor:
        """(B, patches), in units from a typical good picture's score."""
        distance, contrast, logit, picture = self.typical.unbind()
        novelty = (found.contrast() - contrast) / (UNIT * distance)
        local = novelty + HEAD_WEIGHT * (found.logit - logit)
        return local + picture_term(found.picture[:, None] / picture)


def _make_room(memory: Memory, saved: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name in ("bank", "pictures"):
        rows, columns = max(1, len(saved[prefix + name])), getattr(memory, name).shape[1]
        setattr(memory, name, memory.typical.new_empty(rows, columns))


class PretrainedScorer(Scorer):
    """The mean of the top few patch scores."""

    least_gap = 2.0
    threshold: Tensor

    def __init__(
        self, frontend: Frontend, backbone: Backbone, memory: Memory, picture_term: PictureTerm
    ) -> None:
        super().__init__()
        self.frontend, self.backbone, self.memory = frontend, backbone, memory
        self.picture_term = picture_term
        self.register_buffer("threshold", memory.typical.new_tensor(-1e9))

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

    def _patch_scores(self, x: Tensor) -> Tensor:
        with full_precision(x.device):
            x = self.frontend(x)
            patches = self._one_pass(x)
            if quick_type(x.device) == torch.float32:
                return patches
            if (close := (top_mean(patches) - self.threshold).abs() < DOUBT).any():
                with only_float32():
                    patches = patches.index_put((close,), self._one_pass(x[close]))
            return patches

    def _one_pass(self, x: Tensor) -> Tensor:
        return self.memory.patch_scores(self.memory(self.backbone(x)), self.picture_term)
