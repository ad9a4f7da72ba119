"""Faults of a whole picture that have a plain name, such as being too dark."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A measure is out of range when it is this many times below, or above, that of every good picture.
DARK, BRIGHT, BLURRED, NOISY, FROZEN = 1.25, 1.25, 2.5, 2.5, 4.0
_RARE = 0.01  # this share of good pictures, at either end, does not widen the range
_STILL = 1 / 255  # a mean change between frames that coding noise can explain


def _measures(x: Tensor, channels: int) -> Tensor:
    """(B, 3): the brightness and the sharpness of the newest frame, and the change before it."""
    now = x[:, -channels:].float().mean(1)
    bends = now.diff(2, 2).abs().mean((1, 2)) + now.diff(2, 1).abs().mean((1, 2))
    brightness = now.mean((1, 2))
    change = (now - x[:, :channels].mean(1)).abs().mean((1, 2))
    return torch.stack([brightness, bends / (brightness + 0.01), change], 1)


@dataclass(frozen=True)
class Conditions:
    """The range of each measure over good pictures at working size."""

    brightness: tuple[float, float]
    sharpness: tuple[float, float]

    @classmethod
    def of(cls, good: Tensor) -> Conditions:
        """From single frames."""
        found = torch.cat([_measures(part, good.shape[1]) for part in good.split(16)]).cpu()
        ends = found.quantile(torch.tensor([_RARE, 1 - _RARE]), 0)
        brightness, sharpness, _ = map(tuple, ends.T.tolist())
        return cls(brightness, sharpness)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Conditions:
        """The inverse of `dataclasses.asdict`."""
        return cls(**{name: (float(low), float(high)) for name, (low, high) in saved.items()})

    def joined(self, other: Conditions) -> Conditions:
        """The ranges that cover both."""
        pairs = (self.brightness + other.brightness, self.sharpness + other.sharpness)
        return Conditions(*((min(ends), max(ends)) for ends in pairs))

    def faults(self, x: Tensor, channels: int, moving: bool) -> list[str | None]:
        """The name of each picture's fault, if it has one. `moving` windows should show change."""
        return [self._fault(row, moving) for row in _measures(x, channels).tolist()]

    def _fault(self, measures: list[float], moving: bool) -> str | None:
        brightness, sharpness, change = measures
        checks = {
            "too dark": brightness < self.brightness[0] / DARK,
            "too bright": brightness > self.brightness[1] * BRIGHT,
            "frozen feed": moving and change < _STILL / FROZEN,
            "out of focus": sharpness < self.sharpness[0] / BLURRED,
            "too noisy": sharpness > self.sharpness[1] * NOISY,
        }
        return next((name for name, holds in checks.items() if holds), None)
