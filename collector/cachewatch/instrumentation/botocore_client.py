"""Captures the calls of boto3's Bedrock runtime client."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from cachewatch.instrumentation.patching import wrap_function
from cachewatch.instrumentation.request_context import RequestContext
from cachewatch.instrumentation.wrappers import wrap_send, wrap_stream
from cachewatch.recorder.events import HttpExchange


def patch_botocore(module: ModuleType) -> None:
    # botocore retries inside this method.
    wrap_function(
        module.BaseClient, "_make_request", partial(wrap_send, _begin_exchange, _capture_response)
    )


def _begin_exchange(
    _client: object, operation: Any, request: dict[str, Any], *_: object, **__: object
) -> HttpExchange | None:
    if operation.service_model.service_name != "bedrock-runtime":
        return None
    return RequestContext("botocore", "bedrock").begin_single_attempt(
        request["url"], _get_body_bytes(request["body"])
    )


def _get_body_bytes(body: object) -> bytes | None:
    """Return `body` as bytes, or None for a file, because reading it would move its position."""
    if isinstance(body, str):
        return body.encode()
    return bytes(body) if isinstance(body, bytes | bytearray) else None


def _capture_response(exchange: HttpExchange, result: tuple[Any, dict[str, Any]]) -> None:
    response, parsed_response = result
    exchange.response_headers = response.headers
    body = parsed_response.get("stream") or parsed_response.get("body")
    if response.status_code >= 300:
        exchange.end("failed")
    elif body is not None:
        body._raw_stream = _BotocoreStreamProxy(
            body._raw_stream, exchange, not hasattr(body, "read")
        )
    else:
        exchange.add_chunk(response.content)
        exchange.end("complete")


class _BotocoreStreamProxy:
    """A proxy for the urllib3 response from which the app reads the body."""

    def __init__(self, raw: Any, exchange: HttpExchange, is_event_stream: bool) -> None:
        self._raw = raw
        self._exchange = exchange
        self._is_event_stream = is_event_stream

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_raw"), name)

    def __iter__(self) -> Iterator[bytes]:
        return wrap_stream(self._raw, self._exchange.add_chunk, self._exchange)

    def __del__(self) -> None:
        self._end_exchange()

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        return wrap_stream(
            self._raw.stream(*args, **kwargs), self._exchange.add_chunk, self._exchange
        )

    def readlines(self) -> list[bytes]:
        return list(self)

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> Any:
        with self._exchange:
            chunk = self._raw.read(amt, *args, **kwargs)
        self._exchange.add_chunk(chunk)
        if amt is None or amt < 0 or len(chunk) < amt:
            self._exchange.end("complete")
        return chunk

    def readinto(self, buffer: Any) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self._end_exchange()
        self._raw.close()

    def _end_exchange(self) -> None:
        # An unread non-streaming body was still fully generated, and its usage is in the headers.
        self._exchange.end("closed" if self._is_event_stream else "complete")
