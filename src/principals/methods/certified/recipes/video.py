"""Video: does anything move too fast, look too wide, or stand where nothing did?"""

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.certified.features import MotionFeatures
from principals.methods.certified.guard import Guard
from principals.methods.certified.heat import Heat
from principals.methods.certified.pooling import Pooling
from principals.methods.certified.recipes.base import LARGE_EPS, Loss, PatchRecipe
from principals.methods.certified.scorer import CertifiedScorer
from principals.methods.synthesis.drawing import (
    field,
    log_uniform,
    normal,
    rows_of,
    some_of,
    stroke,
    uniform,
    warp,
)
from principals.nn import Frontend
from principals.nn.interval import BoundedConv, BoundedNet

LAGS = (6, 3, 0)  # training frames, about a tenth of a second each, back to each frame of a window
SPEED_UP = (1.6, 2.8)
WIDE_SHARE = 0.3  # of the windows have wide movers in place of fast ones
BATCH_PIXELS = 8 * 120 * 180
NOISE = 0.03  # of a camera and its codec, against the background
VISIBLE = 0.06  # the least change that counts as motion


class Video(PatchRecipe):
    """Two strided convolutions and two more; logits are smoothed over an object's extent."""

    side, max_side = 147, 512  # 120x180 for a 2:3 picture
    default_steps, learning_rate = 1500, 1e-2
    hurried = True
    lags = LAGS
    smoothing = 3  # a moving object spans many patches
    stride, coverage = 4, 0.25
    normal_weight, hard_weight = 3.0, 0.5

    @classmethod
    def untrained(cls, frontend: Frontend, width: int) -> CertifiedScorer:
        layers = [
            BoundedConv((2 * len(LAGS) - 1) * frontend.channels, width, 4, 2, 1, signed=True),
            BoundedConv(width, 2 * width, 4, 2, 1),
            BoundedConv(2 * width, 2 * width, 3, 1, 1),
            BoundedConv(2 * width, 2 * width, 3, 1, 1),
            BoundedConv(2 * width, 1, 1),
        ]
        return CertifiedScorer(
            frontend,
            MotionFeatures(torch.zeros(1, frontend.channels, *frontend.size)),
            BoundedNet(layers),
            Pooling(cls.smoothing),
            Guard(frontend, grain=True),
            Heat(),
        )

    def optimiser(self) -> tuple[float, bool]:
        """At a large budget, Muon leaves this narrow network next to no units."""
        return (self.learning_rate, True) if self.data.eps <= LARGE_EPS else (6e-3, False)

    def ramp(self) -> float:
        return 0.55

    def _windows(self, rows: Tensor, history: Tensor, speed: Tensor | float = 1.0) -> Tensor:
        """Windows as if played at `speed`, in a clip that began `history` frames earlier."""
        return self.data.windows(rows, rows.new_tensor(LAGS).minimum(history) * speed)

    def typical_rows(self) -> Tensor:
        rows = super().typical_rows()
        assert self.data.starts is not None
        whole = rows[rows - self.data.starts >= LAGS[0]]
        return whole if len(whole) else rows

    def inputs(self, rows: Tensor) -> Tensor:
        return self.scorer.frontend.blank(self.data.windows(rows, rows.new_tensor(LAGS)))

    def prepare(self) -> Loss:
        frames, eps = some_of(self.data.images, 255).float(), self.data.eps
        background = frames.cpu().median(0, keepdim=True).values.to(frames.device)
        background = self.scorer.frontend.blank(background)
        self.scorer.features = MotionFeatures(background, (eps + NOISE, 2 * eps))
        return self.patch_loss(BATCH_PIXELS)

    def synthesize(self, count: int, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        data, rows = self.data, rows_of(self.data.images, count)
        assert data.starts is not None
        background = self.scorer.features.reference.repeat(1, len(LAGS), 1, 1)
        history = torch.randint_like(rows[:, None], 1, 12 * LAGS[0])  # some are a clip's start
        good = self._windows(rows, history)
        fast = self._windows(rows, history, uniform(good, *SPEED_UP).view(-1, 1))
        # Crowds and paler clothes are normal: add another moment's foreground, and vary contrast.
        other = self._windows(rows_of(data.images, count), history)
        passer_by = self._foreground(other - background) & (uniform(good) < 0.7)
        contrast = log_uniform(good, 0.6, 1.2)
        good, fast = (
            background.lerp(torch.where(passer_by, other, x), contrast).clamp(0, 1)
            for x in (good, fast)
        )
        wide = background + _widened(good - background)
        odd = torch.where(uniform(good) < WIDE_SHARE, wide.clamp(0, 1), fast)
        has_history = (rows - data.starts[rows] >= 2 * LAGS[0]).view(-1, 1, 1, 1)
        region = (8 * (field(good, 4) + uniform(good, -1, 1))).clamp(0, 1) * has_history
        x = good.lerp(odd, region)
        moved = ((x - good).abs().amax(1, keepdim=True) > VISIBLE).float()
        visible = (F.avg_pool2d(moved, 5, 1, 2) > 0.4) & (region > 0.9)
        x, placed = self._leave_object(x)
        change = F.avg_pool2d((x - good).abs().amax(1, keepdim=True), 3, 1, 1)
        return x, visible | placed, change > VISIBLE / 2

    def _foreground(self, difference: Tensor) -> Tensor:
        """Each frame's pixels that differ from the background, unless so many do that it is
        another scene."""
        channels = self.scorer.frontend.channels
        differs = difference.abs().unflatten(1, (-1, channels)).amax(2) > 0.08
        same_scene = differs.float().mean((1, 2, 3), keepdim=True) < 0.2
        return (differs & same_scene).repeat_interleave(channels, 1)

    def _leave_object(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Put a still blob in some windows, and say where it shows."""
        channels, radius = self.scorer.frontend.channels, log_uniform(x, 0.05, 0.25)
        shape = stroke(x, radius * uniform(x, 1, 1.6), radius, 0.9) + 0.3 * field(x, 16)
        inside = (shape > 0) & (uniform(x) < 0.15)
        look = (
            uniform(x, -0.2, 1.2) + 0.1 * normal(x, channels) + uniform(x, 0, 0.15) * field(x, 24)
        )
        left = torch.where(inside, look.clamp(0, 1).repeat(1, len(LAGS), 1, 1), x)
        return left, (left - x)[:, -channels:].abs().amax(1, keepdim=True) > 2 * VISIBLE


def _widened(foreground: Tensor) -> Tensor:
    """Whatever moves is about twice as wide, and so also crosses the picture that much faster."""
    scale = uniform(foreground, 0.4, 0.65), uniform(foreground, 0.8, 1.3)
    return warp(foreground, torch.zeros_like(scale[0]), scale)
