"""From good data to a model."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from principals import methods
from principals.calibration import Calibration
from principals.data import named, splits
from principals.data.discovery import Data, find
from principals.data.input_spec import InputSpec
from principals.data.pixels import fingerprints, from_array, read_image, to_unit
from principals.data.reader import Batch, Item, batches, length
from principals.data.sources import DEFAULT_FPS, Failure, Source
from principals.data.survey import Survey, bit_depth, looks_like_frames, survey
from principals.errors import PrincipalsError, one_of
from principals.methods import Method, Request, TrainingData
from principals.methods.base import KINDS, frame_stride
from principals.model import Model, Origin, Verdict
from principals.nn import Frontend
from principals.nn.frontend import resize
from principals.support.options import (
    DEFAULT_EPS,
    Size,
    parse_eps,
    parse_rate,
    parse_size,
    show_eps,
)
from principals.support.progress import log, track
from principals.support.runtime import Device, pick_device
from principals.version import VERSION

MAX_VALUES = 1 << 26  # training pixels held at once, as float16: 128 MiB
LEAST_NORMAL = 5


def fit(
    *data: Data,
    method: str | None = None,
    eps: float | str | None = None,
    size: Size | None = None,
    false_alarms: float = 0.01,
    seed: int = 0,
    device: Device = "auto",
    kind: str | None = None,
    ignore: Data = None,
    outliers: Data = None,
    fps: float | None = None,
    bit_depth: int | None = None,
    **options: Any,
) -> Model:
    """Learn what is normal from good images or video, and set a threshold on a held-out part.

    `method` is `certified`, or `ae` if a `defence` is named. `principals fit --help` has the rest.
    """
    options = {name: value for name, value in options.items() if value is not None}
    method = methods.choose(method, options)
    known = named.parse(data)
    eps = parse_eps(eps if eps is not None else known.eps if known else DEFAULT_EPS)
    rate, where = parse_rate(false_alarms), pick_device(device)
    if outliers is not None and not methods.METHODS[method].learns_from_outliers:
        raise PrincipalsError("only --method certified learns from outliers")

    sources, skipped = splits.countable(find(data, "train"))
    seen = survey(sources)
    kind = one_of("kind", kind, KINDS) if kind else _kind(sources, seen, fps)
    asked = None if size is None else parse_size(size)
    request = Request(method, kind, seen.channels, seen.size, asked, ignore is not None)
    spec = methods.METHODS[method].plan(request, **options)
    input_spec = replace(spec.input_spec(_fps(sources, kind, fps)), bit_depth=bit_depth or 8)
    sources = [replace(source, fps=source.fps or input_spec.fps) for source in sources]
    frontend = _frontend(spec)
    log.info("kind %s, working size %dx%d, eps %s", kind, *spec.size, show_eps(eps))

    training, held_out = _split(sources, spec, input_spec, rate, seed)
    if seen.deep:
        input_spec = _with_depth(input_spec, [*training, *held_out], bit_depth)
    keep = None if ignore is None else _keep(ignore, seen, spec).to(where)
    sample = Sample.read(training, input_spec, frontend)
    bad = None if outliers is None else _outliers(outliers, spec, input_spec, frontend)
    lesson = TrainingData(
        sample.images.to(where),
        eps,
        sample.starts(frame_stride(input_spec.fps)).to(where) if kind == "video" else None,
        keep,
        None if bad is None else bad.images.to(where),
    )
    known_bad = len(bad.items) if bad else 0
    scorer = spec.fit(lesson, seed)
    scorer.input_spec = input_spec
    model = Model(
        scorer,
        spec,
        eps,
        Calibration(0.0),
        Origin(VERSION, seed, len(sample.items), known_bad),
        torch.tensor(fingerprints(sample.images)),
    )
    found = model.set_threshold(held_out, rate, seen=set())
    found += sample.verdicts(model, lesson)
    good = (result for result in found if isinstance(result, Verdict))
    model.least_normal = heapq.nlargest(LEAST_NORMAL, good, key=lambda verdict: verdict.score)
    model.skipped = [*skipped, *sample.failures, *(r for r in found if isinstance(r, Failure))]
    model.skipped += bad.failures if bad else []
    for failure in model.skipped:
        log.warning("skipped %s", failure)
    return model


@dataclass(frozen=True)
class Sample:
    """Training pictures at working size."""

    images: Tensor
    items: list[Item]
    failures: list[Failure]

    @classmethod
    def read(cls, sources: Sequence[Source], input_spec: InputSpec, frontend: Frontend) -> "Sample":
        """Decode every picture of `sources`, on its own rather than in a window."""
        total, items, failures = splits.size(sources), list[Item](), list[Failure]()
        images = torch.empty(total, frontend.channels, *frontend.size, dtype=torch.float16)
        found = batches(sources, replace(input_spec, lags=(0.0,)), frontend.convert)
        for batch in track(found, "reading", total, length):
            if isinstance(batch, Failure):
                failures.append(batch)
            else:
                images[len(items) : len(items) + len(batch.items)] = batch.pixels
                items += batch.items
        if not items:
            raise PrincipalsError(f"no image could be read; for one, {failures[0]}")
        return cls(images[: len(items)], items, failures)

    def starts(self, stride: int) -> Tensor:
        """For each frame, where its unbroken run of frames begins."""
        starts = [0]
        for at, (before, item) in enumerate(pairwise(self.items), 1):
            follows = item.source is before.source and item.position - before.position == stride
            starts.append(starts[-1] if follows else at)
        return torch.tensor(starts)

    def verdicts(self, model: Model, lesson: TrainingData) -> list[Verdict]:
        """What the model makes of its own training pictures."""
        found = []
        for rows in torch.arange(len(self.items), device=lesson.images.device).split(64):
            x = lesson.windows(rows, rows.new_tensor(model.spec.lags))
            items = [self.items[row] for row in rows.tolist()]
            found += model.judge(Batch(x, items, warmup=True))
        return found


def _kind(sources: list[Source], seen: Survey, fps: float | None) -> str:
    clips = [source.rate() is not None for source in sources]
    if any(clips) and not all(clips) and not fps:
        raise PrincipalsError(
            "the data mixes videos and images; pass --kind video if the images are frames, "
            "or --kind local or whole to treat the frames as images"
        )
    return "video" if fps or all(clips) or looks_like_frames(sources) else seen.still_kind


def _fps(sources: list[Source], kind: str, fps: float | None) -> float | None:
    if kind != "video":
        return None
    if fps is None and not (fps := next(filter(None, (s.rate() for s in sources)), None)):
        log.info("taking these as frames at %g a second; --fps or --kind overrides", DEFAULT_FPS)
        fps = DEFAULT_FPS
    return fps


def _with_depth(input_spec: InputSpec, sources: list[Source], given: int | None) -> InputSpec:
    depth = given or bit_depth(sources)
    log.info(
        "16-bit files: taking %d as white (%d bits); --bit-depth overrides", 2**depth - 1, depth
    )
    return replace(input_spec, bit_depth=depth)


def _frontend(spec: Method) -> Frontend:
    """Building the scorer once checks its limits before any data is read."""
    with torch.random.fork_rng([]):
        return spec.build().frontend


def _room(spec: Method) -> int:
    return MAX_VALUES // (spec.channels * math.prod(spec.size))


def _split(
    sources: list[Source], spec: Method, input_spec: InputSpec, rate: float, seed: int
) -> tuple[list[Source], list[Source]]:
    rng, room = np.random.default_rng(abs(seed)), max(64, _room(spec))
    if spec.kind == "video" or all(source.rate() for source in sources):
        training, held_out = splits.hold_out_footage(
            sources, room, frame_stride(input_spec.fps), rng
        )
    else:
        training, held_out = splits.hold_out_images(sources, rate, room, rng)
    log.info(
        "of %d pictures, %d train and %d are held out for the threshold",
        *map(splits.size, (sources, training, held_out)),
    )
    return training, held_out


def _keep(ignore: Data, seen: Survey, spec: Method) -> Tensor:
    """One where a working pixel owes nothing to the mask's white part."""
    try:
        is_path = isinstance(ignore, str | Path)
        pixels = read_image(Path(ignore)) if is_path else from_array(np.asarray(ignore))
    except PrincipalsError as error:
        raise PrincipalsError(f"the ignore mask: {error}") from None
    mask = to_unit(pixels).amax(0)
    (height, width), (rows, columns) = seen.size, mask.shape
    if abs(math.log(height * columns / (width * rows))) > 0.05:
        raise PrincipalsError(f"the mask is {columns}x{rows}, but the images are {width}x{height}")
    keep = resize((mask > mask.max() / 2).float()[None, None], spec.size) == 0
    if not keep.any():
        raise PrincipalsError("the mask leaves nothing: its white part is what gets ignored")
    log.info(
        "ignoring the mask's white part, %.0f%% of the picture", 100 - 100 * keep.float().mean()
    )
    return keep.float()


def _outliers(data: Data, spec: Method, input_spec: InputSpec, frontend: Frontend) -> Sample:
    sources = find(data, "train")
    chosen = splits.evenly(splits.size(sources), max(16, _room(spec) // 2))
    return Sample.read(splits.take(sources, chosen), input_spec, frontend)
