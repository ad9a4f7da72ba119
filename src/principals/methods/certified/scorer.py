"""The certified scorer: the larger of a small network's opinion and the guard's."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.certified.features import Features
from principals.methods.certified.guard import Guard
from principals.methods.certified.heat import HEAT_SPAN, Heat
from principals.methods.certified.pooling import Pooling
from principals.nn import Frontend
from principals.nn.interval import BoundedNet, Interval
from principals.nn.scorer import BoundedScorer
from principals.support.runtime import full_precision

# The next such picture will differ. So a logit is brought this far below the threshold, and is then
# lowered this many times as much, as are its neighbours.
PARDON_MARGIN, _PARDON_TIMES = 0.25, 1.5
_PARDON_SLACK = 1e-4  # more than any rounding of a resize


def lowering(excess: Tensor) -> Tensor:
    """How far to lower each place of a (1, h, w) map, so as to pardon its `excess` there."""
    return _PARDON_TIMES * F.max_pool2d(excess.relu(), 3, 1, 1)


class CertifiedScorer(BoundedScorer):
    """Features go through a network that gives each patch, or the whole image, a logit."""

    least_gap = 1.0

    def __init__(
        self,
        frontend: Frontend,
        features: Features,
        net: BoundedNet,
        pooling: Pooling,
        guard: Guard,
        heat: Heat,
    ) -> None:
        super().__init__()
        self.frontend, self.features, self.net = frontend, features, net
        self.pooling, self.guard, self.heat = pooling, guard, heat
        self.in_warmup = False

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x.device):
            x = self.frontend(x)
            logits = self.pooling.smooth(self.net(self.features(x, x)))
            return torch.maximum(self.pooling(logits), self.guard(x, self.in_warmup))

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Heat is in the score's own units. A picture that the guard flags is hot all over."""
        with full_precision(x.device):
            x = self.frontend(x)
            features = self.features(x, x)
            logits = self.pooling.smooth(self.net(features))
            net, guard = self.pooling(logits), self.guard(x, self.in_warmup)
            floor = torch.where(guard > net, guard, -torch.inf).view(-1, 1, 1, 1)
            heat = self.heat((logits + self.pooling.offset).maximum(floor), features)
            return torch.maximum(net, guard), heat

    def bounds(
        self, x: Tensor, eps: float | Tensor, stored: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        with full_precision(x.device):
            margin = self.frontend.margin(x, stored)
            box = self.box(self.frontend(x), eps, margin)
            net, guard = self.net_bounds(box), self.guard.bounds(box, self.in_warmup)
            return torch.maximum(net.low, guard.low), torch.maximum(net.high, guard.high)

    def box(self, x: Tensor, eps: float | Tensor, margin: float = 0.0) -> Interval:
        """Every working-size picture that an attack on the stored one can lead to."""
        eps = eps.view(-1, 1, 1, 1) if isinstance(eps, Tensor) else eps
        low = (x - (eps + margin)).clamp_(min=0)
        high = (x + (eps + margin)).clamp_(max=1 + margin)
        return Interval(self.frontend.blank(low), self.frontend.blank(high))

    def logit_bounds(self, box: Interval) -> Interval:
        """Where the smoothed logits, of shape (B, 1, h, w), can lie."""
        features = Interval(self.features(*box), self.features(box.high, box.low))
        logits = self.net.bounds(features).widened(self.pooling.terms)
        return Interval(*map(self.pooling.smooth, logits))

    def net_bounds(self, box: Interval) -> Interval:
        """Where the network's score can lie."""
        return Interval(*map(self.pooling, self.logit_bounds(box)))

    def heat_range(self, threshold: float) -> tuple[float, float]:
        return threshold - HEAT_SPAN, threshold + HEAT_SPAN

    def warmup(self) -> CertifiedScorer:
        twin = copy.copy(self)  # shares every weight
        twin.in_warmup = True
        return twin

    def pardon(self, x: Tensor, threshold: float, eps: float) -> float:
        """Widen the guard's ranges, and lower the logits at just those places where they are high.

        Both are weights like any other, so bounds hold afterwards as they did before.
        """
        head = self.net.layers()[-1]
        with full_precision(x.device):
            box = self.box(self.frontend(x), eps, _PARDON_SLACK)
            self.guard.admit(box, threshold - HEAT_SPAN)
            flagged = self.net_bounds(box).high > threshold - PARDON_MARGIN
            if not flagged.any():
                return 0.0
            if head.position_bias is None or self.pooling.passes:
                return super().pardon(x, threshold, eps)
            highest = self.logit_bounds(box.part(flagged)).high.amax(0) + self.pooling.offset
        lowered = lowering(highest - threshold + PARDON_MARGIN)
        head.position_bias -= lowered[..., None]
        return float((lowered > 0).float().mean())

    def typical(self) -> Tensor:
        return self.features.reference
