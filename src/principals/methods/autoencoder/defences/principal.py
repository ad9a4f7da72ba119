"""PrincipaLS, and its two ablations."""

from typing import ClassVar

from torch import nn

from principals.methods.autoencoder.defences.adversarial import PGDAT
from principals.methods.autoencoder.settings import Settings
from principals.nn import NonLocalMeans, PrincipaLS


class Principal(PGDAT):
    """Vector-PCA then Spatial-PCA, on a latent that a sigmoid bounds."""

    options: ClassVar = {"bounded": True}

    @classmethod
    def latent(cls, spec: Settings, shape: tuple[int, int, int]) -> nn.Module:
        return PrincipaLS(shape[0], shape[1] * shape[2], spec.k_v, spec.k_s)


class VectorPCA(Principal):
    """No Spatial-PCA."""

    @classmethod
    def latent(cls, spec: Settings, shape: tuple[int, int, int]) -> nn.Module:
        return PrincipaLS(shape[0], k_v=spec.k_v, k_s=None)


class VectorPCAWithFD(Principal):
    """Feature denoising in place of Spatial-PCA."""

    @classmethod
    def latent(cls, spec: Settings, shape: tuple[int, int, int]) -> nn.Module:
        return PrincipaLS(shape[0], k_v=spec.k_v, k_s=None, between=NonLocalMeans(spec.k_v))
