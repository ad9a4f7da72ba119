"""What a scorer expects of its input."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from principals.data.appearance import Appearance
from principals.data.levels import is_full_scale, robust_extremes
from principals.data.pixels import BIT_DEPTHS, Levels, extremes, fixed_levels, in_unit_range
from principals.errors import PrincipalsError
from principals.support.options import show_eps

# Frames further apart than this many times a window's shortest lag would fill two of its places.
_LONGEST_STEP = 4 / 3
_OVERSHOOT = 0.05  # of the range; resampling can leave values this far past a camera's white


@dataclass(frozen=True)
class InputSpec:
    """How a model wants its files read."""

    bit_depth: int = 8  # of the camera; says where white is in 16-bit files if `levels` does not
    fps: float | None = None  # set for video models: a folder or array is then a clip at this rate
    lags: tuple[float, ...] = (0.0,)  # seconds back to each frame of a window, oldest first
    levels: Levels | None = None  # black and white of deep data, in the files' own units
    measured_floats: bool = False  # whether floats are in those units even when within [0, 1]
    appearance: Appearance | None = None

    def __post_init__(self) -> None:
        if self.bit_depth not in BIT_DEPTHS:
            raise PrincipalsError(f"the bit depth must be one of {BIT_DEPTHS}")
        if self.fps is not None:
            check_rate(self.fps)
        if not self.lags or not all(0 <= lag <= 1000 for lag in self.lags):
            raise PrincipalsError("a window's lags must lie between 0 and 1000 seconds")
        black, white = self.levels or (0, 1)
        if not -math.inf < black < white < math.inf:
            raise PrincipalsError("the range of pixel values must be finite and not empty")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> InputSpec:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        nested: dict[str, Any] = {"lags": tuple(fields["lags"])}
        if fields.get("levels"):
            nested["levels"] = tuple(fields["levels"])
        if fields.get("appearance"):
            nested["appearance"] = Appearance.from_json(fields["appearance"])
        return cls(**{**fields, **nested})

    def in_warmup(self, time: float | None) -> bool:
        """Whether a frame is so early in its clip that its window reaches back past the start."""
        return time is not None and time < max(self.lags) - 1e-6

    def check_fast_enough(self, fps: float | None) -> None:
        """Refuse footage whose windows would repeat a frame, and so look frozen."""
        lag = min(filter(None, self.lags), default=math.inf)
        least = 1 / (_LONGEST_STEP * lag)
        if fps and fps < least * (1 - 1e-6):
            raise PrincipalsError(
                f"its rate of {fps:.3g} frames a second is too low: the model compares frames "
                f"{lag:.2g} s apart, so it needs {least:.2g} or more; if the rate is wrong, "
                "give --fps"
            )

    def levels_of(self, pixels: Tensor, white: int | None = None) -> Levels:
        """Black and white for one stored picture, whose header may have named its `white`."""
        if self.levels is None:
            return (0, white) if white else fixed_levels(pixels, self.bit_depth)
        if pixels.dtype == torch.uint8:
            return 0, 255
        if pixels.is_floating_point() and not self.measured_floats:
            return (0, 1) if in_unit_range(*extremes(pixels)) else self.levels
        return self.levels

    def mismatches(self, pictures: Tensor, levels: Levels) -> list[str | None]:
        """For each of (B, C, H, W) stored pictures, why it is not of the sort seen in training."""
        if self.appearance is None:
            return [None] * len(pictures)
        shape = self.appearance.wrong_shape((pictures.shape[2], pictures.shape[3]))
        causes = [shape or cause for cause in self.appearance.wrong_colours(pictures, levels)]
        if self.levels is None:
            return causes
        return [
            cause or self._wrong_values(pixels, levels, self.levels)
            for cause, pixels in zip(causes, pictures, strict=True)
        ]

    @staticmethod
    def _wrong_values(pixels: Tensor, used: Levels, learned: Levels) -> str | None:
        black, white = learned
        if pixels.dtype == torch.uint8 and not is_full_scale(learned):
            return f"it is 8-bit, but the model was fitted on values from {black:g} to {white:g}"
        if used != learned:
            return None
        slack = _OVERSHOOT * (white - black)
        for measure in (extremes, robust_extremes):  # the first is quick, and usually settles it
            low, high = measure(pixels)
            if black - slack <= low and high <= white + slack:
                return None
        furthest = high if high > white + slack else low
        return f"its values reach {furthest:g}, beyond the model's range of {black:g} to {white:g}"

    def summary(self, eps: float) -> dict[str, str]:
        """Rows for people: the range of values, `eps` in the files' own units, and the rate."""
        black, white = self.levels or (0, (1 << self.bit_depth) - 1)
        rows = {"range": f"{black:g} to {white:g}", "eps": show_eps(eps)}
        if self.levels is None or (black, white) == (0, (1 << self.bit_depth) - 1):
            rows["range"] += f" ({self.bit_depth} bits)"
        else:
            rows["range"] += ", from the training pictures"
        if (black, white) != (0, 255):
            rows["eps"] += f" of the range, or {eps * (white - black):.4g} in the files' own units"
        if self.fps:
            lags = ", ".join(f"{lag:.3g}" for lag in self.lags)
            rows["video"] = f"{self.fps:g} frames a second; a window looks back {lags} s"
        return rows


def check_rate(fps: float) -> None:
    """Refuse an impossible frame rate."""
    if not 0.01 <= fps <= 1000:
        raise PrincipalsError("the frame rate must lie between 0.01 and 1000")
