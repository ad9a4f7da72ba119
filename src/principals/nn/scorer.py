"""The one path from pixels to score."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from principals.nn.autoencoder import AutoEncoder
from principals.nn.frontend import Frontend, resize


class Scorer(nn.Module, ABC):
    """Floats in [0, 1] of shape (B, C, H, W), at any size, to (B,). Higher is more anomalous."""

    frontend: Frontend
    optimises = False  # whether scoring runs an optimiser, which rules out export

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def heat(self, x: Tensor) -> Tensor:
        """Where the score comes from, as (B, 1, h, w) over the whole picture."""

    @abstractmethod
    def heat_range(self, threshold: float) -> tuple[float, float]:
        """The ends of a colour scale for heat maps."""

    def heatmap(self, x: Tensor) -> Tensor:
        """The heat at the input's own size, as (B, H, W)."""
        return resize(self.heat(x), (x.shape[2], x.shape[3]))[:, 0]

    def opening(self) -> "Scorer":
        """The scorer for the opening frames of a clip, whose windows lack history."""
        return self


class BoundedScorer(Scorer):
    """A scorer that can prove how far an attack could move it."""

    @abstractmethod
    def bounds(
        self, x: Tensor, eps: float | Tensor, stored: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Lower and upper bounds on the score of every image in [0, 1] within `eps` of `x`.

        `eps` is one number, or one for each image. If `x` has already been through
        `frontend.convert`, `stored` is the size that it had before.
        """


class Reconstruction(Scorer):
    """Scores by the mean squared error between an image and its reconstruction."""

    def __init__(self, frontend: Frontend, net: AutoEncoder) -> None:
        super().__init__()
        self.frontend, self.net = frontend, net

    def forward(self, x: Tensor) -> Tensor:
        return self.errors(self.frontend(x)).mean((1, 2, 3))

    def errors(self, x: Tensor) -> Tensor:
        """Each pixel's part in the score, for `x` at working size."""
        return self.plain_errors(x)

    def plain_errors(self, x: Tensor) -> Tensor:
        """The same without any test-time defence."""
        return self.frontend.blank(self.net(x) - x).square()

    def heat(self, x: Tensor) -> Tensor:
        return self.errors(self.frontend(x)).mean(1, keepdim=True)

    def heat_range(self, threshold: float) -> tuple[float, float]:
        return 0.0, 10 * threshold  # the score is a mean, so single pixels run far higher
