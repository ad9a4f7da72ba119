"""Opening what holds an encoded picture or video: a path, or bytes."""

import io
import stat
from pathlib import Path
from typing import Any, BinaryIO

from principals.errors import PrincipalsError

Encoded = Path | bytes


def open_binary(encoded: Encoded) -> BinaryIO:
    """Open for reading. A pipe or device is refused, since reading it might never return."""
    if isinstance(encoded, bytes):
        return io.BytesIO(encoded)
    try:
        mode = encoded.stat().st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            return encoded.open("rb")
    except OSError as error:
        raise PrincipalsError(error.strerror or str(error)) from None
    raise PrincipalsError("it is a pipe, socket or device, not a file")


def holds_bytes(data: Any) -> bool:
    """Whether this is a buffer or a file object."""
    return isinstance(data, bytes | bytearray | memoryview) or hasattr(data, "read")


def as_bytes(data: Any) -> bytes:
    """All of a buffer, or of a file object from its start."""
    if isinstance(data, io.TextIOBase):
        raise PrincipalsError("the file object is in text mode; open it with 'rb'")
    if not hasattr(data, "read"):
        return bytes(data)
    try:
        if hasattr(data, "seekable") and data.seekable():
            data.seek(0)
        content = data.read()
    except (OSError, ValueError) as error:
        raise PrincipalsError(f"the file object cannot be read: {error}") from None
    if not isinstance(content, bytes):
        raise PrincipalsError(f"cannot read images from a {type(data).__name__}")
    return content
