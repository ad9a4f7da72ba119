"""An evaluation as one self-contained HTML page."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy import ndimage

from principals.data import truth
from principals.data.reader import Item
from principals.data.sources import Failure, Source
from principals.evaluating import Evaluation, tradeoff
from principals.evaluating.mistakes import Mistake
from principals.model import Model
from principals.report import figures
from principals.report.page import THUMBNAIL, render, uri
from principals.support import storage
from principals.verdicts import Verdict

SHOWN = 24  # of the misses, and of the false alarms; the rest are listed by name
_TRUTH = (0, 200, 80)
_CLEARANCE = 4  # pixels between a defect and its outline, which would otherwise hide a thin one


def write_evaluation(evaluation: Evaluation, path: storage.PathLike) -> None:
    """Write the page. This reads the pictures that it shows once more, for their overlays."""
    storage.check_output(path, "evaluation report")
    scored, model = evaluation.scored, evaluation.model
    clean = replace(scored, scores={"clean": scored.scores["clean"]})
    page = render(
        "evaluation.html",
        evaluation=evaluation,
        overlays=_overlays(model, [*evaluation.misses[:SHOWN], *evaluation.false_rejects[:SHOWN]]),
        roc=uri(figures.roc(clean)),
        histogram=uri(figures.histogram(clean, tradeoff.reach(model.scorer))),
        timelines=[(name, uri(figure)) for name, figure in figures.timelines(clean)],
    )
    storage.write_text(path, page)


def _overlays(model: Model, mistakes: Sequence[Mistake]) -> dict[Item, str]:
    """Each source is read once, since a video is decoded from its start."""
    wanted, found = defaultdict[Source, dict[int, Item]](dict), {}
    for mistake in mistakes:
        wanted[mistake.item.source][mistake.item.position] = mistake.item
    for source, items in wanted.items():
        for batch in model.batches([replace(source, only=sorted(items))], pictures=True):
            if isinstance(batch, Failure):  # it has changed since, and is listed by name
                continue
            for read, verdict in zip(batch.items, model.judge(batch, overlay=True), strict=True):
                if isinstance(verdict, Verdict) and verdict.overlay:
                    item = items[read.position]
                    found[item] = uri(_with_truth(verdict.overlay, item))
    return found


def _with_truth(overlay: Image.Image, item: Item) -> Image.Image:
    """A small copy, with the outline of the picture's mask if it has one."""
    overlay.thumbnail((THUMBNAIL, THUMBNAIL))
    if (mask := truth.defects(item, item.size)) is not None:
        # Any marked pixel counts, so that a hairline crack survives the shrinking.
        small = Image.fromarray(mask).convert("F").resize(overlay.size, Image.Resampling.BOX)
        clear = ndimage.binary_dilation(np.asarray(small) > 0, iterations=_CLEARANCE)
        outline = ndimage.binary_dilation(clear, iterations=2) & ~clear
        overlay.paste(_TRUTH, mask=Image.fromarray(outline))
    return overlay
