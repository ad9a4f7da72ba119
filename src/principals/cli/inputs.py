"""Where the pictures of `score` come from: files, a watched folder, a pipe or a camera."""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from principals import feeds
from principals.data.sources import Failure, Source
from principals.errors import PrincipalsError
from principals.model import Model
from principals.support.urls import is_url
from principals.verdicts import Verdict


@dataclass(frozen=True)
class Inputs:
    """What is known of them before any is judged."""

    verdicts: Callable[..., Iterator[Verdict | Failure]]  # takes the options of `Model.verdicts`
    live: bool = True  # whether they keep arriving, so that no row may wait
    endless: bool = False  # whether only a signal ends them
    files: Sequence[Path] = ()
    roots: Sequence[Path] = ()  # the folders whose structure overlays follow
    watched: Sequence[Path] = ()
    is_one_clip: bool = False

    def check_unwatched(self, output: Path | None) -> None:
        """Refuse a place where each output would come back as an input."""
        if output and any(output.resolve().is_relative_to(path.resolve()) for path in self.watched):
            raise PrincipalsError(f"{output} is in a watched folder; write pictures outside it")


def choose(
    model: Model, data: list[str], fps: float | None, watch: bool, settle: float, reconnect: float
) -> Inputs:
    """Tell from DATA and `--watch` which kind of input is meant."""
    if "-" in data or any(map(is_url, data)):
        if len(data) > 1 or watch:
            raise PrincipalsError("a URL or - must be the only DATA, and takes no --watch")
        if data == ["-"]:
            pipe = cast(io.BufferedIOBase, sys.stdin.buffer)
            return Inputs(partial(feeds.listed, model, pipe, fps=fps))
        verdicts = partial(feeds.camera, model, data[0], fps, reconnect)
        return Inputs(verdicts, endless=True, is_one_clip=True)
    if watch:
        folders = [Path(folder) for folder in data]
        verdicts = partial(feeds.watch, model, *folders, settle=settle, fps=fps)
        return Inputs(verdicts, endless=True, roots=folders, watched=folders)
    return _stored(model, data, model.sources(data, fps))


def _stored(model: Model, data: list[str], sources: list[Source]) -> Inputs:
    files = [file for source in sources for file in source.files()]
    roots = {path for path in map(Path, data) if path.is_dir()} | {file.parent for file in files}
    verdicts = partial(model.verdicts, sources)
    return Inputs(verdicts, live=False, files=files, roots=[*roots], is_one_clip=len(sources) == 1)
