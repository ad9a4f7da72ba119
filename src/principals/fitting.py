"""From good data to a model."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from principals import methods
from principals.calibration import Calibration
from principals.data import named, splits
from principals.data.discovery import Data, find
from principals.data.pixels import from_array, read_image, to_unit
from principals.data.reader import Batch, Item, Reading, batches, length
from principals.data.sources import DEFAULT_FPS, Failure, Source
from principals.data.survey import Survey, bit_depth, looks_like_frames, survey, working_size
from principals.errors import PrincipalsError, one_of
from principals.methods import Lesson, Spec, certified
from principals.methods.spec import KINDS, PRESETS
from principals.model import Model, Origin, Verdict, fingerprints
from principals.nn import Frontend
from principals.nn.frontend import resize
from principals.options import DEFAULT_EPS, Size, parse_eps, parse_rate, parse_size, show_eps
from principals.progress import log, track
from principals.runtime import Device, pick_device
from principals.version import VERSION

MAX_VALUES = 1 << 26  # training pixels held at once, as float16: 128 MiB
TRAINING_FPS = 10.0  # faster footage is thinned to about this rate
LEAST_NORMAL = 5


def fit(
    *data: Data,
    method: str | None = None,
    defence: str | None = None,
    eps: float | str | None = None,
    size: Size | None = None,
    false_alarms: float = 0.01,
    preset: str = "quick",
    seed: int = 0,
    device: Device = "auto",
    kind: str | None = None,
    ignore: Data = None,
    outliers: Data = None,
    fps: float | None = None,
    bit_depth: int | None = None,
    steps: int | None = None,
    adversarial: bool = True,
    k_v: int = 1,
    k_s: int = 8,
    codebook: int = 8,
    literal_output: bool = False,
) -> Model:
    """Learn what is normal from good images or video, and set a threshold on a held-out part.

    `method` is `certified`, or `ae` if a `defence` is named. `principals fit --help` has the rest.
    """
    method, defence = _resolve(method, defence)
    known = named.parse(data)
    eps = parse_eps(eps if eps is not None else known.eps if known else DEFAULT_EPS)
    rate, where = parse_rate(false_alarms), pick_device(device)
    one_of("preset", preset, PRESETS)
    if steps is not None and steps < 1:
        raise PrincipalsError("steps must be 1 or more")
    if outliers is not None and method != "certified":
        raise PrincipalsError("only --method certified learns from outliers")

    sources, skipped = splits.countable(find(data, "train"))
    seen = survey(sources)
    kind = one_of("kind", kind, KINDS) if kind else _kind(sources, seen, fps)
    reading = _reading(sources, method, kind, fps, bit_depth)
    sources = [replace(source, fps=source.fps or reading.fps) for source in sources]
    spec = Spec(
        method,
        defence,
        kind,
        seen.channels,
        _size(seen, method, kind, size),
        methods.default_width(method, preset),
        ignore is not None,
        k_v,
        k_s,
        codebook,
        literal_output,
    )
    frontend = _frontend(spec)
    log.info("kind %s, working size %dx%d, eps %s", kind, *spec.size, show_eps(eps))

    training, held_out = _split(sources, spec, reading, rate, seed)
    if seen.deep:
        reading = _with_depth(reading, [*training, *held_out], bit_depth)
    keep = None if ignore is None else _keep(ignore, seen, spec).to(where)
    sample = Sample.read(training, reading, frontend)
    bad = None if outliers is None else _outliers(outliers, spec, reading, frontend)
    lesson = Lesson(
        sample.images.to(where),
        eps,
        preset,
        steps,
        adversarial,
        sample.starts(_stride(reading)).to(where) if kind == "video" else None,
        keep,
        None if bad is None else bad.images.to(where),
    )
    known_bad = len(bad.items) if bad else 0
    model = Model(
        methods.train(spec, lesson, seed),
        spec,
        eps,
        reading,
        Calibration(0.0),
        Origin(VERSION, preset, seed, len(sample.items), known_bad, steps, adversarial),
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
    def read(cls, sources: Sequence[Source], reading: Reading, frontend: Frontend) -> "Sample":
        """Decode every picture of `sources`, on its own rather than in a window."""
        total, items, failures = splits.size(sources), list[Item](), list[Failure]()
        images = torch.empty(total, frontend.channels, *frontend.size, dtype=torch.float16)
        found = batches(sources, replace(reading, lags=(0.0,)), frontend.convert)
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

    def verdicts(self, model: Model, lesson: Lesson) -> list[Verdict]:
        """What the model makes of its own training pictures."""
        found = []
        for rows in torch.arange(len(self.items), device=lesson.images.device).split(64):
            x = lesson.images[rows].float()
            if model.scorer.frontend.frames > 1:
                x = certified.windows(lesson, rows)
            items = [self.items[row] for row in rows.tolist()]
            found += model.judge(Batch(x, items, opening=True))
        return found


def _resolve(method: str | None, defence: str | None) -> tuple[str, str]:
    method = one_of("method", method or ("ae" if defence else "certified"), methods.METHODS)
    implied = {"certified": "none", "principals": "principals"}.get(method)
    if implied and defence not in (None, implied):
        raise PrincipalsError(f"--method {method} takes no --defence; try --method ae")
    defence = one_of("defence", implied or defence or "none", methods.DEFENCES)
    return "ae" if method == "principals" else method, defence


def _kind(sources: list[Source], seen: Survey, fps: float | None) -> str:
    clips = [source.rate() is not None for source in sources]
    if any(clips) and not all(clips) and not fps:
        raise PrincipalsError(
            "the data mixes videos and images; pass --kind video if the images are frames, "
            "or --kind local or whole to treat the frames as images"
        )
    return "video" if fps or all(clips) or looks_like_frames(sources) else seen.still_kind


def _reading(
    sources: list[Source], method: str, kind: str, fps: float | None, depth: int | None
) -> Reading:
    reading = Reading(depth or 8)
    if kind != "video":
        return reading
    if fps is None and not (fps := next(filter(None, (s.rate() for s in sources)), None)):
        log.info("taking these as frames at %g a second; --fps or --kind overrides", DEFAULT_FPS)
        fps = DEFAULT_FPS
    reading = replace(reading, fps=fps)
    if method != "certified":
        return reading
    return replace(reading, lags=tuple(lag * _stride(reading) / fps for lag in certified.LAGS))


def _stride(reading: Reading) -> int:
    return max(1, round((reading.fps or 0) / TRAINING_FPS))


def _with_depth(reading: Reading, sources: list[Source], given: int | None) -> Reading:
    depth = given or bit_depth(sources)
    log.info(
        "16-bit files: taking %d as white (%d bits); --bit-depth overrides", 2**depth - 1, depth
    )
    return replace(reading, bit_depth=depth)


def _size(seen: Survey, method: str, kind: str, size: Size | None) -> tuple[int, int]:
    chosen = None if size is None else parse_size(size)
    if isinstance(chosen, tuple):
        return chosen
    if method != "certified":
        return working_size(seen.size, chosen, 8) if chosen else (32, 32)
    native = math.ceil(math.sqrt(math.prod(seen.size)))
    recipe = certified.RECIPES[kind]
    return working_size(seen.size, chosen or min(native, recipe.side), recipe.stride)


def _frontend(spec: Spec) -> Frontend:
    """Building the scorer once checks its limits before any data is read."""
    with torch.random.fork_rng([]):
        return methods.build(spec).frontend


def _room(spec: Spec) -> int:
    return MAX_VALUES // (spec.channels * math.prod(spec.size))


def _split(
    sources: list[Source], spec: Spec, reading: Reading, rate: float, seed: int
) -> tuple[list[Source], list[Source]]:
    rng, room = np.random.default_rng(abs(seed)), max(64, _room(spec))
    if spec.kind == "video" or all(source.rate() for source in sources):
        training, held_out = splits.hold_out_footage(sources, room, _stride(reading), rng)
    else:
        training, held_out = splits.hold_out_images(sources, rate, room, rng)
    log.info(
        "of %d pictures, %d train and %d are held out for the threshold",
        *map(splits.size, (sources, training, held_out)),
    )
    return training, held_out


def _keep(ignore: Data, seen: Survey, spec: Spec) -> Tensor:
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


def _outliers(data: Data, spec: Spec, reading: Reading, frontend: Frontend) -> Sample:
    sources = find(data, "train")
    chosen = splits.evenly(splits.size(sources), max(16, _room(spec) // 2))
    return Sample.read(splits.take(sources, chosen), reading, frontend)
