"""The certified scorer: the larger of a small network's opinion and the guard's."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.methods.certified.guard import Guard
from principals.nn import Frontend
from principals.nn.frontend import resize
from principals.nn.interval import BoundedNet, Interval
from principals.nn.scorer import BoundedScorer
from principals.runtime import full_precision

TOP_PATCHES = 3
VIDEO_SMOOTHING = 3  # passes of a 3x3 mean, as a moving object spans many patches
COMPONENTS = 16  # of the principal subspace that explains whole-image scores
HEAT_SPAN = 4.0  # logits from the threshold to either end of the colour scale


class Features(nn.Module):
    """What the network sees: how the input differs from the usual picture, and from frame to frame.

    In video, differences within `dead_zone` are dropped, so that an attacker gains nothing from
    the still background. Every step is increasing in each pixel, or decreasing.
    """

    usual: Tensor
    gain: Tensor
    dead_zone: Tensor  # against the usual picture, and between frames

    def __init__(self, channels: int, size: tuple[int, int], frames: int) -> None:
        super().__init__()
        self.channels, self.frames = channels, frames
        self.register_buffer("usual", torch.zeros(1, channels, *size))
        self.register_buffer("gain", torch.ones(1, 1, *size))
        self.register_buffer("dead_zone", torch.zeros(2))

    def forward(self, x: Tensor, opposite: Tensor) -> Tensor:
        """For a point, pass it twice. For one end of an interval, pass that end and the other."""
        if self.frames == 1:
            return (x - self.usual) * self.gain.abs()
        unusual = (x.unflatten(1, (self.frames, -1)) - self.usual).flatten(1, 2)
        change = x[:, self.channels :] - opposite[:, : -self.channels]
        zones = zip((unusual, change), self.dead_zone.abs().unbind(), strict=True)
        return torch.cat([part - part.clamp(-zone, zone) for part, zone in zones], 1)


class Certified(BoundedScorer):
    """The network gives each patch a logit, or the whole image one; the top few are averaged."""

    offset: Tensor
    usual_energy: Tensor  # zero unless the pictures are of aligned parts
    basis: Tensor | None

    def __init__(self, frontend: Frontend, net: BoundedNet, whole: bool) -> None:
        super().__init__()
        shape = (frontend.channels, frontend.size, frontend.frames)
        self.frontend, self.net = frontend, net
        self.features, self.guard = Features(*shape), Guard(*shape, grain=not whole)
        self.smoothing = VIDEO_SMOOTHING if frontend.frames > 1 else 0
        self.is_opening = False
        # Added last, where it needs no rounding margin: scores that provably tie then still do.
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("usual_energy", torch.zeros(()))
        pixels = frontend.channels * math.prod(frontend.size)
        self.register_buffer("basis", torch.zeros(pixels, COMPONENTS) if whole else None)

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x.device):
            x = self.frontend(x)
            return torch.maximum(self.pool(self.logits(x)), self.guard(x, self.is_opening))

    def bounds(
        self, x: Tensor, eps: float | Tensor, stored: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        with full_precision(x.device):
            margin = self.frontend.rounding(*(stored or (x.shape[2], x.shape[3])))
            box = self.box(self.frontend(x), eps, margin)
            net, guard = self.net_bounds(box), self.guard.bounds(box, self.is_opening)
            return torch.maximum(net.low, guard.low), torch.maximum(net.high, guard.high)

    def box(self, x: Tensor, eps: float | Tensor, margin: float = 0.0) -> Interval:
        """Every working-size picture that an attack on the stored one can lead to."""
        eps = eps.view(-1, 1, 1, 1) if isinstance(eps, Tensor) else eps
        low = (x - (eps + margin)).clamp_(min=0)
        high = (x + (eps + margin)).clamp_(max=1 + margin)
        return Interval(self.frontend.blank(low), self.frontend.blank(high))

    def logits(self, x: Tensor) -> Tensor:
        """(B, 1, h, w), for `x` at working size."""
        return self._smooth(self.net(self.features(x, x)))

    def logit_bounds(self, box: Interval) -> Interval:
        """Where `logits` can lie."""
        features = Interval(self.features(*box), self.features(box.high, box.low))
        logits = self.net.bounds(features).widened(9 * self.smoothing + TOP_PATCHES + 4)
        return Interval(*map(self._smooth, logits))

    def net_bounds(self, box: Interval) -> Interval:
        """Where the network's score can lie."""
        return Interval(*map(self.pool, self.logit_bounds(box)))

    def pool(self, logits: Tensor) -> Tensor:
        """One score from a map of logits. It is increasing in each, so bounds pass through."""
        flat = logits.flatten(1)
        return flat.topk(min(TOP_PATCHES, flat.shape[1])).values.mean(1) + self.offset

    def _smooth(self, logits: Tensor) -> Tensor:
        logits = logits.clone(memory_format=torch.contiguous_format)  # this layout pools faster
        for _ in range(self.smoothing):
            logits = F.avg_pool2d(logits, 3, 1, 1, count_include_pad=False)
        return logits

    def heat(self, x: Tensor) -> Tensor:
        """In the score's own units. A picture that the guard flags is hot all over."""
        with full_precision(x.device):
            x = self.frontend(x)
            logits, guard = self.logits(x), self.guard(x, self.is_opening).view(-1, 1, 1, 1)
            heat = logits + self.offset
            heat = torch.where(
                guard > self.pool(logits).view(-1, 1, 1, 1), heat.maximum(guard), heat
            )
            if self.frontend.frames > 1:
                return heat
            energy = self.energy(x)
            if self.basis is not None:  # one logit has no place: put it where the energy is
                return heat - 2 * HEAT_SPAN * (1 - energy / (energy.amax((2, 3), True) + 1e-6))
            # Logits are coarse, so dim them where an aligned part looks just as it usually does.
            dimming = self.usual_energy / (self.usual_energy + energy + 1e-12)
            return resize(heat, (energy.shape[2], energy.shape[3])) - HEAT_SPAN * dimming

    def energy(self, x: Tensor) -> Tensor:
        """A smooth map of what the usual picture, and any principal subspace, cannot explain."""
        residual = self.features(x, x)
        if self.basis is not None:
            residual = residual - (residual.flatten(1) @ self.basis @ self.basis.T).unflatten(
                1, x.shape[1:]
            )
        cells = F.avg_pool2d(
            residual.square().mean(1, keepdim=True), 4 if self.basis is None else 1
        )
        return F.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)

    def heat_range(self, threshold: float) -> tuple[float, float]:
        return threshold - HEAT_SPAN, threshold + HEAT_SPAN

    def opening(self) -> "Certified":
        twin = copy.copy(self)  # shares every weight
        twin.is_opening = True
        return twin
