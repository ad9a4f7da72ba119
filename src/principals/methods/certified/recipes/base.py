"""What each kind of data must supply to the certified detector."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.certified.scorer import CertifiedScorer
from principals.methods.synthesis.drawing import rows_of, some_of
from principals.methods.training_data import TrainingData
from principals.nn import Frontend
from principals.nn.interval import Interval

BANK_BYTES = 1 << 27
LARGE_EPS = 4 / 255  # larger budgets switch off units as training goes on
ALIGNED, NO_LAYOUT = (
    0.9,
    0.15,
)  # `TrainingData.layout` of aligned parts; of textures and photographs

Loss = Callable[[Tensor], Tensor]  # from the current training radius


@dataclass
class Recipe(ABC):
    """A network, made-up anomalies for it to learn from, and a loss on its bounds."""

    scorer: CertifiedScorer
    data: TrainingData
    steps: int

    side: ClassVar[int]  # default working size
    detail: ClassVar[int | None] = None  # the same, if envelopes look closer than the network
    max_side: ClassVar[int]
    default_steps: ClassVar[int]
    learning_rate: ClassVar[float]
    stride: ClassVar[int] = 4  # working pixels for each logit, or for each cell of the last map
    lags: ClassVar[tuple[int, ...]] = (0,)  # training frames back to each frame of a window
    smoothing: ClassVar[int] = 0  # passes of a 3x3 mean over the logits
    hurried: ClassVar[bool] = False  # whether it trains in bfloat16 where the processor has that

    @classmethod
    @abstractmethod
    def untrained(cls, frontend: Frontend, width: int) -> CertifiedScorer:
        """A scorer made of this recipe's parts, with `width` channels after the first layer."""

    @classmethod
    def steps_for(cls, data: TrainingData) -> int:
        """How long to train, unless the user says."""
        return cls.default_steps

    @abstractmethod
    def prepare(self) -> Loss:
        """Supply the scorer's fixed parts, make up anomalies, and return the training loss."""

    def finish(self) -> None:  # noqa: B027
        """Anything to do once the network is trained."""

    def optimiser(self) -> tuple[float, bool]:
        """The learning rate, and whether hidden layers learn by Muon."""
        return self.learning_rate, False

    def radius(self) -> float:
        """The radius to train at."""
        return self.data.eps

    def ramp(self) -> float:
        """The share of training over which the radius grows from zero."""
        return 0.4

    def typical_rows(self) -> Tensor:
        """The training pictures that show the guard what is usual."""
        return torch.arange(len(self.data.images), device=self.data.images.device)

    def inputs(self, rows: Tensor) -> Tensor:
        """The scorer's input for some training pictures."""
        return self.scorer.frontend.blank(self.data.images[rows].float())

    def bank(self, make: Callable[[int], Tensor], chunks: int) -> Tensor:
        """The pictures of `make(0)`, `make(1)` and so on as bytes, as many as fit in the bank."""
        first = make(0)
        chunks = max(1, min(chunks, BANK_BYTES // first.numel()))
        bank = first.new_empty((chunks, *first.shape), dtype=torch.uint8)
        for at in range(chunks):
            bank[at] = (make(at) if at else first).clamp(0, 1).mul(255).round()
        return bank.flatten(0, 1)


@dataclass
class PatchRecipe(Recipe):
    """Each training picture is spoiled in a few places, and each patch has a label of its own."""

    coverage: ClassVar[float]  # the mean evidence in a patch for it to count as spoiled
    normal_weight: ClassVar[float]
    hard_weight: ClassVar[float]  # on each picture's highest normal patches
    uses: ClassVar[int] = 8  # of each made-up picture, on average

    @abstractmethod
    def synthesize(self, count: int, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        """Spoiled pictures, each pixel's evidence of that in [0, 1], and where anything changed."""

    def radius(self) -> float:
        return self.data.eps + min(0.3 * self.data.eps, 0.5 / 255)

    def patch_loss(self, batch_pixels: int) -> Loss:
        """The loss, on batches of about `batch_pixels` positions."""
        frontend = self.scorer.frontend
        batch = max(1, round(batch_pixels / (frontend.size[0] * frontend.size[1])))

        def make(turn: int) -> Tensor:
            x, visible, touched = self.synthesize(batch, turn)
            return torch.cat(
                [x, frontend.blank(visible.float()), frontend.blank(touched.float())], 1
            )

        bank = self.bank(make, max(16, self.steps // self.uses))
        spoiled, normal = (
            torch.cat(parts) for parts in zip(*map(self._labels, bank.split(64)), strict=True)
        )
        _, known_bad = self.data.split_outliers()
        if known_bad is not None:
            known_bad = known_bad.repeat(1, len(self.lags), 1, 1)

        def loss(radius: Tensor) -> Tensor:
            rows = rows_of(bank, batch)
            x = bank[rows, :-2] / 255
            if known_bad is not None:
                x = torch.cat([x, some_of(known_bad, 1).float()])
            logits = self.scorer.logit_bounds(self.scorer.box(x, radius))
            total = self._loss(logits.part(slice(batch)), spoiled[rows], normal[rows])
            if known_bad is None:
                return total
            return total + 0.3 * F.softplus(-self.scorer.pooling(logits.low[batch:])).mean()

        return loss

    def _labels(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        """Patches beside a change see some of it, so they are neither spoiled nor normal."""
        visible, touched = (pictures[:, -2:] / 255).split(1, 1)
        spoiled = F.avg_pool2d(visible, self.stride) > self.coverage
        return spoiled, F.max_pool2d(F.max_pool2d(touched, self.stride), 3, 1, 1) == 0

    def _loss(self, logits: Interval, spoiled: Tensor, normal: Tensor) -> Tensor:
        alarms = F.softplus(logits.high) * normal
        hardest = alarms.flatten(1).topk(min(4, alarms[0].numel())).values
        # Each patch counts. If a neighbour would do, the network raises a fixed lattice of logits.
        misses = F.softplus(-logits.low) * spoiled
        return (
            self.normal_weight * alarms.sum() / normal.sum().clamp(min=1)
            + self.hard_weight * hardest.mean()
            + misses.sum() / spoiled.sum().clamp(min=1)
        )
