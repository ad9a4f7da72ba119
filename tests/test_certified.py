from functools import partial

import numpy as np
import pytest
import torch
from made_up import bars, floats, parts, rings, stained, write_images
from PIL import Image, ImageFilter

import principals
from principals import PrincipalsError
from principals.methods import Request, TrainingData
from principals.methods.certified import Certified
from principals.methods.certified.recipes.base import ALIGNED, NO_LAYOUT
from principals.methods.certified.recipes.detail import learn_envelopes
from principals.methods.certified.recipes.local import Local
from principals.methods.certified.recipes.whole import Whole
from principals.methods.synthesis.defects import by_tile
from principals.nn.interval import Interval

certified = partial(principals.fit, method="certified")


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
@pytest.mark.parametrize(
    ("model", "make"), [("whole_model", rings), ("local_model", parts), ("paired_model", parts)]
)
def test_there_are_no_blind_spots(model, make, mishap, request):
    assert request.getfixturevalue(model).predict(mishaps(make(1, seed=5)[0])[mishap]).all()


def test_the_kind_and_size_follow_the_data(whole_model, local_model, video_model):
    assert (whole_model.spec.kind, whole_model.spec.size) == ("whole", (16, 16))
    assert (local_model.spec.kind, local_model.spec.size) == ("local", (64, 96))
    assert (video_model.spec.kind, video_model.spec.channels) == ("video", 1)
    strip = certified(rings(8, size=(32, 800)), steps=1).spec
    assert (strip.size, strip.coarse) == ((32, 800), (24, 640))


@pytest.mark.parametrize(
    ("asked", "size", "coarse"),
    [
        (None, (256, 256), (128, 128)),
        (512, (512, 512), (256, 256)),
        ((127, 135), *[(127, 135)] * 2),
    ],
)
def test_the_network_sees_half_of_a_large_size_and_no_more_than_a_small_one(asked, size, coarse):
    spec = Certified.plan(Request("certified", "local", 1, (900, 900), asked))
    assert spec.size == size
    assert np.allclose(spec.coarse, coarse, atol=7)
    assert all(np.less_equal(spec.coarse, size))


