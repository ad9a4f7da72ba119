"""Files that a release saved must open in every later one. Never regenerate those in format*/."""

import json
from pathlib import Path

import numpy as np
import pytest
from made_up import bars, footage, parts, rings, stained

import principals

HERE = Path(__file__).parent
SMALL = np.concatenate([rings(2, seed=1), bars(2)])
PARTS = np.concatenate([parts(2, seed=1), stained(parts(2))])
INPUTS = {"local": PARTS, "masked": PARTS, "video": footage(10, seed=9)}
FORMAT_2 = json.loads((HERE / "format2/expected.json").read_text())


@pytest.mark.parametrize("name", FORMAT_2)
def test_a_released_model_works_as_it_did_even_if_saved_again(name, tmp_path):
    model, then = principals.load(HERE / f"format2/{name}.safetensors"), FORMAT_2[name]
    model.save(tmp_path / "again")
    images = INPUTS.get(name, SMALL)
    for opened in (model, principals.load(tmp_path / "again")):
        now = {"threshold": opened.threshold, "scores": opened.score(images)}
        now["heat"] = opened.heatmap(images).mean((1, 2))
        if "lower" in then:
            now["lower"], now["upper"] = opened.bounds(images)
        for figure, value in then.items():
            assert now[figure] == pytest.approx(value, rel=1e-3, abs=1e-4), figure


def test_a_format_1_basis():
    basis = principals.leaking.Basis.load(HERE / "format1/basis.safetensors")
    assert basis.captured == pytest.approx(0.949535081980148)
