"""A model's file, and the migrations that bring older ones up to date."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from principals.errors import PrincipalsError
from principals.support import storage

FORMAT = 3

Description = dict[str, Any]
Tensors = dict[str, Tensor]


def write(path: storage.PathLike, description: Description, tensors: Tensors) -> None:
    """Write one safetensors file, atomically."""
    storage.check_output(path, "model")
    storage.write_container(path, "model", FORMAT, description, tensors)


def read(path: storage.PathLike) -> tuple[Description, Tensors]:
    """A file of any released format, as the current format would hold it."""
    written, description, tensors = storage.read_container(path, "model", FORMAT)
    if written < min(_MIGRATIONS):
        raise PrincipalsError(f"{path} is from before the first release; fit it again")
    with storage.blaming(path):
        for version in range(written, FORMAT):
            _MIGRATIONS[version](description, tensors)
    return description, tensors


def _from_format_2(description: Description, tensors: Tensors) -> None:
    """Format 2 gave every method the fields of all, and the certified scorer was in one piece."""
    spec, origin = description["spec"], description["origin"]
    training = {name: origin.pop(name) for name in ("preset", "steps", "adversarial")}
    del spec["revision"]
    renamed = {name: name.replace(".place", ".position_bias") for name in tensors}
    if spec["method"] == "certified":
        shared = ("method", "kind", "channels", "size", "masked", "width")
        description["spec"] = {name: spec[name] for name in shared} | {"steps": training["steps"]}
        renamed["offset"], renamed["features.usual"] = "pooling.offset", "features.reference"
        renamed["basis"], renamed["usual_energy"] = "heat.basis", "heat.reference_energy"
        unused = {
            "whole": ("features.dead_zone", "usual_energy"),
            "local": ("features.dead_zone",),
            "video": ("features.gain", "usual_energy"),
        }
        for name in unused[spec["kind"]]:
            del tensors[name]
    else:
        spec |= training
        renamed["usual"] = "reference"
    renamed["seen"] = "evidence.trained"
    for name in list(tensors):
        tensors[renamed[name]] = tensors.pop(name)
    # It kept no scores behind its threshold, and made no self-check.
    description |= {"evidence": {"floors": [None], "suspects": 0}, "self_check": None}
    # Nor did it keep the range of good pictures' brightness and sharpness: these exclude none.
    description["conditions"] = {"brightness": [0.0, 1.0], "sharpness": [0.0, 400.0]}
    description["calibration"]["suspects"] = description["calibration"].pop("strays", 0)
    tensors["evidence.scores.0"] = torch.zeros(0)
    tensors["evidence.counted"] = torch.zeros(0, dtype=torch.long)


_MIGRATIONS: dict[int, Callable[[Description, Tensors], None]] = {2: _from_format_2}
