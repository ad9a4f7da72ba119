"""Which attacks go against which scorer, on which images."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from principals.attacks import ATTACKS, AttackConfig
from principals.auditing.worst_case import CERTIFIED_FLAG, WHOLE, WorstCase

DEFAULT_ATTACKS = ("apgd", "square")
SHORT_QUERIES = 100  # Square's budget on every image; where it wins, it gets the full budget
BRIEF_STEPS, BRIEF_QUERIES = 10, 30  # a first try, where each pass is costly


def brief(config: AttackConfig) -> AttackConfig:
    """The effort of a first try."""
    steps, queries = min(BRIEF_STEPS, config.steps), min(BRIEF_QUERIES, config.queries)
    return replace(config, steps=steps, restarts=1, queries=queries)


def search(
    case: WorstCase, names: Sequence[str], masked: Collection[str], threshold: float | None
) -> None:
    """Run the named attacks, or else the default ones. `masked` names scorers that look so.

    The maximum hides the gradient of a pair's lower part, so each part is attacked directly.
    """
    everything = torch.ones_like(case.anomalous)
    threshold = threshold or 0.0  # a pair's own, where it is audited without its model
    for aim in case.parts or [WHOLE]:
        for name in names:
            case.run(name, aim, everything, case.config)
        if names:
            continue
        rows = everything
        if case.parts and aim not in case.bounds:  # the costly part: stop once a verdict is wrong
            case.run("apgd", aim, rows, brief(case.config))
            rows = _flagged(case.attacked[aim], threshold) == case.anomalous
        _default(case, aim, rows, aim in masked)
    if case.parts:
        _hide_from_both(case, names, threshold, bool(masked))
    if CERTIFIED_FLAG in case.bounds:
        _forge_certified_flags(case, names, threshold)


def _flagged(scores: Tensor, threshold: float) -> Tensor:
    return scores.double() > threshold


def _default(case: WorstCase, aim: str, rows: Tensor, masked: bool) -> None:
    """Auto-PGD, and a gradient-free search that goes on wherever it shows promise."""
    config = case.config
    white = case.run("apgd", aim, rows, config)
    short = replace(config, queries=min(SHORT_QUERIES, config.queries))
    black = case.run("square", aim, rows, short)
    if config.eps:
        name = "square-sweep" if masked else "square"
        case.run(name, aim, rows if masked else black > white, config, listed_as="square")


def _hide_from_both(case: WorstCase, names: Sequence[str], threshold: float, masked: bool) -> None:
    """A good image needs to fool one part, but a defect must get past all in one picture."""

    def still_flagged() -> Tensor:
        rows = case.anomalous & _flagged(case.attacked[WHOLE], threshold)
        if WHOLE in case.bounds:
            rows &= ~_flagged(case.bounds[WHOLE][0], threshold)
        return rows

    # What the pair would score if one picture were as bad for each part as that part's worst.
    floor = torch.stack([case.attacked[name] for name in case.parts]).amax(0)
    rows = still_flagged() & (case.attacked[WHOLE] > floor)
    for name in names:
        case.run(name, WHOLE, rows if ATTACKS[name].within_eps else case.anomalous, case.config)
    if not names:
        case.run("apgd", WHOLE, rows, brief(case.config))
        _default(case, WHOLE, still_flagged() & ~_flagged(floor, threshold), masked)


def _forge_certified_flags(case: WorstCase, names: Sequence[str], threshold: float) -> None:
    """Raise the lower bound itself, on the good images where the proof leaves that possible."""
    possible = ~case.anomalous & _flagged(case.bounds[CERTIFIED_FLAG][1], threshold)
    for name in [name for name in names if ATTACKS[name].within_eps] or ["apgd"]:
        rows = possible & ~_flagged(case.attacked[CERTIFIED_FLAG], threshold)
        case.run(name, CERTIFIED_FLAG, rows, case.config)
