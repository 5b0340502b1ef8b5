"""Parses the `ReadableSpan` objects that the OpenTelemetry SDK passes to a span processor."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from cachewatch.call import Call, CallFlag
from cachewatch.spans.classification import parse_model_from_span_name
from cachewatch.spans.instrumentation_profiles import get_instrumentation_profile
from cachewatch.spans.span_attributes import PARSER_BY_ATTRIBUTE, FinishedSpan, parse_attributes
lazy from cachewatch.spans.span_parser import parse_span  # Lazy, to keep app start-up fast.

# The span of a call sets one of these fields, unless only its name identifies it.
_LLM_CALL_FIELDS: Final = frozenset(
    [
        *("input_tokens", "cache_read_tokens", "raw_usage", "response", "span_kind", "operation"),
        *("request_type", "vercel_operation", "request_model", "response_model", "model_name"),
    ]
)
_LLM_CALL_KEYS: Final = frozenset(
    [
        "request_data",
        *(key for key, (field, _) in PARSER_BY_ATTRIBUTE.items() if field in _LLM_CALL_FIELDS),
    ]
)


def is_llm_span_candidate(span: ReadableSpan) -> bool:
    """Return false if `parse_sdk_span` would return `None`. Cheap enough for the app's thread."""
    return not _LLM_CALL_KEYS.isdisjoint(span.attributes or ()) or bool(
        parse_model_from_span_name(span.name)
    )


def parse_sdk_span(span: ReadableSpan, is_sampled: bool = False) -> Call | None:
    """Return the call that `span` records, or `None`. Raises `BadRecordError` if it is invalid.

    `is_sampled` means that the tracer provider's sampler drops spans: see `is_dropping_sampler`.
    """
    context, scope = span.context, span.instrumentation_scope
    if context is None:
        return None
    finished_span = FinishedSpan(
        trace_id=context.trace_id.to_bytes(16),
        span_id=context.span_id.to_bytes(8),
        parent_id=b"",
        name=span.name,
        start_ns=span.start_time or 0,
        end_ns=span.end_time or 0,
        has_failed=span.status.status_code is StatusCode.ERROR,
        dropped_attribute_count=span.dropped_attributes,
        trace_state=context.trace_state.to_header() if context.trace_state else "",
        attributes=parse_attributes(span.attributes or {}),
        details=_SdkSpanDetails(span),
    )
    profile = (
        get_instrumentation_profile(scope.name, scope.version or "")
        if scope
        else get_instrumentation_profile("", "")
    )
    call = parse_span(finished_span, parse_attributes(span.resource.attributes), profile)
    if call and is_sampled:
        call.flags |= CallFlag.SAMPLED
    return call


class _SdkSpanDetails:
    def __init__(self, span: ReadableSpan) -> None:
        self._span = span

    def get_attributes(self, prefixes: tuple[str, ...]) -> Mapping[str, Any]:
        attributes = self._span.attributes or {}
        return {key: value for key, value in attributes.items() if key.startswith(prefixes)}

    def get_events(self) -> Iterator[tuple[str, int]]:
        return ((event.name, event.timestamp) for event in self._span.events)
