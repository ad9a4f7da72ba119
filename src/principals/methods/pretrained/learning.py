"""Fits the pretrained scorer, and scores each good picture as though it had not been used."""

import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.data.splits import evenly
from principals.methods.base import Fitted, beyond_floor, variation_floor
from principals.methods.pretrained import exposure, views
from principals.methods.pretrained.backbones import Backbone
from principals.methods.pretrained.bank import Whitening, distances
from principals.methods.pretrained.crossfit import CrossFit, Described, Patches
from principals.methods.pretrained.memory import PictureTerm
from principals.methods.pretrained.scorer import PretrainedScorer
from principals.methods.synthesis.variation import varied
from principals.methods.training_data import TrainingData
from principals.nn import Frontend
from principals.nn.frontend import resize
from principals.screening import MOST_SUSPECTS
from principals.support.progress import log, track
from principals.support.runtime import only_float32, quick_type

BANK_PICTURES = 12  # the bank has as many patches as this many pictures, within BANK_SIZES
BANK_SIZES = (2048, 12288)
VIEWS = 64  # varied copies bring a small set up to this many pictures
LEAST_VIEWS = 24  # any set gets this many copies
SPOILED_VIEWS = 32
MASKED = 0.25  # the share of a cell that the mask of a real defect must cover
REAL_WEIGHT = 4  # a patch of a real defect counts as this many synthetic ones
MANY_SUSPECTS = 0.015  # a larger share suggests that there are more
SCREENINGS = 2  # rounds of taking suspects out, since one defect can hide another like it
_SYMMETRY_PROBES, _SYMMETRY_BANK = 4, 24  # pictures
_SYMMETRY_SLACK = 1.025  # a symmetry leaves distances within this factor of what they were
# A scorer's `doubt` is this many times the rounding seen on a few pictures, and at least the first
# of DOUBTS. Past the second, rounding would blur the threshold itself.
_ROUNDING_PROBES, _DOUBT_TIMES, DOUBTS = 3, 5, (0.35, 2.5)
_CELLS_AT_ONCE = 700


