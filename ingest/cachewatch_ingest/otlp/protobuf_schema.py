"""The OTLP protobuf schema, with its repeated and string fields redeclared as `bytes`.

This lets the decoder reject an invalid span alone, count a list before decoding its items, and
cache an attribute that every span repeats by its encoded bytes. Strings skip UTF-8 validation.
"""

from collections.abc import Callable
from typing import Any, Final

from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from cachewatch_ingest.otlp.span_collector import MAX_SPANS, TooManyItemsError

# A field takes at least two bytes, so a message of this size has at most `MAX_SPANS` fields.
_MAX_UNCHECKED_BYTES: Final = 2 * MAX_SPANS
_WIRE_TYPE_VARINT: Final = 0
_WIRE_TYPE_DELIMITED: Final = 2
_SIZE_BY_FIXED_WIRE_TYPE: Final = {1: 8, 5: 4}


def _build_shallow_pool() -> DescriptorPool:
    pool = DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            for field in (*message.field, *(*nested.field for nested in message.nested_type)):
                is_repeated = field.label == FieldDescriptorProto.LABEL_REPEATED
                if is_repeated or field.type == FieldDescriptorProto.TYPE_STRING:
                    field.type = FieldDescriptorProto.TYPE_BYTES
                    field.ClearField("type_name")
        pool.Add(file)
    return pool


_POOL: Final = _build_shallow_pool()


def _build_decoder(name: str) -> Callable[[bytes], Any]:
    schema = _POOL.FindMessageTypeByName(f"opentelemetry.proto.{name}")
    parse_message = GetMessageClass(schema).FromString

    def decode_message(encoded: bytes) -> Any:
        if len(encoded) > _MAX_UNCHECKED_BYTES:
            _consume_field_budget(memoryview(encoded), schema, MAX_SPANS)
        return parse_message(encoded)

    return decode_message


def _consume_field_budget(encoded: memoryview, schema: Descriptor, field_budget: int) -> int:
    """Subtract the number of fields in `encoded` from `field_budget`, and return the remainder.

    Raises `TooManyItemsError` if the budget is exceeded. This runs before parsing, because protobuf
    allocates a whole list, at about 60 bytes per item, before it can be counted.
    """
    nested_schemas = {
        field.number: field.message_type for field in schema.fields if field.message_type
    }
    offset = 0
    while offset < len(encoded):
        if (field_budget := field_budget - 1) < 0:
            raise TooManyItemsError
        tag, offset = _read_varint(encoded, offset)
        field_number, wire_type = divmod(tag, 8)
        if wire_type == _WIRE_TYPE_DELIMITED:
            size, start = _read_varint(encoded, offset)
            offset = start + size
            if field_number in nested_schemas:
                field_budget = _consume_field_budget(
                    encoded[start:offset], nested_schemas[field_number], field_budget
                )
        elif wire_type == _WIRE_TYPE_VARINT:
            _, offset = _read_varint(encoded, offset)
        else:
            offset += _SIZE_BY_FIXED_WIRE_TYPE.get(wire_type, 0)
    return field_budget


def _read_varint(encoded: memoryview, start: int) -> tuple[int, int]:
    """Return the varint at offset `start`, and the offset after it."""
    value = 0
    for index, byte in enumerate(encoded[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError


# `TracesData` has the same wire format as `ExportTraceServiceRequest`.
decode_request: Final = _build_decoder("trace.v1.TracesData")
decode_resource_spans: Final = _build_decoder("trace.v1.ResourceSpans")
decode_scope_spans: Final = _build_decoder("trace.v1.ScopeSpans")
decode_span: Final = _build_decoder("trace.v1.Span")
decode_event: Final = _build_decoder("trace.v1.Span.Event")
decode_key_value: Final = _build_decoder("common.v1.KeyValue")
decode_any_value: Final = _build_decoder("common.v1.AnyValue")
