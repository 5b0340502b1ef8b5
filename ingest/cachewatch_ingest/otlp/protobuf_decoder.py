"""Decodes OTLP protobuf."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

from google.protobuf.message import DecodeError
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from cachewatch.call import BadRecordError
from cachewatch.limits import MAX_NESTING_DEPTH
from cachewatch.spans.instrumentation_profiles import get_instrumentation_profile
from cachewatch.spans.span_attributes import (
    PARSER_BY_ATTRIBUTE,
    FinishedSpan,
    ParsedAttribute,
    SpanAttributes,
    parse_attribute,
)
from cachewatch_ingest.otlp import protobuf_schema
from cachewatch_ingest.otlp.span_collector import (
    MAX_ITEMS,
    MAX_SPANS,
    DecodedTraces,
    SpanCollector,
    TooManyItemsError,
)

_STATUS_ERROR: Final = 2
_KEY_BY_BYTES: Final = {key.encode(): key for key in PARSER_BY_ATTRIBUTE}
_MAX_CACHED_ATTRIBUTES: Final = 50_000


class _NestingDepthError(Exception):
    pass


def decode_protobuf_request(body: bytes) -> DecodedTraces:
    collector, decoder = SpanCollector(), _ProtobufRequestDecoder()
    try:
        for encoded in decoder.consume_span_budget(
            protobuf_schema.decode_request(body).resource_spans
        ):
            resource_spans = protobuf_schema.decode_resource_spans(encoded)
            resource = decoder.decode_attributes(resource_spans.resource.attributes)
            for scope_spans in decoder.consume_span_budget(resource_spans.scope_spans):
                _collect_scope_spans(
                    protobuf_schema.decode_scope_spans(scope_spans), resource, decoder, collector
                )
    except DecodeError, _NestingDepthError:
        raise BadRecordError("the body is not an OTLP trace request in protobuf") from None
    return collector.build_result()


def _collect_scope_spans(
    scope_spans: Any,
    resource: SpanAttributes,
    decoder: _ProtobufRequestDecoder,
    collector: SpanCollector,
) -> None:
    profile = get_instrumentation_profile(
        _decode_text(scope_spans.scope.name), _decode_text(scope_spans.scope.version)
    )
    for encoded in decoder.consume_span_budget(scope_spans.spans):
        try:
            collector.add_span(decoder.decode_span(encoded), resource, profile)
        except DecodeError:
            collector.reject_span(
                xxh3_64_hexdigest(encoded), resource, "a span is not valid protobuf"
            )
        except _NestingDepthError:
            reason = f"an attribute is nested more than {MAX_NESTING_DEPTH} deep"
            collector.reject_span(xxh3_64_hexdigest(encoded), resource, reason)


class _ProtobufRequestDecoder(dict[bytes, ParsedAttribute | None]):
    """Decodes one request within `MAX_ITEMS` and `MAX_SPANS`.

    As a dict, it caches parsed attributes by their encoded bytes.
    """

    __slots__ = ("_remaining_item_count", "_remaining_span_count")

    def __init__(self) -> None:
        self._remaining_item_count = MAX_ITEMS
        self._remaining_span_count = MAX_SPANS

    def __missing__(self, encoded: bytes) -> ParsedAttribute | None:
        attribute = protobuf_schema.decode_key_value(encoded)
        parsed_attribute = None
        if key := _KEY_BY_BYTES.get(attribute.key):
            value = attribute.value
            parsed_attribute = parse_attribute(key, value.int_value or self.decode_value(value))
        self[encoded] = parsed_attribute
        return parsed_attribute

    def consume_item_budget(self, encoded: Sequence[bytes]) -> Sequence[bytes]:
        """Count `encoded` against `MAX_ITEMS`, and return it as a list."""
        self._remaining_item_count -= len(encoded)
        if self._remaining_item_count < 0:
            raise TooManyItemsError
        return encoded[:]

    def consume_span_budget(self, encoded: Sequence[bytes]) -> Sequence[bytes]:
        """Count `encoded` (spans, scopes or resources) against `MAX_SPANS`, and return it."""
        self._remaining_span_count -= len(encoded)
        if self._remaining_span_count < 0:
            raise TooManyItemsError
        return encoded

    def decode_attributes(self, attributes: Sequence[bytes]) -> SpanAttributes:
        if len(self) > _MAX_CACHED_ATTRIBUTES:
            self.clear()
        return SpanAttributes(
            **dict(filter(None, map(self.__getitem__, self.consume_item_budget(attributes))))
        )

    def decode_span(self, encoded: bytes) -> FinishedSpan:
        span = protobuf_schema.decode_span(encoded)
        return FinishedSpan(
            span.trace_id,
            span.span_id,
            span.parent_span_id,
            _decode_text(span.name),
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            span.status.code == _STATUS_ERROR,
            span.dropped_attributes_count,
            _decode_text(span.trace_state),
            self.decode_attributes(span.attributes),
            _ProtobufSpanDetails(span, self),
        )

    def decode_value(self, value: Any, depth: int = 0) -> Any:
        if text := value.string_value:
            return _decode_text(text)
        kind = value.WhichOneof("value")
        if depth > MAX_NESTING_DEPTH:
            raise _NestingDepthError
        if kind == "array_value":
            values = map(
                protobuf_schema.decode_any_value, self.consume_item_budget(value.array_value.values)
            )
            return [self.decode_value(item, depth + 1) for item in values]
        if kind == "kvlist_value":
            pairs = map(
                protobuf_schema.decode_key_value,
                self.consume_item_budget(value.kvlist_value.values),
            )
            return {
                _decode_text(pair.key): self.decode_value(pair.value, depth + 1) for pair in pairs
            }
        return "" if kind == "string_value" else kind and getattr(value, kind)


class _ProtobufSpanDetails(Struct, gc=False):
    span: Any
    decoder: _ProtobufRequestDecoder

    def get_attributes(self, prefixes: tuple[str, ...]) -> Mapping[str, Any]:
        return {
            key: self.decoder.decode_value(pair.value)
            for pair in map(protobuf_schema.decode_key_value, self.span.attributes)
            if (key := _decode_text(pair.key)).startswith(prefixes)
        }

    def get_events(self) -> Iterable[tuple[str, int]]:
        if not (encoded := self.span.events):
            return ()
        events = map(protobuf_schema.decode_event, self.decoder.consume_item_budget(encoded))
        return ((_decode_text(event.name), event.time_unix_nano) for event in events)


def _decode_text(encoded: bytes) -> str:
    return encoded.decode(errors="replace")
