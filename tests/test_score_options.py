"""Reasons, regions, thresholds and overlays on the command line."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import pytest
from made_up import parts, stained, write_images, write_video
from PIL import Image


@pytest.fixture
def score(cli, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *more: cli("score", line / "model.safetensors", "--format", "jsonl", *more)


def test_every_format_has_the_reason(score, line):
    bad = line / "bad/0.png"
    (row,) = score(bad).rows
    left, top, right, bottom = row["regions"][0]["box"]
    assert left <= 66 < right
    assert top <= 32 < bottom
    (cells,) = csv.DictReader(io.StringIO(score(bad, "--format", "csv").out))
    assert (cells["reason"], json.loads(cells["regions"])) == (row["reason"], row["regions"])
    assert row["reason"] in score(bad, "--format", "table").out


def test_threshold_and_min_area_change_the_verdict(score, line):
    bad = (line / "bad/0.png", "--fail-on-anomaly")
    (row,) = score(*bad).rows
    above = score(*bad, "--threshold", row["score"] + 1)
    assert (above.status, above.rows[0]["threshold"]) == (0, row["score"] + 1)
    area = max(region["area"] for region in row["regions"])
    assert [score(*bad, "--min-area", least).status for least in (area, area + 1)] == [1, 0]
    assert "finite" in score(*bad, "--threshold", "nan").err


def test_overlays_follow_the_folders_and_never_collide(score):
    for folder, suffix in [("a/good", ".png"), ("a/good", ".jpg"), ("a/good", ".jpg.png")]:
        write_images(Path(folder), parts(1), suffix)
    write_images(Path("b/good/late"), stained(parts(1)))
    write_video(Path("b/good/belt.mkv"), parts(2))
    for _ in range(2):  # they replace their own kind
        rows = score("a/good", "b/good", "--overlays", "out").rows
    assert [os.path.relpath(row["overlay"], "out") for row in rows] == [
        *("a/good/0.jpg.png", "a/good/0.jpg.png.png", "a/good/0.png"),
        *("b/good/belt.mkv/000000.png", "b/good/belt.mkv/000001.png", "b/good/late/0.png"),
    ]
    assert {Image.open(row["overlay"]).size for row in rows} == {(96, 64)}
    assert score("b/good", "--overlays", "one").rows[-1]["overlay"] == "one/late/0.png"


def test_overlays_replace_no_input_and_no_foreign_file(score):
    write_images(Path("new/bad"), stained(parts(1)))
    shutil.copytree("new", "mine")
    before = Path("new/bad/0.png").read_bytes()
    for folder, cause in [("new", "holds inputs"), ("mine", "not an earlier overlay")]:
        run = score("new", "--overlays", folder)
        assert (run.status, cause in run.err) == (2, True)
        assert Path(folder, "bad/0.png").read_bytes() == before
    assert score("new", "--overlays", "new/out").status == 0
    assert "holds inputs" in score("new", "--overlays", "new/out").err
