"""Encodes OTLP/HTTP response bodies in the media type of the request."""

from typing import Final

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

PROTOBUF_MEDIA_TYPE: Final = "application/x-protobuf"
JSON_MEDIA_TYPE: Final = "application/json"

_MEDIA_TYPES: Final = {
    PROTOBUF_MEDIA_TYPE: PROTOBUF_MEDIA_TYPE,
    "application/protobuf": PROTOBUF_MEDIA_TYPE,
    JSON_MEDIA_TYPE: JSON_MEDIA_TYPE,
}


def parse_media_type(content_type: str) -> str | None:
    """Return `PROTOBUF_MEDIA_TYPE` or `JSON_MEDIA_TYPE`, or `None` for any other `content_type`."""
    return _MEDIA_TYPES.get(content_type.partition(";")[0].strip().lower())


def encode_success_response(
    content_type: str, rejected_span_count: int = 0, error_message: str = ""
) -> bytes:
    """Encode the body for status 200. Rejected spans make it a partial success, never retried."""
    response = ExportTraceServiceResponse()
    if rejected_span_count or error_message:
        response.partial_success.rejected_spans = rejected_span_count
        response.partial_success.error_message = error_message
    return _encode_response(response, content_type)


def encode_error_response(content_type: str, message: str) -> bytes:
    """Encode the body for a 4xx or 5xx status."""
    return _encode_response(Status(message=message), content_type)


def _encode_response(response: Message, content_type: str) -> bytes:
    if parse_media_type(content_type) == JSON_MEDIA_TYPE:
        return MessageToJson(response, indent=None).encode()
    return response.SerializeToString()
