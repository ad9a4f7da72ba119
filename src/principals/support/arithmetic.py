"""Finds, by trying it, a way to convolve on a device that the bounds' rounding margins cover.

The margins assume plain sums of products in float32 or better. Libraries can use bfloat16, TF32,
Winograd or FFTs instead, and not every such choice shows in PyTorch's switches.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.errors import PrincipalsError
from principals.support.progress import log
from principals.support.runtime import full_precision

UNIT_ROUNDOFF = 2.0**-24
_CPU = torch.device("cpu")
_MATH_MODES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


class Arithmetic(NamedTuple):
    """Where convolutions run, and in which type."""

    device: torch.device
    dtype: torch.dtype


@cache
def sound_arithmetic(device: torch.device) -> Arithmetic:
    """The fastest way that passes, for a scorer on `device`. Raises if there is none.

    A trial covers a few shapes, and a library may choose another kernel for another shape. So
    float32 is tried only on the CPU, and only if oneDNN has no leave to lower its precision.
    """
    strict = all(os.environ.get(name, "").lower() in ("", "strict") for name in _MATH_MODES)
    ways = [Arithmetic(device, torch.float64), Arithmetic(_CPU, torch.float64)]
    if device.type == "cpu" and strict:
        ways.insert(0, Arithmetic(device, torch.float32))
    with full_precision(device), torch.no_grad():
        found = next(filter(_sums_hold, ways), None) if _other_steps_hold(device) else None
    if found is None:
        advice = "" if device.type == "cpu" else "; use --device cpu"
        raise PrincipalsError(
            f"the arithmetic of device {device} is too coarse for certified bounds{advice}"
        )
    if found != ways[0] or (device.type == "cpu" and not strict):
        log.info("certified convolutions run in float64 on %s, which is slower", found.device)
    return found


def _values(*shape: int, octaves: int = 0) -> Tensor:
    """Float32 values that use every bit, and whose sizes differ by up to 2 ** `octaves`."""
    generator = torch.Generator().manual_seed(sum(shape))
    draws = torch.rand(2, *shape, generator=generator, dtype=torch.float32, device=_CPU)
    return (1 + draws[0]) / 2 * 2 ** (-octaves * draws[1]).round()


def _close(found: Tensor, exact: Tensor, terms: int) -> bool:
    """Whether sums of positive terms are within the error that each margin allows for."""
    error = (found.cpu().double() - exact).abs()
    return bool((error <= (terms + 8) * UNIT_ROUNDOFF * exact).all())


def _sums_hold(way: Arithmetic) -> bool:
    """One product dominates each sum, so short mantissas show. Sums of very different sizes lie
    side by side, so transforms that mix neighbours show too.
    """
    pictures = _values(16, 16, 8, 8, octaves=8) * _values(16, 1, 8, 8, octaves=60)
    pictures = pictures.contiguous(memory_format=torch.channels_last)
    trials: list[tuple[Callable[[Tensor, Tensor], Tensor], Tensor, Tensor]] = [
        (partial(F.conv2d, padding=1), pictures, _values(16, 16, 3, 3, octaves=8)),
        (partial(F.conv2d, stride=2), pictures[:, :3], _values(16, 3, 4, 4, octaves=8)),
        (F.conv2d, pictures, _values(16, 16, 1, 1, octaves=8)),
        (F.linear, _values(64, 64, octaves=30), _values(64, 64, octaves=30)),
    ]
    for step, x, weight in trials:
        try:
            found = step(x.to(*way), weight.to(*way))
        except (TypeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False  # the device lacks this type
        if not _close(found, step(x.double(), weight.double()), weight[0].numel()):
            return False
    return True


def _other_steps_hold(device: torch.device) -> bool:
    """Resizing, pooling, exponentials and the guard stay on the device, in float32."""
    x = _values(4, 3, 16, 16, octaves=8)
    flat = _values(4, 3, 1, 1).repeat(1, 1, 23, 29)  # weights that sum to one leave these alone
    resized = F.interpolate(flat.to(device), (16, 16), mode="bilinear", antialias=True)
    steps: list[Callable[[Tensor], Tensor]] = [
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        lambda x: x.mean(3),
        lambda x: torch.linalg.vector_norm(x, dim=3),
        lambda x: (x * x + x).sqrt() / 3,
        lambda x: (-32 * x).exp().reciprocal(),
        lambda x: -(x / 2**40).log(),
    ]
    return _close(resized, flat[..., :16, :16].double(), 16) and all(
        _close(step(x.to(device)), step(x.double()), 16) for step in steps
    )
