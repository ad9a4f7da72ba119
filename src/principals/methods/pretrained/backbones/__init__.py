"""Pretrained networks, cut short where their features serve best, as plain modules.

They are written out here so that scoring needs neither `transformers` nor the time to import it.
"""

from typing import Any

from principals.errors import one_of
from principals.methods.pretrained.backbones.base import Backbone, Embeddings
from principals.methods.pretrained.backbones.dinov2 import Dinov2
from principals.methods.pretrained.backbones.resnet import ResNet

__all__ = ["Backbone", "Embeddings", "family"]

_FAMILIES: dict[str, type[Backbone]] = {
    "dinov2": Dinov2,
    "dinov2_with_registers": Dinov2,
    "resnet": ResNet,
}


def family(config: dict[str, Any]) -> type[Backbone]:
    """The class for a hub configuration."""
    return _FAMILIES[one_of("type of backbone", str(config.get("model_type")), _FAMILIES)]
