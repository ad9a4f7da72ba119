"""Optimisers that need only an objective's values. They only propose images."""

import bisect
import math

import torch
from torch import Tensor

from principals.attacks.gradient import Best, Objective
from principals.attacks.threats import Box

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # out of 10,000 queries


@torch.no_grad()
def square(objective: Objective, box: Box, queries: int) -> Tensor:
    """Square (Andriushchenko et al., ECCV 2020): push random squares to a corner of the box."""
    count, channels, height, width = box.origin.shape

    def coins(columns: int) -> Tensor:
        return torch.rand(count, channels, 1, columns, device=box.origin.device) < 0.5

    stripes = torch.where(coins(width), box.high, box.low)
    best = Best(box.origin, objective(box.origin))
    walk = Best(stripes, objective(stripes))
    for query in range(queries):
        area = 0.8 / 2 ** bisect.bisect_left(_HALVINGS, query * 10_000 / queries) * height * width
        side = max(1, min(round(math.sqrt(area)), height, width))
        top, left = (int(torch.randint(edge - side + 1, ())) for edge in (height, width))
        patch = (..., slice(top, top + side), slice(left, left + side))
        x, up = walk.x.clone(), coins(1)
        same = (torch.where(up, box.high[patch], box.low[patch]) == x[patch]).flatten(1).all(1)
        x[patch] = torch.where(up ^ same[:, None, None, None], box.high[patch], box.low[patch])
        walk.offer(x, objective(x))
    best.offer(walk.x, walk.value)
    return best.x


@torch.no_grad()
def sweep(objective: Objective, box: Box, start: Tensor, queries: int) -> Tensor:
    """Flip each value in turn to the far end of its range, and keep the flips that help.

    From a corner, with a query for every value, this finds a linear objective's exact optimum.
    With fewer queries, runs of neighbouring values flip together.
    """
    low, high = box.low.flatten(1), box.high.flatten(1)
    corner = torch.where(start > (box.low + box.high) / 2, box.high, box.low)
    best, walk = Best(start, objective(start)), Best(corner, objective(corner))
    run = math.ceil(low.shape[1] / queries)
    for first in range(0, low.shape[1], run):
        x, part = walk.x.flatten(1).clone(), (slice(None), slice(first, first + run))
        x[part] = torch.where(x[part] == low[part], high[part], low[part])
        walk.offer(x.view(start.shape), objective(x.view(start.shape)))
    best.offer(walk.x, walk.value)
    return best.x
