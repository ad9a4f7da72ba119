"""Judges the files whose paths come down a pipe."""

import io
import os
import re
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from principals.data.folders import IMAGE_SUFFIXES
from principals.data.sources import Failure
from principals.errors import PrincipalsError
from principals.model import Model
from principals.support.urls import is_url, without_secrets
from principals.verdicts import Verdict

_LONGEST_PATH = 1 << 15  # bytes


def listed(model: Model, pipe: io.BufferedIOBase, **options: Any) -> Iterator[Verdict | Failure]:
    """Judge each path as soon as its line is complete. A NUL also ends a line.

    A video model takes neighbouring images as one clip, so it judges them once the clip has ended.
    """
    arrivals = _arrivals(pipe)
    for lines in [chain.from_iterable(arrivals)] if model.input_spec.fps else arrivals:
        for are_images, group in groupby(lines, _names_an_image):
            if are_images:
                yield from model.verdicts([Path(line) for line in group], **options)
            else:
                for line in group:
                    yield from _judged(model, line, options)


def _arrivals(pipe: io.BufferedIOBase) -> Iterator[list[str]]:
    """The lines that have come since the last look. They can share a batch, and none waits."""
    rest, count = b"", 0
    while chunk := pipe.read1():
        *lines, rest = re.split(rb"\r?\n|\0", rest + chunk)
        if len(rest) > _LONGEST_PATH or (not count and chunk.startswith((b"\x89PNG", b"\xff\xd8"))):
            raise PrincipalsError("standard input must hold paths, one on each line")
        paths = [os.fsdecode(line) for line in lines if line]
        count += len(paths)
        yield paths
    if rest:
        yield [os.fsdecode(rest)]
    elif not count:
        raise PrincipalsError("no paths were given")


def _names_an_image(line: str) -> bool:
    return not is_url(line) and Path(line).suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(line)


def _judged(model: Model, line: str, options: dict[str, Any]) -> Iterator[Verdict | Failure]:
    if is_url(line):
        yield Failure(without_secrets(line), "a URL is opened only from the command line")
    elif not os.path.lexists(line):
        yield Failure(line, "no such file or folder")
    else:
        try:
            sources = model.sources(Path(line), options.get("fps"))
        except PrincipalsError as error:
            yield Failure(line, str(error))
        else:
            yield from model.verdicts(sources, **options)
