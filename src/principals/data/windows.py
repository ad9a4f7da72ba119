"""Video windows: a frame stacked on earlier ones, in the same way for training and for scoring."""

import torch
from torch import Tensor


def stack_windows(
    frames: Tensor, times: Tensor, ends: Tensor, lags: Tensor, starts: Tensor | None = None
) -> Tensor:
    """The windows that end on the rows `ends` of `frames`, as (windows, lags * C, H, W).

    Each lag takes the frame nearest to that long before the end, or the earlier of two. `times`
    ascends, in the units of `lags`. A clip's first frame stands in for any before it: that is row
    0, unless `starts` gives one for each frame.
    """
    halfway = (times[:-1] + times[1:]) / 2
    rows = torch.bucketize(times[ends, None] - lags - 1e-6, halfway)  # (windows, lags)
    if starts is not None:
        rows = rows.maximum(starts[ends, None])
    return frames[rows.to(frames.device)].flatten(1, 2)
