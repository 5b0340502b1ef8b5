"""The context of one SDK method call, which may make several HTTP attempts."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final
from urllib.parse import unquote, urlsplit

from cachewatch.feature_inference import get_current_trace_key, infer_feature_labels
from cachewatch.feature_scope import FeatureLabels
from cachewatch.instrumentation.routes import match_route
from cachewatch.internal_errors import suppress_internal_errors
from cachewatch.recorder import recorder
from cachewatch.recorder.events import HttpExchange


class RequestContext:
    """A retry replaces a failed attempt. Each successful attempt is billed, so it is a call."""

    def __init__(self, library: str, provider: str | None) -> None:
        self._source = f"cachewatch.{library}"
        self._provider = provider
        self._feature_labels = infer_feature_labels() or FeatureLabels()
        self._latest_exchange: HttpExchange | None = None
        self.is_open = True

    def begin_attempt(
        self, host: str, path: str, request_body: bytes | None
    ) -> HttpExchange | None:
        """Return a tracked exchange, or None if `path` is not a generation API."""
        route = match_route(path)
        if route is None:
            return None
        exchange = HttpExchange(self._source, self._feature_labels, get_current_trace_key())
        exchange.host, exchange.request_body = host, request_body
        exchange.provider, exchange.model = route.provider or self._provider, route.model
        exchange.is_retryable = True
        if (previous := self._latest_exchange) is not None:
            previous.is_retryable = False
            if previous.outcome == "failed" and recorder.untrack_exchange(previous):
                exchange.start_us = previous.start_us
                exchange.start_counter_s = previous.start_counter_s
        self._latest_exchange = exchange
        recorder.track_exchange(exchange)
        return exchange

    def begin_single_attempt(self, url: str, request_body: bytes | None) -> HttpExchange | None:
        """Begin an attempt and close the context, for a patch that wraps the retry loop."""
        url_parts = urlsplit(url)
        exchange = self.begin_attempt(
            url_parts.hostname or "", unquote(url_parts.path), request_body
        )
        self.close()
        return exchange

    @suppress_internal_errors
    def close(self) -> None:
        self.is_open = False
        if (exchange := self._latest_exchange) is not None:
            self._latest_exchange, exchange.is_retryable = None, False
            if exchange.outcome is not None:
                recorder.submit_exchange(exchange)


_current_request_context: Final[ContextVar[RequestContext | None]] = ContextVar(
    "cachewatch_request_context", default=None
)

type ProviderResolver = Callable[[Any], str | None]


def get_open_request_context() -> RequestContext | None:
    request_context = _current_request_context.get()
    return request_context if request_context is not None and request_context.is_open else None


def wrap_in_request_context(
    library: str, resolve_provider: ProviderResolver, method: Any
) -> Callable[..., Any]:
    def call_in_context(client: Any, *args: Any, **kwargs: Any) -> Any:
        if get_open_request_context() is not None:
            return method(client, *args, **kwargs)
        request_context = RequestContext(library, resolve_provider(client))
        _current_request_context.set(request_context)
        try:
            return method(client, *args, **kwargs)
        finally:
            request_context.close()

    return call_in_context


def wrap_in_async_request_context(
    library: str, resolve_provider: ProviderResolver, method: Any
) -> Callable[..., Any]:
    async def call_in_context(client: Any, *args: Any, **kwargs: Any) -> Any:
        if get_open_request_context() is not None:
            return await method(client, *args, **kwargs)
        request_context = RequestContext(library, resolve_provider(client))
        _current_request_context.set(request_context)
        try:
            return await method(client, *args, **kwargs)
        finally:
            request_context.close()

    return call_in_context
