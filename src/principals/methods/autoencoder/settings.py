"""The settings of an auto-encoder method, which its objective and its defence both read."""

from dataclasses import dataclass, replace
from typing import ClassVar

from principals.errors import one_of
from principals.methods.base import Method


@dataclass(frozen=True)
class Preset:
    """How an auto-encoder is trained."""

    width: int
    batch: int
    learning_rate: float
    weight_decay: float
    attack_steps: int
    code_noise: float = 0.0  # of a principal latent space; not in the paper
    short: bool = True  # whether it takes our short cuts, or keeps to the paper's schedule


_FAIR = Preset(24, batch=64, learning_rate=2e-3, weight_decay=1e-4, attack_steps=2)
PRESETS = {
    "quick": replace(_FAIR, code_noise=0.5),  # the best short PrincipaLS, for use
    "fair": _FAIR,  # for comparisons, since no baseline gets that noise
    "paper": Preset(
        64, batch=128, learning_rate=5e-5, weight_decay=1e-4, attack_steps=5, short=False
    ),
}


@dataclass(frozen=True, kw_only=True)
class Settings(Method):
    """`method` names the objective."""

    width: int  # channels after the first convolution
    defence: str = "none"
    preset: str = "quick"
    steps: int | None = None  # overrides the preset
    adversarial: bool = True  # False trains any defence on clean images alone
    k_v: int = 1
    k_s: int = 8
    codebook: int = 8
    literal_output: bool = False

    options = (
        "defence",
        "preset",
        "steps",
        "adversarial",
        "k_v",
        "k_s",
        "codebook",
        "literal_output",
    )
    limits: ClassVar = {"width": 256, "k_v": 2048, "k_s": 256, "codebook": 4096, "steps": 10**9}

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("preset", self.preset, PRESETS)
