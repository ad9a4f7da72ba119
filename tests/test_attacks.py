from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import DEVICE, bars, floats, rings
from torch.testing import assert_close

from principals.attacks import ATTACKS, Attack, AttackConfig, Ball, attack, objectives
from principals.attacks.gradient import checkpoints, pgd
from principals.methods.autoencoder.approximator import learn_stand_in

EPS = 0.06
X = floats(np.concatenate([rings(6, seed=1), bars(6)]))
ANOMALOUS = torch.arange(12, device=DEVICE) >= 6
Y = 1.0 - 2.0 * ANOMALOUS


def gain(scorer, name, setup):
    return Y * (attack(name, scorer, X, ANOMALOUS, setup).scores - scorer(X))


@pytest.mark.parametrize("name", ["pgd", "mi-fgsm", "apgd"])
def test_gradient_attacks_find_the_optimum_against_a_constant_reconstruction(name):
    mean = X[:6].mean(0) + 1e-4  # a pixel right on the mean would have no gradient
    low, high = (X - EPS).clamp(0, 1), (X + EPS).clamp(0, 1)
    farthest = torch.maximum((low - mean).square(), (high - mean).square())
    nearest = (mean.clamp(low, high) - mean).square()
    best = torch.where(ANOMALOUS, nearest.mean((1, 2, 3)), farthest.mean((1, 2, 3)))
    setup = AttackConfig(EPS, steps=100, random_start=False)
    found = attack(name, lambda x: (x - mean).square().mean((1, 2, 3)), X, ANOMALOUS, setup)
    assert_close(found.scores, best, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ATTACKS)
def test_each_attack_stays_within_its_budget(name, ae_model):
    scorer = ae_model.scorer
    stand_in = learn_stand_in(scorer, scorer.frontend(X), EPS) if "approx" in name else None
    setup = AttackConfig(EPS, 5, queries=30, weight=0.1, substitute=scorer, stand_in=stand_in)
    images, scores = attack(name, scorer, X, ANOMALOUS, setup)
    change = (images - X).abs()
    assert 0 <= images.min() <= images.max() <= 1
    assert_close(scores, scorer(images))
    assert (Y * (scores - scorer(X))).min() >= 0
    if name == "framing":
        assert change.max() > EPS
        assert not change[..., 1:-1, 1:-1].any()
    elif name == "multadv":
        assert torch.maximum(images / X, X / images).max() <= 1 + 2.55 * EPS + 1e-5
    else:
        assert change.max() <= EPS + 1e-7
    untouched = {"pgd-normal": ANOMALOUS, "pgd-anomalous": ~ANOMALOUS}.get(name)
    assert untouched is None or not change[untouched].any()


@pytest.mark.parametrize("name", ATTACKS)
def test_each_attack_beats_noise_of_the_same_budget(name, ae_model, monkeypatch):
    """Noise gets the best of five random corners, and both are judged by the attack's own aim."""
    scorer, method = ae_model.scorer, ATTACKS[name]
    torch.manual_seed(0)
    setup = AttackConfig(
        EPS, 10, queries=60, weight=0.1, substitute=scorer, stand_in=scorer.net.latent
    )
    rows = {"pgd-normal": ~ANOMALOUS, "pgd-anomalous": ANOMALOUS}.get(name, slice(None))
    aim = objectives.score(scorer, Y)
    if name == "pgd-latent":  # it can only move a latent away, so it has no aim on anomalies
        aim, rows = objectives.latent(scorer, Y, X), ~ANOMALOUS
    elif name == "pgd-clean":
        aim = objectives.clean_target(scorer, Y, X)
    setup = replace(setup, keep_worst=name not in ("pgd-latent", "pgd-clean"))

    def harm(name):
        return (aim(attack(name, scorer, X, ANOMALOUS, setup).images) - aim(X))[rows]

    def corner(job):
        return torch.where(torch.rand_like(X) < 0.5, job.box.low, job.box.high)

    monkeypatch.setitem(ATTACKS, "noise", Attack(corner, method.threat))
    noise = torch.stack([harm("noise") for _ in range(5)]).amax(0).mean()
    assert harm(name).mean() > 1.3 * noise.clamp(min=0)


def test_an_attack_that_cheats_is_brought_back_within_budget(monkeypatch):
    monkeypatch.setitem(ATTACKS, "cheat", Attack(lambda job: job.box.origin + 5))
    images, _ = attack("cheat", lambda x: x.mean((1, 2, 3)), X, ANOMALOUS, AttackConfig(EPS))
    assert float((images - X).abs().max()) == pytest.approx(EPS, abs=1e-6)
    assert torch.equal(images[ANOMALOUS], X[ANOMALOUS])  # it made them easier, so they stay clean


@pytest.mark.parametrize("name", ["knowledgeable-a", "knowledgeable-b"])
def test_a_knowledgeable_attack_with_no_weight_is_pgd(name, ae_model):
    setup = AttackConfig(EPS, 5, random_start=False, keep_worst=False, weight=0)
    plain = gain(ae_model.scorer, "pgd", setup)
    assert_close(gain(ae_model.scorer, name, setup), plain, rtol=1e-2, atol=1e-5)


def test_eot_sees_through_a_noisy_gradient():
    def scorer(x):
        return (x + 4 * torch.randn_like(x) * (x - x.detach())).mean((1, 2, 3))

    torch.manual_seed(0)
    alone, averaged = (gain(scorer, "fgsm", AttackConfig(EPS, draws=n)).mean() for n in (1, 40))
    assert averaged > 3 * alone


def test_auto_pgd_reviews_its_step_when_the_published_one_does():
    assert checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_l2_bim_finds_a_linear_optimum():
    weights = torch.randn(X.shape[1:], generator=torch.Generator().manual_seed(0)).to(DEVICE)
    grey = torch.full_like(X, 0.5)
    found = pgd(lambda x: (x * weights).sum((1, 2, 3)), Ball(grey, 1.0), 10)
    assert_close(found, grey + weights / weights.norm(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("model", ["ae_model", "whole_model"])
def test_our_attacks_are_as_strong_as_foolbox_at_equal_steps(model, request):
    pytest.importorskip("foolbox")
    from rivals import foolbox_pgd

    scorer = request.getfixturevalue(model).scorer
    torch.manual_seed(0)
    theirs = (Y * (scorer(foolbox_pgd(scorer, X, ANOMALOUS, EPS, 40)) - scorer(X))).mean()
    assert gain(scorer, "apgd", AttackConfig(EPS, 20, restarts=2)).mean() >= 0.999 * theirs
    assert gain(scorer, "pgd", AttackConfig(EPS, 40)).mean() >= 0.99 * theirs


@pytest.mark.parametrize(
    ("name", "setup"),
    [("pgd", AttackConfig(EPS)), ("apgd", AttackConfig(EPS)), ("framing", AttackConfig.paper(EPS))],
)
def test_attacks_get_off_a_black_background(name, setup):
    """A reconstruction is never quite black, so at black the gradient points out of the box."""
    torch.manual_seed(0)
    black, normal = torch.zeros_like(X), torch.zeros_like(ANOMALOUS)
    found = attack(name, lambda x: (x - 1e-3).square().mean((1, 2, 3)), black, normal, setup)
    assert (found.images[..., 0, :] > EPS / 2).float().mean() > 0.9
