"""The contract of a method: its frozen settings, the scorer that they build, and how it is fitted.

A new method is a subclass of `Method` and a line in `principals.methods.METHODS`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, TypedDict

import torch
from torch import Tensor

from principals.data.input_spec import InputSpec
from principals.data.survey import working_size
from principals.data.windows import stack_windows
from principals.errors import PrincipalsError, one_of
from principals.nn.scorer import Scorer
from principals.support.runtime import seeded

KINDS = ("whole", "local", "video")
MAX_SIDE = 8192
TRAINING_FPS = 10.0  # faster footage is thinned to about this rate


def frame_stride(fps: float | None) -> int:
    """Training takes one frame in this many."""
    return max(1, round((fps or 0) / TRAINING_FPS))


@dataclass(frozen=True)
class TrainingData:
    """Good pictures at working size, on the training device."""

    images: Tensor  # (N, C, H, W) in [0, 1], of any float type
    eps: float
    starts: Tensor | None = None  # video: for each frame, where its run of frames begins
    keep: Tensor | None = None  # (1, 1, H, W), zero where pixels are ignored
    outliers: Tensor | None = None

    def windows(self, rows: Tensor, lags: Tensor) -> Tensor:
        """The windows that end on some rows, with `lags` counted in training frames."""
        times = torch.arange(len(self.images), device=rows.device, dtype=torch.float64)
        return stack_windows(self.images, times, rows, lags, self.starts).float()


class Shared(TypedDict):
    """The fields that every method has."""

    method: str
    kind: str
    channels: int
    size: tuple[int, int]
    masked: bool


@dataclass(frozen=True)
class Request:
    """What a method is told of the data and of the user's wishes, before it chooses settings."""

    method: str
    kind: str
    channels: int
    stored: tuple[int, int]  # the size of a typical picture
    size: int | tuple[int, int] | None = None  # the working size asked for
    masked: bool = False

    @property
    def side(self) -> int:
        """The side of a square with as many pixels as a typical picture."""
        return math.ceil(math.sqrt(math.prod(self.stored)))

    def working_size(self, side: int, multiple: int) -> tuple[int, int]:
        """The size asked for, or else about `side` squared pixels in the pictures' aspect ratio."""
        if isinstance(self.size, tuple):
            return self.size
        return working_size(self.stored, self.size or side, multiple)

    def shared(self, size: tuple[int, int]) -> Shared:
        """The fields of a method that works at `size`."""
        return Shared(
            method=self.method,
            kind=self.kind,
            channels=self.channels,
            size=size,
            masked=self.masked,
        )


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A way to detect novelty. Its fields are saved with a model, and rebuild its scorer."""

    method: str  # its name in the registry
    kind: str
    channels: int
    size: tuple[int, int]
    masked: bool = False

    options: ClassVar[tuple[str, ...]] = ()  # the keywords of `plan`; `fit` refuses any other
    learns_from_outliers: ClassVar[bool] = False
    limits: ClassVar[dict[str, int]] = {}  # the largest value of whole-number fields

    def __post_init__(self) -> None:
        one_of("kind", self.kind, KINDS)
        for field in fields(self):
            if field.type in (int, bool, str) and type(getattr(self, field.name)) is not field.type:
                raise PrincipalsError(f"{field.name} must be of type {field.type.__name__}")
        for name, most in self.limits.items():
            if (value := getattr(self, name)) is not None and not 1 <= value <= most:
                raise PrincipalsError(f"{name} must lie between 1 and {most}")
        if self.channels not in (1, 3) or len(self.size) != 2:
            raise PrincipalsError("a model has 1 or 3 channels, a height and a width")
        if not all(type(side) is int and 8 <= side <= MAX_SIDE for side in self.size):
            raise PrincipalsError(f"each side of the working size must lie in 8 to {MAX_SIDE}")

    @classmethod
    @abstractmethod
    def plan(cls, request: Request, **options: Any) -> Self:
        """Choose settings for some data."""

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        return cls(**{**saved, "size": tuple(saved["size"])})

    @abstractmethod
    def build(self) -> Scorer:
        """An untrained scorer, ready for saved weights."""

    @abstractmethod
    def learn(self, data: TrainingData) -> Scorer:
        """Build a scorer and train it."""

    def fit(self, data: TrainingData, seed: int = 0) -> Scorer:
        """A trained scorer, in evaluation mode and with its weights fixed."""
        with seeded(seed, data.images.device):
            return self.learn(data).eval().requires_grad_(False)

    @property
    def lags(self) -> tuple[int, ...]:
        """Training frames back to each frame of a video window, oldest first."""
        return (0,)

    def input_spec(self, fps: float | None) -> InputSpec:
        """How to read files for this method: as stills, or as clips at `fps`."""
        if fps is None:
            return InputSpec()
        return InputSpec(fps=fps, lags=tuple(lag * frame_stride(fps) / fps for lag in self.lags))

    @property
    def title(self) -> str:
        """Its name, for people."""
        return self.method

    @property
    @abstractmethod
    def footprint(self) -> int:
        """About how many values one picture puts in the widest layer, which limits a batch."""

    def summary(self) -> dict[str, str]:
        """Rows of its own for `principals info`."""
        return {}

    def check_area(self, side: int) -> None:
        """Refuse a working size of more than `side` squared pixels."""
        if math.prod(self.size) > side**2:
            raise PrincipalsError(
                f"a working size of {self.size[0]}x{self.size[1]} is past this method's limit of "
                f"{side}x{side} pixels in all"
            )
