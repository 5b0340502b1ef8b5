"""Converts an `HttpExchange` to a `Call`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

import msgspec

from cachewatch.call import UNKNOWN, BadRecordError, Call, CallFlag, CallStatus
from cachewatch.fingerprint import fill_fingerprint
from cachewatch.internal_errors import log_warning_once, suppress_internal_errors
from cachewatch.providers import get_provider_from_url, normalize_provider
from cachewatch.recorder.events import HttpExchange
from cachewatch.recorder.response_parser import ParsedResponse, parse_response
from cachewatch.usage import add_price_variant, fill_usage

_BEDROCK_HEADER_BY_USAGE_KEY: Final = {
    "inputTokens": "x-amzn-bedrock-input-token-count",
    "outputTokens": "x-amzn-bedrock-output-token-count",
    "cacheReadInputTokens": "x-amzn-bedrock-cache-read-input-token-count",
    "cacheWriteInputTokens": "x-amzn-bedrock-cache-write-input-token-count",
}
_PROVIDER_BY_MODEL_FAMILY: Final = {
    "claude": "anthropic",
    "gpt": "openai",
    "gemini": "gemini",
    "deepseek": "deepseek",
    "grok": "xai",
    "mistral": "mistral",
}


class _RequestModelFields(msgspec.Struct):
    model: str | None = None
    bedrock_model: str | None = msgspec.field(default=None, name="modelId")  # boto3's arguments.


def parse_exchange(exchange: HttpExchange) -> Call:
    response = parse_response(exchange.response_buffer.get_documents())
    provider, requested_model = _resolve_provider(exchange), exchange.model
    if not (requested_model or (response.model and provider)):
        request = _parse_request_model(exchange)
        requested_model = request.bedrock_model or request.model
        provider = provider or (request.bedrock_model and "bedrock")
    # Bedrock prices by the requested id, including its "us." or "global." prefix. Otherwise prefer
    # the response's model, because a request may name an alias or an Azure deployment.
    model = (
        (requested_model if provider == "bedrock" else None)
        or response.model
        or requested_model
        or UNKNOWN
    )
    call = Call(
        id=response.id or os.urandom(12).hex(),
        start_us=exchange.start_us,
        provider=provider or _PROVIDER_BY_MODEL_FAMILY.get(model.partition("-")[0], UNKNOWN),
        model=model,
        status=_resolve_status(exchange, response),
        duration_ms=exchange.duration_ms,
        ttft_ms=exchange.ttft_ms,
        provider_miss_reason=response.miss_reason,
        prompt_hash=exchange.feature_labels.prompt_hash,
        source=exchange.source,
        distance=exchange.source_layer.value,
        trace_key=exchange.trace_key,
        flags=0 if response.id else CallFlag.LOCAL_ID,
    )
    _fill_token_counts(call, response, exchange.response_headers)
    if exchange.response_buffer.is_stream and call.status == "ok" and call.input_tokens is None:
        call.flags |= CallFlag.STREAM_WITHOUT_USAGE
    if exchange.request_body:
        _fill_fingerprint(call, exchange.request_body)
    return call


def _resolve_provider(exchange: HttpExchange) -> str | None:
    if exchange.host and (host_provider := get_provider_from_url(exchange.host)):
        return host_provider
    if exchange.response_headers.get("server") == "llama.cpp":
        return "llamacpp"
    return exchange.provider and normalize_provider(exchange.provider)


def _resolve_status(exchange: HttpExchange, response: ParsedResponse) -> CallStatus:
    if response.has_failed:
        return "error"
    if response.is_complete:
        return "ok"
    if exchange.outcome == "failed":
        return "error"
    if exchange.outcome == "complete" and (
        response.has_stopped or not exchange.response_buffer.is_stream
    ):
        return "ok"
    return "aborted"


def _parse_request_model(exchange: HttpExchange) -> _RequestModelFields:
    try:
        return msgspec.json.decode(exchange.request_body or b"", type=_RequestModelFields)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return _RequestModelFields()


@suppress_internal_errors
def _fill_token_counts(call: Call, response: ParsedResponse, headers: Mapping[str, str]) -> None:
    try:
        fill_usage(call, response.usage_blocks)
        if call.input_tokens is None and call.status != "error":
            fill_usage(call, response.server_usage or _parse_usage_headers(headers))
    except BadRecordError as error:
        log_warning_once(f"a call is recorded without token counts: {error}")
    is_gemini = any("promptTokenCount" in usage for usage in response.usage_blocks)
    if is_gemini and call.status != "ok" and call.cache_read_tokens == 0:
        # Gemini omits a zero count, but it may also report cache reads only in its last event.
        call.unreported_input_tokens = call.input_tokens
        call.uncached_tokens = call.cache_read_tokens = call.cache_write_tokens = None
    add_price_variant(call, service_tier=response.service_tier, speed=response.speed)


def _parse_usage_headers(headers: Mapping[str, str]) -> dict[str, str | None]:
    return {
        usage_key: headers.get(header) for usage_key, header in _BEDROCK_HEADER_BY_USAGE_KEY.items()
    }


@suppress_internal_errors
def _fill_fingerprint(call: Call, request_body: bytes) -> None:
    with suppress(BadRecordError):  # A call whose body has an unknown format is still recorded.
        fill_fingerprint(call, request_body)
