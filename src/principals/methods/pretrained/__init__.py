"""The pretrained detector: how far a picture's patches are from remembered good ones."""

from principals.methods.pretrained.method import Pretrained

__all__ = ["Pretrained"]
