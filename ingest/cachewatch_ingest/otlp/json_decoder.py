"""Decodes OTLP JSON, in which ids are hexadecimal and 64-bit integers may be strings."""

import base64
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Final

from msgspec import DecodeError, Raw, Struct, ValidationError, json
from xxhash import xxh3_64_hexdigest

from cachewatch.call import BadRecordError
from cachewatch.limits import MAX_NESTING_DEPTH
from cachewatch.spans.instrumentation_profiles import get_instrumentation_profile
from cachewatch.spans.span_attributes import (
    PARSER_BY_ATTRIBUTE,
    FinishedSpan,
    SpanAttributes,
    parse_attribute,
)
from cachewatch_ingest.otlp.span_collector import (
    MAX_ITEMS,
    MAX_SPANS,
    DecodedTraces,
    SpanCollector,
    TooManyItemsError,
)

_ERROR_CODES: Final = (2, "2", "STATUS_CODE_ERROR")
# Limits on delimiters: commas and opening brackets, each of which can start a JSON value. The limit
# for a request also counts those inside strings.
_MAX_REQUEST_DELIMITERS: Final = 3 * MAX_ITEMS
_MAX_PART_DELIMITERS: Final = 1_500_000  # In one span or in all resources, excluding strings.


class _OtlpMessage(Struct, gc=False, rename="camel"):
    pass


class _ArrayValue(_OtlpMessage):
    values: list[_AnyValue] | None = None


class _KeyValueList(_OtlpMessage):
    values: list[_KeyValue] | None = None


class _AnyValue(_OtlpMessage):
    string_value: Any = None
    int_value: Any = None
    double_value: Any = None
    bool_value: Any = None
    bytes_value: Any = None
    array_value: _ArrayValue | None = None
    kvlist_value: _KeyValueList | None = None


class _KeyValue(_OtlpMessage):
    key: str = ""
    value: _AnyValue | None = None


class _SpanEvent(_OtlpMessage):
    name: str | None = None
    time_unix_nano: int | None = None


class _SpanStatus(_OtlpMessage):
    code: Any = None


class _JsonSpan(_OtlpMessage):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    trace_state: str | None = None
    name: str | None = None
    start_time_unix_nano: int | None = None
    end_time_unix_nano: int | None = None
    attributes: list[_KeyValue] | None = None
    dropped_attributes_count: int | None = None
    events: list[_SpanEvent] | None = None
    status: _SpanStatus | None = None


class _InstrumentationScope(_OtlpMessage):
    name: str | None = None
    version: str | None = None


class _ScopeSpans(_OtlpMessage):
    scope: _InstrumentationScope | None = None
    spans: list[Raw] | None = None  # Decoded separately, so an invalid span is rejected alone.


class _Resource(_OtlpMessage):
    attributes: list[_KeyValue] | None = None


class _ResourceSpans(_OtlpMessage):
    resource: _Resource | None = None
    scope_spans: list[_ScopeSpans] | None = None


class _TraceRequest(_OtlpMessage):
    resource_spans: list[_ResourceSpans] | None = None


class _ScopeOutline(_OtlpMessage):
    spans: list[_OtlpMessage | None] | None = None


class _ResourceOutline(_OtlpMessage):
    resource: Raw = Raw()
    scope_spans: list[_ScopeOutline] | None = None


class _RequestOutline(_OtlpMessage):
    """The minimum of a request needed to count its spans, in a fraction of the memory."""

    resource_spans: list[_ResourceOutline] | None = None


_decode_outline: Final = json.Decoder(_RequestOutline).decode
_decode_request: Final = json.Decoder(_TraceRequest).decode
_decode_span: Final = json.Decoder(_JsonSpan, strict=False).decode
_NESTING_MESSAGE: Final = f"the JSON is nested more than {MAX_NESTING_DEPTH} deep"


def decode_json_request(body: bytes) -> DecodedTraces:
    """Decode an HTTP request `body`, within the limits on spans and values per request."""
    if _exceeds_delimiter_limit(body, _MAX_REQUEST_DELIMITERS):
        raise TooManyItemsError
    return _decode_body(body, MAX_SPANS)


def decode_json_document(document: bytes | Mapping[str, Any]) -> DecodedTraces:
    """Decode a `document` from a file, which may have any number of spans."""
    try:
        encoded = json.encode(document) if isinstance(document, Mapping) else document
    except RecursionError:
        raise BadRecordError(_NESTING_MESSAGE) from None
    except TypeError, ValueError:
        raise BadRecordError("the document has a value that cannot be encoded as JSON") from None
    return _decode_body(encoded, len(encoded))


def _decode_body(body: bytes, max_spans: int) -> DecodedTraces:
    collector = SpanCollector()
    try:
        if len(body) > max_spans and _exceeds_delimiter_limit(body, _MAX_PART_DELIMITERS):
            _check_outline(body, max_spans)
        resources = _decode_request(body).resource_spans or []
        _check_span_count(resources, max_spans)
        for resource_spans in resources:
            resource = _parse_key_values((resource_spans.resource or _Resource()).attributes)
            for scope_spans in resource_spans.scope_spans or ():
                _collect_scope_spans(scope_spans, resource, collector)
    except RecursionError:
        raise BadRecordError(_NESTING_MESSAGE) from None
    except (DecodeError, UnicodeError) as error:
        raise BadRecordError(
            f"not an OTLP trace request in JSON: {_describe_error(error)}"
        ) from None
    return collector.build_result()


