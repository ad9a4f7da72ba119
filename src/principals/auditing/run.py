"""Runs the attacks over a test set, and keeps each image's worst case."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from principals import metrics
from principals.attacks import ATTACKS, AttackConfig
from principals.attacks.objectives import ScoreFn
from principals.auditing import sides, strategy
from principals.auditing.checks import Probe, sanity_checks
from principals.auditing.collect import Hardest, PixelScores, SavedImages
from principals.auditing.figures import Scored
from principals.auditing.result import Audit, Check
from principals.auditing.target import Target, open_detector
from principals.auditing.worst_case import CERTIFIED_FLAG, WHOLE
from principals.data import named, splits
from principals.data.discovery import Data
from principals.data.reader import Item, length
from principals.data.sources import Failure, Source
from principals.errors import PrincipalsError, one_of
from principals.fitting import fit
from principals.methods.autoencoder.approximator import learn_stand_in
from principals.model import Model
from principals.nn.scorer import Reconstruction
from principals.support.options import DEFAULT_EPS, parse_eps
from principals.support.progress import log, track
from principals.support.runtime import Device
from principals.support.storage import PathLike
from principals.version import VERSION

EOT_DRAWS = 8


def audit(
    detector: Model | Callable[[Tensor], Any] | PathLike,
    normal: Data,
    anomalous: Data = None,
    *,
    eps: float | str | None = None,
    threshold: float | None = None,
    attacks: Sequence[str] | None = None,
    labels: PathLike | None = None,
    steps: int = AttackConfig.steps,
    restarts: int = AttackConfig.restarts,
    queries: int = AttackConfig.queries,
    draws: int | None = None,
    limit: int | None = None,
    substitute: Model | ScoreFn | None = None,
    save_adversarial: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
) -> Audit:
    """Measure a detector clean, under attack and, where it has bounds, by proof.

    `detector` is a model, or anything that maps (B, C, H, W) floats in [0, 1] to (B,) scores.
    Without `anomalous`, `normal` is a named set, or videos whose `labels` are in a CSV.
    By default each image takes its worst case over Auto-PGD and Square, after sanity checks.
    Scores above `threshold` count as flags. A model brings its own, which this replaces.
    """
    if isinstance(detector, str | os.PathLike):
        detector = open_detector(str(detector), device)
    assert not isinstance(detector, str | os.PathLike)
    target = Target.of(detector, device)
    if threshold is not None:
        if not math.isfinite(threshold):
            raise PrincipalsError("the threshold must be a finite number")
        target.threshold = float(threshold)
    known = named.parse(normal) if anomalous is None else None
    budgets = (eps, target.eps, known.eps if known else DEFAULT_EPS)
    eps = parse_eps(next(budget for budget in budgets if budget is not None))
    if (
        min(steps, restarts, queries, 1 if draws is None else draws, 1 if limit is None else limit)
        < 1
    ):
        raise PrincipalsError("steps, restarts, queries, draws and limit must be 1 or more")
    names = _with_one_within_eps([attacks] if isinstance(attacks, str) else attacks or [])
    channels = target.model.spec.channels if target.model else None
    given = sides.labelled(normal, anomalous, labels, target.input_spec.fps, channels)
    sources, failures = splits.countable(given)
    for failure in failures:
        log.warning("cannot read %s", failure)
    sources = splits.thin(sources, limit) if limit else sources
    saved = None
    if save_adversarial is not None:
        saved = SavedImages(Path(save_adversarial), sources, len(target.input_spec.lags), eps)
    with target.in_use(seed):
        probe = Probe(target, sources)
        draws = draws or (EOT_DRAWS if probe.is_random() else 1)
        config = AttackConfig(eps, steps, restarts=restarts, queries=queries, draws=draws)
        # With no budget, rounding deep pixels to grey levels would itself leave the budget.
        config = replace(config, on_grid=saved is not None and eps > 0)
        if "transfer" in names:
            data = known.train() if known else splits.normal(sources)
            config = replace(config, substitute=_substitute(substitute, data, target, seed))
        if "pgd-approximator" in names:
            config = replace(config, stand_in=_stand_in(target, sources, eps))
        checks, masked = sanity_checks(probe, config) if eps and not names else ([], set())
        if masked:
            log.warning("gradients look masked: every image gets the full gradient-free search")
        found = _run(target, sources, names, config, checks, masked, saved)
    for failure in found.failures:
        log.warning("cannot read %s", failure)
    found.failures.extend(failures)
    found.settings.update(steps=steps, restarts=restarts, queries=queries, draws=draws, seed=seed)
    found.settings.update(limit=limit, attacks=names or None, device=str(target.device))
    found.settings.update(principals=VERSION, torch=str(torch.__version__))
    return found


def _with_one_within_eps(names: Sequence[str]) -> list[str]:
    """Without an attack within eps, `attacked` would only repeat `clean`."""
    names = list(dict.fromkeys(one_of("attack", name, ATTACKS) for name in names))
    return names if not names or any(ATTACKS[n].within_eps for n in names) else [*names, "pgd"]


def _substitute(given: Model | ScoreFn | None, data: Data, target: Target, seed: int) -> ScoreFn:
    if given is not None:
        return Target.of(given).scorer
    log.info("training a GPND as the transfer attack's substitute")
    scorer = fit(data, method="gpnd", seed=seed + 1, device=target.device).scorer
    return lambda x: scorer(x.chunk(len(target.input_spec.lags), 1)[-1])


def _stand_in(target: Target, sources: list[Source], eps: float) -> ScoreFn | None:
    if not isinstance(target.scorer, Reconstruction):
        return None
    frontend = target.scorer.frontend
    images = [frontend(batch.pixels) for batch in Probe(target, sources, 256).batches]
    return learn_stand_in(target.scorer, torch.cat(images), eps)


def _run(
    target: Target,
    sources: list[Source],
    names: list[str],
    config: AttackConfig,
    checks: list[Check],
    masked: set[str],
    saved: SavedImages | None,
) -> Audit:
    total, items, failures, copies = splits.size(sources), list[Item](), list[Failure](), False
    scores = defaultdict[str, defaultdict[str, list[Tensor]]](lambda: defaultdict(list))
    alone = defaultdict[str, list[Tensor]](list)
    hardest, pixels = Hardest(), PixelScores(sources)
    for batch in track(target.batches(sources), "attacking", total, length):
        if isinstance(batch, Failure):
            failures.append(batch)
            continue
        case = target.worst_case(batch, config)
        strategy.search(case, names, masked, target.threshold)
        for aim in case.scorers:
            for kind, values in case.scores(aim).items():
                scores[aim][kind].append(values)
        for name in names or strategy.DEFAULT_ATTACKS:
            alone[name].append(case.alone.get(name, case.clean[WHOLE]))
        items += batch.items
        copies |= case.canvas.reduced
        hardest.add(batch, case)
        pixels.add(batch, case)
        if saved:
            saved.add(batch, case)
        del batch, case  # a large photo must not outlive its turn
    if saved:
        saved.finish()
    scored = {
        aim: Scored(
            items, {k: torch.cat(v).cpu().numpy() for k, v in kinds.items()}, target.threshold
        )
        for aim, kinds in scores.items()
    }
    whole, lower_bounds = scored.pop(WHOLE), scored.pop(CERTIFIED_FLAG, None)
    return Audit(
        items=items,
        scores=whole.scores,
        threshold=target.threshold,
        eps=config.eps,
        parts=scored,
        lower_bounds=lower_bounds,
        attacks={n: metrics.auroc(whole.anomalous, torch.cat(p).cpu()) for n, p in alone.items()},
        apart=[name for name in alone if not ATTACKS[name].within_eps],
        checks=checks,
        masked=bool(masked) or (config.eps > 0 and target.gave_no_gradient),
        pixel_auroc=pixels.metrics.auroc(),
        settings={
            "each_window_attacked_alone": len(target.input_spec.lags) > 1,
            "attacked_through_copies": copies,
        },
        failures=failures,
        examples=[*hardest.sides[False], *hardest.sides[True]],
        target=target,
        sources=sources,
    )
