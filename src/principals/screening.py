"""Looks over a folder of good pictures for bursts of one part, and for defects that slipped in."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SIDE = 16  # of a thumbnail
_BLOCK = 8192  # pictures are compared within runs of this many, which bounds the time
_LONGEST_BURST, _FEWEST_PARTS = 32, 6
# Shots of one burst differ by less than this share of what nearby parts do, and of their contrast.
_BURST_SHARE, _BURST_CONTRAST = 0.25, 0.04

FEWEST_TO_SCREEN = 8
FAR = 4.0  # times the distance from the median score to the 80th percentile: 3.4 Gaussian sigmas
MOST_SUSPECTS = 0.2
NEIGHBOURS = 5  # a variant has more than half of these among its own kind


class Likeness(NamedTuple):
    """Which pictures resemble which."""

    thumbnails: Tensor  # (N, values)
    groups: Tensor  # (N,): the first row of each picture's burst


def thumbnails(x: Tensor) -> Tensor:
    """(N, values), on the CPU."""
    size = min(_SIDE, x.shape[2]), min(_SIDE, x.shape[3])
    return torch.cat([F.adaptive_avg_pool2d(p.float(), size).flatten(1) for p in x.split(16)]).cpu()


def compare(pictures: Tensor) -> Likeness:
    """Find the bursts among some `thumbnails`."""
    starts = range(0, len(pictures), _BLOCK)
    return Likeness(
        pictures, torch.cat([at + _bursts(pictures[at : at + _BLOCK]) for at in starts])
    )


def _bursts(pictures: Tensor) -> Tensor:
    """Each picture joins the first one that it is nearly identical to."""
    groups, count = torch.arange(len(pictures)), len(pictures)
    reach = min(_LONGEST_BURST, count // _FEWEST_PARTS) + 1  # itself included
    centred = pictures - pictures.mean(0)
    found = [torch.cdist(part, centred).topk(reach, largest=False) for part in centred.split(512)]
    gaps, nearest = (torch.cat(column) for column in zip(*found, strict=True))
    contrast = (pictures - pictures.mean(1, keepdim=True)).norm(dim=1).median()
    limit = torch.minimum(_BURST_SHARE * gaps[:, -1].median(), _BURST_CONTRAST * contrast)
    firsts = torch.where(gaps < limit, nearest, groups[:, None]).amin(1).minimum(groups)
    for row, first in enumerate(firsts.tolist()):
        groups[row] = groups[first]
    return groups


def far_out(scores: Tensor, least_gap: float, far: float = FAR) -> tuple[float, float]:
    """The median of some good pictures' scores, and the level past which one is out of place.

    Both come from the bulk, with those past the level set aside, so defects cannot move them much.
    """
    bulk = scores.double()
    if len(bulk) < FEWEST_TO_SCREEN:
        return math.inf, math.inf
    while True:
        middle, upper = bulk.quantile(bulk.new_tensor([0.5, 0.8])).tolist()
        doubt = 1 + 12 / len(bulk)  # a spread from few scores may well be too small
        level = middle + max(far * doubt * (upper - middle), least_gap)
        rest = bulk[bulk <= level]
        if len(rest) == len(bulk) or len(rest) < (1 - MOST_SUSPECTS) * len(scores):
            return middle, level
        bulk = rest


def suspects(
    scores: Tensor, likeness: Likeness, least_gap: float, earlier: Tensor | None = None
) -> Tensor:
    """Which pictures score far above the rest, and above the pictures that they most resemble.

    A rare variant scores high too, but so do its neighbours. A defect's neighbours are good parts.
    `earlier` scores of good pictures also show what is usual.
    """
    pictures, groups = likeness
    leaders = groups.unique()
    usual = scores[leaders] if earlier is None else torch.cat([scores[leaders], earlier])
    middle, level = far_out(usual, least_gap)
    far, raised = scores > level, scores > (middle + level) / 2
    if not far.any():
        return far
    rows = raised.nonzero()[:, 0]
    nearest = torch.zeros(0, min(NEIGHBOURS, len(leaders) - 1), dtype=torch.long)
    for part in rows.split(256):
        gaps = torch.cdist(pictures[part], pictures[leaders])
        gaps = gaps.masked_fill(groups[part, None] == leaders, torch.inf)
        nearest = torch.cat([nearest, gaps.topk(nearest.shape[1], largest=False).indices])
    alone = torch.zeros_like(far)
    while True:  # a picture that is alone cannot vouch for another
        before = alone.clone()
        alone[rows] = (raised & ~alone)[leaders][nearest].sum(1) <= NEIGHBOURS // 2
        if torch.equal(alone, before):
            return far & alone
