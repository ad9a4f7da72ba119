"""HEIC, through the `heic` extra. libheif turns the picture upright."""

from typing import BinaryIO

import numpy as np

from principals.data.formats.raster import Header, Raster, declared_white, stack_error
from principals.errors import require


def read(file: BinaryIO) -> Header:
    """The one picture in a HEIC file, without its thumbnails and depth maps."""
    pictures = require("pillow_heif", "heic").open_heif(
        file, convert_hdr_to_8bit=False, hdr_to_16bit=False
    )
    if len(pictures) > 1:
        raise stack_error("a HEIC file")
    (width, height), bits = pictures.size, pictures.info["bit_depth"]

    def decode() -> Raster:
        return Raster(np.array(pictures[0]), declared_white(bits))

    return Header(height, width, 8, decode)
