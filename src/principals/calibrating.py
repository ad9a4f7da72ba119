"""Reads good pictures that a scorer has not seen, and turns them into a threshold."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from principals import screening
from principals.alarms import Alarms
from principals.data.pixels import fingerprints
from principals.data.reader import Batch, Item
from principals.data.sources import Failure
from principals.data.splits import MARGIN_SECONDS
from principals.errors import PrincipalsError
from principals.nn.scorer import BoundedScorer, Scorer
from principals.support.runtime import device_of
from principals.thresholding import Calibration, Evidence, conformal
from principals.verdicts import Verdict

VIDEO_FAR = 4 * screening.FAR  # ordinary footage has long tails, and its frames are all alike
_CHANGED_SHARE, _CHANGED_COUNT = 0.25, 4  # more far-out pictures than both are no stray defects


@dataclass
class Examined:
    """Good pictures, and what a scorer made of them."""

    items: list[Item]
    scores: Tensor  # (N, parts)
    values: Tensor  # (N, parts): `Scorer.evidence`, or NaN where a part had seen the picture
    thumbnails: Tensor
    failures: list[Failure] = field(default_factory=list)
    familiar: int = 0  # pictures that were passed over because the model knows them

    @property
    def is_video(self) -> bool:
        """Whether the pictures are frames."""
        return all(item.fps for item in self.items)

    def marks(self) -> Tensor:
        """The hash of each picture's stored pixels."""
        return torch.tensor([item.mark for item in self.items], dtype=torch.long)

    def verdicts(self, scorer: Scorer, threshold: float) -> list[Verdict]:
        """Without bounds."""
        scores = scorer.combined(self.scores.to(device_of(scorer))).tolist() if self.items else []
        pairs = zip(self.items, scores, strict=True)
        return [Verdict.of(item, score=score, threshold=threshold) for item, score in pairs]


@torch.no_grad()
def examine(
    scorer: Scorer, eps: float, found: Iterable[Batch | Failure], known: set[int]
) -> Examined:
    """Score pictures, but not those whose marks are `known`, nor frames soon after one."""
    items, failures, familiar = list[Item](), list[Failure](), 0
    columns: list[tuple[Tensor, Tensor, Tensor]] = []
    last_known: Item | None = None
    for batch in found:
        if isinstance(batch, Failure):
            failures.append(batch)
            continue
        newest, fresh = batch.pixels[:, -scorer.frontend.channels :], []
        # A model that began in format 2 knows its pictures by their hash at working size.
        for row, (item, old_mark) in enumerate(zip(batch.items, fingerprints(newest), strict=True)):
            last_known = item if {item.mark, old_mark} & known else last_known
            if last_known is not item and not _follows(item, last_known):
                fresh.append(row)
        familiar += len(batch.items) - len(fresh)
        if fresh:
            x, own = batch.pixels[fresh], scorer.warmup() if batch.warmup else scorer
            scores = own.part_scores(x)
            values = own.evidence(x, scores, eps, batch.items[0].size)
            if not values.isfinite().all():
                raise PrincipalsError("the model gives scores that are not finite; fit it again")
            columns.append((scores.cpu(), values.cpu(), screening.thumbnails(newest[fresh])))
            items += [batch.items[row] for row in fresh]
    scores, values, thumbnails = [*map(torch.cat, zip(*columns, strict=True))] or [
        torch.zeros(0)
    ] * 3
    return Examined(items, scores, values, thumbnails, failures, familiar)


def _follows(item: Item, earlier: Item | None) -> bool:
    if earlier is None or item.time is None or earlier.time is None:
        return False
    return item.source is earlier.source and item.time - earlier.time < MARGIN_SECONDS


def check_same_line(evidence: Evidence, old: Calibration, new: Examined, least_gap: float) -> None:
    """Refuse new pictures that should not just be added to the earlier evidence."""
    earlier = evidence.scores[0]
    if not len(earlier) and len(new.items) < old.images:
        raise PrincipalsError(
            f"this model's file does not hold the {old.images} scores behind its threshold, so "
            "give at least as many pictures, or pass --line-changed"
        )
    level = max(screening.far_out(earlier, least_gap)[1], *earlier.tolist(), -math.inf)
    far = int((new.values[:, 0] > level).sum())
    if far >= _CHANGED_COUNT and far > _CHANGED_SHARE * len(new.items):
        raise PrincipalsError(
            f"{far} of these {len(new.items)} pictures score far above the earlier good ones. "
            "If they are good and the line has changed, pass --line-changed"
        )


def admit(
    evidence: Evidence,
    new: Examined,
    least_gap: float,
    keep_suspects: bool,
    known_thumbnails: Tensor | None = None,
) -> tuple[Evidence, Tensor]:
    """The evidence with new pictures in it, and which of those are suspects.

    A burst counts once, and not at all if it has a shot among `known_thumbnails`.
    """
    first, earlier, rows = new.values[:, 0], evidence.scores[0], torch.arange(len(new.items))
    if new.is_video:
        counts = rows >= 0
        suspects = first > screening.far_out(torch.cat([first, earlier]), least_gap, VIDEO_FAR)[1]
    else:
        known = new.thumbnails[:0] if known_thumbnails is None else known_thumbnails
        groups = screening.compare(torch.cat([known, new.thumbnails])).groups[len(known) :] - len(
            known
        )
        counts = groups == rows
        likeness = screening.Likeness(new.thumbnails, torch.where(groups < 0, rows, groups))
        suspects = screening.suspects(first, likeness, least_gap, earlier)
    suspects &= not keep_suspects
    return evidence.plus(new.values[counts], suspects[counts], new.marks()), suspects


def calibration(scorer: Scorer, evidence: Evidence, rate: float, latest: Examined) -> Calibration:
    """Give the scorer its thresholds. Alarms in video are counted on the `latest` footage."""
    thresholds, found = conformal(evidence, rate)
    under_attack = isinstance(scorer, BoundedScorer) and not scorer.parts()
    found = replace(found, threshold=scorer.adopt(thresholds), under_attack=under_attack)
    if not latest.items or not latest.is_video:
        return found
    hours, alarms = _alarms(latest.verdicts(scorer, found.threshold))
    return replace(found, rate=None, rate_95=None, hours=hours, alarms_per_hour=alarms / hours)


def _alarms(verdicts: Sequence[Verdict]) -> tuple[float, int]:
    """Hours of footage, and the alarms in them."""
    alarms = Alarms()
    for verdict in verdicts:
        verdict.record(alarms)
    return sum(1 / (verdict.fps or 1) for verdict in verdicts) / 3600, len(alarms.intervals)
