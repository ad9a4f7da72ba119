"""From good data to a model. Nothing here names a method."""

from principals.fitting.run import fit
from principals.fitting.sample import Sample

__all__ = ["Sample", "fit"]
