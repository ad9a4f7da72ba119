"""What every method promises. A new detector or defence joins by being registered."""

import copy

import numpy as np
import pytest
import torch
from made_up import autoencoding, bars, floats, rings
from torch.testing import assert_close

import principals
from principals.methods import METHODS, TrainingData
from principals.methods.autoencoder import DEFENCES
from principals.methods.autoencoder.objectives import OBJECTIVES

SETTINGS = [
    *({"method": method} for method in METHODS if method != "certified"),
    *({"defence": defence} for defence in DEFENCES if defence not in ("none", "principals")),
    *({"kind": kind} for kind in ("whole", "local")),
    {"method": "principals", "k_v": 4, "adversarial": False, "literal_output": True},
    {"method": "principals", "preset": "paper", "k_s": 2},
]
TEST = np.concatenate([rings(5, seed=1), bars(5)])
LOOSE = {"rtol": 2e-3, "atol": 1e-5}  # a GPU's kernels differ from one batch size to another


def fitted(settings, seed=0):
    size = {} if settings.get("kind") else {"size": 24}
    return principals.fit(rings(40), eps=8 / 255, steps=6, seed=seed, **size, **settings)


@pytest.fixture(scope="module", params=SETTINGS, ids=lambda s: "-".join(map(str, s.values())))
def case(request):
    return request.param, fitted(request.param)


def test_scores_ignore_batch_and_order(case):
    model = case[1]
    together = model.score(TEST)
    assert together.shape == (10,)
    assert len(set(together)) > 1
    np.testing.assert_allclose([model.score(image)[0] for image in TEST], together, **LOOSE)
    np.testing.assert_allclose(model.score(TEST[::-1])[::-1], together, **LOOSE)


def test_every_route_gives_the_scorers_score(case):
    model = case[1]
    scores = model.score(TEST)
    np.testing.assert_allclose(model.scorer(floats(TEST)).detach().cpu(), scores, **LOOSE)
    assert [verdict.score for verdict in model.verdicts(TEST)] == scores.tolist()
    assert np.array_equal(model.predict(TEST), scores > model.threshold)
    assert model.heatmap(TEST).shape == (10, 16, 16)


def test_a_saved_model_is_the_same_model(case, tmp_path):
    model = case[1]
    model.save(tmp_path / "model.safetensors")
    loaded = principals.load(tmp_path / "model.safetensors")
    assert loaded.describe() == model.describe()
    np.testing.assert_allclose(loaded.score(TEST), model.score(TEST), rtol=1e-5, atol=1e-6)


def test_the_seed_decides_the_model_and_leaves_the_callers_alone(case):
    settings, model = case
    state = torch.get_rng_state()
    assert_close(fitted(settings).scorer.state_dict(), model.scorer.state_dict(), rtol=0, atol=0)
    assert not np.array_equal(fitted(settings, seed=1).score(TEST), model.score(TEST))
    assert torch.equal(torch.get_rng_state(), state)


def test_attacks_change_no_state_and_the_figures_are_in_order(case):
    model = case[1]
    before = copy.deepcopy(model.scorer.state_dict())
    audit = principals.audit(model, TEST[:5], TEST[5:], attacks=["pgd"], steps=3)
    assert audit.auroc.clean >= audit.auroc.attacked >= (audit.auroc.certified or 0)
    assert (audit.scores["attacked"] != audit.scores["clean"]).any()
    assert_close(model.scorer.state_dict(), before, rtol=0, atol=0)


def test_no_budget_means_no_change(case):
    audit = principals.audit(case[1], TEST[:5], TEST[5:], eps=0, attacks=["pgd"], steps=1)
    np.testing.assert_allclose(audit.scores["attacked"], audit.scores["clean"], rtol=1e-6)


@pytest.mark.parametrize("defence", DEFENCES)
@pytest.mark.parametrize("method", OBJECTIVES)
def test_every_defence_runs_on_every_detector(method, defence):
    x = floats(rings(12))
    scorer = autoencoding(method, defence, width=2, k_s=2, steps=2).fit(TrainingData(x, 0.03))
    assert scorer(x).isfinite().all()
    for module in scorer.net.modules():  # two steps, and the batch that starts them
        if isinstance(module, principals.nn.PrincipaLS):
            assert module.steps == 3
    assert scorer.net.down[0].norm.num_batches_tracked == 3