def test_layout_tells_aligned_parts_from_textures():
    noise = torch.rand(40, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    part = torch.linspace(0, 1, 16).expand_as(noise)

    def share(x):
        return TrainingData(x, 0.0).layout

    assert abs(share(noise)) < 0.02 < NO_LAYOUT
    assert share(part.lerp(noise, 0.1)) > ALIGNED
    assert share(part.lerp(noise, 0.5)) == pytest.approx(0.53, abs=0.03)


def test_whole_pictures_with_no_layout_get_a_shorter_fit():
    photographs, digits = torch.rand(40, 3, 16, 16), floats(rings(40))
    steps = [Whole.steps_for(TrainingData(x, 8 / 255)) for x in (photographs, digits)]
    assert steps == [900, 2500]
    model = certified(photographs, steps=40)
    assert model.predict(torch.zeros(1, 3, 16, 16)).all()


def test_raising_a_lattice_of_logits_does_not_lower_the_loss():
    """A network that learns such a lattice gives good pictures and faint defects one score."""
    recipe, spoiled = Local(None, None, 1), torch.zeros(1, 1, 12, 12, dtype=torch.bool)
    spoiled[:, :, :6] = True

    def least_loss(pattern):
        levels = torch.linspace(-6, 2, 33)
        maps = (level + pattern for level in levels)
        return min(recipe._loss(Interval(x, x), spoiled, ~spoiled) for x in maps)

    flat, lattice = torch.zeros(2, 1, 1, 12, 12)
    lattice[:, :, 1::3, 1::3] = 1
    assert least_loss(lattice) > least_loss(flat)


def boards(count, seed):
    """Black tracks on white, in a layout of their own on each."""
    rng, images = np.random.default_rng(seed), np.full((count, 160, 160), 255, np.uint8)
    for image in images:
        for at in rng.choice(np.arange(8, 150, 16), 4, replace=False) + rng.integers(4):
            image[at : at + 5] = 0
    return images[..., None]


def test_envelopes_prove_a_nick_of_a_few_pixels():
    torch.manual_seed(0)
    envelopes, highest = learn_envelopes(TrainingData(floats(boards(24, 0)), 2 / 255), 100)
    good = boards(8, 1)
    nicked = good.copy()
    for image in nicked:
        top = int(image[:, 0, 0].argmin())
        image[top : top + 3, 70:73] = 255
    usual, flawed = (envelopes(floats(x)).amax((1, 2, 3)) for x in (good, nicked))
    assert usual.median().abs() < 0.2
    assert flawed.min() - envelopes.reach(2 / 255) > highest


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
    model, good = certified(grain[:40], kind="local", steps=200), grain[40:]
    cracked, along = good.copy(), np.arange(20)
    cracked[:, 20 + along // 2, 15 + along] = 40
    assert model.bounds(cracked)[0].min() > model.bounds(good)[1].max()


def test_a_black_frame_in_the_good_folder_is_listed_and_still_flagged():
    good = parts(40)
    good[7] = 0
    model = certified(good, steps=20)
    assert [verdict.path for verdict in model.suspects] == ["images[7]"]
    assert model.predict(good[7]).all()


@pytest.mark.parametrize("method", ["certified", "ae", "paired"])
def test_ignored_pixels_do_not_count(method):
    mask = np.zeros((64, 96), bool)
    mask[26:38, 60:72] = True
    model = principals.fit(parts(40), method=method, ignore=mask, steps=80, tolerance=0)
    good = parts(3, seed=1)
    assert np.array_equal(model.score(stained(good)), model.score(good))
    assert model.predict(stained(good, left=10)).all()
    with pytest.raises(PrincipalsError, match="the mask is 64x96"):
        certified(parts(20), ignore=mask.T)


def test_whole_outliers_are_learned_from_and_recorded():
    odd = rings(28, seed=1)
    odd[:, :4, :4] += 24  # faint, since a strong mark is flagged without being taught

    def margin(**extra):
        model = principals.fit(rings(40), steps=120, **extra)
        boxes = (model.scorer.box(floats(x), 0) for x in (odd[20:], rings(8, seed=2)))
        marked, good = (model.scorer.net_bounds(box).low.mean() for box in boxes)
        return model.origin.outliers, marked - good

    (none, without), (count, with_them) = margin(), margin(outliers=odd[:20])
    assert (none, count) == (0, 20)
    assert with_them > without + 0.3


def test_tiles_go_back_where_they_came_from():
    x = torch.rand(2, 3, 256, 384)
    shapes = []
    assert torch.equal(by_tile(x, lambda tiles: shapes.append(tiles.shape) or 2 * tiles), 2 * x)
    assert shapes == [(12, 3, 128, 128)]


@pytest.mark.parametrize("masked", [True, False])
def test_a_few_real_defects_make_their_kind_provable(masked, tmp_path):
    def flawed(images, seed):
        """Too fine and too faint for any made-up defect to teach."""
        images, masks = images.copy(), np.zeros((*images.shape[:3], 1), np.uint8)
        for image, mask, left in zip(
            images, masks, np.random.default_rng(seed).integers(36, 50, 99), strict=False
        ):
            image[26:38, left : left + 12, 2] += 24
            mask[26:38, left : left + 12] = 1
        return images, masks

    known, masks = flawed(parts(6, seed=1), 0)
    write_images(tmp_path, known)
    for at, mask in enumerate(masks if masked else ()):
        Image.fromarray(mask[..., 0]).save(tmp_path / f"{at}_mask.png")
    model = certified(parts(40), steps=150, outliers=tmp_path)
    assert model.origin.outliers == 6
    new, good = flawed(parts(10, seed=2), 1)[0], parts(10, seed=3)
    assert np.median(model.bounds(new)[0]) > model.bounds(good)[1].max() + 1


def test_a_mask_of_another_shape_than_its_outlier_is_refused(tmp_path):
    write_images(tmp_path / "bad/stain", stained(parts(1)))
    (picture,) = (tmp_path / "bad/stain").iterdir()
    (tmp_path / "masks/stain").mkdir(parents=True)
    Image.new("L", (64, 96), 255).save(tmp_path / "masks/stain" / picture.name)
    with pytest.raises(PrincipalsError, match="does not fit its 64x96 picture"):
        certified(parts(12), steps=1, outliers=tmp_path / "bad")


def test_a_verdict_runs_the_envelopes_once(local_model):
    seen = []
    with local_model.scorer.envelopes.register_forward_hook(lambda _, x, y: seen.append(len(y))):
        verdicts = list(local_model.verdicts(parts(3, seed=1)))
    assert sum(seen) == len(verdicts) == 3