def _exceeds_delimiter_limit(encoded: bytes | Raw, limit: int) -> bool:
    excess_bytes = len(encoded) - limit
    return excess_bytes > 0 and len(bytes(encoded).translate(None, b",[{")) < excess_bytes


def _has_too_many_values(encoded: bytes | Raw) -> bool:
    if not _exceeds_delimiter_limit(encoded, _MAX_PART_DELIMITERS):
        return False
    unescaped = bytes(encoded).replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * _MAX_PART_DELIMITERS:
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return _exceeds_delimiter_limit(outside_strings, _MAX_PART_DELIMITERS)


def _check_outline(body: bytes, max_spans: int) -> None:
    resources = _decode_outline(body).resource_spans or []
    _check_span_count(resources, max_spans)
    if _has_too_many_values(b"".join(part.resource for part in resources)):
        raise TooManyItemsError


def _check_span_count(resources: list[_ResourceSpans] | list[_ResourceOutline], limit: int) -> None:
    scopes = (scope for resource in resources for scope in resource.scope_spans or ())
    if len(resources) + sum(1 + len(scope.spans or ()) for scope in scopes) > limit:
        raise TooManyItemsError


def _collect_scope_spans(
    scope_spans: _ScopeSpans, resource: SpanAttributes, collector: SpanCollector
) -> None:
    scope = scope_spans.scope or _InstrumentationScope()
    profile = get_instrumentation_profile(scope.name or "", scope.version or "")
    for encoded in scope_spans.spans or ():
        try:
            if _has_too_many_values(encoded):
                raise BadRecordError(f"it holds more than {_MAX_PART_DELIMITERS:,} values")
            collector.add_span(_convert_span(_decode_span(encoded)), resource, profile)
        except RecursionError:
            collector.reject_span(xxh3_64_hexdigest(encoded), resource, _NESTING_MESSAGE)
        except (DecodeError, UnicodeError, BadRecordError) as error:
            collector.reject_span(
                xxh3_64_hexdigest(encoded), resource, f"bad span: {_describe_error(error)}"
            )


def _describe_error(error: Exception) -> str:
    return "the text is not UTF-8" if isinstance(error, UnicodeError) else str(error)


def _convert_span(span: _JsonSpan) -> FinishedSpan:
    return FinishedSpan(
        _decode_id(span.trace_id),
        _decode_id(span.span_id),
        _decode_id(span.parent_span_id),
        span.name or "",
        span.start_time_unix_nano or 0,
        span.end_time_unix_nano or 0,
        span.status is not None and span.status.code in _ERROR_CODES,
        span.dropped_attributes_count or 0,
        span.trace_state or "",
        _parse_key_values(span.attributes),
        _JsonSpanDetails(span),
    )


def _decode_id(text: str | None) -> bytes:
    try:
        # The specification requires hex, but protobuf's JSON printer writes base64.
        return base64.b64decode(text) if text and text[-1] == "=" else bytes.fromhex(text or "")
    except ValueError:
        raise ValidationError("trace and span ids must be hex") from None


def _parse_key_values(attributes: list[_KeyValue] | None) -> SpanAttributes:
    parsed_attributes = [
        parse_attribute(pair.key, _unwrap_value(pair.value))
        for pair in attributes or ()
        if pair.key in PARSER_BY_ATTRIBUTE
    ]
    return SpanAttributes(**dict(filter(None, parsed_attributes)))


def _unwrap_value(value: _AnyValue | None, depth: int = 0) -> Any:
    if value is None:
        return None
    if value.string_value is not None:
        return value.string_value
    if (number := value.int_value) is not None:
        if isinstance(number, str):
            with suppress(ValueError):
                return int(number)
        return number
    if depth > MAX_NESTING_DEPTH:
        raise BadRecordError(_NESTING_MESSAGE)
    if value.array_value:
        return [_unwrap_value(item, depth + 1) for item in value.array_value.values or ()]
    if value.kvlist_value:
        return {
            pair.key: _unwrap_value(pair.value, depth + 1)
            for pair in value.kvlist_value.values or ()
        }
    if value.double_value is not None:
        return value.double_value
    return value.bytes_value if value.bool_value is None else value.bool_value


class _JsonSpanDetails(Struct, gc=False):
    span: _JsonSpan

    def get_attributes(self, prefixes: tuple[str, ...]) -> Mapping[str, Any]:
        pairs = self.span.attributes or ()
        return {
            pair.key: _unwrap_value(pair.value) for pair in pairs if pair.key.startswith(prefixes)
        }

    def get_events(self) -> Iterator[tuple[str, int]]:
        return ((event.name or "", event.time_unix_nano or 0) for event in self.span.events or ())
