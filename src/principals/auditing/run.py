"""Runs the attacks over a test set, and keeps each image's worst case."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from principals import metrics
from principals.attacks import ATTACKS, AttackConfig, Outcome, attack
from principals.attacks.catalogue import mean_score
from principals.attacks.gradient import Best
from principals.attacks.objectives import ScoreFn
from principals.auditing.checks import Probe, sanity_checks
from principals.auditing.collect import Hardest, PixelScores, SavedImages
from principals.auditing.result import Audit, Check
from principals.auditing.target import Target, open_detector
from principals.data import named, splits
from principals.data.discovery import Data, find
from principals.data.labels import label_clips
from principals.data.reader import Batch, Item, length
from principals.data.sources import DEFAULT_FPS, Failure, Source
from principals.errors import PrincipalsError, one_of
from principals.fitting import fit
from principals.methods.autoencoder.approximator import learn_stand_in
from principals.model import Model
from principals.nn.scorer import BoundedScorer, Reconstruction
from principals.support.options import DEFAULT_EPS, parse_eps
from principals.support.progress import log, track
from principals.support.runtime import Device
from principals.support.storage import PathLike
from principals.version import VERSION

EOT_DRAWS = 8
SHORT_QUERIES = 100  # Square's budget on every image; where it wins, it gets the full budget


def audit(
    detector: Model | Callable[[Tensor], Any] | PathLike,
    normal: Data,
    anomalous: Data = None,
    *,
    eps: float | str | None = None,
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
    """
    if isinstance(detector, str | os.PathLike):
        detector = open_detector(str(detector), device)
    assert not isinstance(detector, str | os.PathLike)
    target = Target.of(detector, device)
    known = named.parse(normal) if anomalous is None else None
    budgets = (eps, target.eps, known.eps if known else DEFAULT_EPS)
    eps = parse_eps(next(budget for budget in budgets if budget is not None))
    if (
        min(steps, restarts, queries, 1 if draws is None else draws, 1 if limit is None else limit)
        < 1
    ):
        raise PrincipalsError("steps, restarts, queries, draws and limit must be 1 or more")
    names = _with_one_within_eps([attacks] if isinstance(attacks, str) else attacks or [])
    sources, failures = splits.countable(_labelled(normal, anomalous, labels, target))
    sources = splits.thin(sources, limit) if limit else sources
    saved = None
    if save_adversarial is not None:
        saved = SavedImages(Path(save_adversarial), sources, len(target.input_spec.lags), eps)
    with target.in_use(seed):
        probe = Probe(target, sources)
        draws = draws or (EOT_DRAWS if probe.is_random() else 1)
        config = AttackConfig(eps, steps, restarts=restarts, queries=queries, draws=draws)
        config = replace(config, on_grid=saved is not None)
        if "transfer" in names:
            data = known.train() if known else splits.normal(sources)
            config = replace(config, substitute=_substitute(substitute, data, target, seed))
        if "pgd-approximator" in names:
            config = replace(config, stand_in=_stand_in(target, sources, eps))
        checks, masked = sanity_checks(probe, config) if eps and not names else ([], False)
        if masked:
            log.warning("gradients look masked: every image gets the full gradient-free search")
        found = _run(target, sources, names, config, checks, masked, saved)
    found.failures.extend(failures)
    for failure in found.failures:
        log.warning("cannot read %s", failure)
    found.settings.update(steps=steps, restarts=restarts, queries=queries, draws=draws, seed=seed)
    found.settings.update(limit=limit, attacks=names or None, device=str(target.device))
    found.settings.update(principals=VERSION, torch=str(torch.__version__))
    return found


def _labelled(
    normal: Data, anomalous: Data, labels: PathLike | None, target: Target
) -> list[Source]:
    """Labelled test data, from any of the three ways to give it."""
    fps = target.input_spec.fps
    if anomalous is not None:
        if labels is not None:
            raise PrincipalsError("give either a label file or anomalous data, not both")
        sides = ((normal, False), (anomalous, True))
        return [replace(s, anomalous=side) for data, side in sides for s in find(data, fps=fps)]
    if labels is not None:
        return label_clips(find(normal, fps=fps or DEFAULT_FPS), Path(labels))
    sources = find(normal, fps=fps)
    if any(source.anomalous is None for source in sources):
        raise PrincipalsError(
            "an audit needs labels: a named set, --normal with --anomalous, or videos with --labels"
        )
    return sources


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


