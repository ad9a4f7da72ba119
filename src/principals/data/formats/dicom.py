"""Single-frame DICOM, through the `dicom` extra."""

from typing import Any, BinaryIO

import numpy as np

from principals.data.formats.raster import Header, Raster, Values, declared_white, stack_error
from principals.errors import PrincipalsError, require


def read(file: BinaryIO) -> Header:
    """The picture in its modality's units, such as Hounsfield's. Display windows are ignored."""
    pydicom = require("pydicom", "dicom")
    tags = pydicom.dcmread(file, stop_before_pixels=True)
    if "Rows" not in tags:
        raise PrincipalsError("it is a DICOM file with no picture in it")
    if int(tags.get("NumberOfFrames") or 1) > 1:
        raise stack_error("a DICOM file")

    def decode() -> Raster:
        file.seek(0)
        dataset = pydicom.dcmread(file)
        values, meaning = _samples(dataset), dataset.PhotometricInterpretation
        if values.size != tags.Rows * tags.Columns * tags.SamplesPerPixel:
            raise stack_error("a DICOM file")
        if meaning == "PALETTE COLOR":
            return Raster(pydicom.pixels.apply_color_lut(values, dataset))
        unsigned, bits = values.dtype.kind == "u", dataset.get("BitsStored", 0)
        if meaning == "MONOCHROME1":  # white is zero
            values = (1 << bits) - 1 - values if unsigned else -1 - values
        measured = pydicom.pixels.apply_modality_lut(values, dataset)
        if not np.array_equal(measured, values):
            return Raster(measured)
        return Raster(values, declared_white(bits) if unsigned else None)

    return Header(tags.Rows, tags.Columns, 8, decode)


def _samples(dataset: Any) -> Values:
    """pydicom's own decoders, or imagecodecs for the JPEGs that those need further packages for."""
    import imagecodecs
    from pydicom import encaps, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in uid.JPEGLSTransferSyntaxes:
        decode: Any = imagecodecs.jpegls_decode
    elif syntax in uid.JPEGTransferSyntaxes and syntax != uid.JPEGBaseline8Bit:
        decode = imagecodecs.jpeg8_decode
    else:
        return dataset.pixel_array
    values = decode(encaps.get_frame(dataset.PixelData, 0, number_of_frames=1))
    if not dataset.PixelRepresentation:
        return values
    unused = 32 - dataset.BitsStored  # JPEG has no sign, so restore it from the top bit in use
    return values.astype(np.int32) << unused >> unused
