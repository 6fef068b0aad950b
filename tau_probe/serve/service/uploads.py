"""Reading requests' images, within limits on their size, their time and their total."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from .batcher import BusyError
from .settings import MEGABYTE

_MAX_SECONDS = 30  # for one body, so that a stalled client cannot hold memory or delay a stop
_FULL_BODIES_HELD = 16  # A bound on memory: all bodies together may be as large as this many.
_MAX_FIELDS = 16  # beside the file; they are ignored


class _InMemoryParser(MultiPartParser):
    spool_max_size = 0  # no limit: Starlette would put a large upload in a temporary file


class Uploads:
    """Used from the event loop alone, so it needs no lock."""

    def __init__(self, max_megabytes: float) -> None:
        self._max_bytes = round(max_megabytes * MEGABYTE)
        self._held = 0

    @asynccontextmanager
    async def image_of(self, request: Request) -> AsyncIterator[bytes]:
        """The body, or the one file of a multipart body. It counts as held until the block ends."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            self._check_size(int(declared))
        size = 0

        def count(more: int) -> None:
            """A chunked body declares no length, so what arrives is what counts."""
            nonlocal size
            size += more
            self._held += more
            self._check_size(size)
            if self._held > _FULL_BODIES_HELD * self._max_bytes:
                raise BusyError

        try:
            yield await _read(request, count)
        finally:
            self._held -= size

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HTTPException(
                413, f"The body is over the limit of {self._max_bytes / MEGABYTE:g} MB."
            )


async def _read(request: Request, count: Callable[[int], None]) -> bytes:
    async def chunks() -> AsyncGenerator[bytes, None]:
        async for chunk in request.stream():
            count(len(chunk))
            yield chunk

    try:
        async with asyncio.timeout(_MAX_SECONDS):
            if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return await _only_file(request, chunks())
            return b"".join([chunk async for chunk in chunks()])
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive within {_MAX_SECONDS} s.") from None


async def _only_file(request: Request, chunks: AsyncGenerator[bytes, None]) -> bytes:
    parser = _InMemoryParser(request.headers, chunks, max_files=1, max_fields=_MAX_FIELDS)
    advice = "Send one image as a file, as `curl -F image=@photo.jpg` does."
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:  # python-multipart's are ValueErrors.
        raise HTTPException(422, f"Cannot read the form: {error} {advice}") from error
    try:
        for _, value in form.multi_items():
            if isinstance(value, UploadFile):
                return await value.read()
        raise HTTPException(422, f"The form holds no file. {advice}")
    finally:
        await form.close()