class Learning:
    """One fit."""

    def __init__(
        self, frontend: Frontend, backbone: Backbone, data: TrainingData, picture_term: PictureTerm
    ) -> None:
        self.frontend, self.backbone, self.data = frontend, backbone, data
        self.picture_term = picture_term
        self.groups = data.group_numbers()
        self.rows = torch.arange(len(data.images), device=data.images.device)
        self.cells = math.prod(backbone.grid)

    def run(self) -> Fitted:
        """In bfloat16, unless the good pictures differ so little that its rounding would show."""
        if quick_type(self.rows.device) != torch.float32:
            fitted, rows = self._learn(), self.rows[evenly(len(self.rows), _ROUNDING_PROBES)]
            with only_float32():
                plain = fitted.blind(self.data.images[rows].float(), rows)
            doubt = (_DOUBT_TIMES * (plain - fitted.scores[rows]).square().mean().sqrt()).item()
            if doubt < DOUBTS[1]:
                fitted.scorer.get_buffer("doubt").fill_(max(doubt, DOUBTS[0]))
                return fitted
            log.info("these pictures are too alike for bfloat16: learning again in float32")
        with only_float32():
            fitted = self._learn()
        return fitted._replace(blind=only_float32()(fitted.blind))

    def _learn(self) -> Fitted:
        """Describe the pictures once, then learn from them until no new suspect shows."""
        data, count = self.data, len(self.rows)
        originals = self._describe(self.rows, lambda x: x, "describing")
        symmetries = self._symmetries(originals)

        def vary(x: Tensor) -> Tensor:
            return varied(views.shuffled(x, symmetries), data.tolerance, extreme=1)

        copies = self._describe(self._draw(max(LEAST_VIEWS, VIEWS - count)), vary, "varying")
        defects, defect_rows = self._defects(symmetries)
        bank_size = min(max(BANK_PICTURES * self.cells, BANK_SIZES[0]), BANK_SIZES[1])
        suspects = torch.zeros_like(self.rows, dtype=torch.bool)

        def without(dropped: Tensor) -> tuple[CrossFit, Tensor, Tensor]:
            """A fit, its scores of all the pictures, and the suspects among those."""
            kept = ~dropped[defect_rows]
            taught = Patches(defects[kept], self.groups[defect_rows[kept]])
            fit = CrossFit([originals, copies], self.groups, ~dropped, taught, bank_size)
            scores = fit.scores(originals, self.picture_term)
            return fit, scores, data.suspects(scores, PretrainedScorer.least_gap)

        fit, scores, found = without(suspects)
        if found.sum() >= max(2, MANY_SUSPECTS * count):
            # Defects of one kind hide each other. With all high scorers set aside, they cannot.
            found = found | without(scores > scores.quantile(1 - MOST_SUSPECTS))[2]
        for _ in range(SCREENINGS):
            if not (found & ~suspects).any():
                break
            suspects = suspects | found
            fit, scores, found = without(suspects)
        of_copies = fit.scores(copies, self.picture_term)[~suspects[copies.rows]]

        def blind(x: Tensor, rows: Tensor) -> Tensor:
            return fit.scores(self._features(x.split(1), rows), self.picture_term)[:, None]

        scorer = PretrainedScorer(self.frontend, self.backbone, fit.memory, self.picture_term)
        floor, trained = variation_floor(of_copies, data.tolerance), ~suspects
        suspects = beyond_floor(suspects, scores, floor)
        return Fitted(scorer, scores[:, None], scores[:, None], suspects, trained, (floor,), blind)

    def _draw(self, count: int) -> Tensor:
        """Random rows, each as often as any other."""
        order = torch.randperm(len(self.rows), device=self.rows.device)
        return order[torch.arange(count) % len(order)]

    def _describe(self, rows: Tensor, change: Callable[[Tensor], Tensor], task: str) -> Described:
        parts = track(rows.split(max(1, _CELLS_AT_ONCE // self.cells)), task, len(rows), len)
        return self._features((change(self.data.images[part].float()) for part in parts), rows)

    def _features(self, batches: Iterable[Tensor], rows: Tensor) -> Described:
        backbone, done = self.backbone, 0
        patches = rows.new_empty((len(rows), self.cells, backbone.width), dtype=torch.float16)
        picture = patches.new_empty(len(rows), backbone.picture_width)
        lighting = patches.new_empty(len(rows), exposure.WIDTH, dtype=torch.float32)
        for x in batches:
            part, done = slice(done, done + len(x)), done + len(x)
            patches[part], picture[part], lighting[part] = backbone(self.frontend(x))
        return Described(patches, picture, lighting, rows)

    def _symmetries(self, originals: Described) -> list[views.Symmetry]:
        """The flips and turns that leave a good picture as near to the others as it was."""
        others = self.rows[evenly(len(self.rows), _SYMMETRY_BANK)]
        probes = others[evenly(len(others), _SYMMETRY_PROBES)]
        patches = originals.patches[others].flatten(0, 1).float()
        whitening, owners = Whitening.of(patches), self.groups[others].repeat_interleave(self.cells)
        bank = whitening(patches)

        def distance(found: Tensor) -> Tensor:
            """The mean over the probes, of their farthest twentieth of patches."""
            each = [
                distances(whitening(own.float()), bank, owners == self.groups[row])
                for own, row in zip(found, probes, strict=True)
            ]
            return torch.stack(each).topk(max(1, self.cells // 20)).values.mean()

        limit = _SYMMETRY_SLACK * distance(originals.patches[probes])
        found = {
            name: symmetry
            for name, symmetry in views.candidates(self.frontend.size).items()
            if self.data.starts is None  # a scene has an up and a down
            and distance(self._describe(probes, symmetry, "turning").patches) <= limit
        }
        if found:
            log.info(
                "good pictures look as good after %s, so those count as good too", ", ".join(found)
            )
        return list(found.values())

    def _defects(self, symmetries: list[views.Symmetry]) -> tuple[Tensor, Tensor]:
        """Patches of synthetic defects and of any real ones, and a good row for each."""
        vectors, sources, backbone = [], [], self.backbone
        for turn, row in enumerate(
            track(self._draw(SPOILED_VIEWS).split(1), "spoiling", SPOILED_VIEWS)
        ):
            good = views.shuffled(self.data.images[row].float(), symmetries)
            good = resize(self.frontend(good), backbone.size)  # where defects have their sizes
            bad = views.spoiled(good, turn)
            if (keep := self.frontend.keep) is not None:
                bad = good.lerp(bad, resize(keep, backbone.size))
            found = backbone(bad).patches[views.defective_cells(good, bad, backbone.grid)]
            vectors.append(found.half())
            sources.append(row.expand(len(found)))
        if (real := self.data.split_outliers()[0]) is not None:
            for picture in real[evenly(len(real), SPOILED_VIEWS)].float().split(1):
                cells = F.adaptive_avg_pool2d(picture[:, -1], backbone.grid).flatten(1) > MASKED
                found = backbone(self.frontend(picture[:, :-1])).patches[cells]
                vectors.append(found.half().repeat(REAL_WEIGHT, 1))
                sources.append(self._draw(REAL_WEIGHT * len(found)))
        return torch.cat(vectors), torch.cat(sources)
