"""What a method learns from."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from principals import screening
from principals.data.splits import evenly
from principals.data.windows import stack_windows
from principals.nn.frontend import resize

_FRAMES_IN_A_GROUP = 20  # about two seconds


@dataclass(frozen=True)
class TrainingData:
    """Good pictures at working size, on the training device."""

    images: Tensor  # (N, C, H, W) in [0, 1], of any float type
    eps: float
    starts: Tensor | None = None  # video: for each frame, where its run of frames begins
    keep: Tensor | None = None  # (1, 1, H, W), zero where pixels are ignored
    outliers: Tensor | None = None
    outlier_masks: Tensor | None = None  # (outliers, 1, H, W); empty where a defect has no place
    tolerance: float = 0.0  # how much a good picture may move and its light drift; 1 is usual
    held_out: Tensor | None = None  # (N,): what a method leaves out if it needs unseen pictures
    likeness: screening.Likeness | None = None  # which pictures are alike
    known_suspects: Tensor | None = None  # (N,): given, it settles which pictures are suspects

    @cached_property
    def layout(self) -> float:
        """The share of the pictures' variance that their mean explains."""
        x = self.images[evenly(len(self.images), 256)].float()
        x = x if self.keep is None else x * self.keep
        return float(1 - x.var(0).mean() / (x.var((0, 2, 3)).mean() + 1e-9))

    def windows(self, rows: Tensor, lags: Tensor) -> Tensor:
        """The windows that end on some rows, with `lags` counted in training frames."""
        times = torch.arange(len(self.images), device=rows.device, dtype=torch.float64)
        return stack_windows(self.images, times, rows, lags, self.starts).float()

    def none(self) -> Tensor:
        """A mask of no pictures."""
        return torch.zeros(len(self.images), dtype=torch.bool, device=self.images.device)

    def group_numbers(self) -> Tensor:
        """(N,): pictures with one number are too alike to vouch for each other."""
        rows = torch.arange(len(self.images), device=self.images.device)
        if self.starts is not None:
            return rows // min(_FRAMES_IN_A_GROUP, max(1, len(rows) // 4))
        return rows if self.likeness is None else self.likeness.groups.to(rows.device)

    def suspects(self, scores: Tensor, least_gap: float) -> Tensor:
        """Which pictures look defective, going by their scores."""
        if self.known_suspects is not None:
            return self.known_suspects
        if self.likeness is None:
            return self.none()
        return screening.suspects(scores.cpu(), self.likeness, least_gap).to(scores.device)

    def only(self, mask: Tensor) -> TrainingData:
        """Some of the pictures, all for training."""
        images = self.images if mask.all() else self.images[mask]
        return replace(self, images=images, held_out=None, likeness=None, known_suspects=None)

    def resized(self, size: tuple[int, int]) -> TrainingData:
        """The same at another working size."""
        if self.images.shape[2:] == size:
            return self

        def each(x: Tensor) -> Tensor:
            return torch.cat([resize(part.float(), size).to(x.dtype) for part in x.split(16)])

        keep = None if self.keep is None else (resize(1 - self.keep, size) == 0).float()
        outliers, masks = (x if x is None else each(x) for x in (self.outliers, self.outlier_masks))
        return replace(
            self, images=each(self.images), keep=keep, outliers=outliers, outlier_masks=masks
        )

    def split_outliers(self) -> tuple[Tensor | None, Tensor | None]:
        """Those with a place, with their masks as one more channel; and the others."""
        if self.outliers is None or self.outlier_masks is None:
            return None, self.outliers
        placed = self.outlier_masks.flatten(1).any(1)
        both = torch.cat([self.outliers, self.outlier_masks.to(self.outliers)], 1)
        return both[placed] if placed.any() else None, None if placed.all() else both[~placed, :-1]
