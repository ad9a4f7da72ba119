"""The one path from pixels to score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn

from principals.data.input_spec import InputSpec
from principals.errors import PrincipalsError
from principals.nn.autoencoder import AutoEncoder
from principals.nn.frontend import Frontend, resize


class Scorer(nn.Module, ABC):
    """Floats in [0, 1] of shape (B, C, H, W), at any size, to (B,). Higher is more anomalous."""

    frontend: Frontend
    input_spec = InputSpec()  # how files become its input
    least_gap = 0.0  # scores that are closer than this say nothing of which picture is worse
    optimises = False  # whether scoring runs an optimiser, which rules out export

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def explain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The score, and where it comes from: heat of shape (B, 1, h, w) over the whole picture."""

    @abstractmethod
    def heat_range(self, threshold: float) -> tuple[float, float]:
        """The ends of a colour scale for heat maps."""

    def heatmap(self, x: Tensor) -> Tensor:
        """The heat at the input's own size, as (B, H, W)."""
        return resize(self.explain(x)[1], (x.shape[2], x.shape[3]))[:, 0]

    def warmup(self) -> Scorer:
        """The scorer for the first frames of a clip, whose windows lack history."""
        return self

    def part_scores(self, x: Tensor) -> Tensor:
        """(B, parts): each part's own score, which needs no threshold."""
        return self(x)[:, None]

    def evidence(
        self, x: Tensor, part_scores: Tensor, eps: float, stored: tuple[int, int] | None = None
    ) -> Tensor:
        """(B, parts): the values on good pictures that each part's threshold is set on."""
        return part_scores

    def adopt(self, thresholds: Sequence[float]) -> float:
        """Take a threshold for each part, and return the one for the score."""
        return thresholds[0]

    def levels(self) -> dict[str, float]:
        """The adopted threshold of each of its `parts`."""
        return {}

    def combined(self, part_scores: Tensor) -> Tensor:
        """The score, once thresholds are adopted."""
        return part_scores[:, 0]

    def parts(self) -> dict[str, Scorer]:
        """The scorers, by name, whose largest score this one gives. Most are in one piece.

        Each takes the same input, and shares this scorer's threshold.
        """
        return {}

    def pardon(self, x: Tensor, threshold: float, eps: float) -> float:
        """Lower the scores of these good pictures, and of ones like them, below `threshold`.

        No score of any picture may rise, so that a stated false-alarm rate still holds. Returns
        the share of the picture over which bounds can now prove less.
        """
        raise PrincipalsError(
            "this model cannot learn single pictures. Fit again with them, or raise its threshold "
            "with calibrate --keep-suspects"
        )

    def typical(self) -> Tensor | None:
        """A (1, C, H, W) picture like those that it learned from, if it keeps one."""
        return None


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

    def assess(
        self, x: Tensor, eps: float, stored: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`explain` and then `bounds`, for which a scorer may do their common work once."""
        return *self.explain(x), *self.bounds(x, eps, stored)

    def evidence(
        self, x: Tensor, part_scores: Tensor, eps: float, stored: tuple[int, int] | None = None
    ) -> Tensor:
        """Upper bounds, so that the false-alarm rate holds under attack."""
        return self.bounds(x, eps, stored)[1][:, None]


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

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        errors = self.errors(self.frontend(x))
        return errors.mean((1, 2, 3)), errors.mean(1, keepdim=True)

    def heat_range(self, threshold: float) -> tuple[float, float]:
        return 0.0, 10 * threshold  # the score is a mean, so single pixels run far higher
