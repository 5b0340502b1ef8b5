"""Decodes OTLP trace requests (protobuf or JSON) into calls, and encodes the responses."""

from collections.abc import Mapping
from typing import Any

from cachewatch.call import BadRecordError
from cachewatch_ingest.otlp import json_decoder, protobuf_decoder
from cachewatch_ingest.otlp.responses import (
    JSON_MEDIA_TYPE,
    PROTOBUF_MEDIA_TYPE,
    encode_error_response,
    encode_success_response,
    parse_media_type,
)
from cachewatch_ingest.otlp.span_collector import DecodedTraces

__all__ = [
    "JSON_MEDIA_TYPE",
    "PROTOBUF_MEDIA_TYPE",
    "DecodedTraces",
    "decode_traces",
    "decode_traces_json",
    "encode_error_response",
    "encode_success_response",
    "parse_media_type",
]


def decode_traces(body: bytes, content_type: str) -> DecodedTraces:
    """Decode a decompressed request `body`. Raises `BadRecordError` if it is not valid OTLP."""
    media_type = parse_media_type(content_type)
    if media_type is None:
        raise BadRecordError(f"Content-Type must be {PROTOBUF_MEDIA_TYPE} or {JSON_MEDIA_TYPE}")
    if not body:
        return DecodedTraces()
    return (
        protobuf_decoder.decode_protobuf_request(body)
        if media_type == PROTOBUF_MEDIA_TYPE
        else json_decoder.decode_json_request(body)
    )


def decode_traces_json(document: bytes | Mapping[str, Any]) -> DecodedTraces:
    """Decode one OTLP JSON `document`, given as bytes or a mapping. Raises `BadRecordError`."""
    return json_decoder.decode_json_document(document)
