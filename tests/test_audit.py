import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from made_up import bars, footage, rings, write_images, write_video
from PIL import Image

import principals
from principals import PrincipalsError, metrics
from principals.support.outputs import RECOGNISERS

EPS = 4 / 255
WEIGHTS = torch.randn(1, 8, 8, generator=torch.Generator().manual_seed(0))
X = 0.2 + 0.6 * torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(1))
QUICK = {"steps": 5, "restarts": 1, "queries": 20}


def linear(x):
    return (x * WEIGHTS).sum((1, 2, 3))


@pytest.mark.parametrize(
    ("scorer", "masked"),
    [
        (linear, False),
        (lambda x: linear(x.detach()), True),
        (lambda x: linear(x.detach()) + 0 * x.sum((1, 2, 3)), True),
        (lambda x: linear(2 * x.detach() - x), True),
        (lambda x: (x.numpy() * WEIGHTS.numpy()).sum((1, 2, 3)), True),
    ],
    ids=["plain", "blocked", "zero", "reversed", "numpy"],
)
def test_the_default_audit_finds_a_linear_optimum(scorer, masked):
    audit = principals.audit(scorer, X[:20], X[20:], eps=EPS, queries=100)
    reach = EPS * WEIGHTS.abs().sum() * torch.tensor([1] * 20 + [-1] * 20)
    np.testing.assert_allclose(audit.scores["attacked"], linear(X) + reach, atol=1e-4)
    assert (audit.masked, audit.auroc.certified) == (masked, None)
    assert all(check.passed for check in audit.checks) != masked


def test_a_constant_scorer_gets_one_half_and_fails_the_checks():
    audit = principals.audit(lambda x: torch.zeros(len(x)), X[:4], X[4:8], **QUICK)
    assert audit.auroc.values() == (0.5, 0.5, None)
    assert not audit.checks[-1].passed


def test_a_random_scorer_gets_eot_and_a_module_keeps_its_mode():
    noisy = principals.audit(
        lambda x: linear(x + 0.01 * torch.randn_like(x)), X[:4], X[4:8], **QUICK
    )
    assert noisy.settings["draws"] == 8
    module = torch.nn.Sequential(
        torch.nn.BatchNorm2d(1), torch.nn.Flatten(), torch.nn.Linear(64, 1)
    )
    assert principals.audit(module, X[:4], X[4:8], **QUICK).settings["draws"] == 1
    assert module.training
    assert module[0].num_batches_tracked == 0
    assert module[2].weight.grad is None


@pytest.mark.parametrize(
    ("scorer", "cause"),
    [(lambda x: x, "one score for each"), (lambda x: linear(x) / 0, "infinite"), (3, "callable")],
)
def test_a_broken_scorer_is_refused(scorer, cause):
    with pytest.raises(PrincipalsError, match=cause):
        principals.audit(scorer, X[:4], X[4:8])


def test_attacks_with_their_own_budget_stand_apart(ae_model):
    def run(*names):
        return principals.audit(ae_model, rings(8, 1), bars(8), attacks=names, steps=3)

    both = run("fgsm", "framing")
    assert both.apart == ["framing"]
    assert np.array_equal(both.scores["attacked"], run("fgsm").scores["attacked"])
    assert list(run("multadv").attacks) == ["multadv", "pgd"]


def test_the_transfer_attack_trains_its_own_substitute(video_model, short_training, tmp_path):
    clip, labels = write_video(tmp_path / "a.mov", footage(40, 7)), tmp_path / "labels.csv"
    labels.write_text("video,first_frame,last_frame\na.mov,30,39\n")
    audit = principals.audit(video_model, clip, labels=labels, attacks=["transfer"], steps=2)
    assert (audit.scores["attacked"] != audit.scores["clean"]).any()


def test_saved_images_are_within_budget_and_get_the_reported_score(ae_model, tmp_path):
    good, bad = write_images(tmp_path / "a", rings(4, 1)), write_images(tmp_path / "b", bars(4))
    out = tmp_path / "out"
    audit = principals.audit(ae_model, good, bad, eps="2.5/255", save_adversarial=out, **QUICK)
    rows = [json.loads(line) for line in (out / "scores.jsonl").read_text().splitlines()]
    assert [row["score"] for row in rows] == audit.scores["attacked"].tolist()
    for row in rows:
        saved, clean = (np.array(Image.open(p), int) for p in (row["files"][0], row["path"]))
        assert np.abs(saved - clean).max() == 2
        assert ae_model.score(row["files"]) == pytest.approx(row["score"], rel=1e-3)


def test_metrics():
    labels, scores = [0] * 20 + [1] * 4, [*range(20), 5, 18, 18.5, 30]
    assert metrics.auroc(labels, scores) == pytest.approx((5.5 + 18.5 + 19 + 20) / 80)
    assert metrics.fpr_at_95_tpr(labels, scores) == 0.5


def test_the_command_takes_a_factory(cli, tmp_path, monkeypatch, line):
    (tmp_path / "my_detector.py").write_text(
        "def make():\n    return lambda x: x[:, 2].mean((1, 2))\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    sides = ("--normal", line / "good", "--anomalous", line / "bad")
    run = cli(
        "audit",
        "my_detector:make",
        *sides,
        "--attack",
        "fgsm",
        "--eps",
        "8/255",
        "--threshold",
        "0",
        "--json",
        "a.json",
    )
    record = json.loads((tmp_path / "a.json").read_text())
    assert run.status == 0
    assert record["auroc"] == {"clean": 1.0, "attacked": 0.0, "certified": None}
    assert (record["eps"], record["attacks"]) == (8 / 255, {"fgsm": 0.0})
    assert record["summary"]["defects_flagged"]["flagged"] == 6
    assert record["summary"]["defects_provably_flagged"] is None
    assert run.out.splitlines()[2].split()[:6] == ["defects", "flagged", "6", "of", "6", "100.0%"]
    assert "1.000 (0.68 to 1.00)" in run.out
    assert RECOGNISERS["audit record"](tmp_path / "a.json")


@pytest.fixture(scope="module")
def video_report(tmp_path_factory, video_model):
    from principals.report import write_report

    folder = tmp_path_factory.mktemp("report")
    name = "<img src=x onerror=document.write(6*7)>$x^$.mov"
    write_video(folder / name, np.concatenate([footage(24, 30), footage(12, 30, speed=3)]))
    (folder / "labels.csv").write_text(f"video,first_frame,last_frame\n{name},24,35\n")
    audit = principals.audit(video_model, folder, labels=folder / "labels.csv", **QUICK)
    write_report(audit, folder / "report.html")
    return audit, folder / "report.html"


def test_the_report_is_whole_and_self_contained(video_report):
    audit, path = video_report
    page = path.read_text()
    assert all(f"<b>{figure:.3f}</b>" in page for figure in audit.auroc.values())
    assert all(part in page for part in ("Timeline", "Hardest", "false alarms", "Gradient leaking"))
    assert RECOGNISERS["audit report"](path)
    assert "&lt;img src=x" in page
    assert all(link.startswith('"data:') for link in re.findall(r"<img src=(.{6})", page))


def test_the_report_in_a_browser(video_report, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path}", f"--screenshot={tmp_path / 'page.png'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *flags, "--window-size=1100,2000", "--dump-dom", video_report[1].as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout
    assert '<img src="x"' not in dom
    colours = Image.open(tmp_path / "page.png").convert("RGB").getcolors(1 << 24)
    assert len(colours) > 500  # the plots and pictures were drawn
