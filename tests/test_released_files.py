"""Files that a release saved must open in every later one. Never regenerate those in format1/."""

import json
from pathlib import Path

import numpy as np
import pytest
from made_up import bars, rings

import principals

FOLDER = Path(__file__).parent / "format1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", ["whole", "local", "video", "principals"])
def test_a_format_1_model_scores_as_it_did(name):
    model = principals.load(FOLDER / f"{name}.safetensors", "cpu")
    scores = model.score(np.concatenate([rings(2, seed=1), bars(2)]))
    assert model.threshold == EXPECTED[name]["threshold"]
    assert scores == pytest.approx(EXPECTED[name]["scores"], rel=1e-4, abs=1e-4)


def test_a_format_1_basis():
    basis = principals.leaking.Basis.load(FOLDER / "basis.safetensors")
    assert basis.captured == pytest.approx(EXPECTED["basis"])
