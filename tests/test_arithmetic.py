"""Bounds are computed only by arithmetic that their margins cover, and leave no trace."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from made_up import parts
from torch.overrides import TorchFunctionMode

import principals
from principals import PrincipalsError
from principals.nn.frontend import resize
from principals.nn.interval import BoundedConv, Interval
from principals.support.arithmetic import sound_arithmetic
from principals.support.runtime import full_precision, seeded

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _checked_afresh(monkeypatch):
    for library in ("DNNL", "ONEDNN"):
        monkeypatch.delenv(f"{library}_DEFAULT_FPMATH_MODE", raising=False)
    sound_arithmetic.cache_clear()
    yield
    sound_arithmetic.cache_clear()


def bfloat16(step, x, *rest, **options):
    return step(x.bfloat16().float(), *rest, **options)


def tf32(step, x, *rest, **options):
    return step((x.view(torch.int32) & -(1 << 13)).view(torch.float32), *rest, **options)


def fft(step, x, *rest, **options):
    """Full float32, but rounding errors spread between neighbours."""
    return step(torch.fft.irfft2(torch.fft.rfft2(x), x.shape[2:]), *rest, **options)


def spoil(monkeypatch, name, fault):
    step = getattr(F, name)

    def spoiled(x, *rest, **options):
        if x.dtype == torch.float64:
            return step(x, *rest, **options)
        return fault(step, x, *rest, **options)

    monkeypatch.setattr(F, name, spoiled)


def test_plain_float32_passes_whatever_the_caller_has_set():
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert sound_arithmetic(CPU) == (CPU, torch.float32)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("conv2d", bfloat16), ("conv2d", tf32), ("conv2d", fft), ("linear", bfloat16)],
)
def test_bounds_hold_where_float32_kernels_are_coarse(name, fault, monkeypatch):
    spoil(monkeypatch, name, fault)
    assert sound_arithmetic(CPU) == (CPU, torch.float64)
    with seeded(0, CPU):
        layer = BoundedConv(2, 4, 6 if name == "linear" else 3).eval()
        x = torch.rand(8, 2, 6, 6)
    low, high = layer.bounds(Interval(x, x))
    for value in (layer(x), F.conv2d(x.double(), layer.weight.double())):
        assert ((low <= value) & (value <= high)).all()


def test_leave_to_lower_precision_rules_out_float32(monkeypatch):
    monkeypatch.setenv("DNNL_DEFAULT_FPMATH_MODE", "BF16")
    assert sound_arithmetic(CPU).dtype == torch.float64


@pytest.mark.parametrize("name", ["interpolate", "avg_pool2d"])
def test_a_device_with_no_sound_path_certifies_nothing(name, monkeypatch):
    spoil(monkeypatch, name, tf32)
    x = torch.ones(1, 2, 6, 6)
    with pytest.raises(PrincipalsError, match="too coarse"):
        BoundedConv(2, 4, 3).eval().bounds(Interval(x, x))


def test_scoring_leaves_random_state_and_inherited_precision_alone():
    state = torch.get_rng_state()
    for name in ("local", "soap", "apae"):
        principals.load(Path(__file__).parent / f"format2/{name}.safetensors").score(parts(2))
    assert torch.equal(torch.get_rng_state(), state)
    with torch.backends.flags(fp32_precision="bf16"), full_precision(CPU):
        assert torch.backends.mkldnn.conv.fp32_precision == "ieee"
    assert torch.backends.mkldnn.conv.fp32_precision == "none"


def test_seeding_touches_only_the_device_in_use_and_restores_it(monkeypatch):
    states, seeds = {0: "first", 1: "second"}, []
    module = SimpleNamespace(
        get_rng_state=lambda device: states[device.index],
        set_rng_state=lambda state, device: states.update({device.index: state}),
    )
    for name, function in vars(module).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    generator, before = torch.Generator, torch.get_rng_state()
    monkeypatch.setattr(torch, "Generator", lambda device: generator())
    wanted = generator().manual_seed(5).get_state()
    with seeded(5, torch.device("cuda:1")):
        assert torch.equal(states[1], wanted)
        assert torch.equal(torch.get_rng_state(), wanted)
    with seeded(5, CPU):
        assert torch.equal(torch.get_rng_state(), wanted)
    assert (states, seeds) == ({0: "first", 1: "second"}, [])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("width", "where"), [(8 * 64, "meta"), (8 * 94, "cpu")])
def test_a_large_shrink_leaves_the_device_and_comes_back(width, where):
    ran_on = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch.Tensor.cpu:  # a meta tensor has no values to copy
                return torch.zeros(arguments[0].shape)
            if function is F.interpolate:
                ran_on.append(arguments[0].device.type)
            return function(*arguments, **options or {})

    with Watch():
        small = resize(torch.zeros(1, 1, 16, width, device="meta"), (8, 8))
    assert (ran_on, small.device.type, small.shape) == ([where], "meta", (1, 1, 8, 8))
