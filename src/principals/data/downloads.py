"""Where named sets live, and fetching the ones that may be downloaded."""

import os
import shutil
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

from principals.errors import PrincipalsError
from principals.support.progress import log


def data_root() -> Path:
    """`$PRINCIPALS_DATA`, or the user's cache folder."""
    if root := os.environ.get("PRINCIPALS_DATA"):
        return Path(root).expanduser()
    import pooch

    return Path(pooch.os_cache("principals"))


def fetch(folder: Path, checksums: Mapping[str, str], base_url: str) -> None:
    """Download the files that `folder` lacks. Files already there are used as they are."""
    for name, checksum in checksums.items():
        if not (folder / name).exists():
            _download(base_url + name, checksum, folder, name)


def fetch_archive(folder: Path, url: str, checksum: str) -> None:
    """Download and unpack a tar archive whose one top folder is `folder`, if that is missing."""
    if folder.exists():
        return
    archive = _download(url, checksum, folder.parent, url.rpartition("/")[2])
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        _unpack(archive, Path(scratch))
        (Path(scratch) / folder.name).rename(folder)
    archive.unlink()


def _unpack(archive: Path, folder: Path) -> None:
    try:
        shutil.unpack_archive(archive, folder, "tar", filter="data")
    except tarfile.FilterError as error:
        raise PrincipalsError(f"{archive} is not safe to unpack: {error}") from None


def _download(url: str, checksum: str, folder: Path, name: str) -> Path:
    import pooch

    log.info("downloading %s", url)
    pooch.get_logger().setLevel("ERROR")
    try:
        return Path(pooch.retrieve(url, checksum, name, folder))
    except (OSError, ValueError) as error:
        reason = "its checksum differs" if isinstance(error, ValueError) else type(error).__name__
        raise PrincipalsError(
            f"could not download {url} ({reason}); put it in {folder}, or point "
            "PRINCIPALS_DATA at a folder that has the set"
        ) from None
