"""Auditing a pair, on a made-up one whose worst cases are known exactly."""

import json

import numpy as np
import pytest
import torch

import principals
from principals.nn import Frontend
from principals.nn.scorer import BoundedScorer, Scorer
from principals.report import write_report

EPS, CAP = 0.1, 0.05


class Half(Scorer):
    """Flags a picture whose top or bottom half is brighter than 0.5."""

    def __init__(self, rows):
        super().__init__()
        self.frontend, self.rows, self.passes = Frontend(1, (8, 8)), rows, 0

    def forward(self, x):
        self.passes += len(x)
        return x[:, :, self.rows].mean((1, 2, 3)) - 0.5

    def explain(self, x):
        return self(x), x - 0.5

    def heat_range(self, threshold):
        return -1, 1


class Costly(Half):
    def forward(self, x):
        return CAP * super().forward(x).tanh()


class Proving(Half, BoundedScorer):
    def bounds(self, x, eps, stored=None):
        return self(x) - eps - 1e-6, self(x) + eps + 1e-6


class Pair(Half, BoundedScorer):
    def __init__(self):
        super().__init__(None)
        self.pretrained, self.certified = Costly(slice(4)), Proving(slice(4, 8))

    def parts(self):
        return {"pretrained": self.pretrained, "certified": self.certified}

    def forward(self, x):
        return torch.maximum(self.pretrained(x), self.certified(x))

    def bounds(self, x, eps, stored=None):
        low, high = self.certified.bounds(x, eps)
        return low.clamp(min=-CAP), high.clamp(min=CAP)


def pictures(*halves):
    return torch.tensor(halves).repeat_interleave(4, 1).view(-1, 1, 8, 1).repeat(1, 1, 1, 8)


# Safe; open through the pretrained part; through the certified part; flagged by that part already.
GOOD = pictures((0.2, 0.2), (0.45, 0.2), (0.2, 0.45), (0.2, 0.55))
# Proven; hidden only from both parts at once; held by the pretrained part; hidden from that part.
BAD = pictures((0.2, 0.8), (0.55, 0.55), (0.8, 0.2), (0.55, 0.2))


@pytest.fixture(scope="module")
def audit():
    return principals.audit(Pair(), GOOD, BAD, eps=EPS, threshold=0, queries=20)


def test_the_pair_and_each_part_get_their_exact_worst_verdicts(audit):
    worst = torch.cat([GOOD + EPS, BAD - EPS])
    for name, part in Pair().parts().items():
        np.testing.assert_allclose(audit.parts[name].scores["attacked"], part(worst), atol=1e-6)
    assert np.array_equal(audit.scores["attacked"] > 0, Pair()(worst) > 0)
    assert {name: tally.flagged for name, tally in audit.summary().items()} == {
        "defects flagged": 4,
        "defects flagged under attack": 2,
        "defects provably flagged": 1,
        "false alarms": 1,
        "false alarms under attack": 3,
        "certified false alarms under attack": 1,
    }
    assert audit.certified_false_alarms.values() == (0, 0.25, 0.25)


def test_the_maximum_is_not_taken_for_masking(audit):
    assert not audit.masked
    assert [(c.part, c.passed) for c in audit.checks] == [
        (part, True) for part in ("pretrained", "certified") for _ in range(4)
    ]


def test_a_part_that_does_mask_its_gradient_is_found_out(monkeypatch):
    honest = Costly.forward
    monkeypatch.setattr(Costly, "forward", lambda self, x: honest(self, x.detach()))
    audit = principals.audit(Pair(), GOOD, BAD, eps=EPS, threshold=0, steps=5, queries=20)
    assert audit.masked
    assert {check.part for check in audit.checks if not check.passed} == {"pretrained"}
    assert audit.false_alarms.attacked == 0.75


def test_an_image_that_falls_at_once_costs_few_passes():
    def passes(copies):
        pair, sides = Pair(), (GOOD[[1] * copies], BAD[[3] * copies])
        principals.audit(pair, *sides, eps=EPS, threshold=0, queries=20)
        return pair.pretrained.passes

    assert (passes(10) - passes(8)) / 4 <= 20


def test_the_record_and_the_page_show_every_part(audit, tmp_path):
    record = json.loads(json.dumps(audit.to_json(), allow_nan=False))
    assert record["summary"]["defects_provably_flagged"]["share"] == 0.25
    assert record["parts"]["certified"]["detections"] == {
        "clean": 0.5,
        "attacked": 0.25,
        "certified": 0.25,
    }
    write_report(audit, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    order = ["Defects flagged", "provably flagged", "False alarms", "Clean AUROC", "<th>the pair"]
    order += ["certified false alarms", "<th>pretrained part", "<th>certified part"]
    assert sorted(order, key=page.index) == order
    assert "masked" not in page
