"""Every method, by name."""

from collections.abc import Mapping
from typing import Any

from principals.errors import PrincipalsError, one_of
from principals.methods.autoencoder import OBJECTIVES, AutoEncoding
from principals.methods.base import Fitted, Method, Request
from principals.methods.certified import Certified
from principals.methods.paired import Paired
from principals.methods.pretrained import Pretrained
from principals.methods.training_data import TrainingData

__all__ = ["METHODS", "Fitted", "Method", "Request", "TrainingData", "choose", "from_json"]

METHODS: dict[str, type[Method]] = {
    "paired": Paired,
    "pretrained": Pretrained,
    "certified": Certified,
    **dict.fromkeys(("principals", *OBJECTIVES), AutoEncoding),
}


def choose(name: str | None, options: Mapping[str, Any], large_stills: bool) -> str:
    """The method that was named, or else the default. It must know every one of `options`."""
    usual = "paired" if large_stills or "backbone" in options else "certified"
    name = one_of("method", name or ("ae" if "defence" in options else usual), METHODS)
    for option in options:
        if option not in METHODS[name].options:
            owners = [other for other, method in METHODS.items() if option in method.options]
            hint = f"; it is for --method {', '.join(owners[:2])}" if owners else ""
            raise PrincipalsError(f"--method {name} takes no --{option.replace('_', '-')}{hint}")
    return name


def from_json(saved: dict[str, Any]) -> Method:
    """A method as a model file describes it."""
    return METHODS[one_of("method", saved["method"], METHODS)].from_json(saved)
