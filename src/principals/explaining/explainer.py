"""Adds a reason, regions and pictures to the verdicts on a batch."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from principals.data.reader import Batch, Item
from principals.explaining import overlays
from principals.explaining.conditions import Conditions
from principals.explaining.regions import locate, regions
from principals.nn.frontend import resize
from principals.nn.scorer import Scorer
from principals.verdicts import Scores, Verdict

LOCAL, EVENT, FOREIGN = "a local defect", "an unusual object or movement", "unlike anything seen"
_FINER = 3  # regions follow the heat between its cells, on a grid this many times as fine
_COARSE_CELLS = 1000  # a heat map with more is fine enough as it is


@dataclass(frozen=True)
class Explainer:
    """What one model needs to explain its flags, and what the user asked for."""

    scorer: Scorer
    conditions: Conditions
    has_places: bool  # whether the method looks for local defects
    with_heat: bool
    with_overlay: bool

    def explained(
        self, verdicts: list[Verdict], batch: Batch, heat: Tensor | None
    ) -> list[Verdict]:
        """`heat` is the scorer's own, for the whole batch."""
        flagged = [row for row, verdict in enumerate(verdicts) if verdict.anomalous]
        frontend, faults = self.scorer.frontend, {}
        if flagged:
            moving = frontend.frames > 1 and not batch.warmup
            found = self.conditions.faults(batch.pixels[flagged], frontend.channels, moving)
            faults = dict(zip(flagged, found, strict=True))
        everything = self.with_heat or self.with_overlay
        rows, verdicts = list(range(len(verdicts))) if everything else flagged, verdicts.copy()
        maps = (
            [None] * len(rows) if heat is None or not rows else _finer(heat[rows], batch.items[0])
        )
        for row, own in zip(rows, maps, strict=True):
            verdicts[row] = self._one(verdicts[row], batch.items[row], own, faults.get(row))
        if self.with_heat and heat is not None:
            full = resize(heat, batch.items[0].size)[:, 0].cpu().numpy()
            verdicts = [replace(v, heat=own) for v, own in zip(verdicts, full, strict=True)]
        return verdicts

    def _one(self, verdict: Verdict, item: Item, heat: Scores | None, fault: str | None) -> Verdict:
        scale, marked = self.scorer.heat_range(verdict.threshold), None
        if verdict.anomalous:
            is_local = self.has_places and not fault
            places = locate(heat, sum(scale) / 2) if is_local and heat is not None else None
            if places is None or places.everywhere:
                verdict = replace(verdict, reason=fault or FOREIGN)
            else:
                found = regions(places, item.size, verdict.score, verdict.threshold)
                kept = {
                    number: region
                    for number, region in zip(places.numbers, found, strict=True)
                    if region.area >= verdict.min_area
                }
                local = LOCAL if item.frame is None else EVENT
                reason = local if kept else f"only specks of under {verdict.min_area} pixels"
                verdict = replace(
                    verdict, reason=reason, regions=(*kept.values(),), waived=not kept
                )
                if kept and (self.with_heat or self.with_overlay):
                    marked = np.isin(places.labels, list(kept))
        if self.with_heat and marked is not None:
            cells = torch.from_numpy(marked).float()[None, None]
            verdict = replace(verdict, mask=resize(cells, item.size)[0, 0].numpy() > 0.5)
        if self.with_overlay and item.picture and heat is not None:
            drawn = overlays.draw(item.picture, heat, scale, marked, verdict.anomalous)
            verdict = replace(verdict, overlay=drawn)
        return verdict


def _finer(heat: Tensor, item: Item) -> list[Scores]:
    times = _FINER if math.prod(heat.shape[2:]) <= _COARSE_CELLS else 1
    size = [min(times * own, most) for own, most in zip(heat.shape[2:], item.size, strict=True)]
    # A broken model's pictures get no verdict, but they do pass through here.
    return list(F.interpolate(heat, size, mode="bilinear")[:, 0].nan_to_num().cpu().numpy())
