"""Devices, precision, seeds and memory."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import nn

from principals.errors import PrincipalsError

Device = str | torch.device
_MAY_HURRY = ContextVar("may_hurry", default=True)


def pick_device(device: Device = "auto") -> torch.device:
    """Resolve `auto` to CUDA where there is one, and check that any other choice works."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise PrincipalsError(f"device {str(device)!r} is not available: {reason}") from None


def device_of(module: object) -> torch.device:
    """Where a module keeps its tensors; the CPU for anything else."""
    tensors = module.state_dict().values() if isinstance(module, nn.Module) else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the processor has it, float32 elsewhere. For training only."""
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = device.type == "cpu" and _has_bfloat16()
    return torch.autocast(device.type, torch.bfloat16, enabled=fast, cache_enabled=False)


@cache
def _has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def quick_type(device: torch.device) -> torch.dtype:
    """The fastest type for matrix products that no bound rests on."""
    if torch.compiler.is_exporting() or device.type != "cpu":
        return torch.float32
    return torch.bfloat16 if _MAY_HURRY.get() and _has_bfloat16() else torch.float32


@contextmanager
def only_float32() -> Iterator[None]:
    """Score in this thread as a processor without bfloat16 does, and as an ONNX export does."""
    token = _MAY_HURRY.set(False)
    try:
        yield
    finally:
        _MAY_HURRY.reset(token)


def _restore_precision(kernel: Any, precision: str) -> None:
    """A kernel reports what it inherits as its own, so let it inherit again if that suffices."""
    kernel.fp32_precision = "none"
    if kernel.fp32_precision != precision:
        kernel.fp32_precision = precision


class _PlainKernels:
    """PyTorch's switches are process-wide: the first thread in sets them, the last out resets."""

    def __init__(self) -> None:
        self.lock, self.inside, self.undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.inside:
                self.undo.enter_context(torch.backends.nnpack.flags(False))
                for kernel in (torch.backends.mkldnn.conv, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
                    self.undo.callback(_restore_precision, kernel, kernel.fp32_precision)
                    kernel.fp32_precision = "ieee"
            self.inside += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.inside -= 1
            if not self.inside:
                self.undo.close()


_PLAIN_KERNELS = _PlainKernels()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off whatever would make float32 arithmetic coarser than a bound's margins allow."""
    with _PLAIN_KERNELS, torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Make draws on the CPU and on `device` repeatable, and restore their states afterwards.

    No other device is touched, which `torch.manual_seed` would do.
    """
    if not 0 <= seed < 2**63:
        raise PrincipalsError(f"the seed must lie between 0 and 2**63, not {seed}")
    on_cpu = device.type == "cpu"
    was_deterministic = torch.backends.cudnn.deterministic
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device.type).set_rng_state(state, device)
        torch.backends.cudnn.deterministic = True
        try:
            yield
        finally:
            torch.backends.cudnn.deterministic = was_deterministic


@contextmanager
def frozen(module: object) -> Iterator[None]:
    """Run a module in evaluation mode, so that no running statistic moves."""
    parts = module.modules() if isinstance(module, nn.Module) else ()
    modes = [(part, part.training) for part in parts]
    if isinstance(module, nn.Module):
        module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@cache
def reuse_freed_memory() -> None:
    """Let each batch reuse the last one's memory.

    glibc hands freed memory back to the system once it exceeds twice the largest block freed so far
    (mallopt(3)), so each batch would fault its pages in again: a quarter of the time of scoring.
    Freeing one block, just under the largest size that counts, prevents that.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
