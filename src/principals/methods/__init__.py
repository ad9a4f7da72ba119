"""Every method, by name."""

from collections.abc import Mapping
from typing import Any

from principals.errors import PrincipalsError, one_of
from principals.methods.autoencoder import OBJECTIVES, AutoEncoding
from principals.methods.base import Method, Request, TrainingData
from principals.methods.certified import Certified

__all__ = ["METHODS", "Method", "Request", "TrainingData", "choose", "from_json"]

METHODS: dict[str, type[Method]] = {
    "certified": Certified,
    **dict.fromkeys(("principals", *OBJECTIVES), AutoEncoding),
}


def choose(name: str | None, options: Mapping[str, Any]) -> str:
    """The method that was named, or else the default. It must know every one of `options`."""
    name = one_of("method", name or ("ae" if "defence" in options else "certified"), METHODS)
    for option in options:
        if option not in METHODS[name].options:
            owners = [other for other, method in METHODS.items() if option in method.options]
            hint = f"; it is for --method {', '.join(owners[:2])}" if owners else ""
            raise PrincipalsError(f"--method {name} takes no --{option.replace('_', '-')}{hint}")
    return name


def from_json(saved: dict[str, Any]) -> Method:
    """A method as a model file describes it."""
    return METHODS[one_of("method", saved["method"], METHODS)].from_json(saved)
