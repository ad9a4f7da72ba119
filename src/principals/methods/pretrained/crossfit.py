"""A memory of good pictures that can score each of them as though it had never seen it."""

from typing import NamedTuple

import torch
from torch import Tensor

from principals.data.splits import evenly
from principals.methods.pretrained import exposure
from principals.methods.pretrained.backbones import Embeddings
from principals.methods.pretrained.bank import COMPONENTS, Whitening, coreset, distances
from principals.methods.pretrained.head import Heads
from principals.methods.pretrained.memory import Memory, Opinions, PictureTerm, top_mean

FOLDS = 4
_WHITENING_ROWS = 16_000
_CANDIDATE_ROWS = 150_000  # for the bank and the heads; the coreset's time grows with them
_LEAST_TYPICAL = 0.02  # keeps scores finite where good pictures are all the same


class Described(NamedTuple):
    """Embeddings at half precision, and the row of the good picture that each came from."""

    patches: Tensor
    picture: Tensor
    exposure: Tensor
    rows: Tensor

    def features(self, at: int) -> Embeddings:
        """Of one picture."""
        return Embeddings(*(part[at, None].float() for part in self[:3]))


class Patches(NamedTuple):
    """Single patches, and the group of the good picture that each came from."""

    vectors: Tensor
    groups: Tensor


def _sample(parts: list[Described], groups: Tensor, used: Tensor) -> Patches:
    """Random patches of the pictures in use, in random order."""
    pictures = [(part, at) for part in parts for at in used[part.rows].nonzero()[:, 0].tolist()]
    cells, width = parts[0].patches.shape[1:]
    each = min(cells, _CANDIDATE_ROWS // len(pictures))
    order = torch.randperm(each * len(pictures), device=groups.device).view(-1, each)
    found = Patches(
        parts[0].patches.new_empty(order.numel(), width), groups.new_empty(order.numel())
    )
    for places, (part, at) in zip(order, pictures, strict=True):
        found.vectors[places] = part.patches[at, torch.randperm(cells)[:each]]
        found.groups[places] = groups[part.rows[at]]
    return found


class CrossFit:
    """Learns from the pictures in `used`, and remembers which group taught it what.

    To score a picture as unseen, its group's entries leave the bank, and the whitening and the head
    are those that were fitted without its fold. The finished `memory` has seen a little more than
    that, so it finds new good pictures a little more normal, if anything.
    """

    def __init__(
        self, good: list[Described], groups: Tensor, used: Tensor, defects: Patches, bank_size: int
    ) -> None:
        self.groups = groups
        self.folds = torch.randperm(int(groups.max()) + 1, device=groups.device) % FOLDS  # by group
        vectors, owners = _sample(good, groups, used)
        whitening = Whitening.of(vectors[:_WHITENING_ROWS].float())
        white = torch.cat([whitening(part.float()).half() for part in vectors.split(8192)])
        chosen = coreset(white[:, :COMPONENTS].float(), bank_size)
        heads = Heads(white.shape[1], FOLDS).to(white.device)
        if len(defects.vectors):
            bad = whitening(defects.vectors.float())
            heads.learn(white, self.folds[owners], bad, self.folds[defects.groups])
        remembered, self.owners = vectors[chosen].float(), owners[chosen]
        self.without_fold = []
        for fold in range(FOLDS):
            others = (self.folds[owners] != fold).nonzero()[:_WHITENING_ROWS, 0]
            own = Whitening.of(vectors[others].float()) if len(others) else whitening
            self.without_fold.append((own, own(remembered)[:, :COMPONENTS].contiguous()))
        pictures = torch.cat([part.picture[used[part.rows]] for part in good]).float()
        exposures = torch.cat([part.exposure[used[part.rows]] for part in good]).float()
        self.picture_owners = torch.cat([groups[part.rows[used[part.rows]]] for part in good])
        bank = whitening(remembered)[:, :COMPONENTS].contiguous()
        self.memory = Memory(whitening, heads, bank, pictures, exposures)

        originals, rows = good[0], used.nonzero()[:, 0]
        some = [
            self._opinions(originals.features(r), r) for r in rows[evenly(len(rows), 48)].tolist()
        ]
        found = Opinions(*(torch.cat(column) for column in zip(*some, strict=True)))
        tops = map(top_mean, (found.distance, found.contrast(), found.logit))
        typical = torch.stack([*tops, found.picture]).median(1).values
        typical[[0, 3]] = typical[[0, 3]].clamp(min=_LEAST_TYPICAL)  # these two divide
        allowed = exposure.USUAL_TIMES * found.exposure.quantile(exposure.USUAL_QUANTILE, 0)
        self.memory.typical = torch.cat([typical, allowed + exposure.SLACK])

    def scores(self, found: Described, picture_term: PictureTerm) -> Tensor:
        """Of pictures that were made from good ones, as though those had never been seen."""
        opinions = (
            self._opinions(found.features(at), row) for at, row in enumerate(found.rows.tolist())
        )
        return torch.cat([top_mean(self.memory.patch_scores(o, picture_term)) for o in opinions])

    def _opinions(self, features: Embeddings, row: int) -> Opinions:
        group, memory = self.groups[row], self.memory
        fold = int(self.folds[group])
        whitening, bank = self.without_fold[fold]
        return Opinions(
            distances(whitening(features.patches), bank, self.owners == group),
            memory.heads(memory.whitening(features.patches[0]), slice(fold, fold + 1)),
            distances(features.picture, memory.pictures, self.picture_owners == group),
            exposure.gaps(features.exposure, memory.exposures, self.picture_owners == group),
        )
