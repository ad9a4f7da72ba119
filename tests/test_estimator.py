"""The scikit-learn estimator."""

import pickle

import numpy as np
import pytest
import torch
from made_up import bars, parts, rings, stained, write_images
from PIL import Image
from sklearn.base import clone, is_outlier_detector
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

from principals import PrincipalsError
from principals.estimator import NoveltyDetector

MIXED = np.concatenate([rings(6, 1), bars(6)])
TRUTH = np.repeat([1, -1], 6)


def flat(images):
    return images.reshape(len(images), -1)


@pytest.fixture(scope="module")
def fitted():
    return NoveltyDetector(steps=60, image_shape=(16, 16)).fit(flat(rings(120)))


def test_signs_are_those_of_scikit_learn(fitted):
    scores, decisions = fitted.score_samples(MIXED), fitted.decision_function(MIXED)
    assert is_outlier_detector(fitted)
    assert (fitted.predict(MIXED) == TRUTH).mean() > 0.8
    assert (np.sign(decisions) == fitted.predict(MIXED)).all()
    assert (decisions == scores - fitted.offset_).all()
    assert (scores == -fitted.model_.score(MIXED)).all()
    edge = pickle.loads(pickle.dumps(fitted))
    edge.model_.threshold = -scores[-1]
    assert (edge.decision_function(MIXED)[-1], edge.predict(MIXED)[-1]) == (0, 1)


@pytest.mark.parametrize("count", [1, 3, 4, 12])
def test_every_form_of_input_gives_one_score_for_each_sample(fitted, count, tmp_path):
    images = MIXED[-count:]
    paths = [write_images(tmp_path, images) / f"{at}.png" for at in range(count)]
    forms = [
        *(images[..., 0], list(images), images.tolist(), flat(images), flat(images).tolist()),
        *(flat(images) / 255, torch.tensor(images).permute(0, 3, 1, 2), [*map(Image.open, paths)]),
        *(paths, np.array(paths), np.array(paths, str)[:, None], tmp_path),
    ]
    for form in forms:
        assert fitted.score_samples(form) == pytest.approx(fitted.score_samples(images), abs=1e-4)


def test_a_dark_table_is_not_taken_for_8_bits_by_a_deeper_model():
    deep = flat(rings(20)).astype(np.int64) * 16
    detector = NoveltyDetector(steps=2, image_shape=(16, 16)).fit(deep)
    dark = deep[:2] // 16
    assert (detector.score_samples(dark) == detector.score_samples(dark.astype(np.uint16))).all()


def test_it_works_in_a_pipeline_and_a_search():
    detector = NoveltyDetector(steps=5, image_shape=(16, 16, 1), options={"tolerance": 0})
    pipeline = make_pipeline(FunctionTransformer(flat), detector)
    search = GridSearchCV(
        pipeline,
        {"noveltydetector__steps": [20, 30]},
        scoring="roc_auc",
        cv=[(np.arange(40), np.arange(40, 52))],
        refit=False,
        error_score="raise",
    ).fit(np.concatenate([rings(40), MIXED]), np.r_[np.ones(40), TRUTH])
    assert search.best_score_ > 0.9
    scores = pipeline.fit(rings(40)).decision_function(MIXED)
    assert (clone(pipeline).fit(rings(40)).decision_function(MIXED) == scores).all()
    assert (detector.n_features_in_, detector.model_.origin.tolerance) == (256, 0)
    pipeline.set_params(noveltydetector__random_state=np.random.RandomState(0))
    assert (pipeline.fit(rings(40)).decision_function(MIXED) != scores).any()


@pytest.mark.parametrize("method", ["paired", "principals"])
def test_it_survives_pickling(method, short_training, tmp_path):
    paths = sorted(write_images(tmp_path, parts(12)).iterdir())
    detector, new = NoveltyDetector(method, size=32, steps=2).fit(paths), stained(parts(2, 1))
    again = pickle.loads(pickle.dumps(detector))
    assert (again.decision_function(new) == detector.decision_function(new)).all()


@pytest.mark.parametrize(
    "check",
    [
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_estimators_unfitted",
        "check_mixin_order",
    ],
)
def test_scikit_learns_checks_that_need_no_data(check):
    getattr(estimator_checks, check)("NoveltyDetector", NoveltyDetector())


def test_bad_input_gets_a_clear_error(fitted):
    rows = flat(rings(8))
    with pytest.raises(NotFittedError):
        clone(fitted).offset_  # noqa: B018
    with pytest.raises(PrincipalsError, match="give image_shape"):
        NoveltyDetector().fit(rows)
    with pytest.raises(PrincipalsError, match="256 values are not images"):
        NoveltyDetector(image_shape=(8, 8)).fit(rows)
    with pytest.raises(PrincipalsError, match="cannot hold steps"):
        NoveltyDetector(options={"steps": 2}).fit(rings(8))
    for bad, message in (
        (rows[:, :64], "64 features"),
        (rows * np.nan, "NaN"),
        (rows[:0], "0 sam"),
    ):
        with pytest.raises(ValueError, match=message):
            fitted.predict(bad)
    with pytest.raises(PrincipalsError, match=r"missing\.png"):
        fitted.predict(["missing.png"])
