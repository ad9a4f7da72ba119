"""The pair's two promises, tested by attack."""

import numpy as np
import pytest
import torch
from made_up import floats, footage, parts, rings, stained

import principals
from principals.attacks import AttackConfig, attack


def attacked(scorer, images, anomalous, eps):
    x = floats(images)
    labels = torch.full((len(x),), anomalous, device=x.device)
    return attack("apgd", scorer, x, labels, AttackConfig(eps, 15)).images


def test_the_pair_is_the_default_for_large_stills_only(paired_model):
    assert (paired_model.spec.method, paired_model.spec.certified.kind) == ("paired", "local")
    assert principals.fit(rings(8, size=(40, 40)), steps=1).spec.method == "certified"
    assert principals.fit(footage(30), fps=10, steps=1).spec.method == "certified"


def test_a_certified_flag_cannot_be_hidden(paired_model):
    good = parts(8, seed=1)
    shares = np.geomspace(0.04, 1, 8).reshape(-1, 1, 1, 1)
    bad = (good + shares * (stained(good).astype(float) - good)).round().astype(np.uint8)
    proven = paired_model.bounds(bad)[0] > paired_model.threshold
    assert 0 < proven.sum() < 8
    for target in (paired_model.scorer, *paired_model.scorer.parts().values()):
        tampered = attacked(target, bad, True, paired_model.eps)
        assert paired_model.predict(tampered)[proven].all()


def test_a_certified_flag_cannot_be_forged(paired_model):
    good, scorer = parts(8, seed=2), paired_model.scorer
    innocent = (scorer.certified(floats(good)) <= 0).cpu().numpy()
    assert innocent.sum() >= 6
    flagged = 0
    for target in scorer.parts().values():
        verdicts = list(
            paired_model.verdicts(attacked(target, good[innocent], False, paired_model.eps))
        )
        flagged += sum(verdict.anomalous for verdict in verdicts)
        assert not any(verdict.certified for verdict in verdicts)
    assert flagged  # the attack does raise false alarms; they are just not certified


@pytest.mark.parametrize("size", [(64, 96), (150, 211)])
def test_scores_lie_within_bounds_and_no_normal_verdict_is_certified(paired_model, size):
    good = rings(4, 3, size, 3)
    verdicts = list(paired_model.verdicts(np.concatenate([good, stained(good), good // 3])))
    assert all(v.lower <= v.score <= v.upper for v in verdicts)
    assert {(v.anomalous, v.certified) for v in verdicts} >= {(False, False), (True, True)}
    assert not any(v.certified and not v.anomalous for v in verdicts)
