"""What a scorer is (`Spec`, saved with it) and what it learns from (`Lesson`)."""

from dataclasses import dataclass, fields

from torch import Tensor

from principals.errors import PrincipalsError, one_of

KINDS = ("whole", "local", "video")
PRESETS = ("quick", "paper")
MAX_SIDE = 8192
REVISION = 2


@dataclass(frozen=True)
class Spec:
    """All that is needed to rebuild a scorer before its weights are loaded."""

    method: str
    defence: str  # `none` for the certified detector
    kind: str
    channels: int
    size: tuple[int, int]
    width: int  # channels after the first convolution
    masked: bool = False
    k_v: int = 1
    k_s: int = 8
    codebook: int = 8
    literal_output: bool = False
    revision: int = REVISION  # of the certified detector's networks

    def __post_init__(self) -> None:
        one_of("kind", self.kind, KINDS)
        for field in fields(self):
            if isinstance(field.type, type) and type(getattr(self, field.name)) is not field.type:
                raise PrincipalsError(f"{field.name} must be of type {field.type.__name__}")
        limits = {"width": 256, "k_v": 2048, "k_s": 256, "codebook": 4096, "revision": REVISION}
        for name, most in limits.items():
            if not 1 <= getattr(self, name) <= most:
                raise PrincipalsError(f"{name} must lie between 1 and {most}")
        if self.channels not in (1, 3) or len(self.size) != 2:
            raise PrincipalsError("a model has 1 or 3 channels, a height and a width")
        if not all(type(side) is int and 8 <= side <= MAX_SIDE for side in self.size):
            raise PrincipalsError(f"each side of the working size must lie in 8 to {MAX_SIDE}")

    @property
    def title(self) -> str:
        """The method, with any defence."""
        return self.method if self.defence == "none" else f"{self.method} with {self.defence}"

    def check_area(self, side: int) -> None:
        """Refuse a working size of more than `side` squared pixels."""
        if self.size[0] * self.size[1] > side**2:
            raise PrincipalsError(
                f"a working size of {self.size[0]}x{self.size[1]} is past this method's limit of "
                f"{side}x{side} pixels in all"
            )


@dataclass(frozen=True)
class Lesson:
    """Training data at working size, on the training device, and how hard to work on it."""

    images: Tensor  # (N, C, H, W) in [0, 1], of any float type
    eps: float
    preset: str = "quick"
    steps: int | None = None  # overrides the preset
    adversarial: bool = True  # False trains any defence on clean images alone
    starts: Tensor | None = None  # video: for each frame, where its run of frames begins
    keep: Tensor | None = None  # (1, 1, H, W), zero where pixels are ignored
    outliers: Tensor | None = None
