import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from made_up import bars, floats, footage, parts, rings, stained

import principals
from principals import PrincipalsError, exporting
from principals.support.outputs import RECOGNISERS
from principals.support.runtime import only_float32

runtime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(
    "name", ["whole_model", "local_model", "video_model", "ae_model", "paired_model"]
)
def test_the_export_is_the_model_at_any_size(name, request, tmp_path):
    model, path = request.getfixturevalue(name), tmp_path / "model.onnx"
    assert principals.export(model, path) < exporting.TOLERANCE
    session = runtime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["threshold"]) == model.threshold
    assert RECOGNISERS["ONNX export"](path)
    assert b"site-packages" not in path.read_bytes()
    inputs = {
        "local_model": floats(stained(parts(5, seed=1))),
        "video_model": floats(footage(12)).reshape(4, 9, 48, 64),
    }
    inputs["paired_model"] = floats(np.concatenate([parts(3, seed=1), stained(parts(2, seed=1))]))
    x = inputs.get(name, floats(rings(5, 1, (50, 43))))
    score, heat, *bounds = session.run(None, {"images": x.cpu().contiguous().numpy()})
    assert np.array_equal(score > model.threshold, model.scorer(x).cpu() > model.threshold)
    with only_float32():
        np.testing.assert_allclose(score, model.scorer(x).cpu(), atol=1e-4, rtol=1e-4)
    assert heat.shape == (len(x), *x.shape[2:])
    if name != "ae_model":
        ours = [bound.cpu() for bound in model.scorer.bounds(x, model.eps)]
        np.testing.assert_allclose(bounds, np.stack(ours), atol=1e-4, rtol=1e-4)


def test_exported_bounds_keep_their_margin_and_the_file_can_be_audited(tmp_path):
    model, x = principals.fit(rings(30), eps=0, steps=30), floats(rings(8, 1, (40, 40)))
    principals.export(model, tmp_path / "m.onnx")
    feed = {"images": x.cpu().contiguous().numpy()}
    score, _, low, high = runtime.InferenceSession(tmp_path / "m.onnx").run(None, feed)
    ours = model.scorer.bounds(x, 0)
    assert ((low < score) & (score < high)).all()
    np.testing.assert_allclose(high - low, (ours[1] - ours[0]).cpu(), rtol=0.05)
    audit = principals.audit(tmp_path / "m.onnx", rings(4, 1), bars(4), eps=0.1, steps=2, queries=9)
    assert (audit.masked, audit.threshold) == (True, model.threshold)
    assert (audit.scores["attacked"] != audit.scores["clean"]).all()


def test_a_mismatch_writes_nothing(ae_model, tmp_path, monkeypatch):
    trace = exporting._trace

    def without_antialiasing(*arguments):
        proto = trace(*arguments)
        for node in proto.graph.node:
            for attribute in node.attribute:
                if attribute.name in ("antialias", "exclude_outside"):
                    attribute.i = 0
        return proto

    monkeypatch.setattr(exporting, "_trace", without_antialiasing)
    with pytest.raises(PrincipalsError, match="differs from the library"):
        principals.export(ae_model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "shift", "threshold_above_score", "refusal"),
    [
        ("whole", 3e-4, 0.5, None),  # rounding, on a scale of logits
        ("whole", 3e-4, 1e-4, "change a verdict"),
        ("whole", 0.05, 0.5, "of the score's scale"),
        ("whole", np.nan, 0.5, "of the score's scale"),
        ("principals", 9e-5, None, "of the score's scale"),  # small, but not beside these scores
    ],
)
def test_a_difference_is_judged_on_the_scores_scale(name, shift, threshold_above_score, refusal):
    model = principals.load(Path(__file__).parent / f"format2/{name}.safetensors", "cpu")
    graph, x = exporting._Graph(model.scorer, model.eps), floats(rings(1)).cpu()
    score, *rest = (output.numpy() for output in graph(x))
    threshold = float(score[0]) + threshold_above_score if threshold_above_score else 0.005
    names = ["score", "heatmap", "lower", "upper"][: 1 + len(rest)]
    session = SimpleNamespace(run=lambda *_: [score + np.float32(shift), *rest])
    if refusal:
        with pytest.raises(PrincipalsError, match=refusal):
            exporting._difference(graph, session, names, x, threshold)
    else:
        gap = exporting._difference(graph, session, names, x, threshold)
        assert gap == pytest.approx(shift / 8, rel=0.01)


@pytest.mark.parametrize(
    "settings", [{"method": "vq-vae", "defence": "fd"}, {"defence": "vector-pca-fd"}]
)
def test_other_layers_export(settings, tmp_path):
    assert (
        principals.export(principals.fit(rings(8), steps=2, **settings), tmp_path / "m.onnx") < 1e-3
    )


@pytest.mark.parametrize("defence", ["soap", "apae"])
def test_test_time_optimisers_say_that_they_cannot(defence, tmp_path):
    with pytest.raises(PrincipalsError, match="cannot be exported"):
        principals.export(principals.fit(rings(8), defence=defence, steps=1), tmp_path / "m.onnx")
