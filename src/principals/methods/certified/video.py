"""Video: does anything move too fast, or stand where nothing did?"""

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.certified.drawing import field, log_uniform, normal, stroke, uniform
from principals.methods.certified.recipe import Loss, PatchRecipe
from principals.methods.spec import Lesson, Spec
from principals.nn.interval import BoundedConv, BoundedNet

LAGS = (6, 3, 0)  # training frames, about a tenth of a second each, back to each frame of a window
SPEED_UP = (1.6, 2.8)
BATCH_PIXELS = 8 * 120 * 180
NOISE = 0.02  # of a camera and its codec, against the background
VISIBLE = 0.06  # the least change that counts as motion


def windows(
    lesson: Lesson, rows: Tensor, speed: Tensor | float = 1.0, history: Tensor | None = None
) -> Tensor:
    """The windows that end on some training frames.

    They are as if played at `speed`, in a clip that began `history` frames earlier.
    """
    assert lesson.starts is not None
    lags = torch.tensor(LAGS, device=rows.device)
    back = ((lags if history is None else lags.minimum(history)) * speed).round().long()
    frames = lesson.images[(rows[:, None] - back).maximum(lesson.starts[rows, None])]
    return frames.flatten(1, 2).float()


class Video(PatchRecipe):
    """Two strided convolutions and two more; logits are smoothed over an object's extent."""

    side, max_side = 147, 512  # 120x180 for a 2:3 picture
    default_steps, learning_rate = 1500, 6e-3
    frames = len(LAGS)
    stride, coverage = 4, 0.25
    normal_weight, hard_weight = 3.0, 0.5

    @classmethod
    def network(cls, spec: Spec) -> BoundedNet:
        wide = spec.width
        return BoundedNet(
            [
                BoundedConv((2 * cls.frames - 1) * spec.channels, wide, 4, 2, 1, signed=True),
                BoundedConv(wide, 2 * wide, 4, 2, 1),
                BoundedConv(2 * wide, 2 * wide, 3, 1, 1),
                BoundedConv(2 * wide, 2 * wide, 3, 1, 1),
                BoundedConv(2 * wide, 1, 1),
            ]
        )

    def typical_rows(self) -> Tensor:
        rows = super().typical_rows()
        assert self.lesson.starts is not None
        whole = rows[rows - self.lesson.starts >= LAGS[0]]
        return whole if len(whole) else rows

    def inputs(self, rows: Tensor) -> Tensor:
        return self.scorer.frontend.blank(windows(self.lesson, rows))

    def prepare(self) -> Loss:
        features, eps = self.scorer.features, self.lesson.eps
        frames = self.lesson.images[self.draw(255)].float().cpu()
        features.usual.copy_(frames.median(0).values)
        features.usual.copy_(self.scorer.frontend.blank(features.usual))
        features.dead_zone.copy_(torch.tensor([eps + NOISE, 2 * eps]))
        return self.patch_loss(BATCH_PIXELS)

    def spoil(self, count: int, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        lesson, rows = self.lesson, self.draw(count)
        assert lesson.starts is not None
        background = self.scorer.features.usual.repeat(1, self.frames, 1, 1)
        history = torch.randint_like(rows[:, None], 1, 12 * LAGS[0])  # some are a clip's start
        good = windows(lesson, rows, 1, history)
        fast = windows(lesson, rows, uniform(good, *SPEED_UP).view(-1, 1), history)
        # Crowds and paler clothes are normal: add another moment's foreground, and vary contrast.
        other = windows(lesson, self.draw(count), 1, history)
        passer_by = self._foreground(other - background) & (uniform(good) < 0.7)
        contrast = log_uniform(good, 0.6, 1.2)
        good, fast = (
            background.lerp(torch.where(passer_by, other, x), contrast).clamp(0, 1)
            for x in (good, fast)
        )
        has_history = (rows - lesson.starts[rows] >= 2 * LAGS[0]).view(-1, 1, 1, 1)
        region = (8 * (field(good, 4) + uniform(good, -1, 1))).clamp(0, 1) * has_history
        x = good.lerp(fast, region)
        moved = ((x - good).abs().amax(1, keepdim=True) > VISIBLE).float()
        visible = (F.avg_pool2d(moved, 5, 1, 2) > 0.4) & (region > 0.9)
        x, placed = self._leave_object(x)
        change = F.avg_pool2d((x - good).abs().amax(1, keepdim=True), 3, 1, 1)
        return x, visible | placed, change > VISIBLE / 2

    def _foreground(self, difference: Tensor) -> Tensor:
        """Each frame's pixels that differ from the background, unless so many do that it is
        another scene."""
        channels = self.scorer.features.channels
        differs = difference.abs().unflatten(1, (-1, channels)).amax(2) > 0.08
        same_scene = differs.float().mean((1, 2, 3), keepdim=True) < 0.2
        return (differs & same_scene).repeat_interleave(channels, 1)

    def _leave_object(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Put a still blob in some windows, and say where it shows."""
        channels, radius = self.scorer.features.channels, log_uniform(x, 0.05, 0.25)
        shape = stroke(x, radius * uniform(x, 1, 1.6), radius, 0.9) + 0.3 * field(x, 16)
        inside = (shape > 0) & (uniform(x) < 0.15)
        look = (
            uniform(x, -0.2, 1.2) + 0.1 * normal(x, channels) + uniform(x, 0, 0.15) * field(x, 24)
        )
        left = torch.where(inside, look.clamp(0, 1).repeat(1, self.frames, 1, 1), x)
        return left, (left - x)[:, -channels:].abs().amax(1, keepdim=True) > 2 * VISIBLE
