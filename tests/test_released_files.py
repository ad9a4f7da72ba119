"""Files that a release saved must open in every later one. Never regenerate those in format*/."""

import json
from pathlib import Path

import numpy as np
import pytest
from made_up import bars, parts, rings, stained

import principals

HERE = Path(__file__).parent
MODELS = [("format1", name) for name in ("whole", "local", "video", "principals")]
IMAGES = {
    "format1": np.concatenate([rings(2, seed=1), bars(2)]),
    "format2": np.concatenate([parts(2, seed=1), stained(parts(2))]),
}


def expected(folder, name):
    return json.loads((HERE / folder / "expected.json").read_text())[name]


@pytest.mark.parametrize(("folder", "name"), [*MODELS, ("format2", "local")])
def test_a_released_model_scores_as_it_did_even_if_saved_again(folder, name, tmp_path):
    model, then = principals.load(HERE / folder / f"{name}.safetensors"), expected(folder, name)
    model.save(tmp_path / "again")
    for opened in (model, principals.load(tmp_path / "again")):
        assert opened.threshold == then["threshold"]
        assert opened.score(IMAGES[folder]) == pytest.approx(then["scores"], rel=1e-4, abs=1e-4)


def test_a_format_1_basis():
    basis = principals.leaking.Basis.load(HERE / "format1/basis.safetensors")
    assert basis.captured == pytest.approx(expected("format1", "basis"))
