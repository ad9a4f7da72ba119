"""An audit as one self-contained HTML page."""

import numpy as np
import torch

from principals.auditing import Audit
from principals.auditing.checks import Probe, budget_curves, curve_steps
from principals.auditing.figures import KINDS
from principals.auditing.result import Example
from principals.leaking.measurement import leak_of_detector
from principals.nn.scorer import Reconstruction, Scorer
from principals.report import figures
from principals.report.page import THUMBNAIL, render, uri
from principals.support import pictures, storage
from principals.support.options import show_eps

CURVE_IMAGES, PAIR_CURVE_IMAGES = 100, 4  # of each label; a pair's passes are costly


def write_audit(audit: Audit, path: storage.PathLike) -> None:
    """Write the page. This runs further attacks, on a sample, for AUROC against eps."""
    storage.check_output(path, "audit report")
    target = audit.target
    probe = Probe(target, audit.sources, PAIR_CURVE_IMAGES if audit.parts else CURVE_IMAGES)
    curves = budget_curves(probe, audit.eps, audit.settings["seed"])
    leak = leak_of_detector(probe)
    page = render(
        "audit.html",
        audit=audit,
        kinds=KINDS,
        eps=show_eps(audit.eps),
        anomalies=int(audit.anomalous.sum()),
        model=target.model.summary() if target.model else {},
        roc=uri(figures.roc(audit)),
        curve=uri(figures.lines(curves, "eps, in grey levels", "AUROC", "o")),
        curve_steps=curve_steps(target),
        curve_images=len(probe.anomalous),
        histograms=uri(figures.histograms(audit)),
        leak=leak and uri(figures.lines(leak.alpha_series(), "components d", "alpha")),
        timelines=[(name, uri(figure)) for name, figure in figures.timelines(audit)],
        examples=[(example, _views(audit, example)) for example in audit.examples],
    )
    storage.write_text(path, page)


@torch.no_grad()
def _views(audit: Audit, example: Example) -> dict[str, str]:
    target = audit.target
    clean, attacked = (
        x.chunk(len(target.input_spec.lags))[-1] for x in (example.clean, example.attacked)
    )
    views = {
        "clean": pictures.to_image(clean),
        "attacked": pictures.to_image(attacked),
        "change, magnified": pictures.to_image(0.5 + (attacked - clean) / (2 * audit.eps or 1)),
    }
    scorer, pair = target.scorer, torch.stack([example.clean, example.attacked]).to(target.device)
    if isinstance(scorer, Reconstruction):
        views["reconstruction"] = pictures.to_image(scorer.net(scorer.frontend(pair))[1])
    if isinstance(scorer, Scorer):
        scorer = scorer.warmup() if target.input_spec.in_warmup(example.item.time) else scorer
        usual = float(np.median(audit.scores["clean"]))
        scale = scorer.heat_range(usual if audit.threshold is None else audit.threshold)
        for name, heat in zip(("clean", "attacked"), scorer.heatmap(pair), strict=True):
            views[f"heat, {name}"] = pictures.colour(heat.cpu().numpy(), scale)
    for image in views.values():
        image.thumbnail((THUMBNAIL, THUMBNAIL))
    return {name: uri(image) for name, image in views.items()}
