"""Thresholds on folders as they really come, and the rates that are printed for them."""

import copy

import numpy as np
import pytest
import torch
from made_up import parts, rings, stained, write_images
from PIL import Image, ImageFilter

import principals
from principals import PrincipalsError, screening
from principals.methods.certified.scorer import CertifiedScorer
from principals.thresholding import Evidence, conformal

NO_MARKS = torch.zeros(0, dtype=torch.long)


def threshold_of(scores, suspects, rate):
    evidence = Evidence.none([None] * scores.shape[1], NO_MARKS).plus(scores, suspects, NO_MARKS)
    return conformal(evidence, rate)


@pytest.mark.parametrize(("images", "asked", "given"), [(199, 0.05, 0.05), (24, 0.01, 0.04)])
def test_the_false_alarm_rate_and_its_upper_bound_hold(images, asked, given):
    draws = torch.rand(2000, images, 1, generator=torch.Generator().manual_seed(0))
    found = [threshold_of(scores, scores[:, 0] < 0, asked)[1] for scores in draws]
    true_rates = 1 - np.array([calibration.threshold for calibration in found])
    assert found[0].rate == pytest.approx(given)
    assert true_rates.mean() == pytest.approx(given, rel=0.06)
    assert (true_rates <= found[0].rate_95).mean() == pytest.approx(0.95, abs=0.015)
    assert ("calibrate with more" in str(found[0])) == (given > asked)


def population(kind, count, generator):
    """Scores and thumbnails of good pictures."""
    scores, looks = (
        torch.randn(count, generator=generator),
        torch.randn(count, 6, generator=generator),
    )
    if kind == "long tail":
        return scores.exp(), looks
    rare = torch.rand(count, generator=generator) < (0.08 if kind == "variant" else 0)
    return scores + 8 * rare, looks + 10 * rare[:, None]


def screened(scores, looks, rate):
    suspects = screening.suspects(scores, screening.Likeness(looks, torch.arange(len(looks))), 0)
    return threshold_of(scores[:, None], suspects, rate)[1]


@pytest.mark.parametrize("count", [50, 300])
@pytest.mark.parametrize("kind", ["plain", "variant", "long tail"])
def test_printed_rates_stay_true_when_good_pictures_are_screened(kind, count):
    generator = torch.Generator().manual_seed(0)
    new = population(kind, 100_000, generator)[0]
    found = [screened(*population(kind, count, generator), 0.01) for _ in range(300)]
    true_rates = np.array([float((new > c.threshold).float().mean()) for c in found])
    assert true_rates.mean() <= 1.1 * np.mean([c.rate for c in found])
    assert np.mean(true_rates <= [c.rate_95 for c in found]) >= 0.93
    if count == 300 and kind != "long tail":
        assert true_rates.mean() < 0.012


@pytest.mark.parametrize("share", [0.02, 0.1])
def test_defects_among_the_good_hardly_move_the_threshold(share):
    generator = torch.Generator().manual_seed(0)
    scores, looks = population("plain", 300, generator)
    clean, count = screened(scores, looks, 0.01), round(300 * share)
    scores[:count] = 6 + 10 * torch.rand(count, generator=generator)
    dirty = screened(scores, looks, 0.01)
    assert count <= dirty.suspects <= count + 1
    assert dirty.threshold < clean.threshold + 1


def scattered(count, seed):
    places = np.random.default_rng(seed).integers((0, 0), (52, 84), (count, 2))
    return np.concatenate([stained(parts(1, seed + at), *place) for at, place in enumerate(places)])


@pytest.mark.parametrize("method", ["paired", "certified"])
def test_defects_in_the_good_folder_are_listed_and_left_out(method):
    model = principals.fit(np.concatenate([scattered(4, 1), parts(40)]), method=method, steps=150)
    assert {verdict.path for verdict in model.suspects} >= {f"images[{at}]" for at in range(4)}
    assert len(model.suspects) <= 5
    assert model.predict(scattered(10, 20)).mean() >= 0.9


def test_defects_of_one_kind_do_not_hide_each_other():
    bad = np.concatenate([scattered(2, 1), stained(parts(3, seed=9))])
    model = principals.fit(np.concatenate([bad, parts(50)]), method="pretrained", size=(84, 126))
    assert {verdict.path for verdict in model.suspects} >= {f"images[{at}]" for at in range(5)}
    assert model.predict(stained(parts(4, seed=10))).all()


