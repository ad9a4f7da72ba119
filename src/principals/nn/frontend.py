"""From a user's pixels to the working size, with weights that are positive and sum to one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.errors import PrincipalsError
from principals.nn.quantise import straight_through
from principals.support.arithmetic import UNIT_ROUNDOFF

_LUMA = (0.299, 0.587, 0.114)
# CUDA's kernel keeps its weights in shared memory, which a shrink of about 94 times exhausts.
_MAX_DEVICE_SHRINK = 64


def resize(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Antialiased bilinear resizing, with no rounding after it.

    A large shrink runs on the CPU, whatever the device. It is the same single resize, with the same
    weights and number of terms, so scores and `Frontend.rounding` hold for it unchanged.
    """
    source = x
    if not torch.compiler.is_exporting():
        if x.shape[2:] == size:
            return x
        if max(x.shape[2] / size[0], x.shape[3] / size[1]) > _MAX_DEVICE_SHRINK:
            source = x.cpu()
    resized = F.interpolate(source, size, mode="bilinear", antialias=True)
    return resized if source is x else resized.to(x.device)


class Frontend(nn.Module):
    """Converts between grey and RGB, resizes, and blanks ignored pixels.

    The input is `frames` pictures stacked as channels, oldest first. Applying it to its own
    output changes nothing, so a reader may apply `convert` to each picture ahead of time.
    """

    keep: Tensor | None

    def __init__(
        self, channels: int, size: tuple[int, int], frames: int = 1, masked: bool = False
    ) -> None:
        super().__init__()
        self.channels, self.size, self.frames = channels, size, frames
        self.register_buffer("keep", torch.ones(1, 1, *size) if masked else None)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] not in (self.frames, 3 * self.frames):
            raise PrincipalsError(
                f"the scorer takes (B, C, H, W) with C = {self.frames} or {3 * self.frames}, "
                f"not {tuple(x.shape)}"
            )
        if not x.is_floating_point():
            raise PrincipalsError(f"the scorer takes floats in [0, 1], not {x.dtype}")
        return self.blank(self.convert(x.float(), self.frames))

    def within_range(self, x: Tensor) -> Tensor:
        """`forward`, for another scorer to take: resizing can round a white pixel past 1."""
        x = self(x)
        return straight_through(x.clamp(0, 1), x)

    def convert(self, x: Tensor, frames: int = 1) -> Tensor:
        """Bring `frames` stacked pictures to the working size and channels."""
        given = x.shape[1] // frames
        if given > self.channels:
            red, green, blue = x.unflatten(1, (frames, 3)).unbind(2)
            x = (red * _LUMA[0]).add(green, alpha=_LUMA[1]).add(blue, alpha=_LUMA[2])
        x = resize(x.contiguous(), self.size)  # planes resize faster than interleaved colours
        return x.repeat_interleave(3, 1) if given < self.channels else x

    def ignore(self, keep: Tensor | None) -> None:
        """From now on, blank the working pixels where `keep` is zero."""
        self.keep = keep

    def blank(self, x: Tensor) -> Tensor:
        """Zero the ignored pixels."""
        return x if self.keep is None else x * self.keep

    def margin(self, x: Tensor, stored: tuple[int, int] | None) -> float:
        """`rounding` for the size that `x` was stored at, which is its own unless given."""
        return self.rounding(*(stored or (x.shape[2], x.shape[3])))

    def rounding(self, height: int, width: int) -> float:
        """How far float32 rounding can widen the gap between two converted pictures.

        Each pass of the resize sums about 2 * scale + 2 products. Its error, and the distance of
        its weights' sum from one, are each at most that many roundoffs, for either picture.
        """
        taps = 2 * (height / self.size[0] + width / self.size[1]) + 8
        return 4 * UNIT_ROUNDOFF * (taps + 8)
