"""Builds and trains the certified scorer for any kind of data."""

import torch

from principals.data.splits import evenly
from principals.methods.certified.local import Local
from principals.methods.certified.recipe import Recipe
from principals.methods.certified.scorer import Certified
from principals.methods.certified.video import Video
from principals.methods.certified.whole import Whole
from principals.methods.spec import Lesson, Spec
from principals.nn import Frontend
from principals.nn.interval import Interval
from principals.training import Clock, run_training, training_steps, trapezoid

RECIPES: dict[str, type[Recipe]] = {"whole": Whole, "local": Local, "video": Video}
WIDTH = 16
WEIGHT_DECAY = 0.1
_GUARD_PICTURES = 2000


def build(spec: Spec) -> Certified:
    """An untrained scorer."""
    recipe = RECIPES[spec.kind]
    spec.check_area(recipe.max_side)
    frontend = Frontend(spec.channels, spec.size, recipe.frames, spec.masked)
    return Certified(frontend, recipe.network(spec), spec.kind == "whole")


def train(scorer: Certified, spec: Spec, lesson: Lesson) -> None:
    """Train `scorer` in place."""
    steps = lesson.steps or RECIPES[spec.kind].steps_for(lesson.eps)
    recipe = RECIPES[spec.kind](scorer, lesson, steps)
    with torch.no_grad():
        loss, radius = recipe.prepare(), recipe.radius()
    hidden = scorer.net.layers()[:-1]
    for layer in hidden:
        layer.start()

    def ramped(clock: Clock) -> torch.Tensor:
        return loss(radius * (clock.progress / recipe.ramp()).clamp(max=1) ** 2)

    rates, learning_rate = trapezoid(steps), recipe.learning_rate
    orthogonal = [layer.weight for layer in hidden if recipe.orthogonal]
    run = training_steps(scorer, ramped, rates, learning_rate, WEIGHT_DECAY, True, orthogonal)
    run_training(run, steps)
    with torch.no_grad():
        for layer in hidden:
            layer.finish()
        recipe.finish()
        bias = scorer.eval().net.layers()[-1].bias
        scorer.offset.copy_(bias[0])
        bias.zero_()
        _set_guard(recipe)


def _set_guard(recipe: Recipe) -> None:
    scorer, lesson = recipe.scorer, recipe.lesson
    rows = recipe.typical_rows()
    rows = rows[evenly(len(rows), _GUARD_PICTURES)]
    # Few enough that most pictures are not prototypes, and so show the usual distance to one.
    chosen = rows[evenly(len(rows), min(len(scorer.guard.prototypes), len(rows) // 4 + 1))]
    scorer.guard.choose_prototypes(recipe.inputs(chosen)[:, -scorer.frontend.channels :])
    seen, scores = [], []
    for part in rows.split(16):
        box = scorer.box(recipe.inputs(part), lesson.eps)
        seen.append(scorer.guard.statistic_bounds(box))
        scores.append(scorer.net_bounds(box))
    independent = len(rows) if lesson.starts is None else len(lesson.starts.unique())
    scorer.guard.set_range(_joined(seen), _joined(scores), independent)


def _joined(parts: list[Interval]) -> Interval:
    return Interval(*(torch.cat(ends) for ends in zip(*parts, strict=True)))
