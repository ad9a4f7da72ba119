"""What the pretrained detector remembers of good pictures, and how it scores patches by that."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from principals.methods.pretrained import exposure
from principals.methods.pretrained.backbones import Backbone, Embeddings
from principals.methods.pretrained.bank import COMPONENTS, Whitening, distances
from principals.methods.pretrained.head import Heads
from principals.methods.pretrained.pardons import Pardons

TOP_PATCHES = 4
UNIT = 0.04  # of the typical distance: about the deviation of good pictures' scores
HEAD_WEIGHT = 0.55  # units for each logit
# A picture that is a little off all over, as from other light, raises every distance. This share
# of its median distance does not count.
BACKGROUND = 0.4
_LISTS = ("bank", "pictures", "exposures")  # a memory has as many rows of these as it needs


class PictureTerm(NamedTuple):
    """What the whole-picture distance adds to a score. It is counted in typical distances."""

    weight: float
    onset: float  # nearer pictures all get the same

    def __call__(self, distance: Tensor) -> Tensor:
        return self.weight * (distance.clamp(min=self.onset) - max(self.onset, 1))


# On a large picture it blurs the ranking of small defects, so it only counts when it is gross.
# A thumbnail has no room for a local defect, so there it leads.
LARGE_PICTURES, SMALL_PICTURES = PictureTerm(6, onset=3), PictureTerm(20, onset=0)


class Opinions(NamedTuple):
    """The things that a score is made of."""

    distance: Tensor  # (B, patches), to the nearest good patch
    logit: Tensor  # (B, patches), of being a defect
    picture: Tensor  # (B,), to the nearest good picture
    exposure: Tensor  # (B, 2), to the nearest good light and focus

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
    exposures: Tensor  # (pictures, exposure.WIDTH)
    # Of an unseen good picture: its top distance, top contrast, top logit and picture distance; and
    # the most that its light, and its focus, may differ.
    typical: Tensor

    def __init__(
        self, whitening: Whitening, heads: Heads, bank: Tensor, pictures: Tensor, exposures: Tensor
    ) -> None:
        super().__init__()
        self.whitening, self.heads = whitening, heads
        self.pardons = Pardons(len(whitening.mean)).to(bank.device)
        for name, tensor in zip(_LISTS, (bank, pictures, exposures), strict=True):
            self.register_buffer(name, tensor)
        self.register_buffer("typical", bank.new_ones(6))

    @classmethod
    def blank(cls, backbone: Backbone, folds: int) -> Memory:
        """Ready for saved weights, which may have any number of patches and pictures."""
        width = backbone.width
        memory = cls(
            Whitening(torch.zeros(width), torch.zeros(width, width)),
            Heads(width, folds),
            torch.zeros(1, min(width, COMPONENTS)),
            torch.zeros(1, backbone.picture_width),
            torch.zeros(1, exposure.WIDTH),
        )
        memory.register_load_state_dict_pre_hook(_make_room)
        return memory

    def forward(self, features: Embeddings, picture_term: PictureTerm) -> Tensor:
        """`patch_scores`, but lower wherever a pardon explains a patch better."""
        white = self.whitening(features.patches)
        found = self.opinions(white, features)
        scores = self.patch_scores(found, picture_term)
        if not len(self.pardons.patches):
            return scores
        distance, logit = self.pardons(white)
        change = self._units(distance - found.distance, -logit)
        return scores + change.clamp(max=0)

    def opinions(self, white: Tensor, features: Embeddings) -> Opinions:
        """`white` is the whitened patches of `features`."""
        logits = self.heads(white.flatten(0, 1)).mean(0).view(white.shape[:2])
        return Opinions(
            distances(white, self.bank),
            logits,
            distances(features.picture, self.pictures),
            exposure.gaps(features.exposure, self.exposures),
        )

    def patch_scores(self, found: Opinions, picture_term: PictureTerm) -> Tensor:
        """(B, patches), in units from a typical good picture's score."""
        (contrast, logit, picture), allowed = self.typical[1:4].unbind(), self.typical[4:]
        local = self._units(found.contrast() - contrast, found.logit - logit)
        overall = picture_term(found.picture / picture)
        badly_exposed = exposure.WEIGHT * (found.exposure - allowed).relu().sum(1)
        return local + (overall + badly_exposed)[:, None]

    def pardon(self, features: Embeddings, picture_term: PictureTerm, level: float) -> None:
        """Remember one good picture, and those of its patches that score above `level`."""
        self.pictures = torch.cat([self.pictures, features.picture])
        self.exposures = torch.cat([self.exposures, features.exposure])
        high, white = self(features, picture_term) > level, self.whitening(features.patches)
        logits = self.opinions(white, features).logit
        self.pardons.add(white[high], logits[high] - self.typical[2])

    def _units(self, distance: Tensor, logit: Tensor) -> Tensor:
        return distance / (UNIT * self.typical[0]) + HEAD_WEIGHT * logit


def _make_room(memory: Memory, saved: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give each list as many rows as were saved: at least one, but for the pardons."""
    pardons = len(saved[f"{prefix}pardons.patches"])
    rows = {name: max(1, len(saved[prefix + name])) for name in _LISTS}
    for owner, counts in (
        (memory, rows),
        (memory.pardons, {"patches": pardons, "logits": pardons}),
    ):
        for name, count in counts.items():
            blank = getattr(owner, name)
            setattr(owner, name, blank.new_empty(count, *blank.shape[1:]))