def test_suspects_can_be_kept(short_training):
    data = np.concatenate([scattered(2, 1), parts(20)])
    model = principals.fit(data, method="pretrained", keep_suspects=True)
    assert (list(model.suspects), model.origin.images) == ([], 22)


def test_a_burst_counts_once_and_is_not_taken_for_video(tmp_path):
    rng = np.random.default_rng(0)
    shots = parts(24).repeat(5, 0) + rng.normal(0, 0.7, (120, 64, 96, 3))
    folder = write_images(tmp_path, shots.round().clip(0, 255).astype(np.uint8))
    model = principals.fit(folder, method="certified", steps=5)
    assert model.spec.kind == "local"
    assert model.calibration.images <= 8
    assert model.origin.images % 5 == 0


def test_calibrate_adds_to_the_evidence_unless_the_line_has_changed(whole_model):
    model, fresh = copy.deepcopy(whole_model), rings(99, seed=7)
    before = model.calibration.images
    model.calibrate(fresh[:3])
    assert model.calibration.images == before + 3
    assert model.threshold >= whole_model.threshold
    model.calibrate(
        np.concatenate([rings(120), fresh[:3]]).repeat(3, 3)
    )  # all known, though now RGB
    assert model.calibration.images == before + 3
    model.calibrate(fresh, 0.05, line_changed=True, keep_suspects=True)
    assert model.threshold == np.sort(model.bounds(fresh)[1])[-5]


@pytest.mark.parametrize("name", ["local_model", "paired_model"])
def test_calibrate_names_suspects_and_both_thresholds(name, request, cli, tmp_path):
    request.getfixturevalue(name).save(tmp_path / "model")
    write_images(tmp_path / "new", np.concatenate([scattered(2, 1), parts(30, seed=4)]))
    run = cli("calibrate", tmp_path / "model", tmp_path / "new")
    assert "threshold: was " in run.out
    assert all(f"new/{at}.png" in run.out for at in (0, 1))
    assert principals.load(tmp_path / "model").predict(scattered(10, 20)).all()
    with pytest.raises(PrincipalsError, match="--line-changed"):
        principals.load(tmp_path / "model").calibrate(parts(10, seed=5) // 2)


@pytest.mark.parametrize("name", ["local_model", "paired_model"])
def test_ordinary_line_variation_passes_and_gross_faults_do_not(name, request):
    model, good = request.getfixturevalue(name), parts(20, seed=6)
    for changed in (np.roll(good, 3, 2), np.roll(good, -2, 1), 0.9 * good, 1.1 * good):
        assert model.predict(changed.clip(0, 255).astype(np.uint8)).mean() <= 0.1
    half_lit = good[0].copy()
    half_lit[:, :48] //= 2
    assert model.predict(
        [half_lit, Image.fromarray(good[0]).filter(ImageFilter.GaussianBlur(10))]
    ).all()


def test_no_tolerance_flags_what_the_usual_one_lets_pass():
    model = principals.fit(parts(40), method="pretrained", tolerance=0)
    assert model.predict((0.9 * parts(10, seed=6)).astype(np.uint8)).mean() > 0.5


def test_a_fit_says_what_it_can_see(local_model):
    assert local_model.self_check.passed
    assert "most strong marks from" in local_model.summary()["self-check"]


def test_a_fit_that_learned_nothing_tries_again_and_then_fails(monkeypatch, caplog):
    monkeypatch.setattr("principals.methods.certified.recipes.whole.Whole.default_steps", 10)
    monkeypatch.setattr(CertifiedScorer, "forward", lambda _, x: 0 * x.mean((1, 2, 3)))
    with pytest.raises(PrincipalsError, match="two fits learned nothing"):
        principals.fit(rings(20))
    assert caplog.text.count("this fit learned nothing") == 2


def test_a_score_that_is_not_finite_is_never_normal(local_model):
    model = copy.deepcopy(local_model)
    model.scorer.coarse.pooling.offset.fill_(torch.nan)
    assert all(isinstance(v, principals.Failure) for v in model.verdicts(parts(2), overlay=True))
    with pytest.raises(PrincipalsError, match="not a finite number"):
        model.predict(parts(2))


def test_fit_works_under_inference_mode_and_its_model_can_be_attacked(short_training):
    with torch.inference_mode():
        model = principals.fit(parts(12), steps=5)
        model.score(parts(1))
    x = torch.rand(1, 3, 64, 96, device=model.scorer.certified.level.device, requires_grad=True)
    assert torch.autograd.grad(model.scorer.pretrained(x), x)[0].any()
