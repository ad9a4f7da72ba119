"""A closer look, for defects that are too small for the network to see."""

from torch import Tensor

from principals.methods.certified.scorer import PARDON_MARGIN, CertifiedScorer, lowering
from principals.nn import Frontend
from principals.nn.envelopes import Envelopes
from principals.nn.frontend import resize
from principals.nn.scorer import BoundedScorer
from principals.support.runtime import full_precision

FILTERS, ENVELOPES = 64, 128
FLOOR = -0.75  # a usual good picture scores zero; no picture may cancel more of a flag than this


class DetailedScorer(BoundedScorer):
    """The network's score of a shrunken picture, plus that of the worst patch of a grey one."""

    least_gap = CertifiedScorer.least_gap

    def __init__(self, frontend: Frontend, coarse: CertifiedScorer, envelopes: Envelopes) -> None:
        super().__init__()
        self.frontend, self.coarse, self.envelopes = frontend, coarse, envelopes
        self.grey = Frontend(1, frontend.size)

    def forward(self, x: Tensor) -> Tensor:
        x = self.frontend.within_range(x)
        return self.coarse(x) + _worst(self._patches(x))

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.frontend.within_range(x)
        return self._explain(x, self._patches(x))

    def bounds(
        self, x: Tensor, eps: float | Tensor, stored: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        eps, x = eps + self.frontend.margin(x, stored), self.frontend.within_range(x)
        return self._bounds(x, self._patches(x), eps)

    def assess(
        self, x: Tensor, eps: float, stored: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        eps, x = eps + self.frontend.margin(x, stored), self.frontend.within_range(x)
        patches = self._patches(x)
        return *self._explain(x, patches), *self._bounds(x, patches, eps)

    def heat_range(self, threshold: float) -> tuple[float, float]:
        return self.coarse.heat_range(threshold)

    def pardon(self, x: Tensor, threshold: float, eps: float) -> float:
        """Bring each patch down to a usual score, and leave the rest to the network."""
        x = self.frontend.within_range(x[self.bounds(x, eps)[1] > threshold - PARDON_MARGIN])
        if not len(x):
            return 0.0
        patches = self._patches(x)
        lowered = lowering(patches.amax(0))[0]
        self.envelopes.position_bias -= lowered
        rest = float(_worst(patches - lowered).max() + self._reach(eps))
        return max(
            float((lowered > 0).float().mean()), self.coarse.pardon(x, threshold - rest, eps)
        )

    def typical(self) -> Tensor:
        return self.coarse.typical()

    def _patches(self, x: Tensor) -> Tensor:
        with full_precision(x.device):
            return self.envelopes(self.grey(x))

    def _explain(self, x: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        score, heat = self.coarse.explain(x)
        heat = resize(heat, (patches.shape[2], patches.shape[3])) + patches.relu()
        return score + _worst(patches), heat

    def _bounds(self, x: Tensor, patches: Tensor, eps: float | Tensor) -> tuple[Tensor, Tensor]:
        low, high = self.coarse.bounds(x, eps)
        worst, reach = patches.amax((1, 2, 3)), self._reach(eps)
        # The floor and the sum are increasing, rounded or not, so need no margin.
        return low + (worst - reach).clamp(min=FLOOR), high + (worst + reach).clamp(min=FLOOR)

    def _reach(self, eps: float | Tensor) -> Tensor:
        return self.envelopes.reach(eps + self.grey.rounding(*self.grey.size))


def _worst(patches: Tensor) -> Tensor:
    return patches.amax((1, 2, 3)).clamp(min=FLOOR)
