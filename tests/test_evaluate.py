"""`evaluate`, from Python and from the command line."""

import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from made_up import footage, parts, stained, write_images, write_video
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

import principals
from principals import PrincipalsError
from principals.methods.paired import CAP
from principals.report import write_report

HOSTILE = "<script>&\x1b[2J"


@pytest.fixture
def sorted_parts(tmp_path):
    """One of the good parts is stained, and two of the `faint` defects are not there at all."""
    test = tmp_path / "set/test"
    write_images(test / "good", [*parts(5, 1), *stained(parts(1, 4))])
    write_images(test / "stain", stained(parts(4, 2)))
    write_images(test / "faint", [*parts(2, 3), *stained(parts(1, 5))])
    return test


def write_masks(folder, count, shape=(64, 96)):
    folder.mkdir(parents=True)
    mask = np.zeros((64, 96), np.uint8)
    mask[26:38, 60:72] = 255
    for at in range(count):
        Image.fromarray(mask).resize(shape[::-1], 0).save(folder / f"{at}_mask.png")
    return mask > 0


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def overlays(self):
        return [a["src"] for tag, a in self.tags if tag == "img" and "heat" in a["alt"]]


def test_figures_follow_from_the_scores_and_mistakes_are_named(local_model, sorted_parts):
    found = principals.evaluate(local_model, sorted_parts)
    scores = local_model.score([sorted_parts / name for name in ("good", "stain", "faint")])
    labels = np.arange(13) >= 6
    assert found.auroc == pytest.approx(roc_auc_score(labels, scores))
    assert found.average_precision == pytest.approx(average_precision_score(labels, scores))
    assert (found.detected, found.missed, found.false_alarms) == (5, 2, 1)
    assert {name: tally[:2] for name, tally in found.by_type.items()} == {
        "stain": (4, 4),
        "faint": (1, 3),
    }
    assert {*map(str, found.misses)} == {str(sorted_parts / f"faint/{at}.png") for at in (0, 1)}
    assert [*map(str, found.false_rejects)] == [str(sorted_parts / "good/5.png")]
    assert (found.pixel_auroc, found.aupro, found.familiar) == (None, None, 0)
    sides = {"normal": sorted_parts / "good", "anomalous": [*sorted_parts.glob("[fs]*")]}
    assert principals.evaluate(local_model, **sides).auroc == found.auroc


def test_training_pictures_are_noticed_and_the_model_is_left_alone(local_model):
    good, before = [*parts(300)[:3], *parts(2, 1)], local_model.calibration
    found = principals.evaluate(local_model, good, stained(parts(2, 2)), threshold=1e9)
    assert (found.familiar, found.detected, local_model.calibration) == (3, 0, before)


@pytest.mark.parametrize("name", ["local_model", "paired_model"])
def test_each_row_does_what_it_says(name, request, sorted_parts):
    model = replace(request.getfixturevalue(name))
    found = principals.evaluate(model, sorted_parts)
    assert found.thresholds
    for row in found.thresholds:
        assert name != "paired_model" or abs(row.threshold) < CAP
        model.calibration = found.calibration(row.row)
        again = principals.evaluate(model, sorted_parts)
        assert (again.missed, again.false_alarms) == (row.escapes, row.false_rejects)
        assert again.thresholds == found.thresholds


def test_pixel_figures_use_the_masks_that_there_are(local_model, sorted_parts, tmp_path):
    mask = write_masks(tmp_path / "set/ground_truth/stain", 3)
    found = principals.evaluate(local_model, tmp_path / "set")
    heat = local_model.heatmap([sorted_parts / "good", sorted_parts / "stain"])[:9]
    truth = np.stack([np.zeros_like(mask)] * 6 + [mask] * 3)
    assert found.pixel_auroc == pytest.approx(roc_auc_score(truth.ravel(), heat.ravel()), abs=1e-6)
    assert (found.masked, found.aupro > 0.8) == (3, True)
    assert "leave out the 4 anomalous" in " ".join(found.remarks())

    write_masks(tmp_path / "large", 3, (128, 192))
    sides = sorted_parts / "good", sorted_parts / "stain"
    assert principals.evaluate(local_model, *sides, masks=tmp_path / "large").aupro == found.aupro
    with pytest.raises(PrincipalsError, match="fits both"):
        principals.evaluate(local_model, sorted_parts, masks=tmp_path / "large")
    write_masks(tmp_path / "turned", 1, (96, 64))
    with pytest.raises(PrincipalsError, match="does not fit"):
        principals.evaluate(local_model, *sides, masks=tmp_path / "turned")
    with pytest.raises(PrincipalsError, match="no mask in"):
        principals.evaluate(local_model, *sides, masks=sides[1])


