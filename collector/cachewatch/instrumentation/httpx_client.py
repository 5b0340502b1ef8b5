"""Captures the requests that an SDK sends through httpx2 or httpx, with any transport."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from cachewatch.instrumentation.patching import wrap_function
from cachewatch.instrumentation.request_context import get_open_request_context
from cachewatch.instrumentation.wrappers import (
    wrap_async_send,
    wrap_async_stream,
    wrap_send,
    wrap_stream,
)
from cachewatch.recorder.events import HttpExchange


def patch_httpx(httpx: ModuleType) -> None:
    # httpx checks the type of a response's stream.
    capture_sync_response = partial(
        _capture_response,
        type("SyncStreamProxy", (_SyncResponseStreamProxy, httpx.SyncByteStream), {}),
    )
    capture_async_response = partial(
        _capture_response,
        type("AsyncStreamProxy", (_AsyncResponseStreamProxy, httpx.AsyncByteStream), {}),
    )
    # `send` is not wrapped, because openai reads responses differently if it is.
    wrap_function(
        httpx.Client,
        "_send_single_request",
        partial(wrap_send, _begin_exchange, capture_sync_response),
    )
    wrap_function(
        httpx.AsyncClient,
        "_send_single_request",
        partial(wrap_async_send, _begin_exchange, capture_async_response),
    )


def _begin_exchange(_client: object, request: Any) -> HttpExchange | None:
    request_context = get_open_request_context()
    if request_context is None or request.method != "POST":
        return None
    url = request.url
    return request_context.begin_attempt(url.host, url.path, getattr(request, "_content", None))


def _capture_response(proxy_class: type, exchange: HttpExchange, response: Any) -> None:
    exchange.response_headers = response.headers
    if not 200 <= response.status_code < 300:
        exchange.end("failed")
    elif response.is_closed:  # A mock or caching transport has already read the body.
        exchange.add_chunk(response.content)
        exchange.end("complete")
    else:
        response.stream = proxy_class(response, exchange)


class _ResponseStreamProxy:
    """A proxy for a response's stream that captures each chunk and forwards it unchanged."""

    def __init__(self, response: Any, exchange: HttpExchange) -> None:
        self._exchange = exchange
        self._stream = response.stream
        self._decoder = None
        # `get` is slower, because it catches a KeyError.
        if "content-encoding" in response.headers:
            encoding = response.headers["content-encoding"]
            empty_response = type(response)(
                200, headers={"content-encoding": encoding}, stream=self._stream
            )
            self._decoder = empty_response._get_content_decoder()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    def __del__(self) -> None:
        self._exchange.end("closed")

    def _capture_chunk(self, chunk: bytes) -> None:
        if self._decoder is None:
            self._exchange.add_chunk(chunk)
            return
        with suppress(Exception):  # httpx is about to raise the same error to the SDK.
            decoded = self._decoder.decode(chunk)
            # httpx2's decoder returns an iterator.
            for part in (decoded,) if isinstance(decoded, bytes) else decoded:
                self._exchange.add_chunk(part)


class _SyncResponseStreamProxy(_ResponseStreamProxy):
    def __iter__(self) -> Iterator[bytes]:
        return wrap_stream(self._stream, self._capture_chunk, self._exchange)

    def close(self) -> None:
        self._exchange.end("closed")
        self._stream.close()


class _AsyncResponseStreamProxy(_ResponseStreamProxy):
    def __aiter__(self) -> AsyncIterator[bytes]:
        return wrap_async_stream(self._stream, self._capture_chunk, self._exchange)

    async def aclose(self) -> None:
        self._exchange.end("closed")
        await self._stream.aclose()
