"""Writing files without losing any, and the versioned safetensors container."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from principals.errors import PrincipalsError

PathLike = str | os.PathLike[str]

MAX_HEADER_BYTES = 1 << 20
MAX_FILE_BYTES = 4 << 30
_KEY = "principals"


@contextmanager
def atomic(path: PathLike, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block finishes.

    A `durable` file is on the disk before it replaces the old one.
    """
    target = Path(path).resolve()
    scratch = target.with_name(f".{secrets.token_hex(6)}{target.suffix}")
    try:
        yield scratch
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        if target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_output(path: PathLike, kind: str, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse, before any work, a path that cannot be written or that holds something else.

    `kind` is a container kind such as `model`, or a suffix such as `.json`. Only an earlier
    file of the same kind may be replaced, and never one of `inputs`.
    """
    target = Path(path)
    folder = target.resolve().parent
    if not folder.is_dir():
        raise PrincipalsError(f"cannot write {target}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise PrincipalsError(f"cannot write {target}: the folder {folder} is read-only")
    if not target.exists():
        return
    if not target.is_file():
        raise PrincipalsError(f"cannot write {target}: it is a folder or a device, not a file")
    if any(given and Path(given).exists() and target.samefile(given) for given in inputs):
        raise PrincipalsError(f"will not overwrite {target}: it is an input")
    held = kind_of(target) or target.suffix.lower()
    if held != kind and target.stat().st_size:
        raise PrincipalsError(f"will not overwrite {target}: it is not a {kind} file")


def kind_of(path: Path) -> str | None:
    """The kind of container at `path`, or None for any other file."""
    try:
        return str(_description(path)["kind"])
    except PrincipalsError:
        return None


def write_container(
    path: PathLike, kind: str, version: int, meta: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Write tensors and their JSON description as one safetensors file."""
    description = json.dumps({"kind": kind, "format": version, **meta}, allow_nan=False)
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as scratch:
        scratch.write_bytes(save(packed, {_KEY: description}))


def read_container(
    path: PathLike, kind: str, version: int
) -> tuple[int, dict[str, Any], dict[str, Tensor]]:
    """The format, description and tensors of a file. Other kinds and newer formats are refused."""
    meta = _description(Path(path))
    found, written = meta.pop("kind"), meta.pop("format")
    if found != kind:
        raise PrincipalsError(f"{path} holds a {found}, not a {kind}")
    if written > version:
        raise PrincipalsError(
            f"{path} has format {written}, newer than this release reads ({version}); "
            "upgrade principals"
        )
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise PrincipalsError(f"{path} is damaged: it holds NaN or infinite values")
    return written, meta, tensors


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Turn any error in rebuilding an object from a file into one line about that file."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise PrincipalsError(f"{path} is damaged: {reason}") from None


def _description(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise PrincipalsError(f"{path}: no such file")
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
    size = path.stat().st_size
    if MAX_HEADER_BYTES < header_bytes <= size or size > MAX_FILE_BYTES:
        raise PrincipalsError(f"{path} is past the limit of 1 MiB of metadata or 4 GiB in all")
    try:
        with safe_open(path, "pt") as file:
            meta: dict[str, Any] = json.loads((file.metadata() or {})[_KEY])
        meta["kind"], meta["format"] = str(meta["kind"]), int(meta["format"])
    except SafetensorError:
        raise PrincipalsError(f"{path} is truncated, or is not a safetensors file") from None
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise PrincipalsError(f"{path} was not written by principals") from None
    return meta
