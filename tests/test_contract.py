"""What every method promises. A new detector or defence joins by being registered."""

import ast
import copy
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up import autoencoding, bars, floats, footage, rings
from torch.testing import assert_close

import principals
from principals.methods import METHODS, Method, TrainingData
from principals.methods.autoencoder import DEFENCES, PRESETS
from principals.methods.autoencoder.objectives import OBJECTIVES
from principals.nn import Frontend
from principals.nn.scorer import Scorer

SETTINGS = [
    *({"method": method} for method in METHODS if method != "certified"),
    *({"defence": defence} for defence in DEFENCES if defence not in ("none", "principals")),
    *({"kind": kind} for kind in ("whole", "local")),
    {"method": "principals", "k_v": 4, "adversarial": False, "literal_output": True},
    {"method": "principals", "preset": "paper", "k_s": 2},
]
GOOD = rings(40)
TEST = np.concatenate([rings(5, seed=1), bars(5)])
LOOSE = {"rtol": 2e-3, "atol": 1e-5}  # a GPU's kernels differ from one batch size to another


def fitted(settings, seed=0, data=GOOD):
    size = {} if settings.get("kind") else {"size": 24}
    steps = {"steps": 6} if "steps" in METHODS[settings.get("method", "ae")].options else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("principals.methods.pretrained.head.STEPS", 5)
        for name, preset in PRESETS.items():
            patch.setitem(PRESETS, name, replace(preset, batch=8))
        return principals.fit(data, eps=8 / 255, seed=seed, **steps, **size, **settings)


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


class Distance(Scorer):
    """To the mean good picture."""

    def __init__(self, frontend):
        super().__init__()
        self.frontend = frontend
        self.register_buffer("mean", torch.zeros(1, frontend.channels, *frontend.size))

    def forward(self, x):
        return self.explain(x)[0]

    def explain(self, x):
        heat = (self.frontend(x) - self.mean).square().mean(1, keepdim=True)
        return heat.mean((1, 2, 3)), heat

    def heat_range(self, threshold):
        return 0, 10 * threshold


@dataclass(frozen=True, kw_only=True)
class Newcomer(Method):
    """All that a new method has to write, beside its scorer."""

    footprint = 1000

    @classmethod
    def plan(cls, request):
        return cls(**request.shared(request.working_size(24, 1)))

    def build(self):
        return Distance(Frontend(self.channels, self.size))

    def learn(self, data):
        scorer = self.build().to(data.images.device)
        scorer.mean = data.images.float().mean(0, keepdim=True)
        return scorer


@pytest.mark.parametrize("method", ["newcomer", "pretrained", "paired"])
def test_a_method_needs_only_a_registry_line_and_then_works_on_video(method, monkeypatch, tmp_path):
    monkeypatch.setitem(METHODS, "newcomer", Newcomer)
    clips, odd = [footage(20, seed) for seed in range(4)], footage(12, seed=9)
    fitted({"method": method, "fps": 10}, data=clips).save(tmp_path / "model")
    odd[8:, 8:36, 10:50] = 255
    verdicts = list(principals.load(tmp_path / "model").verdicts(odd))
    assert [verdict.frame for verdict in verdicts] == list(range(12))
    assert all(verdict.anomalous and verdict.reason for verdict in verdicts[8:])


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "certified", "preset": "paper"},
        {"method": "certified", "backbone": "any"},
        {"method": "pretrained", "steps": 5},
        {"method": "paired", "k_s": 2},
        {"colour": "blue"},
    ],
)
def test_a_method_refuses_options_that_are_not_its_own(settings):
    with pytest.raises(principals.PrincipalsError, match="takes no --"):
        principals.fit(GOOD, **settings)


def test_no_two_classes_share_a_name():
    files = Path(principals.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.parse(file.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []
