"""What the certified network sees. Each feature only rises, or only falls, with each pixel."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn


class Features(nn.Module, ABC):
    """How the input differs from a `reference` picture of shape (1, C, H, W)."""

    reference: Tensor

    def __init__(self, reference: Tensor) -> None:
        super().__init__()
        self.register_buffer("reference", reference)

    @abstractmethod
    def forward(self, x: Tensor, opposite: Tensor) -> Tensor:
        """For a point, pass it twice. For one end of an interval, pass that end and the other."""


class StillFeatures(Features):
    """The difference, times a `gain` for each place."""

    gain: Tensor

    def __init__(self, reference: Tensor, gain: Tensor | None = None) -> None:
        super().__init__(reference)
        self.register_buffer("gain", torch.ones_like(reference[:, :1]) if gain is None else gain)

    def forward(self, x: Tensor, opposite: Tensor) -> Tensor:
        return (x - self.reference) * self.gain.abs()


class MotionFeatures(Features):
    """Each frame's difference from the background, and from the frame before it.

    Differences within the two `dead_zone`s are dropped, so that an attacker gains nothing from the
    still background.
    """

    dead_zone: Tensor

    def __init__(self, reference: Tensor, dead_zone: tuple[float, float] = (0.0, 0.0)) -> None:
        super().__init__(reference)
        self.register_buffer("dead_zone", reference.new_tensor(dead_zone))

    def forward(self, x: Tensor, opposite: Tensor) -> Tensor:
        channels = self.reference.shape[1]
        foreground = (x.unflatten(1, (-1, channels)) - self.reference).flatten(1, 2)
        change = x[:, channels:] - opposite[:, :-channels]
        zones = zip((foreground, change), self.dead_zone.abs().unbind(), strict=True)
        return torch.cat([part - part.clamp(-zone, zone) for part, zone in zones], 1)