def default_attacks(
    scorer: ScoreFn, x: Tensor, anomalous: Tensor, config: AttackConfig, masked: bool
) -> dict[str, Outcome]:
    """Auto-PGD, and a gradient-free search that goes on wherever it shows promise."""
    white = attack("apgd", scorer, x, anomalous, config)
    short = replace(config, queries=min(SHORT_QUERIES, config.queries))
    black = attack("square", scorer, x, anomalous, short)
    y = 1.0 - 2.0 * anomalous
    rows = (y * black.scores > y * white.scores) | masked
    if config.eps and rows.any():
        name = "square-sweep" if masked else "square"
        longer = attack(name, scorer, x[rows], anomalous[rows], config)
        first = Outcome(black.images[rows], black.scores[rows])
        black.images[rows], black.scores[rows] = worst_of([first, longer], anomalous[rows])
    return {"apgd": white, "square": black}


def worst_of(outcomes: Sequence[Outcome], anomalous: Tensor) -> Outcome:
    """Each image's least favourable outcome."""
    y = 1.0 - 2.0 * anomalous
    worst = Best(outcomes[0].images, y * outcomes[0].scores)
    for images, scores in outcomes[1:]:
        worst.offer(images, y * scores)
    return Outcome(worst.x, y * worst.value)


def _run(
    target: Target,
    sources: list[Source],
    names: list[str],
    config: AttackConfig,
    checks: list[Check],
    masked: bool,
    saved: SavedImages | None,
) -> Audit:
    total = splits.size(sources)
    scores, alone = defaultdict[str, list[Tensor]](list), defaultdict[str, list[Tensor]](list)
    items, failures = list[Item](), list[Failure]()
    hardest, pixels = Hardest(), PixelScores(sources, total)
    for batch in track(target.batches(sources), "attacking", total, length):
        if isinstance(batch, Failure):
            failures.append(batch)
            continue
        scorer, x, anomalous = target.scorer_for(batch), batch.pixels, batch.labels()
        clean = mean_score(scorer, x, config.draws)
        outcomes = {name: attack(name, scorer, x, anomalous, config) for name in names}
        outcomes = outcomes or default_attacks(scorer, x, anomalous, config, masked)
        within = [outcome for name, outcome in outcomes.items() if ATTACKS[name].within_eps]
        worst = worst_of(within if saved else [Outcome(x, clean), *within], anomalous)
        scores["clean"].append(clean)
        scores["attacked"].append(worst.scores)
        if isinstance(scorer, BoundedScorer):
            scores["certified"].append(_proven(scorer, batch, config.eps, worst.scores))
        for name, outcome in outcomes.items():
            alone[name].append(outcome.scores)
        items += batch.items
        hardest.add(batch, clean, worst)
        pixels.add(scorer, batch)
        if saved:
            saved.add(batch, worst)
    if saved:
        saved.finish()
    truth = [item.anomalous for item in items]
    return Audit(
        eps=config.eps,
        items=items,
        scores={name: torch.cat(parts).cpu().numpy() for name, parts in scores.items()},
        attacks={name: metrics.auroc(truth, torch.cat(p).cpu()) for name, p in alone.items()},
        apart=[name for name in alone if not ATTACKS[name].within_eps],
        checks=checks,
        masked=masked,
        pixel_auroc=pixels.auroc(),
        settings={"each_window_attacked_alone": len(target.input_spec.lags) > 1},
        failures=failures,
        examples=[*hardest.sides[False], *hardest.sides[True]],
        target=target,
        sources=sources,
    )


@torch.no_grad()
def _proven(scorer: BoundedScorer, batch: Batch, eps: float, attacked: Tensor) -> Tensor:
    low, high = scorer.bounds(batch.pixels, eps)
    if not ((low <= attacked) & (attacked <= high)).all():
        raise AssertionError("an attack passed a certified bound; please report this as a bug")
    return torch.where(batch.labels(), low, high)
