"""Layers: the principal latent space, the auto-encoder, interval arithmetic."""

from principals.nn.autoencoder import AutoEncoder
from principals.nn.denoise import NonLocalMeans
from principals.nn.frontend import Frontend
from principals.nn.latent import PrincipaLS
from principals.nn.quantise import VectorQuantiser

__all__ = ["AutoEncoder", "Frontend", "NonLocalMeans", "PrincipaLS", "VectorQuantiser"]
