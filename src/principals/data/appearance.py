"""What sort of picture a model learned from, and why another is not of that sort."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor

from principals.data.pixels import Levels, scaled, thinned
from principals.errors import PrincipalsError

Size = tuple[int, int]  # height, width

_SMALLER = 0.5  # of the side
_STRETCH = 1.2  # lets a crop pass, but not 16:9 for 4:3
_CODEC_NOISE = 8 / 255  # colour that compression can add to a grey picture
_ROUNDING = 1.5 / 255  # colour that a conversion between colour spaces can add
_COARSE = (32, 32)  # enough pixels to see that a picture has some colour


@dataclass(frozen=True)
class Appearance:
    """The sizes and colours of the training pictures."""

    working: Size
    smallest: Size
    aspects: tuple[float, float]  # least and greatest width over height
    always_colour: bool = False
    most_chroma: float | None = None  # for a grey model, the colour that it may disregard

    def __post_init__(self) -> None:
        sizes = (*self.working, *self.smallest)
        if len(sizes) != 4 or not all(isinstance(side, int) and side > 0 for side in sizes):
            raise PrincipalsError("the sizes of the training pictures must be whole and positive")
        narrowest, widest = self.aspects
        if not 0 < narrowest <= widest < math.inf or not (self.most_chroma or 0) >= 0:
            raise PrincipalsError("the shapes or colours of the training pictures are impossible")

    @classmethod
    def learn(
        cls, sizes: Sequence[Size], chromas: Sequence[float], channels: int, size: Size, eps: float
    ) -> Appearance:
        """From each picture's size and `chroma`, for a model of these channels and working size."""
        aspects = [width / height for height, width in sizes]
        shapes = (size, min(sizes, key=math.prod), (min(aspects), max(aspects)))
        if channels == 1:  # an attack can push two channels apart by twice eps
            return cls(*shapes, most_chroma=median(chromas) + 2 * eps + _CODEC_NOISE)
        # Where some pictures are far paler than most, a grey one may just not have turned up yet.
        return cls(*shapes, always_colour=min(chromas) > max(_CODEC_NOISE, median(chromas) / 4))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Appearance:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        pairs = {name: tuple(fields[name]) for name in ("working", "smallest", "aspects")}
        return cls(**{**fields, **pairs})

    def check_not_flattened(self, size: Size) -> None:
        """Refuse a table that has one whole image in each row."""
        for height, width in (self.smallest, self.working):
            if size[1] in (height * width, 3 * height * width) and self._is_stretched(size):
                raise PrincipalsError(
                    f"its shape {size} looks like flattened images, one to a row; "
                    f"reshape it so that each is {height} by {width}"
                )

    def wrong_shape(self, size: Size) -> str | None:
        """Why a picture of this size cannot be compared with the training pictures."""
        shown, trained = (f"{width}x{height}" for height, width in (size, self.smallest))
        if math.prod(size) < _SMALLER**2 * min(math.prod(self.working), math.prod(self.smallest)):
            return f"it is far too small: {shown}, where no training picture was under {trained}"
        if self._is_stretched(size):
            return (
                f"it is stretched or turned: {shown}, where training pictures were like {trained}"
            )
        return None

    def _is_stretched(self, size: Size) -> bool:
        narrowest, widest = self.aspects
        slack = _STRETCH * math.sqrt(widest / narrowest)  # varied shapes will vary further
        return not narrowest / slack <= size[1] / size[0] <= widest * slack

    def wrong_colours(self, pictures: Tensor, levels: Levels) -> list[str | None]:
        """For each of (B, C, H, W) stored pictures, why its colours do not suit the model."""
        wrong, cause = torch.zeros(len(pictures), dtype=torch.bool), None
        if self.most_chroma is not None:
            wrong = chroma(pictures, levels, self.working) > self.most_chroma
            cause = "it has colour, which this model cannot see: it was fitted on grey pictures"
        elif self.always_colour:
            wrong = chroma(pictures, levels, _COARSE) <= _ROUNDING
            if wrong.any():  # the colour may be a small detail
                wrong &= chroma(pictures, levels, self.working) <= _ROUNDING
            cause = "it is grey, but the model was fitted on colour pictures"
        return [cause if row else None for row in wrong.tolist()]


def chroma(pictures: Tensor, levels: Levels, size: Size) -> Tensor:
    """The widest gap between two channels, in each of (B, C, H, W) stored pictures.

    It is taken over patches of 2x2 pixels at about `size`, so that one odd pixel counts for little.
    """
    sample = thinned(pictures, size)
    values = sample.numpy()
    if all((values[:, 0] == values[:, at]).all() for at in range(1, values.shape[1])):
        return torch.zeros(len(pictures))
    patch = [min(2, side) for side in sample.shape[2:]]
    x = torch.nn.functional.avg_pool2d(scaled(sample, levels), patch, stride=1)
    return (x.amax(1) - x.amin(1)).amax((1, 2))
