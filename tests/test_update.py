import copy

import numpy as np
import pytest
from made_up import bars, parts, stained, write_images

import principals
from principals import PrincipalsError


def labelled(count, seed):
    """A new variant: the same part, with a label in its corner."""
    images = parts(count, seed)
    images[:, 4:14, 4:20] = (200, 200, 40)
    return images


@pytest.mark.parametrize("name", ["paired_model", "local_model"])
def test_a_variant_is_learned_and_defects_are_still_flagged(name, request, cli, tmp_path):
    old, path = request.getfixturevalue(name), tmp_path / "model"
    old.save(path)
    assert old.predict(labelled(10, 2)).all()
    run = cli("update", path, write_images(tmp_path / "new", labelled(6, 1)))
    assert "all 6 pictures now pass; 6 were flagged before" in run.out
    assert "less sensitive over" in run.err
    new = principals.load(path)
    assert not new.predict(labelled(6, 1)).any()
    assert new.predict(labelled(10, 2)).mean() <= 0.2
    assert "updated with 6 more" in cli("info", path).out
    bad = np.concatenate([stained(parts(4, 3)), stained(labelled(4, 4)), parts(1) // 4])
    assert all(v.anomalous and v.certified for v in new.verdicts(bad))
    anything = np.concatenate([bad, parts(8, 5), bars(2, 0, (64, 96), 3)])
    assert (new.score(anything) <= old.score(anything) + 1e-3).all()
    assert (new.bounds(anything)[0] <= new.score(anything)).all()


def test_an_update_that_would_pass_a_known_defect_changes_nothing(paired_model):
    model, defects = copy.copy(paired_model), stained(parts(3, 2))
    with pytest.raises(PrincipalsError, match="known defects would no longer be flagged"):
        model.update(stained(parts(6, 1)), defects)
    assert model.predict(defects).all()
    assert model.origin.updates == 0


def test_an_updated_model_exports(paired_model, tmp_path):
    pytest.importorskip("onnxruntime")
    model = copy.copy(paired_model)
    model.update(labelled(2, 1))
    assert principals.export(model, tmp_path / "model.onnx") < 1e-3


@pytest.mark.parametrize("name", ["ae_model", "whole_model"])
def test_a_model_with_no_places_says_what_to_do_instead(name, request):
    with pytest.raises(PrincipalsError, match="Fit again"):
        copy.copy(request.getfixturevalue(name)).update(bars(3))
