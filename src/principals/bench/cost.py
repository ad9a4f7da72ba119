"""A rough time for each cell, from a count of passes through its network.

The unit costs were timed on one core of an AMD EPYC with bfloat16. They serve `--dry-run` only.
"""

import math
from collections.abc import Sequence

from principals.bench.cells import Cell, ClassifierCell, DetectorCell, Measure
from principals.bench.work import context
from principals.methods.autoencoder import DEFENCES, PRESETS
from principals.methods.autoencoder.method import PAPER_EPOCHS, QUICK_STEPS

# Seconds for one image to go forwards and backwards.
_AUTOENCODER = {"quick": 4.5e-4, "fair": 4.5e-4, "paper": 1.3e-3}
_CERTIFIED = 2.5e-4
_CLASSIFIERS = {"small": 4e-4, "resnet18": 1e-2, "resnet50": 3e-2, "wide": 3e-2, "dense": 1e-2}
_PRETRAINED = 0.4
# Passes added to a training step.
_ATTACK_STEP = 0.7
_DETECTORS = {"vae": 0.5, "aae": 0.3, "alocc": 0.3, "gpnd": 1.1, "arae": 3.2, "puzzle-ae": 1}
# How many times dearer a defence makes a pass.
_TRAINING = {"rotnet-at": 3, "soap": 3, "fd": 1.8}
_SCORING = {"soap": 15, "apae": 4, "fd": 1.8}
_TEST_IMAGES = 2000
_PASSES = {
    "clean": 0.4,
    "fgsm": 1.4,
    "certified": 1,
    "speed": 0.2,
    "audit": 250,
    "square": 400,
    "linf": 10,
    "attacks": 700,
    "summary": 100,
    "curves": 12,
}


def seconds(cell: Cell, measures: Sequence[Measure], trains: bool) -> float:
    """To take these measures, after any training."""
    images = context(cell)["training_images"]
    tested = sum((m.images or _TEST_IMAGES) * _PASSES.get(m.name, m.steps) for m in measures)
    if isinstance(cell, ClassifierCell):
        course = cell.course
        seen = course.epochs * images * (1 + course.attack_steps * bool(course.eps))
        return float(_CLASSIFIERS[course.network] * (trains * seen + tested))
    if not isinstance(cell, DetectorCell):
        return _PRETRAINED * tested / _PASSES["curves"]
    if cell.method == "certified":
        steps = cell.steps or context(cell)["recipe"]["steps"]
        return float(_CERTIFIED * (trains * 128 * steps + tested / 3))
    recipe = PRESETS[cell.preset]
    paper = PAPER_EPOCHS * math.ceil(images / recipe.batch)
    steps = cell.steps or (QUICK_STEPS if recipe.short else paper)
    attacks = recipe.attack_steps * (DEFENCES[cell.defence].adversarial and cell.adversarial)
    passes = 1 + _DETECTORS.get(cell.method, 0) + _ATTACK_STEP * attacks
    passes *= _TRAINING.get(cell.defence, 1)
    tested *= _SCORING.get(cell.defence, 1)
    return float(_AUTOENCODER[cell.preset] * (trains * steps * recipe.batch * passes + tested))
