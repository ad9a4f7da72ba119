import copy

import numpy as np
import pytest
from made_up import bars, footage, parts, rings, stained
from PIL import Image, ImageFilter

from principals.explaining.regions import locate, regions

MODELS = ["local_model", "paired_model"]


@pytest.mark.parametrize("enlarged", [1, 5])
@pytest.mark.parametrize("name", MODELS)
def test_a_local_defect_has_a_region_in_the_files_own_pixels(name, enlarged, request):
    bad = stained(parts(1, seed=1)).repeat(enlarged, 1).repeat(enlarged, 2)
    (verdict,) = request.getfixturevalue(name).verdicts(bad, heat=True)
    (region,), row = verdict.regions, verdict.row()
    assert verdict.reason == row["reason"] == "a local defect"
    assert row["regions"] == [
        {"box": list(region.box), "area": region.area, "score": verdict.score}
    ]
    np.testing.assert_allclose(np.divide(region.box, enlarged), (60, 26, 72, 38), atol=6)
    assert verdict.mask.sum() == pytest.approx(region.area, rel=0.2)


@pytest.mark.parametrize("name", MODELS)
def test_a_fault_of_the_whole_picture_is_named(name, request):
    good, rng = parts(1, seed=1)[0], np.random.default_rng(0)
    faults = {
        "too dark": good // 3,
        "too bright": (good + 110.0).clip(0, 255).astype(np.uint8),
        "out of focus": Image.fromarray(good).filter(ImageFilter.GaussianBlur(10)),
        "too noisy": (good + rng.normal(0, 30, good.shape)).clip(0, 255).astype(np.uint8),
    }
    verdicts = list(request.getfixturevalue(name).verdicts([*faults.values()]))
    assert [verdict.reason for verdict in verdicts] == list(faults)
    assert all(verdict.row()["regions"] == [] for verdict in verdicts)


def test_other_reasons(whole_model, video_model):
    assert {
        v.reason for v in whole_model.verdicts(rings(3, 1)[:, :, ::-1] // 2 + bars(3) // 2)
    } == {"unlike anything seen"}
    frozen = list(video_model.verdicts(footage(30, seed=20)[[5] * 20]))
    assert frozen[-1].reason == "frozen feed"
    assert frozen[0].reason is None
    assert "reason" not in frozen[0].row()


@pytest.mark.parametrize("seed", range(20))
def test_any_heat_gives_ordered_regions_inside_the_picture(seed):
    rng = np.random.default_rng(seed)
    heat = (rng.normal(size=rng.integers(1, 20, 2)) * (seed % 5 > 0)).astype(np.float32)
    height, width = rng.integers(20, 500, 2).tolist()
    found = regions(locate(heat, rng.normal(0, 2)), (height, width), score=3.0, threshold=1.0)
    scores = [region.score for region in found]
    assert scores == sorted(scores, reverse=True)
    assert scores[0] == 3
    assert scores[-1] > 1
    for (left, top, right, bottom), area, _ in (vars(region).values() for region in found):
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height
        assert 1 <= area <= (right - left) * (bottom - top)


def test_two_defects_get_a_region_each(paired_model):
    (verdict,) = paired_model.verdicts(stained(stained(parts(1, seed=1)), top=4, left=6))
    assert {region.box[0] > 48 for region in verdict.regions[:2]} == {False, True}


def test_a_minimum_area_drops_specks_and_the_proof_of_a_flag(local_model):
    data = [*stained(parts(1, seed=1)), parts(1, seed=1)[0] // 3, *parts(1, seed=1)]

    def outcomes(min_area):
        return [(v.anomalous, v.certified) for v in local_model.verdicts(data, min_area=min_area)]

    assert outcomes(0) == [(True, True), (True, True), (False, True)]
    assert outcomes(10) == [(True, False), (True, False), (False, True)]
    assert outcomes(2000) == [(False, False), (True, False), (False, True)]


def test_a_flag_from_a_lowered_threshold_still_has_a_place(paired_model):
    model = copy.copy(paired_model)
    model.threshold = float(model.score(parts(3, seed=1)).min()) - 1e-3
    assert all(verdict.regions for verdict in model.verdicts(parts(3, seed=1)))


def test_an_overlay_marks_the_defect_and_leaves_the_rest(paired_model):
    good = parts(1, seed=1)
    clean, bad = paired_model.verdicts([*good, *stained(good)], overlay=True)
    assert np.array_equal(clean.overlay, good[0])
    outline = np.argwhere((np.array(bad.overlay) == (255, 235, 0)).all(2))
    np.testing.assert_allclose(outline.mean(0), (32, 66), atol=3)
    assert np.array_equal(np.array(bad.overlay)[2:-2, 2:20], good[0, 2:-2, 2:20])


def test_a_picture_of_another_sort_is_never_called_normal(local_model, caplog):
    model, grey = copy.copy(local_model), parts(2, seed=1)[..., :1]
    model.threshold = 1e6
    assert model.predict(grey).all()
    assert "it is grey" in caplog.text
    assert all("it is grey" in failure.error for failure in model.verdicts(grey))
