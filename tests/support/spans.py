"""Helpers that load captured OTLP JSON documents, build synthetic ones and convert them."""

import base64
import copy
import json
from itertools import count

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tests.support.calls import NOON_US
from tests.support.environment import PROJECT_DIRECTORY

CAPTURES_DIRECTORY = PROJECT_DIRECTORY / "tests/data/otlp"
TRACE_ID = "5b8efff798038103d269b633813fc60c"
# 1,000 uncached, 8,000 cache read and 1,000 cache write tokens.
DEFAULT_SPAN_ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "anthropic",
    "gen_ai.request.model": "claude-sonnet-4-5",
    "gen_ai.usage.input_tokens": 10_000,
    "gen_ai.usage.cache_read.input_tokens": 8000,
    "gen_ai.usage.cache_write.input_tokens": 1000,
    "gen_ai.usage.output_tokens": 50,
}
_span_id_counter = count(1)


def load_capture(path):
    return json.loads(path.read_bytes())


def iter_spans(document):
    for resource in document["resourceSpans"]:
        for scope in resource["scopeSpans"]:
            yield from scope["spans"]


def split_document(document):
    """Return one document per span, as if each span were exported in a separate request."""
    return [
        {"resourceSpans": [resource | {"scopeSpans": [scope | {"spans": [span]}]}]}
        for resource in document["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]


def merge_documents(documents):
    return {"resourceSpans": [*document["resourceSpans"] for document in documents]}


def to_protobuf(document):
    document = copy.deepcopy(document)
    for span in iter_spans(document):
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = base64.urlsafe_b64encode(bytes.fromhex(span[key])).decode()
    return ParseDict(document, TracesData(), ignore_unknown_fields=True).SerializeToString()


def to_any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": to_key_values(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [to_any_value(item) for item in value]}}
    if value is None:
        return {}
    field_by_type = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}
    return {field_by_type[type(value)]: str(value) if type(value) is int else value}


def to_key_values(attributes):
    return [{"key": key, "value": to_any_value(value)} for key, value in attributes.items()]


def make_span(attributes, start_ms=0, end_ms=900, **fields):
    return {
        "traceId": TRACE_ID,
        "spanId": f"{next(_span_id_counter):016x}",
        "name": "span",
        "startTimeUnixNano": str(NOON_US * 1000 + start_ms * 1_000_000),
        "endTimeUnixNano": str(NOON_US * 1000 + end_ms * 1_000_000),
        "attributes": to_key_values(attributes),
    } | fields


def make_document(*spans, scope="my-app", version="", resource=None):
    resource = {"service.name": "shop"} if resource is None else resource
    scopes = [{"scope": {"name": scope, "version": version}, "spans": list(spans)}]
    return {
        "resourceSpans": [
            {"resource": {"attributes": to_key_values(resource)}, "scopeSpans": scopes}
        ]
    }
