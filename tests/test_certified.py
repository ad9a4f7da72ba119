import copy

import numpy as np
import pytest
import torch
from made_up import bars, parts, rings, stained
from PIL import Image, ImageFilter
from principals.calibration import conformal

import principals
from principals import PrincipalsError
from principals.methods.synthesis.defects import by_tile


def mishaps(good):
    rng, picture = np.random.default_rng(0), Image.fromarray(good.squeeze())
    return {
        "black": good * 0,
        "flat": np.full_like(good, good.mean()),
        "noise": rng.integers(0, 256, good.shape, dtype=np.uint8),
        "noisy": (good + rng.normal(0, 60, good.shape)).clip(0, 255).astype(np.uint8),
        "inverted": 255 - good,
        "blurred": picture.filter(ImageFilter.GaussianBlur(len(good) / 6)),
        "dark": good // 3,
        "bright": (good * 2.0 + 40).clip(0, 255).astype(np.uint8),
        "another object": bars(1, 0, good.shape[:2], good.shape[2])[0],
    }


@pytest.mark.parametrize("mishap", mishaps(rings(1)[0]))
@pytest.mark.parametrize(("model", "make"), [("whole_model", rings), ("local_model", parts)])
def test_there_are_no_blind_spots(model, make, mishap, request):
    assert request.getfixturevalue(model).predict(mishaps(make(1, seed=5)[0])[mishap]).all()


def test_the_kind_and_size_follow_the_data(whole_model, local_model, video_model):
    assert (whole_model.spec.kind, whole_model.spec.size) == ("whole", (16, 16))
    assert (local_model.spec.kind, local_model.spec.size) == ("local", (64, 96))
    assert (video_model.spec.kind, video_model.spec.channels) == ("video", 1)
    assert principals.fit(rings(8, size=(32, 800)), steps=1).spec.size == (24, 640)


def test_defects_are_flagged_provably_and_the_heat_is_where_they_are(local_model):
    bad = stained(parts(8, seed=2))
    assert all(v.anomalous and v.certified for v in local_model.verdicts(bad))
    assert local_model.predict(parts(40, seed=3)).mean() <= 0.15
    (heat,) = local_model.heatmap(bad[:1].repeat(3, 1).repeat(3, 2))
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert heat.shape == (192, 288)
    assert abs(row / 3 - 32) < 8
    assert abs(column / 3 - 66) < 8


def test_a_hairline_crack_in_a_texture_is_flagged_provably():
    rng = np.random.default_rng(0)
    grain = rng.normal(130, 12, (50, 32, 32, 1)).repeat(2, 1).repeat(2, 2).astype(np.uint8)
    model, good = principals.fit(grain[:40], kind="local", steps=200), grain[40:]
    cracked, along = good.copy(), np.arange(20)
    cracked[:, 20 + along // 2, 15 + along] = 40
    assert model.bounds(cracked)[0].min() > model.bounds(good)[1].max()


def test_a_black_frame_in_the_good_folder_is_listed_and_still_flagged():
    good = parts(40)
    good[7] = 0
    model = principals.fit(good, steps=20)
    assert model.least_normal[0].path == "images[7]"
    assert model.predict(good[7]).all()


@pytest.mark.parametrize("strays", [0, 1, 3])
def test_defective_images_among_the_held_out_do_not_raise_the_threshold(local_model, strays):
    model, good = copy.copy(local_model), parts(40, seed=4)
    model.calibrate(np.concatenate([good, good[:strays] * 0]))
    assert model.threshold == pytest.approx(model.bounds(good)[1].max())
    assert model.calibration.strays == strays
    assert model.calibration.rate == pytest.approx((strays + 1) / (41 + strays))
    assert ("look defective" in str(model.calibration)) == bool(strays)


@pytest.mark.parametrize("method", ["certified", "ae"])
def test_ignored_pixels_do_not_count(method):
    mask = np.zeros((64, 96), bool)
    mask[26:38, 60:72] = True
    model = principals.fit(parts(40), method=method, ignore=mask, steps=200)
    good = parts(3, seed=1)
    assert np.array_equal(model.score(stained(good)), model.score(good))
    assert model.predict(stained(good, left=10)).all()
    with pytest.raises(PrincipalsError, match="the mask is 64x96"):
        principals.fit(parts(20), ignore=mask.T)


@pytest.mark.parametrize("kind", ["whole", "local"])
def test_outliers_are_learned_from_and_recorded(kind):
    odd = rings(28, seed=1)
    odd[:, :4, :4] = 120

    def margin(**extra):
        model = principals.fit(rings(40), kind=kind, steps=60, **extra)
        box = model.scorer.box(
            torch.tensor(odd[20:]).permute(0, 3, 1, 2).to(model.scorer.pooling.offset) / 255, 0
        )
        return model.origin.outliers, model.scorer.net_bounds(box).low.mean()

    (none, without), (count, with_them) = margin(), margin(outliers=odd[:20])
    assert (none, count) == (0, 20)
    assert with_them > without


def test_tiles_go_back_where_they_came_from():
    x = torch.rand(2, 3, 256, 384)
    shapes = []
    assert torch.equal(by_tile(x, lambda tiles: shapes.append(tiles.shape) or 2 * tiles), 2 * x)
    assert shapes == [(12, 3, 128, 128)]


def test_the_threshold_is_on_upper_bounds_of_unseen_images(whole_model, tmp_path):
    whole_model.save(tmp_path / "copy")
    model, fresh = principals.load(tmp_path / "copy"), rings(99, seed=7)
    model.calibrate(fresh, 0.05)
    assert model.threshold == np.sort(model.bounds(fresh)[1])[-5]
    model.calibrate(rings(120), 0.05)  # the training set: only its held-out part counts
    assert model.calibration.images == 30


@pytest.mark.parametrize(("images", "asked", "given"), [(199, 0.05, 0.05), (24, 0.01, 0.04)])
def test_the_false_alarm_rate_and_its_upper_bound_hold(images, asked, given):
    draws = np.random.default_rng(0).random((3000, images), np.float32)
    found = [conformal(scores, asked, False) for scores in draws]
    true_rates = 1 - np.array([calibration.threshold for calibration in found])
    assert found[0].rate == pytest.approx(given)
    assert true_rates.mean() == pytest.approx(given, rel=0.06)
    assert (true_rates <= found[0].rate_95).mean() == pytest.approx(0.95, abs=0.012)
    assert ("they support 4.00%" in str(found[0])) == (given > asked)
