"""The pretrained method's settings, and how they follow from the data."""

import math
import os
from dataclasses import dataclass
from typing import Any, Self

import torch

from principals.errors import PrincipalsError
from principals.methods.base import Fitted, Method, Request
from principals.methods.pretrained import hub
from principals.methods.pretrained.backbones import Backbone, family
from principals.methods.pretrained.backbones.dinov2 import FEW_CELLS
from principals.methods.pretrained.crossfit import FOLDS
from principals.methods.pretrained.learning import Learning
from principals.methods.pretrained.memory import LARGE_PICTURES, SMALL_PICTURES, Memory, PictureTerm
from principals.methods.pretrained.scorer import PretrainedScorer
from principals.methods.training_data import TrainingData
from principals.nn import Frontend
from principals.nn.scorer import Scorer
from principals.support.runtime import full_precision

MAX_SIDE = 2048
PATCHES_IN_MEMORY = 280_000  # about 400 pictures at the usual size
PICTURES_IN_MEMORY = (24, 1000)


def backbone_side(stored: int) -> int:
    """The side of the square that a backbone sees, for pictures of about `stored` squared pixels.

    Small defects need cells of about 12 stored pixels, but time grows with the area. So tiny
    pictures are enlarged, and large ones are shrunk by up to 2.5 before the side grows again.
    """
    enlarged = min(3.5 * stored, max(196, 1.14 * stored))
    return round(max(56, min(enlarged, 364), min(stored / 2.5, 896)))


@dataclass(frozen=True, kw_only=True)
class Pretrained(Method):
    """`size` is never more than is stored: any enlarging happens inside the backbone."""

    backbone: str
    architecture: dict[str, Any]
    grid: tuple[int, int]

    options = ("backbone",)
    learns_from_outliers, locator = True, "pretrained"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.grid) != 2 or not all(type(n) is int and n > 0 for n in self.grid):
            raise PrincipalsError("a backbone's grid has rows and columns")
        self.check_area(MAX_SIDE, self.seen_size)

    @classmethod
    def plan(cls, request: Request, **options: Any) -> Self:
        checkpoint = hub.fetch(os.fspath(options.get("backbone", "")))
        config = checkpoint.config()
        kind = family(config)
        architecture = {"model_type": config["model_type"]}
        architecture |= {name: config.get(name, usual) for name, usual in kind.architecture.items()}
        cell = kind.cell(architecture)
        height, width = request.working_size(backbone_side(request.side), cell)
        grid = kind.fitted((max(1, round(height / cell)), max(1, round(width / cell))))
        size = min((grid[0] * cell, grid[1] * cell), request.stored, key=math.prod)
        shared = request.shared((max(8, size[0]), max(8, size[1])))
        return cls(**shared, backbone=checkpoint.name, architecture=architecture, grid=grid)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return super().from_json({**saved, "grid": tuple(saved["grid"])})

    @property
    def seen_size(self) -> tuple[int, int]:
        """The size at which the backbone sees a picture."""
        cell = family(self.architecture).cell(self.architecture)
        return self.grid[0] * cell, self.grid[1] * cell

    @property
    def footprint(self) -> int:
        return 3072 * math.prod(self.grid)

    @property
    def room(self) -> int:
        least, most = PICTURES_IN_MEMORY
        return min(max(PATCHES_IN_MEMORY // math.prod(self.grid), least), most)

    def summary(self) -> dict[str, str]:
        return {"backbone": "{}, at {}x{}".format(self.backbone.partition("@")[0], *self.seen_size)}

    def build(self) -> PretrainedScorer:
        backbone = self._backbone()
        memory = Memory.blank(backbone, FOLDS)
        return PretrainedScorer(self._frontend(), backbone, memory, self._picture_term())

    def learn(self, data: TrainingData) -> Scorer:
        return self.validate(data).scorer

    def validate(self, data: TrainingData) -> Fitted:
        device, frontend, backbone = data.images.device, self._frontend(), self._backbone()
        frontend.ignore(data.keep)
        try:
            backbone.adopt(hub.fetch(self.backbone).weights())
        except (KeyError, RuntimeError) as error:
            raise PrincipalsError(
                f"the weights of {self.backbone} do not fit its config.json: {error}"
            ) from None
        with torch.no_grad(), full_precision(device):
            return Learning(frontend, backbone.to(device), data, self._picture_term()).run()

    def _frontend(self) -> Frontend:
        return Frontend(self.channels, self.size, masked=self.masked)

    def _backbone(self) -> Backbone:
        return family(self.architecture)(self.architecture, self.grid)

    def _picture_term(self) -> PictureTerm:
        return SMALL_PICTURES if math.prod(self.grid) <= FEW_CELLS else LARGE_PICTURES
