"""What a scorer expects of its input."""

from dataclasses import dataclass
from typing import Any

from principals.data.pixels import BIT_DEPTHS
from principals.errors import PrincipalsError


@dataclass(frozen=True)
class InputSpec:
    """How a model wants its files read."""

    bit_depth: int = 8  # of the camera; says where white is in 16-bit files
    fps: float | None = None  # set for video models: a folder or array is then a clip at this rate
    lags: tuple[float, ...] = (0.0,)  # seconds back to each frame of a window, oldest first

    def __post_init__(self) -> None:
        if self.bit_depth not in BIT_DEPTHS:
            raise PrincipalsError(f"the bit depth must be one of {BIT_DEPTHS}")
        if self.fps is not None and not 0.01 <= self.fps <= 1000:
            raise PrincipalsError("the frame rate must lie between 0.01 and 1000")
        if not self.lags or not all(0 <= lag <= 1000 for lag in self.lags):
            raise PrincipalsError("a window's lags must lie between 0 and 1000 seconds")

    def in_warmup(self, time: float | None) -> bool:
        """Whether a frame is so early in its clip that its window reaches back past the start."""
        return time is not None and time < max(self.lags) - 1e-6

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "InputSpec":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        return cls(**{**fields, "lags": tuple(fields["lags"])})
