"""A false certificate is the worst possible bug. These try hard to find one."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from made_up import DEVICE, bars, floats, footage, parts, rings, stained

import principals
from principals.attacks import AttackConfig, Box, attack
from principals.methods.certified import Certified
from principals.nn import interval
from principals.nn.envelopes import Envelopes
from principals.nn.interval import BoundedConv, BoundedNet, Interval
from principals.support.arithmetic import Arithmetic
from principals.support.runtime import full_precision


def within(values, low, high):
    return bool(((low <= values) & (values <= high)).all())


def random_net(seed, channels):
    torch.manual_seed(seed)
    layers = [
        BoundedConv(channels, 6, 3, 1, 1, signed=True, grid=(2, 2)),
        BoundedConv(6, 5, 2, 1, 1, pooled=seed % 2 == 0),
        BoundedConv(5, 2, 3 if seed % 2 else 2),
    ]
    net = BoundedNet(layers).requires_grad_(False)
    for tensor in net.state_dict().values():
        tensor.normal_(0, 10 ** float(torch.empty(()).uniform_(-2, 2)))
    return net.eval().to(DEVICE)


def corners_hold(seed):
    net = random_net(seed, 3)
    centre = torch.randn(1, 3, 2, 2, device=DEVICE)
    radius = torch.rand_like(centre) * 10.0 ** -(seed % 8)
    signs = torch.tensor([*itertools.product((-1.0, 1.0), repeat=12)], device=DEVICE)
    with full_precision(DEVICE):
        bounds = net.bounds(Interval(centre - radius, centre + radius))
        return within(net(centre + signs.view(-1, 3, 2, 2) * radius), *bounds)


def rounding_is_covered(seed):
    """With no radius at all, the bounds must hold the exact value, and any order of summing."""
    net, x = random_net(seed, 3), torch.randn(16, 3, 2, 2, device=DEVICE)
    with full_precision(DEVICE):
        bounds = net.bounds(Interval(x, x))
        singly = torch.cat([net(row[None]) for row in x])
        return within(singly, *bounds) and within(net.double()(x.double()), *bounds)


def random_scorer(seed):
    """Every weight and buffer random, at a random size, with the guard sometimes on top."""
    rng = np.random.default_rng(seed)
    size = (int(rng.integers(8, 30)), int(rng.integers(8, 30)))
    kind, channels = ("whole", "local", "video")[seed % 3], int(rng.choice([1, 3]))
    torch.manual_seed(seed)
    shape = {"kind": kind, "channels": channels, "size": size, "width": 4}
    if kind == "local" and seed % 4:
        shape["coarse"] = tuple(int(rng.integers(8, side + 1)) for side in size)
    scorer = Certified(method="certified", masked=seed % 2 == 0, **shape).build()
    for name, tensor in scorer.requires_grad_(False).state_dict().items():
        tensor.normal_(0, 0.05 if "dead" in name else 0.3)
        if name.endswith("keep"):
            tensor.copy_(tensor > -0.3)
    getattr(scorer, "coarse", scorer).guard.offsets += rng.choice([-100, 100])
    shape = (6, scorer.frontend.frames * int(rng.choice([1, 3])), *rng.integers(5, 70, 2))
    x = (1.4 * torch.rand(shape) - 0.2).clamp(0, 1)
    return scorer.eval().to(DEVICE), x.to(DEVICE), float(10 ** rng.uniform(-5, -0.5))


def attacks_hold(scorer, x, eps, steps=10):
    low, high = scorer.bounds(x, eps)
    box = Box.around(x, eps)
    tried = [scorer(point) for point in (x, box.low, box.high, box.random())]
    for side in (False, True):
        labels = torch.full((len(x),), side, device=DEVICE)
        tried.append(attack("apgd", scorer, x, labels, AttackConfig(eps, steps, restarts=2)).scores)
    return within(torch.stack(tried), low, high)


def envelopes_hold(seed, eps):
    """Each patch gets the change that moves one filter the most, and half of them saturate."""
    torch.manual_seed(seed)
    envelopes = Envelopes((16, 16), filters=1 + seed % 3, envelopes=1 + seed % 5)
    for tensor in envelopes.state_dict().values():
        tensor.normal_(0, 10 ** float(torch.empty(()).uniform_(-1.5, 1.5)))
    envelopes.filters[:, :, :7] = envelopes.filters[:, :, :, :7] = 0  # off the repeated rim
    x = 0.25 + torch.rand(8, 1, 16, 16) / 2
    push = F.pad(envelopes.filters[:1, :, 6:, 6:].sign(), (0, 6, 0, 6))
    envelopes, x, push = (each.to(DEVICE) for each in (envelopes, x, push))
    with full_precision(DEVICE):
        scores, reach = envelopes(x), envelopes.reach(eps)
        moved = [torch.cat([*map(envelopes, (x + way * push).split(1))]) for way in (-eps, eps)]
        moved.append(envelopes.double()(x.double()))
    return all(within(found, scores - reach, scores + reach) for found in moved)


@pytest.mark.parametrize("eps", [0, 1 / 256, 1 / 16])
@pytest.mark.parametrize("seed", range(15))
def test_envelopes_move_no_further_than_their_reach(seed, eps):
    assert envelopes_hold(seed, eps)


def test_these_tests_catch_envelopes_with_too_short_a_reach(monkeypatch):
    honest = Envelopes.reach
    monkeypatch.setattr(Envelopes, "reach", lambda self, eps: honest(self, 0.9 * eps))
    assert not all(envelopes_hold(seed, 1 / 256) for seed in range(15))
    monkeypatch.setattr("principals.nn.envelopes.rounding", lambda terms: 0.0)
    assert not all(envelopes_hold(seed, 0) for seed in range(15))


@pytest.mark.parametrize("seed", range(24))
def test_every_corner_of_a_tiny_box(seed):
    assert corners_hold(seed)


@pytest.mark.parametrize("seed", range(12))
def test_rounding(seed):
    assert rounding_is_covered(seed)


@pytest.mark.parametrize("seed", range(36))
def test_random_scorers_on_stored_pixels(seed):
    assert attacks_hold(*random_scorer(seed))


@pytest.mark.parametrize("seed", range(6))
def test_convolving_in_float64(seed, monkeypatch):
    monkeypatch.setattr(interval, "sound_arithmetic", lambda at: Arithmetic(at, torch.float64))
    assert corners_hold(seed)
    assert attacks_hold(*random_scorer(seed))


def window(clip):
    return torch.cat([floats(clip[start : start + 6]) for start in (0, 3, 6)], 1)


@pytest.mark.parametrize("eps", [0, 0.5 / 255, 2 / 255, 16 / 255])
@pytest.mark.parametrize(
    ("model", "x"),
    [
        ("whole_model", floats(np.concatenate([rings(6, 1, (37, 41)), bars(6, 1, (37, 41))]))),
        ("local_model", floats(np.concatenate([parts(3, 1), stained(parts(3, 2))]))),
        ("video_model", torch.cat([window(footage(12, 9)), window(footage(12, 9, speed=4))])),
    ],
    ids=["whole", "local", "video"],
)
def test_trained_models_under_strong_attack(model, x, eps, request):
    assert attacks_hold(request.getfixturevalue(model).scorer, x, eps, steps=20)


@pytest.mark.parametrize("eps", [0, 2 / 255])
def test_bounds_at_the_start_of_a_clip(eps):
    """The first frame stands in for history, and the guard must not take that for a frozen feed."""
    model, clip = principals.load(Path(__file__).parent / "format2/video.safetensors"), footage(12)
    model.scorer.guard.offsets[0, -1] = 1e3  # the line for too little motion
    model.scorer.guard.slopes[0, -1] = 0
    scores, (low, high) = model.score(clip), model.bounds(clip, float(eps))
    early = np.array([model.input_spec.in_warmup(at / 10) for at in range(12)])
    assert 0 < early.sum() < 12
    assert within(scores, low, high)
    assert high[early].max() < 1e3 == low[~early].min()
    frozen = floats(clip[:2]).repeat(1, 3, 1, 1)
    assert attacks_hold(model.scorer.warmup(), frozen, eps)


@pytest.mark.parametrize("heat", [False, True])
@pytest.mark.parametrize(
    ("model", "made"), [("whole_model", rings), ("local_model", parts), ("paired_model", parts)]
)
def test_a_verdict_has_the_very_bounds_that_are_tested_here(model, made, heat, request):
    model = request.getfixturevalue(model)
    large = made(3, seed=4).repeat(5, 1).repeat(5, 2)  # its resize needs a wider margin
    found = [(v.score, v.lower, v.upper) for v in model.verdicts(large, heat=heat)]
    assert found == [*zip(model.score(large), *model.bounds(large), strict=True)]


def test_a_callers_low_precision_does_not_reach_the_scorer(whole_model):
    x = floats(rings(20, seed=3))
    usual = whole_model.scorer(x)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert torch.equal(whole_model.scorer(x), usual)
        assert within(usual, *whole_model.scorer.bounds(x, 0))


def test_precision_stays_full_until_the_last_thread_is_done(request):
    kernel, entered, alone = torch.backends.mkldnn.matmul, threading.Event(), threading.Event()
    request.addfinalizer(partial(setattr, kernel, "fp32_precision", kernel.fp32_precision))
    kernel.fp32_precision = "bf16"

    def outlast():
        with full_precision(DEVICE):
            entered.set()
            alone.wait(10)
            return kernel.fp32_precision

    with ThreadPoolExecutor(1) as pool:
        with full_precision(DEVICE):
            seen = pool.submit(outlast)
            entered.wait(10)
        alone.set()
    assert (seen.result(), kernel.fp32_precision) == ("ieee", "bf16")


def test_the_radius_is_certified_and_nearly_the_largest(whole_model):
    images = np.concatenate([rings(3, seed=1), bars(3)])
    for image, radius in zip(images, whole_model.radius(images), strict=True):
        for eps, proven in ((radius, True), (radius + 2e-4, False)):
            (low,), (high,) = whole_model.bounds(image, float(eps))
            assert (low > whole_model.threshold or high <= whole_model.threshold) == proven


def test_these_tests_catch_a_bound_that_is_too_tight(monkeypatch):
    honest = BoundedConv.bounds

    def broken(layer, x):
        low, high = honest(layer, x)
        return Interval(low.lerp(high, 0.35), high.lerp(low, 0.35))

    monkeypatch.setattr(BoundedConv, "bounds", broken)
    assert not all(map(corners_hold, range(24)))
    assert not all(attacks_hold(*random_scorer(seed)) for seed in range(36))


def test_these_tests_catch_a_bound_that_ignores_rounding(monkeypatch):
    monkeypatch.setattr(interval, "rounding", lambda terms: 0.0)
    assert not all(map(rounding_is_covered, range(12)))
