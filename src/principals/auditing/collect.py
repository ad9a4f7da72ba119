"""What an audit gathers as batches go by, besides scores: each in bounded memory."""

import json
from collections import Counter
from pathlib import Path

import torch

from principals.auditing.result import Example
from principals.auditing.worst_case import WHOLE, WorstCase
from principals.data import truth
from principals.data.reader import Batch
from principals.data.sources import ImageFiles, Source
from principals.errors import PrincipalsError
from principals.metrics import PixelMetrics
from principals.nn.scorer import Scorer
from principals.support import storage
from principals.support.pictures import PictureFolder, to_image

EXAMPLES_EACH = 4


class Hardest:
    """The normal images that an attack pushed highest, and the anomalies that it pushed lowest."""

    def __init__(self) -> None:
        self.sides: dict[bool, list[Example]] = {False: [], True: []}

    def add(self, batch: Batch, case: WorstCase) -> None:
        """Consider one batch."""
        clean, worst = case.clean[WHOLE], case.found
        for row, (item, score) in enumerate(zip(batch.items, worst.scores.tolist(), strict=True)):
            side = self.sides[item.anomalous]
            x, moved = case.canvas.pixels[row], worst.images[row]
            example = Example(item, x, moved, float(clean[row]), score)
            if len(side) < EXAMPLES_EACH or _ease(example) < _ease(side[-1]):
                side.append(example._replace(clean=x.cpu().clone(), attacked=moved.cpu().clone()))
                side.sort(key=_ease)
                del side[EXAMPLES_EACH:]


def _ease(example: Example) -> float:
    return example.attacked_score if example.item.anomalous else -example.attacked_score


class PixelScores:
    """Clean heat against defect masks, where every anomalous test image has one."""

    def __init__(self, sources: list[Source]) -> None:
        self.complete = all(
            isinstance(source, ImageFiles) and len(source.masks) == source.total()
            for source in sources
            if source.anomalous is not False
        )
        self.metrics = PixelMetrics()

    @torch.no_grad()
    def add(self, batch: Batch, case: WorstCase) -> None:
        """Record one batch, at the size that it was attacked at."""
        scorer = case.scorers[WHOLE]
        if not self.complete or not isinstance(scorer, Scorer):
            return
        for item, heat in zip(batch.items, scorer.heatmap(case.canvas.pixels).cpu(), strict=True):
            self.metrics.add(heat.numpy(), truth.defects(item, (heat.shape[0], heat.shape[1])))


class SavedImages:
    """Adversarial images as PNG, listed with their scores in `scores.jsonl`."""

    def __init__(self, folder: Path, sources: list[Source], frames: int, eps: float) -> None:
        if 0 < eps < 1 / 255 - 1e-9:
            raise PrincipalsError("an 8-bit PNG cannot hold a change of less than 1/255")
        inputs = (file for source in sources for file in source.files())
        self.folder = PictureFolder(folder, inputs, "attacked image")
        self.index = folder / "scores.jsonl"
        storage.check_output(self.index, "list of attacked images")
        self.frames = frames
        self.rows: list[str] = []
        self.uses = Counter[tuple[str, int | None]]()  # arrays on the two sides share their names

    def add(self, batch: Batch, case: WorstCase) -> None:
        """Write one batch. A video window becomes one file for each of its frames."""
        for item, window, score in zip(batch.items, case.images(), case.found.scores, strict=True):
            files, earlier = [], self.uses[item.path, item.frame]
            self.uses[item.path, item.frame] += 1
            again = f"again{earlier}" if earlier else None
            for at, frame in enumerate(window.chunk(self.frames)):
                part = f"window{at}" if self.frames > 1 else None
                file = self.folder.save(to_image(frame), item.path, item.frame, again, part)
                files.append(str(file))
            row = {"path": item.path, "frame": item.frame, "anomalous": item.anomalous}
            self.rows.append(json.dumps({**row, "files": files, "score": float(score)}) + "\n")

    def finish(self) -> None:
        """Write the list."""
        storage.write_text(self.index, "".join(self.rows))
