"""An audit never makes a detector look better than it is."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up import bars, footage, parts, rings, stained, write_images, write_video
from PIL import Image
from scipy import stats

import principals
from principals import PrincipalsError
from principals.auditing import canvas, uncertainty
from principals.data.classes import read_classes
from principals.methods.certified.scorer import CertifiedScorer
from principals.report import write_report

X = 0.2 + 0.6 * torch.rand(8, 1, 8, 8, generator=torch.Generator().manual_seed(1))
FGSM = {"attacks": ["fgsm"]}


def released(name):
    return principals.load(Path(__file__).parent / f"format2/{name}.safetensors")


def brightness(x):
    return x.mean((1, 2, 3))


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_running_out_of_memory_is_not_a_missing_gradient(stage):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    def detector(x):
        if x.requires_grad:
            fail() if stage == "forward" else x.register_hook(fail)
        return brightness(x)

    with pytest.raises(PrincipalsError, match="out of memory"):
        principals.audit(detector, X[:4], X[4:])


def test_a_named_gradient_attack_says_when_it_had_no_gradient():
    assert principals.audit(lambda x: x.numpy().mean((1, 2, 3)), X[:4], X[4:], **FGSM).masked
    assert not principals.audit(brightness, X[:4], X[4:], **FGSM).masked


@pytest.mark.parametrize("name", ["whole", "principals"])
def test_our_own_non_finite_scores_are_an_error(name):
    model = released(name)
    for weight in model.scorer.net.parameters():
        weight.fill_(torch.nan)
    with pytest.raises(PrincipalsError, match="NaN or infinite"):
        principals.audit(model, rings(2), bars(2), **FGSM)


def test_each_side_gets_only_the_classes_that_it_names(digits):
    audit = principals.audit(brightness, "mnist:2", ["mnist:7", "mnist:4"], **FGSM)
    classes = read_classes("mnist", "test")[1][[item.position for item in audit.items]]
    assert classes.tolist() == [2] * 10 + [7] * 10 + [4] * 10
    assert audit.anomalous.tolist() == [False] * 10 + [True] * 20
    with pytest.raises(PrincipalsError, match="mnist:2 is given as both"):
        principals.audit(brightness, "mnist:2", "mnist:2,7")


def test_a_set_with_defects_gives_each_side_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("PRINCIPALS_DATA", str(tmp_path))
    for folder, count in (("train/good", 1), ("test/good", 2), ("test/dent", 3)):
        write_images(tmp_path / "mvtec/bottle" / folder, rings(count))
    audit = principals.audit(brightness, "mvtec:bottle", "mvtec:bottle", **FGSM)
    found = [(Path(item.path).parent.name, item.anomalous) for item in audit.items]
    assert found == [("good", False)] * 2 + [("dent", True)] * 3


def test_a_video_scorer_reads_windows_as_its_model_does_when_grey_turns_to_colour(tmp_path):
    model, clip = released("video"), footage(130)
    clip[-6:, :8, :8, 0] = 255  # past the first batch
    good = write_video(tmp_path / "good.mov", footage(8))
    bad = write_video(tmp_path / "bad.mov", clip)
    expected = model.score([good, bad])
    for detector in (model, model.scorer):
        audit = principals.audit(detector, good, bad, eps=model.eps, **FGSM)
        np.testing.assert_allclose(audit.scores["clean"], expected, atol=1e-4, rtol=1e-4)
        np.testing.assert_allclose(audit.scores["certified"][:8], model.bounds(good)[1], atol=1e-3)
    assert audit.independent == (1, 1)


def test_saving_with_no_budget_changes_no_score(tmp_path):
    good, bad = ((x / 256 + 1e-3).astype(np.float32) for x in (rings(2), bars(2)))
    for _ in range(2):  # the second run replaces the first one's files
        audit = principals.audit(released("whole"), good, bad, eps=0, save_adversarial=tmp_path)
    assert np.array_equal(audit.scores["attacked"], audit.scores["clean"])
    (tmp_path / "scores.jsonl").write_text('{"mine": 1}')
    with pytest.raises(PrincipalsError, match="will not overwrite"):
        principals.audit(released("whole"), good, bad, save_adversarial=tmp_path)


@pytest.mark.parametrize("end", [0, 1])
def test_a_broken_bound_stops_the_audit(end, monkeypatch):
    honest = CertifiedScorer.bounds

    def broken(scorer, x, eps):
        ends = list(honest(scorer, x, eps))
        ends[end] = honest(scorer, x, 0)[end]
        return tuple(ends)

    monkeypatch.setattr(CertifiedScorer, "bounds", broken)
    with pytest.raises(AssertionError, match="passed a certified bound"):
        principals.audit(released("whole"), rings(2), bars(2), eps=0.1, **FGSM)


def test_unreadable_images_are_explained_and_do_not_hide_readable_ones(tmp_path):
    good, bad = write_images(tmp_path / "a", rings(2)), write_images(tmp_path / "b", bars(20))
    for at in range(1, 20):
        (bad / f"{at}.png").write_text("no")
    audit = principals.audit(brightness, good, bad, **FGSM)
    assert (len(audit.items), len(audit.failures)) == (3, 19)
    (bad / "0.png").write_text("no")
    with pytest.raises(PrincipalsError, match=r"no readable anomalous one .*not an image"):
        principals.audit(brightness, good, bad, **FGSM)


@pytest.mark.parametrize(("lost", "passes"), [(-0.2, True), (0.2, False)])
def test_a_check_says_what_its_figures_show(lost, passes):
    def detector(x):  # the gradient vanishes before the edge of the budget, if any is lost
        shift = (x - 0.5).mean((1, 2, 3))
        return shift.detach() + (shift - shift.detach()) * (shift.abs() < 0.1 * (1 - lost) - 0.012)

    grey = torch.full((2, 1, 4, 4), 0.5)
    check = principals.audit(detector, grey, grey, eps=0.1, steps=2, queries=2).checks[0]
    pgd, fgsm = map(float, re.findall(r"by ([\d.]+)", check.detail))
    assert "95%" in check.name
    assert check.passed == (pgd >= 0.95 * fgsm) == passes


def test_a_threshold_counts_flags_for_any_detector():
    levels = torch.tensor([0.1, 0.2, 0.45, 0.55, 0.48, 0.58, 0.8, 0.9]).view(8, 1, 1, 1)
    x = levels.expand(8, 1, 4, 4)
    audit = principals.audit(brightness, x[:4], x[4:], eps=0.1, threshold=0.5, **FGSM)
    assert audit.detections.values() == (0.75, 0.5, None)
    assert audit.false_alarms.values() == (0.25, 0.5, None)
    intervals = json.loads(json.dumps(audit.to_json(), allow_nan=False))["intervals"]
    assert intervals["detections"]["clean"] == pytest.approx([0.1941, 0.9937], abs=1e-4)
    assert set(intervals) == {"detections", "false_alarms", "auroc", "fpr_at_95_tpr", "attacks"}
    with pytest.raises(PrincipalsError, match="finite"):
        principals.audit(brightness, x[:4], x[4:], threshold=np.nan)


@pytest.mark.parametrize(("normal", "anomalous", "gap"), [(4, 4, 2), (20, 60, 1), (200, 30, 3)])
def test_intervals_cover_the_truth(normal, anomalous, gap):
    rng, covered = np.random.default_rng(0), []
    truths = stats.norm.cdf([gap / 2**0.5, stats.norm.ppf(0.95) - gap])
    for _ in range(100):
        good, bad = rng.normal(0, 1, normal), rng.normal(gap, 1, anomalous)
        ends = (
            uncertainty.of_auroc((bad[:, None] > good).mean(), normal, anomalous),
            uncertainty.of_fpr_at_95_tpr(good, bad, normal, anomalous),
        )
        covered.append([a <= truth <= b for truth, (a, b) in zip(truths, ends, strict=True)])
    assert np.mean(covered, 0).min() >= 0.92


def test_a_perfect_auroc_from_few_images_is_uncertain():
    few, many = (uncertainty.of_auroc(1.0, count, count) for count in (4, 400))
    assert (few[0] < 0.65, many[0] > 0.99, few[1], many[1]) == (True, True, 1, 1)
    assert uncertainty.of_auroc(0.0, 4, 4) == pytest.approx((0, 1 - few[0]))


def test_a_large_photo_is_attacked_about_as_hard_through_a_copy(monkeypatch, tmp_path):
    model = released("local")
    good, bad = (x.repeat(7, 1).repeat(7, 2)[:, 1:] for x in (parts(1, 1), stained(parts(1, 2))))
    options = {"attacks": ["pgd"], "steps": 5, "eps": 4 / 255}
    direct = principals.audit(model, good, bad, **options)
    for limit in ("LARGE_VALUES", "_COPY_VALUES"):
        monkeypatch.setattr(canvas, limit, 1000)
    copied = principals.audit(model, good, bad, save_adversarial=tmp_path, **options)
    assert copied.examples[0].attacked.numel() <= good.size / 4
    assert np.array_equal(copied.scores["certified"], direct.scores["certified"])
    harm = [np.abs(a.scores["attacked"] - a.scores["clean"]) for a in (copied, direct)]
    assert (harm[0] > 0.9 * harm[1]).all()
    saved = [
        json.loads(row)["files"][0] for row in (tmp_path / "scores.jsonl").read_text().splitlines()
    ]
    assert model.score(saved) == pytest.approx(copied.scores["attacked"], abs=1e-4)
    assert np.abs(np.asarray(Image.open(saved[0]), int) - good[0]).max() == 4
    write_report(copied, tmp_path / "page.html")
    assert "on small copies" in (tmp_path / "page.html").read_text()
