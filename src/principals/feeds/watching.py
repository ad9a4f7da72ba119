"""Judges each file that appears in a folder, once it is completely written."""

import errno
import math
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import watchfiles

from principals.data import pixels
from principals.data.folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, natural, subfolders
from principals.data.sources import Failure
from principals.errors import PrincipalsError
from principals.model import Model
from principals.support.progress import log
from principals.support.storage import PathLike
from principals.verdicts import Verdict

PATIENCE_SECONDS = 10.0  # more than `settle`, for a file that looks unfinished but does not change
RESCAN_SECONDS = 30.0  # finds what no notification announced, as on a network share
_TICK_MS = 50
_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES


def watch(
    model: Model,
    *folders: PathLike,
    settle: float = 0.5,
    stop: threading.Event | None = None,
    **options: Any,
) -> Iterator[Verdict | Failure]:
    """Judge the images and videos under `folders`, and then each new one, until `stop` is set.

    A file is finished when it has not changed for `settle` seconds, is not open for writing, and
    can be read to its end. One that is written again is judged again.
    """
    for path in finished_files([Path(folder) for folder in folders], settle, stop):
        if len(model.input_spec.lags) > 1 and path.suffix.lower() in IMAGE_SUFFIXES:
            yield Failure(str(path), "this model compares frames, so it needs a video")
        else:
            yield from model.verdicts(path, **options)


def finished_files(
    folders: list[Path], settle: float, stop: threading.Event | None = None
) -> Iterator[Path]:
    """The files that `watch` judges."""
    if not 0 <= settle < math.inf:
        raise PrincipalsError("the time for a file to settle must be 0 s or more")
    _check_folders(folders)
    files, scanned = _Files(settle), None
    for changes in watchfiles.watch(
        *folders,
        watch_filter=None,
        debounce=2 * _TICK_MS,
        step=_TICK_MS // 2,
        rust_timeout=_TICK_MS,
        yield_on_timeout=True,
        stop_event=stop,
        ignore_permission_denied=True,
    ):
        # The first scan comes after the watch has begun, so that no file slips between them.
        if scanned is None:
            log.info("watching %s", ", ".join(map(str, folders)))
        if scanned is None or time.monotonic() - scanned > RESCAN_SECONDS:
            _check_folders(folders)
            files.scan_all(folders)
            scanned = time.monotonic()
        for _, name in changes:
            files.notice(Path(name))
        yield from files.finished()


def _check_folders(folders: list[Path]) -> None:
    if not folders:
        raise PrincipalsError("no folder was given to watch")
    for folder in folders:
        if not folder.is_dir():
            raise PrincipalsError(f"cannot watch {folder}: there is no such folder")


class _State(NamedTuple):
    inode: int
    size: int
    modified: int


class _Waiting(NamedTuple):
    state: _State
    since: float
    unreadable: bool = False  # in this state, so it need not be decoded again


class _Files:
    """What is known of each file that is in the folders now."""

    def __init__(self, settle: float) -> None:
        self.settle = settle
        self.folders: dict[Path, Path] = {}  # from real paths to paths as the user gave them
        self.waiting: dict[Path, _Waiting] = {}
        self.judged: dict[Path, _State] = {}

    def scan_all(self, roots: list[Path]) -> None:
        """Look at every file, and forget those that have gone."""
        self.folders = {}
        present = {path for root in roots for path in self._scan(root)}
        self.judged = {path: state for path, state in self.judged.items() if path in present}

    def notice(self, changed: Path) -> None:
        """Look at a file or folder that a notification names."""
        if (parent := self.folders.get(Path(os.path.realpath(changed.parent)))) is None:
            return  # it lies in a hidden folder, or in a new one that has yet to be scanned
        path = parent / changed.name
        if not os.path.isdir(path):
            self._look(path)
        elif path in _listing(parent)[1]:
            # Folders under it are listed afresh. The others are known, should a link lead to one.
            known = self.folders.items()
            self.folders = {real: given for real, given in known if not given.is_relative_to(path)}
            self._scan(path)

    def finished(self) -> Iterator[Path]:
        """The files that are ready, in the order in which they were last written."""
        for path in list(self.waiting):
            self._look(path)
            if (entry := self.waiting.get(path)) is None:
                continue
            if (quiet := time.monotonic() - entry.since) < self.settle:
                continue
            if quiet < self.settle + PATIENCE_SECONDS:
                if entry.unreadable or _is_open_for_writing(path):
                    continue
                if not _is_whole(path):
                    self.waiting[path] = entry._replace(unreadable=True)
                    continue
            if _state(path) == entry.state:
                self.judged[path] = self.waiting.pop(path).state
                yield path

    def _scan(self, folder: Path) -> list[Path]:
        if (real := folder.resolve()) in self.folders:  # a link that leads back
            return []
        self.folders[real] = folder
        entries, children = _listing(folder)
        for path in entries:
            self._look(path)
        return entries + [path for child in children for path in self._scan(child)]

    def _look(self, path: Path) -> None:
        if path.name.startswith(".") or path.suffix.lower() not in _SUFFIXES:
            return
        state, entry = _state(path), self.waiting.get(path)
        if state is None:
            self.judged.pop(path, None)
            if self.waiting.pop(path, None):
                log.warning("%s went away before it was judged", path)
        elif state != self.judged.get(path) and (entry is None or entry.state != state):
            self.waiting.pop(path, None)
            self.waiting[path] = _Waiting(state, time.monotonic())


def _listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """Everything in a folder, and the visible folders in it."""
    try:
        return sorted(folder.iterdir(), key=natural), subfolders(folder)
    except OSError as error:
        log.warning("cannot list %s: %s", folder, error.strerror)
        return [], []


def _state(path: Path) -> _State | None:
    try:
        found = path.stat()
    except OSError:
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return _State(found.st_ino, found.st_size, found.st_mtime_ns) if is_file else None


def _is_whole(path: Path) -> bool:
    from principals.data import video

    try:
        if path.suffix.lower() in VIDEO_SUFFIXES:
            return not video.probe(path).damage
        pixels.read_image(path)
    except PrincipalsError:
        return False
    return True


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. Only the file's owner, or root, may ask."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with path.open("rb") as file:
            # A writer that came during the lease would raise SIGIO, which kills. SIGURG does not.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False
