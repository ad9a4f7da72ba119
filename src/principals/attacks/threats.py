"""Threat models: which images an attacker may choose from, and how to move among them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor


def per_image(values: Tensor) -> Tensor:
    """Shape (B,) to broadcast over (B, C, H, W)."""
    return values[:, None, None, None]


@dataclass(frozen=True)
class Threat(ABC):
    """The images allowed around each of a batch."""

    origin: Tensor

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """The allowed images nearest to `x`."""

    @abstractmethod
    def step(self, x: Tensor, gradient: Tensor, share: float | Tensor) -> Tensor:
        """Move uphill by a share of the budget, and project."""

    @abstractmethod
    def random(self) -> Tensor:
        """Allowed images, at random."""


@dataclass(frozen=True)
class Box(Threat):
    """Each pixel has its own range."""

    low: Tensor
    high: Tensor
    radius: float

    @classmethod
    def around(cls, x: Tensor, eps: float) -> Box:
        """The L-infinity ball, within [0, 1]."""
        return cls(x, (x - eps).clamp(0, 1), (x + eps).clamp(0, 1), eps)

    @classmethod
    def frame(cls, x: Tensor, eps: float, width: int = 1) -> Box:
        """Adversarial Framing (equation 20): only the border moves."""
        box, inside = cls.around(x, eps), (..., slice(width, -width), slice(width, -width))
        box.low[inside] = box.high[inside] = x[inside]
        return box

    def project(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)

    def step(self, x: Tensor, gradient: Tensor, share: float | Tensor) -> Tensor:
        return self.project(x + gradient.sign() * (share * self.radius))

    def random(self) -> Tensor:
        """Uniform in the box. Clipped noise would leave half of all black pixels stuck at zero."""
        return self.project(self.low.lerp(self.high, torch.rand_like(self.origin)))

    def on_grid(self, x: Tensor, levels: int = 255) -> Tensor:
        """The nearest allowed images that a file can hold exactly."""
        low, high = (self.low * levels - 1e-4).ceil(), (self.high * levels + 1e-4).floor()
        return (x * levels).round().clamp(low, high) / levels


@dataclass(frozen=True)
class RatioBox(Box):
    """MultAdv (equation 21): each pixel may be multiplied or divided by up to `radius`."""

    @classmethod
    def around(cls, x: Tensor, eps: float) -> RatioBox:
        return cls(x, x / eps, (x * eps).clamp(max=1), eps)

    def step(self, x: Tensor, gradient: Tensor, share: float | Tensor) -> Tensor:
        return self.project(x * self.radius ** (gradient.sign() * share))

    def random(self) -> Tensor:
        return self.project(self.origin * self.radius ** (2 * torch.rand_like(self.origin) - 1))


@dataclass(frozen=True)
class Ball(Threat):
    """The L2 ball, within [0, 1]. `radius` is one number, or one for each image."""

    radius: float | Tensor

    def project(self, x: Tensor) -> Tensor:
        change = x - self.origin
        shrink = (self.radius / _length(change)).clamp(max=1)
        return (self.origin + change * per_image(shrink)).clamp(0, 1)

    def step(self, x: Tensor, gradient: Tensor, share: float | Tensor) -> Tensor:
        return self.project(x + gradient * per_image(self.radius / _length(gradient)) * share)

    def random(self) -> Tensor:
        return self.step(self.origin, torch.randn_like(self.origin), 0.5)


def _length(x: Tensor) -> Tensor:
    return x.flatten(1).double().norm(dim=1).clamp(min=1e-30).to(x.dtype)
