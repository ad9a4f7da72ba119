"""What a new model can see: marks of several sizes and strengths, drawn on unseen good pictures."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

WIDTHS = {"local": (0.03, 0.06, 0.12), "video": (0.06, 0.12, 0.24), "whole": (0.15, 0.3, 0.5)}
STRENGTHS = {"strong": 0.4, "faint": 0.12}  # of the range from black to white
CHANCE = 0.6  # a model whose best AUROC is below this has learned nothing


@dataclass(frozen=True)
class SelfCheck:
    """Shares of marked pictures that were flagged, for each strength and then each width."""

    widths: list[float]  # of a mark, as a share of the picture's
    flagged: dict[str, list[float]]
    pictures: int  # for each of those shares
    auroc: float  # of the kind of spoiled picture that was told best from good ones

    @classmethod
    def from_json(cls, saved: dict[str, Any] | None) -> SelfCheck | None:
        """The inverse of `dataclasses.asdict`. Models from format 2 have no self-check."""
        return cls(**saved) if saved else None

    @property
    def passed(self) -> bool:
        """Whether the model does better than chance on any kind of mark."""
        return self.auroc >= CHANCE

    def __str__(self) -> str:
        if not self.passed:
            return (
                f"it cannot tell made-up marks from good pictures (best AUROC {self.auroc:.2f}), "
                "so its verdicts mean little"
            )
        return "it flags " + ", and ".join(map(self._smallest, self.flagged))

    def _smallest(self, strength: str) -> str:
        """The least width from which most marks are flagged."""
        shares = self.flagged[strength]
        seen = [width for at, width in enumerate(self.widths) if min(shares[at:]) > 0.5]
        if not seen:
            return f"few {strength} marks, even at {self.widths[-1]:.0%} of the picture's width"
        return f"most {strength} marks from {seen[0]:.0%} of the picture's width"


@torch.no_grad()
def check(
    score: Callable[[Tensor], Tensor],
    good: Tensor,
    threshold: float,
    kind: str,
    keep: Tensor | None,
) -> SelfCheck:
    """Mark some good pictures, away from any pixels that are ignored, and score them."""
    unmarked, flagged, spoiled = score(good).double(), {}, []
    for name, strength in STRENGTHS.items():
        scores = [score(_marked(good, width, strength, keep)).double() for width in WIDTHS[kind]]
        flagged[name] = [float((found > threshold).double().mean()) for found in scores]
        spoiled += scores
    if kind == "whole":  # a detector of other kinds of thing may rightly ignore any mark
        spoiled.append(score(_jumbled(good)).double())
    best = max(float((s[:, None] - unmarked).sign().mean() + 1) / 2 for s in spoiled)
    return SelfCheck(list(WIDTHS[kind]), flagged, len(good), best)


def _jumbled(x: Tensor) -> Tensor:
    """With its bands, down and across, in reverse order, and half of them inverted."""
    for axis in (2, 3):
        bands = x.tensor_split(4, axis)[::-1]
        x = torch.cat([1 - band if at % 2 else band for at, band in enumerate(bands)], axis)
    return x


def _marked(x: Tensor, width: float, strength: float, keep: Tensor | None) -> Tensor:
    """A round mark, mostly near the middle: lighter on a dark place, and darker on a light one."""
    rows, columns = (torch.arange(n, device=x.device) for n in x.shape[2:])
    central = ((rows + 1) * (len(rows) - rows))[:, None] * (columns + 1) * (len(columns) - columns)
    weights = central.double() ** 2 * (1 if keep is None else keep[0, 0])
    centres = torch.multinomial(weights.flatten(), len(x), replacement=True).view(-1, 1, 1, 1)
    down, across = rows[:, None] - centres // len(columns), columns - centres % len(columns)
    radius = width * math.sqrt(weights.numel()) / 2
    inside = (radius + 0.5 - (down**2 + across**2).sqrt()).clamp(0, 1)
    brightness = (x.mean(1, keepdim=True) * inside).sum((2, 3), True) / inside.sum((2, 3), True)
    return (x + inside * torch.where(brightness < 0.5, strength, -strength)).clamp(0, 1)
