"""Implements `record()`, with which an app reports a call itself."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from cachewatch.call import SourceLayer
from cachewatch.feature_inference import get_current_trace_key, infer_feature_labels
from cachewatch.feature_scope import FeatureLabels
from cachewatch.instrumentation.routes import ProviderRoute, match_route
from cachewatch.internal_errors import log_warning_once
from cachewatch.recorder import recorder
from cachewatch.recorder.events import HttpExchange


def record_response(
    response: Any,
    request: object,
    provider: str | None,
    model: str | None,
    duration_ms: float | None,
    ttft_ms: float | None,
) -> None:
    exchange = HttpExchange(
        "cachewatch.record", infer_feature_labels() or FeatureLabels(), get_current_trace_key()
    )
    # Lets it merge with a duplicate that the hook captured.
    exchange.source_layer = SourceLayer.SDK
    exchange.outcome = "complete"
    if hasattr(response, "status_code") and hasattr(response, "content"):
        _copy_http_metadata(exchange, response)
        http_request = response.request
        request = (
            request
            or getattr(http_request, "_content", None)
            or getattr(http_request, "body", None)
        )
        response = response.content
    if provider:
        exchange.host, exchange.provider = "", provider
    exchange.model = model or exchange.model
    exchange.duration_ms = None if duration_ms is None else max(float(duration_ms), 0)
    exchange.ttft_ms = None if ttft_ms is None else max(float(ttft_ms), 0)
    exchange.start_us -= round((exchange.duration_ms or 0) * 1000)
    # Copy both now, because the app may mutate them later.
    exchange.request_body = None if request is None else _encode_json(request, "request")
    exchange.response_buffer.add_chunk(_encode_json(response, "response"))
    recorder.submit_event(exchange)


def _copy_http_metadata(exchange: HttpExchange, response: Any) -> None:
    url = urlsplit(str(response.url))
    exchange.host, exchange.response_headers = url.hostname or "", response.headers
    exchange.provider, exchange.model = match_route(unquote(url.path)) or ProviderRoute()
    if response.status_code >= 300:
        exchange.outcome = "failed"


def _encode_json(value: object, parameter_name: str) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str):
        return value.encode(errors="replace")
    with suppress(TypeError, ValueError, RecursionError):
        encoded = msgspec.json.encode(value, enc_hook=_convert_to_json_type)
        if encoded.startswith((b"{", b"[")):
            return encoded
    log_warning_once(
        f"record() cannot encode a {parameter_name} of type {type(value).__name__} as JSON"
    )
    return b""


def _convert_to_json_type(value: Any) -> object:
    if isinstance(value, type):
        return value.__qualname__
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, exclude_none=True)
    # One unserializable argument, such as a timeout object, must not fail the whole request.
    return dict(value) if isinstance(value, Mapping) else type(value).__qualname__
