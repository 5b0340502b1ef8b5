"""Reads and decompresses request bodies, within limits on size, total memory and time."""

import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from cachewatch.limits import MAX_BODY_BYTES

# The limit on all buffered bodies, after decompression. Decoding needs several times as much.
_MAX_BUFFERED_BYTES: Final = 2 * MAX_BODY_BYTES
_READ_TIMEOUT_S: Final = 60
_GZIP_OR_ZLIB_WBITS: Final = 32 + zlib.MAX_WBITS
_TOO_LARGE_MESSAGE: Final = (
    f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send smaller batches."
)
RETRY_AFTER_HEADERS: Final = {"retry-after": "2"}


class RequestBodyReader:
    """Used only from the event loop, so `_buffered_bytes` needs no lock."""

    def __init__(self) -> None:
        self._buffered_bytes = 0

    @asynccontextmanager
    async def read_body(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the decompressed body, which counts as buffered until the context exits."""
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE_MESSAGE)
        chunks: list[bytes] = []
        size_bytes = 0
        try:
            with anyio.fail_after(_READ_TIMEOUT_S):
                async for chunk in _iter_decompressed_chunks(request):
                    size_bytes += len(chunk)
                    self._buffered_bytes += len(chunk)
                    if size_bytes > MAX_BODY_BYTES:
                        raise HTTPException(413, _TOO_LARGE_MESSAGE)
                    if self._buffered_bytes > _MAX_BUFFERED_BYTES:
                        raise HTTPException(429, "The server is busy.", RETRY_AFTER_HEADERS)
                    chunks.append(chunk)
            body = b"".join(chunks)
            chunks.clear()
            yield body
        except TimeoutError, ClientDisconnect:
            raise HTTPException(408, "Timed out reading the request body.") from None
        finally:
            self._buffered_bytes -= size_bytes


async def _iter_decompressed_chunks(request: Request) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding == "identity":
        async for chunk in request.stream():
            yield chunk
        return
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, "Content-Encoding must be gzip, deflate or absent.")
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
    compressed_bytes = 0
    async for chunk in request.stream():
        compressed_bytes += len(chunk)
        if compressed_bytes > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE_MESSAGE)
        while chunk:
            if decompressor.eof:  # A gzip stream may hold several members.
                decompressor = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
            try:
                yield decompressor.decompress(chunk, 1 << 20)
            except zlib.error:
                raise HTTPException(400, f"The body is not valid {encoding}.") from None
            chunk = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
    yield decompressor.flush()
    if compressed_bytes and not decompressor.eof:
        raise HTTPException(400, f"The {encoding} body is truncated.")
