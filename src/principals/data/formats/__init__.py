"""Picture files. The first bytes of a file choose its reader; its name plays no part.

A reader's library is imported when the first file of its format is met.
"""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from PIL import Image

from principals.data.formats.raster import Header, Raster, check_area
from principals.errors import PrincipalsError

HEAD_BYTES = 256

# Name -> (signature, module, function in it)
_READERS = {
    "JPEG": (rb"\xff\xd8\xff(?!\xf7)", "everyday", "jpeg"),
    "PNG": (rb"\x89PNG", "everyday", "png"),
    "DICOM": (rb".{128}DICM", "dicom", "read"),  # before TIFF, which its preamble may imitate
    "TIFF": (rb"II[*+]\0(?!.{4}CR\x02)|MM\0[*+]", "tiff", "read"),
    "BMP": (rb"BM", "everyday", "bmp"),
    "GIF": (rb"GIF8", "everyday", "gif"),
    "WebP": (rb"RIFF.{4}WEBP", "everyday", "webp"),
    "PGM/PPM": (rb"P[1-6f][\s#]", "everyday", "netpbm"),
    "JPEG 2000": (rb"\xff\x4f\xff\x51|.{4}jP  ", "everyday", "jpeg_2000"),
    "AVIF": (rb".{4}ftyp(avi[fs]|m[is]f1(.{4}){1,5}avi[fs])", "everyday", "avif"),
    "HEIC": (rb".{4}ftyp(he[iv][cxms]|m[is]f1)", "heic", "read"),
}
# What else turns up under a picture's name, besides the formats that Pillow can name.
_OTHERS = {
    "a camera's raw file": rb"II\*\0.{4}CR|IIR[OS]|MMOR|IIU\0|FUJIFILM|.{4}ftypcrx ",
    "a JPEG XL picture": rb"\xff\x0a|.{4}JXL ",
    "a JPEG-LS picture": rb"\xff\xd8\xff\xf7",
    "a JPEG XR picture": rb"II\xbc",
    "an OpenEXR picture": rb"v/1\x01",
    "a Radiance HDR picture": rb"#\?R",
    "a PAM or colour PFM picture": rb"P[7F]\s",
    "a video under a picture's name": rb".{4}ftyp|\x1aE\xdf\xa3|RIFF.{4}AVI ",
    "a DICOM data set without a file header": rb"(\x08\0|\x02\0).\0[A-Z\x04\n]|\0\x08\0.[A-Z]",
    "a PDF document": rb"%PDF",
    "a NumPy array": rb"\x93NUMPY",
    "a compressed archive": rb"PK\x03\x04|\x1f\x8b",
    "SVG, HTML or other markup": rb"(\xef\xbb\xbf)?\s*<[?!a-zA-Z]",
    "a Git LFS pointer": rb"version https://git-lfs",
}


def identify(head: bytes) -> str | None:
    """The readable format that starts with these bytes, if any."""
    return next((name for name, row in _READERS.items() if re.match(row[0], head, re.S)), None)


def read_header(file: BinaryIO) -> Header:
    """Check a picture's header. The file must stay open until the picture is decoded."""
    head = file.read(HEAD_BYTES)
    if (name := identify(head)) is None:
        raise PrincipalsError(_unknown(head))
    file.seek(0)
    _, module, function = _READERS[name]
    with explained(f"this {name} file"):
        header: Header = getattr(importlib.import_module(f"{__name__}.{module}"), function)(file)
        check_area(header.height, header.width)

    def decode() -> Raster:
        with explained(f"this {name} file"):
            return header.decode()

    return header._replace(decode=decode)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn a decoder's failure into a message."""
    try:
        yield
    except PrincipalsError:
        raise
    except Exception as error:  # decoders raise many types on a damaged file
        cause = " ".join(str(error).split()) or type(error).__name__
        raise PrincipalsError(f"{what} is truncated, damaged or unsupported: {cause}") from None


def _unknown(head: bytes) -> str:
    if not head:
        return "the file is empty"
    known = ", ".join(_READERS)
    Image.init()
    guesses = [what for what, signature in _OTHERS.items() if re.match(signature, head, re.S)]
    guesses += [
        f"in the {name} format"
        for name, (_, accepts) in Image.OPEN.items()
        if len(head) >= 16 and accepts and accepts(head) is True
    ]
    if guesses:
        return f"it is {guesses[0]}, which is not supported; the picture formats are {known}"
    return f"not an image in a known format ({known})"
