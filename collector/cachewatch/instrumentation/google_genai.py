"""Captures google-genai calls above its transport, which may be httpx, aiohttp or requests."""

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Final

import msgspec

from cachewatch.feature_scope import bind_feature_scopes
from cachewatch.instrumentation.patching import wrap_function
from cachewatch.instrumentation.request_context import RequestContext
from cachewatch.instrumentation.wrappers import (
    wrap_async_send,
    wrap_async_stream,
    wrap_send,
    wrap_stream,
)
from cachewatch.internal_errors import suppress_internal_errors
from cachewatch.recorder.events import HttpExchange

_LAZY_STREAM_METHODS: Final = (
    ("Models", "generate_content_stream"),
    ("AsyncModels", "generate_content_stream"),
    ("Chat", "send_message_stream"),
    ("AsyncChat", "send_message_stream"),
)


def patch_genai_client(module: ModuleType) -> None:
    # The library retries inside `_request` and `_async_request`.
    wrap_function(
        module.BaseApiClient, "_request", partial(wrap_send, _begin_exchange, _capture_response)
    )
    wrap_function(
        module.BaseApiClient,
        "_async_request",
        partial(wrap_async_send, _begin_exchange, _capture_response),
    )
    wrap_function(module.HttpResponse, "segments", partial(_wrap_segments, wrap_stream))
    wrap_function(module.HttpResponse, "async_segments", partial(_wrap_segments, wrap_async_stream))


def patch_lazy_streams(module: ModuleType) -> None:
    """Bind feature scopes to streams, whose first read sends the request, possibly outside them."""
    for class_name, method_name in _LAZY_STREAM_METHODS:
        wrap_function(getattr(module, class_name, None), method_name, _wrap_stream_method)


def _wrap_stream_method(method: Any) -> Callable[..., Any]:
    def start_stream(*args: Any, **kwargs: Any) -> Any:
        return bind_feature_scopes(method(*args, **kwargs))

    async def start_async_stream(*args: Any, **kwargs: Any) -> Any:
        return bind_feature_scopes(await method(*args, **kwargs))

    return start_async_stream if inspect.iscoroutinefunction(method) else start_stream


def _begin_exchange(
    _client: object, http_request: Any, *_: object, **__: object
) -> HttpExchange | None:
    exchange = RequestContext("google_genai", "gemini").begin_single_attempt(
        str(http_request.url), None
    )
    if exchange is not None:
        exchange.request_body = suppress_internal_errors(msgspec.json.encode)(http_request.data)
    return exchange


class _StreamFinalizer:
    """Ends the exchange when the response is garbage collected, even if it was never read."""

    def __init__(self, exchange: HttpExchange) -> None:
        self.exchange = exchange

    def __del__(self) -> None:
        self.exchange.end("closed")


def _capture_response(exchange: HttpExchange, response: Any) -> None:
    if isinstance(response.response_stream, list):
        exchange.add_chunk("".join(response.response_stream).encode())
        exchange.end("complete")
    else:
        response._cachewatch = _StreamFinalizer(exchange)


def _wrap_segments(wrap_events: Callable[..., Any], segments: Any) -> Callable[..., Any]:
    def capture_segments(response: Any) -> Any:
        finalizer = getattr(response, "_cachewatch", None)
        if finalizer is None:
            return segments(response)
        return wrap_events(segments(response), finalizer.exchange.add_event, finalizer.exchange)

    return capture_segments
