"""Writing files without losing any, and the versioned safetensors container."""

import json
import os
import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from principals.errors import PrincipalsError
from principals.support.outputs import RECOGNISERS

PathLike = str | os.PathLike[str]

MAX_HEADER_BYTES = 1 << 20
MAX_FILE_BYTES = 4 << 30
_KEY = "principals"
_LAST_FORMAT_WITHOUT_CHECKSUM = {"model": 2, "basis": 1, "classifier": 1}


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

    `kind` is a container kind such as `model`, or a key of `outputs.RECOGNISERS`. Only an empty
    file or an earlier output of the same kind may be replaced, and never one of `inputs`.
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
    is_own = RECOGNISERS.get(kind, lambda path: kind_of(path) == kind)
    if target.stat().st_size and not is_own(target):
        raise PrincipalsError(
            f"will not overwrite {target}: it is not {'an' if kind[0] in 'aeioO' else 'a'} {kind} "
            "file from principals; choose another path, or delete it"
        )


def check_outputs(
    outputs: Mapping[str, PathLike | None], inputs: Iterable[PathLike | None] = ()
) -> None:
    """`check_output` for the paths that were given, by kind. No two may be one file."""
    given, inputs = {kind: path for kind, path in outputs.items() if path}, list(inputs)
    if len({Path(path).resolve() for path in given.values()}) < len(given):
        raise PrincipalsError("each output needs a path of its own")
    for kind, path in given.items():
        check_output(path, kind, inputs)


def kind_of(path: Path) -> str | None:
    """The kind of container at `path`, or None for any other file."""
    try:
        return str(_description(path)["kind"])
    except PrincipalsError:
        return None


def write_container(
    path: PathLike, kind: str, version: int, meta: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Write tensors and their JSON description as one safetensors file, with a checksum of both."""
    described = json.loads(json.dumps({"kind": kind, "format": version, **meta}, allow_nan=False))
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    description = json.dumps({**described, "checksum": checksum(described, packed)})
    with atomic(path) as scratch:
        scratch.write_bytes(save(packed, {_KEY: description}))


def read_container(
    path: PathLike, kind: str, version: int
) -> tuple[int, dict[str, Any], dict[str, Tensor]]:
    """The format, description and tensors of a file.

    Other kinds, newer formats and damaged files are refused.
    """
    meta = _description(Path(path))
    found, written, stated = meta["kind"], meta["format"], meta.pop("checksum", None)
    if found != kind:
        raise PrincipalsError(f"{path} holds a {found}, not a {kind}")
    if written > version:
        raise PrincipalsError(
            f"{path} has format {written}, newer than this release reads ({version}); "
            "upgrade principals"
        )
    with safe_open(path, "pt") as file:  # the copy frees a tensor from the mapped file
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    if stated is not None:
        fault = stated != checksum(meta, tensors) and "its content does not match its checksum"
    elif written > _LAST_FORMAT_WITHOUT_CHECKSUM.get(kind, 0):
        fault = "it has no checksum"
    else:
        fault = _ends_in_zeroed_weights(tensors) and "its last weights are all zeros"
    if fault:
        raise PrincipalsError(f"{path} is damaged: {fault}; copy it again from its source")
    if not all(map(_is_finite, tensors.values())):
        raise PrincipalsError(f"{path} is damaged: it holds NaN or infinite values")
    del meta["kind"], meta["format"]
    return written, meta, tensors


def checksum(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """A CRC-32 of a description and of contiguous CPU tensors. It finds damage, not forgery."""
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), *tensors[name].shape) for name in names]
    value = zlib.crc32(json.dumps([description, layout], sort_keys=True).encode())
    for name in names:
        if count := tensors[name].numel():
            raw = tensors[name].as_strided((count,), (1,)).view(torch.uint8)
            value = zlib.crc32(raw.numpy().data, value)
    return f"crc32:{value:08x}"


def _ends_in_zeroed_weights(tensors: Mapping[str, Tensor]) -> bool:
    """Whether a file ends in zeros that cover a whole filter or component, as no fit leaves it.

    That is what a copy looks like if it stopped after its space was reserved. Other tensors may
    be zero by right. `tensors` are in the file's order.
    """
    for name, tensor in reversed(list(tensors.items())):
        learned = name.endswith(("weight", "vectors")) and tensor.ndim > 1 and tensor.numel()
        if learned and not tensor[-1].any():
            return True
        if tensor.any():
            break
    return False


def _is_finite(tensor: Tensor) -> bool:
    """The extremes show any NaN or infinity, in one pass and with no copy."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    values = tensor if tensor.element_size() > 1 else tensor.float()
    return all(extreme.isfinite() for extreme in values.aminmax())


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
    except KeyError, TypeError, ValueError, OverflowError, RecursionError:
        raise PrincipalsError(f"{path} was not written by principals") from None
    return meta
