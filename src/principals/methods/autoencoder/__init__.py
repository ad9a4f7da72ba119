"""The paper's methods: one auto-encoder, an objective to train it by, and a defence."""

from principals.methods.autoencoder.defences import DEFENCES
from principals.methods.autoencoder.method import AutoEncoding
from principals.methods.autoencoder.objectives import OBJECTIVES
from principals.methods.autoencoder.settings import PRESETS

__all__ = ["DEFENCES", "OBJECTIVES", "PRESETS", "AutoEncoding"]
