"""Takes one picture out of a request, into memory. A name that comes with it is only a label."""

import asyncio
import io
from collections.abc import AsyncGenerator
from typing import NamedTuple

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from principals.data import formats
from principals.errors import PrincipalsError

UPLOAD_SECONDS = 30.0
_LONGEST_NAME = 255
_HOW = "send one picture, as the request's body or as the one file of a multipart form"


class Upload(NamedTuple):
    """An encoded picture whose header is in order."""

    name: str
    content: bytes


async def read_upload(request: Request, limit: int) -> Upload:
    """Raises a 4xx for whatever shows without decoding, so that it does not wait for the model."""
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    chunks = _chunks(request, limit)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            if is_form:
                name, content = await _only_file(request, chunks, limit)
            else:
                name, content = "", b"".join([chunk async for chunk in chunks])
    except TimeoutError:
        raise HTTPException(408, f"the upload took over {UPLOAD_SECONDS:g} s") from None
    except ClientDisconnect:
        raise HTTPException(400, "the upload was cut short") from None
    if not content:
        raise HTTPException(400, f"the upload is empty; {_HOW}")
    await asyncio.to_thread(_check_header, content)
    return Upload((request.query_params.get("name") or name or "upload")[:_LONGEST_NAME], content)


async def _chunks(request: Request, limit: int) -> AsyncGenerator[bytes]:
    too_large = f"the upload is over the limit of {limit / 1e6:g} MB"
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, too_large)
    size = 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise HTTPException(413, too_large)
        yield chunk


async def _only_file(
    request: Request, chunks: AsyncGenerator[bytes], limit: int
) -> tuple[str, bytes]:
    parser = MultiPartParser(request.headers, chunks, max_files=1, max_fields=16)
    parser.spool_max_size = limit  # so that nothing goes to the disk
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"the form cannot be used ({error.message}); {_HOW}") from None
    try:
        for _, part in form.multi_items():
            if isinstance(part, UploadFile):
                return part.filename or "", await part.read()
    finally:
        await form.close()
    raise HTTPException(400, f"the form has no complete file; {_HOW}")


def _check_header(content: bytes) -> None:
    """Only pictures get past this, so no upload reaches FFmpeg."""
    try:
        formats.read_header(io.BytesIO(content))
    except PrincipalsError as error:
        is_picture = formats.identify(content[: formats.HEAD_BYTES])
        raise HTTPException(422 if is_picture else 415, str(error)) from None
