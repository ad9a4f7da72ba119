"""The contract of a method: its frozen settings, the scorer that they build, and how it is fitted.

A new method is a subclass of `Method` and a line in `principals.methods.METHODS`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self, TypedDict

import torch
from torch import Tensor

from principals.data.input_spec import InputSpec
from principals.data.survey import Survey, working_size
from principals.errors import PrincipalsError, one_of
from principals.methods.synthesis.variation import varied
from principals.methods.training_data import TrainingData
from principals.nn.scorer import Scorer
from principals.support.progress import log
from principals.support.runtime import seeded

KINDS = ("whole", "local", "video")
MAX_SIDE = 8192
SMALL_PICTURE = 40 * 40  # pixels: too few for a defect to be local
MAX_VALUES = 1 << 26  # training pixels held at once, as float16: 128 MiB
TRAINING_FPS = 10.0  # faster footage is thinned to about this rate
VARIED_PICTURES = 200
VARIED_PASS = 0.93  # the share of moved and relit good pictures that a threshold must pass
RETRAINING_SHARE = 0.01  # fewer suspects among the training pictures are not worth a second fit


def frame_stride(fps: float | None) -> int:
    """Training takes one frame in this many."""
    return max(1, round((fps or 0) / TRAINING_FPS))


class Fitted(NamedTuple):
    """A trained scorer, and what its fit showed of the N good pictures."""

    scorer: Scorer
    scores: Tensor  # (N, parts): as if unseen wherever that can be had
    unseen: Tensor  # (N, parts): `Scorer.evidence`, or NaN where a part has seen the picture
    suspects: Tensor  # (N,): which look defective
    trained: Tensor  # (N,): which it learned from
    floors: tuple[float | None, ...]  # for each part, the least threshold within the tolerance
    # From altered copies of some unseen pictures, and their rows, to (B, parts) clean values.
    blind: Callable[[Tensor, Tensor], Tensor]


def variation_floor(scores: Tensor, tolerance: float) -> float | None:
    """The least threshold that passes enough of these scores of moved and relit good pictures."""
    return float(scores.quantile(VARIED_PASS)) if tolerance and len(scores) else None


def beyond_floor(suspects: Tensor, scores: Tensor, floor: float | None) -> Tensor:
    """A picture that scores no worse than a good one that has moved is no suspect."""
    return suspects if floor is None else suspects & (scores > floor)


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
    locator: ClassVar[str | None] = None  # the method that finds the defect in an unmasked outlier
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
    def still_kind(cls, seen: Survey) -> str:
        """The kind to take still pictures for, unless the user says."""
        return seen.still_kind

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

    def validate(self, data: TrainingData) -> Fitted:
        """Train without the held-out pictures and the suspects, and score every picture.

        A method that can score a picture without having held it out overrides this.
        """
        held_out = data.none() if data.held_out is None else data.held_out
        suspects = data.none() if data.known_suspects is None else data.known_suspects
        rows = torch.arange(len(held_out), device=held_out.device)

        def each(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
            lags = rows.new_tensor(self.lags)
            with torch.no_grad():
                return torch.cat(
                    [function(data.windows(part, lags)) for part in rows.split(self.batch)]
                )

        def floor_of(scorer: Scorer, fresh: Tensor) -> float | None:
            if not data.tolerance or not len(fresh):
                return None
            copies = fresh[torch.arange(VARIED_PICTURES) % len(fresh)]
            moved = each(lambda x: scorer(varied(x, data.tolerance, extreme=1)), copies)
            return variation_floor(moved, data.tolerance)

        for attempt in range(2):
            trained = ~held_out & ~suspects
            scorer = self.learn(data.only(trained)).eval().requires_grad_(False)
            scores = each(scorer.warmup().part_scores, rows)
            found = data.suspects(scores[:, 0], scorer.least_gap)
            floor = floor_of(scorer, rows[held_out & ~suspects & ~found])
            suspects = suspects | beyond_floor(found, scores[:, 0], floor)
            strays = int((suspects & trained).sum())
            if attempt or strays < RETRAINING_SHARE * int(trained.sum()):
                break
            log.info("%d of the training pictures look defective: training without them", strays)
        suspects = suspects & ~trained
        unseen = scores.new_full((len(rows), 1), torch.nan)
        if len(fresh := rows[held_out & ~suspects]):
            unseen[fresh] = each(
                lambda x: scorer.evidence(x, scorer.part_scores(x), data.eps), fresh
            )
        return Fitted(
            scorer, scores, unseen, suspects, trained, (floor,), lambda x, _: scorer.part_scores(x)
        )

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

    @property
    def batch(self) -> int:
        """How many pictures to score at once, so that their activations stay in the cache."""
        return math.ceil((1 << 21) / self.footprint)

    @property
    def room(self) -> int:
        """How many pictures a fit holds in memory. A larger set is sampled."""
        return max(64, MAX_VALUES // (self.channels * math.prod(self.size)))

    def summary(self) -> dict[str, str]:
        """Rows of its own for `principals info`."""
        return {}

    def check_area(self, side: int, size: tuple[int, int] | None = None) -> None:
        """Refuse a working size of more than `side` squared pixels."""
        height, width = size or self.size
        if height * width > side**2:
            raise PrincipalsError(
                f"a working size of {height}x{width} is past this method's limit of "
                f"{side}x{side} pixels in all"
            )
