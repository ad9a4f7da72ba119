"""Before any training: which method, at what size, and on which pictures."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from principals import methods, screening
from principals.data import splits
from principals.data.discovery import Data
from principals.data.masks import read_mask
from principals.data.sources import DEFAULT_FPS, Source
from principals.data.survey import Survey, looks_like_frames
from principals.errors import PrincipalsError, one_of
from principals.methods import Method, Request
from principals.methods.base import KINDS, SMALL_PICTURE, frame_stride
from principals.nn.frontend import resize
from principals.support.options import Size, parse_size
from principals.support.progress import log

HELD_IN_MEMORY = 32  # at least, where there are enough, for the tolerance and the self-check


def plan(
    sources: list[Source],
    seen: Survey,
    method: str | None,
    kind: str | None,
    size: Size | None,
    fps: float | None,
    masked: bool,
    options: dict[str, Any],
) -> Method:
    """The method and its settings: the user's choices, and the rest from the data."""
    is_video = one_of("kind", kind, KINDS) == "video" if kind else _is_video(sources, fps)
    is_large = math.prod(seen.size) > SMALL_PICTURE
    method = methods.choose(method, options, large_stills=is_large and not is_video)
    kind = kind or ("video" if is_video else methods.METHODS[method].still_kind(seen))
    asked = None if size is None else parse_size(size)
    request = Request(method, kind, seen.channels, seen.size, asked, masked)
    spec = methods.METHODS[method].plan(request, **options)
    shrunk = math.sqrt(math.prod(seen.size) / math.prod(spec.size))
    log.info(
        "%s, kind %s. Pictures are %dx%d and the working size is %dx%d%s",
        *(spec.title, kind, *seen.size, *spec.size),
        f", shrunk {shrunk:.1f} times; raise --size for smaller defects" * (shrunk >= 1.25),
    )
    return spec


def _is_video(sources: list[Source], fps: float | None) -> bool:
    clips = [source.rate() is not None for source in sources]
    if any(clips) and not all(clips) and not fps:
        raise PrincipalsError(
            "the data mixes videos and images; pass --kind video if the images are frames, "
            "or --kind local or whole to treat the frames as images"
        )
    return bool(fps) or all(clips) or looks_like_frames(sources)


def frame_rate(sources: list[Source], kind: str, fps: float | None) -> float | None:
    """None for stills."""
    if kind != "video":
        return None
    if fps is None and not (fps := next(filter(None, (s.rate() for s in sources)), None)):
        log.info("taking these as frames at %g a second; --fps or --kind overrides", DEFAULT_FPS)
        fps = DEFAULT_FPS
    return fps


def split(
    sources: list[Source], spec: Method, fps: float | None, rate: float, seed: int
) -> tuple[list[Source], list[Source]]:
    """The pictures to hold in memory, and others that serve only for the threshold."""
    rng = np.random.default_rng(abs(seed))
    if spec.kind == "video" or all(source.rate() for source in sources):
        return splits.hold_out_footage(sources, spec.room, frame_stride(fps), rng)
    return splits.sample_images(sources, rate, spec.room, rng)


def hold_out(likeness: screening.Likeness, others: int, rate: float, seed: int) -> Tensor:
    """Which pictures in memory to keep back, beside `others` that are not. Bursts stay whole."""
    leaders = likeness.groups.unique()
    if len(leaders) < len(likeness.groups):
        log.info(
            "%d pictures are nearly identical to another, and count with it as one",
            len(likeness.groups) - len(leaders),
        )
        others = 0  # most of those will be shots of the same parts
    count = splits.to_hold_out(len(leaders) + others, rate) - others
    count = min(max(count, min(len(leaders) // 4, HELD_IN_MEMORY)), max(1, len(leaders) // 3))
    order = np.random.default_rng(abs(seed)).permutation(len(leaders))
    return torch.isin(likeness.groups, leaders[order[:count]])


def kept_pixels(ignore: Data, seen: Survey, spec: Method) -> Tensor:
    """One where a working pixel owes nothing to the mask's white part."""
    try:
        mask = read_mask(ignore)
    except PrincipalsError as error:
        raise PrincipalsError(f"the ignore mask: {error}") from None
    (height, width), (rows, columns) = seen.size, mask.shape
    if abs(math.log(height * columns / (width * rows))) > 0.05:
        raise PrincipalsError(f"the mask is {columns}x{rows}, but the images are {width}x{height}")
    keep = resize(mask.float()[None, None], spec.size) == 0
    if not keep.any():
        raise PrincipalsError("the mask leaves nothing: its white part is what gets ignored")
    log.info(
        "ignoring the mask's white part, %.0f%% of the picture", 100 - 100 * keep.float().mean()
    )
    return keep.float()