def test_wrong_frames_are_given_as_runs(video_model, tmp_path):
    write_video(tmp_path / "gate.mov", footage(30, 7))
    (labels := tmp_path / "labels.csv").write_text("video,first_frame,last_frame\ngate,10,19\n")
    clip = tmp_path / "gate.mov"
    quiet, loud = (
        principals.evaluate(video_model, clip, labels=labels, threshold=level)
        for level in (1e9, -1e9)
    )
    assert (quiet.missed, [*map(str, quiet.misses)]) == (10, [f"{clip}, frames 10 to 19"])
    assert quiet.misses[0].verdict.score == pytest.approx(video_model.score(clip)[10:20].max())
    assert sorted(mistake.frames for mistake in loud.false_rejects) == [(0, 9), (20, 29)]
    assert [*loud.by_type] == ["gate.mov"]
    write_report(loud, tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert (len(page.overlays()), "Timeline" in page.text) == (2, True)


def test_the_command_lists_what_got_no_verdict_and_keeps_names_as_text(
    cli, line, sorted_parts, tmp_path, monkeypatch
):
    monkeypatch.setattr("principals.report.evaluation.SHOWN", 1)
    (sorted_parts / "faint").rename(sorted_parts / HOSTILE)
    for side in ("good", "stain"):
        (sorted_parts / side / "cut.png").write_bytes(b"\x89PNG")
    outputs = ("--json", tmp_path / "out.json", "--report", tmp_path / "out.html")
    for _ in range(2):  # an output replaces its own kind
        run = cli("evaluate", line / "model.safetensors", sorted_parts, *outputs)
        assert (run.status, "error" in run.err) == (2, False)
    record, page = json.loads(outputs[1].read_text()), Page(outputs[3])
    counts = [record[name] for name in ("normal", "detected", "missed", "false_alarms")]
    assert counts == [6, 5, 2, 1]
    assert record["intervals"]["auroc"][0] < record["auroc"] < record["intervals"]["auroc"][1]
    assert (len(record["no_verdict"]), run.out.count("cut.png")) == (2, 2)
    assert record["false_rejects"][0]["regions"]
    assert ("\x1b" in run.out, "<script>&" in run.out) == (False, True)
    assert "script" not in dict(page.tags)
    assert all(miss["path"] in page.text for miss in record["misses"] + record["no_verdict"])
    assert len(page.overlays()) == 2


def test_a_row_becomes_the_threshold_and_info_says_so(cli, line, sorted_parts, tmp_path):
    model, new = tmp_path / "model.safetensors", tmp_path / "new.safetensors"
    before = shutil.copy(line / "model.safetensors", model).read_bytes()
    run = cli("evaluate", model, sorted_parts, "--use-row", 1, "-o", new)
    printed = next(text.split()[1] for text in run.out.splitlines() if text.startswith("1 "))
    assert (run.status, principals.load(new).threshold) == (0, float(printed))
    assert "row 1 of an evaluation on 6 good and 7 defective" in cli("info", new).out
    assert "no row 99" in cli("evaluate", model, sorted_parts, "--use-row", 99).err
    assert model.read_bytes() == before
    assert cli("evaluate", model, sorted_parts, "--use-row", 1).status == 0
    assert principals.load(model).threshold == float(printed)


def test_bad_requests_get_one_clear_line(cli, line, sorted_parts, tmp_path):
    model, good = line / "model.safetensors", sorted_parts / "good"
    (tmp_path / "broken.png").write_bytes(b"no")
    (tmp_path / "notes.json").write_text('{"auroc": 1}')
    requests = {
        "either DATA": ["--normal", good],
        "needs labels": [good],
        "both normal and anomalous": ["--normal", good, "--anomalous", sorted_parts],
        "no anomalous picture": ["--normal", good, "--anomalous", tmp_path / "broken.png"],
        "needs --use-row": [sorted_parts, "-o", tmp_path / "new"],
        "finite": [sorted_parts, "--threshold", "nan"],
        "no such folder": [sorted_parts, "--masks", tmp_path / "none"],
        "not an evaluation record": [sorted_parts, "--json", tmp_path / "notes.json"],
        "not an evaluation report": [sorted_parts, "--report", model],
    }
    for message, arguments in requests.items():
        run = cli("evaluate", model, *arguments)
        assert (run.status, run.out, message in run.err.splitlines()[-1]) == (2, "", True), run.err
    shutil.copy(good / "0.png", sorted_parts)
    assert "has no label" in cli("evaluate", model, sorted_parts).err
