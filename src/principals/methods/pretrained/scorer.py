"""The pretrained scorer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.methods.pretrained.backbones import Backbone, Features
from principals.methods.pretrained.bank import COMPONENTS, Whitening, distances
from principals.methods.pretrained.head import Heads
from principals.methods.pretrained.pardons import Pardons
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
PARDON_REACH = 3.0  # units below the threshold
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
        self.pardons = Pardons(len(whitening.mean)).to(bank.device)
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

    def forward(self, features: Features, picture_term: PictureTerm) -> Tensor:
        """`patch_scores`, but lower wherever a pardon explains a patch better."""
        white = self.whitening(features.patches)
        found = self.opinions(white, features.picture)
        scores = self.patch_scores(found, picture_term)
        if not len(self.pardons.patches):
            return scores
        distance, logit = self.pardons(white)
        change = self._units(distance - found.distance, -logit)
        return scores + change.clamp(max=0)

    def opinions(self, white: Tensor, picture: Tensor) -> Opinions:
        """Of whitened patches, and the description of their picture."""
        logits = self.heads(white.flatten(0, 1)).mean(0).view(white.shape[:2])
        return Opinions(distances(white, self.bank), logits, distances(picture, self.pictures))

    def patch_scores(self, found: Opinions, picture_term: PictureTerm) -> Tensor:
        """(B, patches), in units from a typical good picture's score."""
        _, contrast, logit, picture = self.typical.unbind()
        local = self._units(found.contrast() - contrast, found.logit - logit)
        return local + picture_term(found.picture[:, None] / picture)

    def pardon(self, features: Features, picture_term: PictureTerm, level: float) -> None:
        """Remember one good picture, and those of its patches that score above `level`."""
        self.pictures = torch.cat([self.pictures, features.picture])
        high, white = self(features, picture_term) > level, self.whitening(features.patches)
        logits = self.opinions(white, features.picture).logit
        self.pardons.add(white[high], logits[high] - self.typical[2])

    def _units(self, distance: Tensor, logit: Tensor) -> Tensor:
        return distance / (UNIT * self.typical[0]) + HEAD_WEIGHT * logit


def _make_room(memory: Memory, saved: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give each list as many rows as were saved: at least one, but for the pardons."""
    pardons = len(saved[f"{prefix}pardons.patches"])
    rows = {name: max(1, len(saved[prefix + name])) for name in ("bank", "pictures")}
    for owner, counts in (
        (memory, rows),
        (memory.pardons, {"patches": pardons, "logits": pardons}),
    ):
        for name, count in counts.items():
            blank = getattr(owner, name)
            setattr(owner, name, blank.new_empty(count, *blank.shape[1:]))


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

    def pardon(self, x: Tensor, threshold: float, eps: float) -> None:
        # Patches that merely come close are kept too, since the next such picture will differ.
        for picture in x.split(1):
            features = self.backbone(self.frontend(picture))
            self.memory.pardon(features, self.picture_term, threshold - PARDON_REACH)

    def _patch_scores(self, x: Tensor) -> Tensor:
        with full_precision(x.device):
            x = self.frontend(x)
            patches = self.memory(self.backbone(x), self.picture_term)
            if quick_type(x.device) == torch.float32:
                return patches
            if (close := (top_mean(patches) - self.threshold).abs() < DOUBT).any():
                with only_float32():
                    again = self.memory(self.backbone(x[close]), self.picture_term)
                return patches.index_put((close,), again)
            return patches
