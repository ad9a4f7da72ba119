"""Adversarial training, and the two defences that only change its network."""

from typing import ClassVar

from principals.methods.autoencoder.pieces import Defence


class PGDAT(Defence):
    """Madry et al., ICLR 2018. The target is the adversarial image itself, not the clean one."""

    adversarial = True


class FD(PGDAT):
    """Feature denoising (Xie et al., CVPR 2019), after each encoder stage."""

    options: ClassVar = {"denoise": True}


class SAT(PGDAT):
    """Smooth adversarial training (Xie et al., 2020): SiLU in place of ReLU."""

    options: ClassVar = {"smooth": True}
