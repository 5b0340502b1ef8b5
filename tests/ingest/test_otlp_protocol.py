"""OTLP encodings, responses, limits and invalid input."""

import base64
import json
from contextlib import suppress

import msgspec
import pytest
from google.rpc.status_pb2 import Status
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from cachewatch.call import BadRecordError
from cachewatch.spans.span_attributes import PARSER_BY_ATTRIBUTE
from cachewatch_ingest import otlp
from cachewatch_ingest.otlp.span_collector import MAX_ITEMS, MAX_SPANS
from tests.support.spans import (
    CAPTURES_DIRECTORY,
    DEFAULT_SPAN_ATTRIBUTES,
    load_capture,
    make_document,
    make_span,
    to_protobuf,
)

ENCODER_BY_MEDIA_TYPE = {
    otlp.JSON_MEDIA_TYPE: lambda document: json.dumps(document).encode(),
    otlp.PROTOBUF_MEDIA_TYPE: to_protobuf,
}


def encode_field(field_number, payload):
    """Encode a length-delimited protobuf field, for messages that the generated classes reject."""
    length_bytes, remainder = bytearray(), len(payload)
    while remainder > 127:
        length_bytes.append(remainder & 127 | 128)
        remainder >>= 7
    return bytes([field_number << 3 | 2, *length_bytes, remainder]) + payload


def encode_request(*spans):
    return encode_field(1, encode_field(2, b"".join(encode_field(2, span) for span in spans)))


def test_equivalent_json_representations_decode_to_same_call():
    span = make_span(DEFAULT_SPAN_ATTRIBUTES, status={"code": 2}, futureField={"a": [1]})
    equivalent_span = json.loads(json.dumps(span))
    equivalent_span["traceId"] = span["traceId"].upper()
    equivalent_span["spanId"] = base64.b64encode(bytes.fromhex(span["spanId"])).decode()
    equivalent_span["startTimeUnixNano"] = int(span["startTimeUnixNano"])
    equivalent_span["status"], equivalent_span["events"] = {"code": "STATUS_CODE_ERROR"}, None
    equivalent_span["attributes"][3]["value"] = {"intValue": 10_000}
    first, second = otlp.decode_traces_json(make_document(span, equivalent_span)).calls
    assert first == second
    assert first.id == span["traceId"] + span["spanId"]


@pytest.mark.parametrize("body", [b"", b"{}", b'{"resourceSpans": [{"scopeSpans": [{}]}, {}]}'])
def test_empty_request_decodes_to_no_calls(body):
    assert otlp.decode_traces(body, "Application/JSON; charset=utf-8") == otlp.DecodedTraces()


@pytest.mark.parametrize(
    ("body", "media_type"),
    [
        (b"\x0a\xff", otlp.PROTOBUF_MEDIA_TYPE),
        (b'{"resourceSpans": [', otlp.JSON_MEDIA_TYPE),
        (b'{"resourceSpans": 5}', otlp.JSON_MEDIA_TYPE),
        (b"[]", otlp.JSON_MEDIA_TYPE),
        (b'{"a":' + b"[" * 1_000_000, otlp.JSON_MEDIA_TYPE),
        (b"{}", "text/plain"),
    ],
    ids=range(6),
)
def test_undecodable_request_is_rejected(body, media_type):
    with pytest.raises(BadRecordError):
        otlp.decode_traces(body, media_type)


@pytest.mark.parametrize("media_type", ENCODER_BY_MEDIA_TYPE)
@pytest.mark.parametrize("token_count", [-1, 10**12, "many", 1.5, True, [3]])
def test_invalid_token_count_rejects_only_its_span(media_type, token_count):
    invalid_span = make_span(DEFAULT_SPAN_ATTRIBUTES | {"gen_ai.usage.output_tokens": token_count})
    body = ENCODER_BY_MEDIA_TYPE[media_type](
        make_document(
            make_span(DEFAULT_SPAN_ATTRIBUTES), invalid_span, make_span(DEFAULT_SPAN_ATTRIBUTES)
        )
    )
    traces = otlp.decode_traces(body, media_type)
    assert (len(traces.calls), traces.rejected_span_count) == (2, 1)
    assert "gen_ai.usage.output_tokens" in traces.error_message
    (dropped_calls,) = traces.dropped_calls
    assert (dropped_calls.service, dropped_calls.call_count) == ("shop", 1)
    assert dropped_calls.id == otlp.decode_traces(body, media_type).dropped_calls[0].id


def test_overlong_label_is_rejected_not_truncated(store):
    overlong_span = make_span(DEFAULT_SPAN_ATTRIBUTES | {"cachewatch.feature": "x" * 100_000})
    result = store.add_calls(
        otlp.decode_traces_json(
            make_document(overlong_span, make_span(DEFAULT_SPAN_ATTRIBUTES))
        ).calls
    )
    assert (result.new_call_count, len(result.rejections)) == (1, 1)


def test_malformed_span_does_not_reject_other_spans():
    invalid_spans = [
        5,
        make_span(DEFAULT_SPAN_ATTRIBUTES, traceId="xyz"),
        make_span(DEFAULT_SPAN_ATTRIBUTES, startTimeUnixNano="soon"),
    ]
    traces = otlp.decode_traces_json(
        make_document(*invalid_spans, make_span(DEFAULT_SPAN_ATTRIBUTES))
    )
    assert (len(traces.calls), traces.rejected_span_count) == (1, 3)
    valid_body = to_protobuf(
        make_document(make_span(DEFAULT_SPAN_ATTRIBUTES | {"cachewatch.feature": "ab"}))
    )
    body = encode_request(b"\x0a\xff") + valid_body.replace(b"\x02ab", b"\x02a\xc3")
    traces = otlp.decode_traces(body, otlp.PROTOBUF_MEDIA_TYPE)
    assert ([call.feature for call in traces.calls], traces.rejected_span_count) == (["a\ufffd"], 1)


def test_excessive_nesting_rejects_only_its_span():
    nested_protobuf, nested_json = b"", {}
    for _ in range(250):
        nested_protobuf, nested_json = (
            encode_field(5, encode_field(1, nested_protobuf)),
            {"arrayValue": {"values": [nested_json]}},
        )
    span = encode_field(
        9, encode_field(1, b"gen_ai.input.messages") + encode_field(2, nested_protobuf)
    )
    json_span = make_span(DEFAULT_SPAN_ATTRIBUTES)
    json_span["attributes"].append({"key": "gen_ai.input.messages", "value": nested_json})
    valid_span = make_span(DEFAULT_SPAN_ATTRIBUTES)
    for traces in (
        otlp.decode_traces(
            encode_request(span) + to_protobuf(make_document(valid_span)), otlp.PROTOBUF_MEDIA_TYPE
        ),
        otlp.decode_traces_json(make_document(json_span, valid_span)),
    ):
        assert (len(traces.calls), traces.rejected_span_count) == (1, 1)
        assert "nested more than 200 deep" in traces.error_message


@pytest.mark.parametrize(
    "text", ["[" * 100_000, "[" + "{}," * 600_000 + "{}]"], ids=["deep", "dense"]
)
def test_oversized_embedded_json_yields_call_without_fingerprint(text):
    keys = ("gen_ai.input.messages", "input.value", "output.value", "gen_ai.usage.raw")
    span = make_span(DEFAULT_SPAN_ATTRIBUTES | dict.fromkeys(keys, text))
    (call,) = otlp.decode_traces_json(make_document(span, scope="openinference.x")).calls
    assert (call.cache_read_tokens, call.fingerprint) == (8000, None)


@pytest.mark.parametrize(
    ("make_body", "media_type"),
    [
        (
            lambda: encode_field(1, encode_field(2, b"\x12\x00" * (MAX_SPANS + 1))),
            otlp.PROTOBUF_MEDIA_TYPE,
        ),
        (lambda: encode_request(b"\x4a\x00" * (MAX_ITEMS + 1)), otlp.PROTOBUF_MEDIA_TYPE),
        (lambda: b"\x0a\x00" * 4 * MAX_ITEMS + b"never decoded", otlp.PROTOBUF_MEDIA_TYPE),
        (
            lambda: encode_field(1, encode_field(1, b"\x0a\x00" * (MAX_SPANS + 1) + b"\xff")),
            otlp.PROTOBUF_MEDIA_TYPE,
        ),
        (
            lambda: b'{"resourceSpans":[{"resource":[' + b"0," * 2_000_000 + b"0]}]}",
            otlp.JSON_MEDIA_TYPE,
        ),
        (lambda: json.dumps(make_document(*[{}] * (MAX_SPANS + 1))).encode(), otlp.JSON_MEDIA_TYPE),
        (lambda: b'{"resourceSpans":[' + b"{}," * 2 * MAX_ITEMS + b"{}]}", otlp.JSON_MEDIA_TYPE),
    ],
)
def test_request_over_span_or_item_limit_is_rejected(make_body, media_type):
    with pytest.raises(BadRecordError, match="send smaller batches"):
        otlp.decode_traces(make_body(), media_type)


def test_excessive_value_count_rejects_only_its_span():
    dense_span = make_span(DEFAULT_SPAN_ATTRIBUTES, status={"code": [0] * 2_000_000})
    traces = otlp.decode_traces_json(make_document(dense_span, make_span(DEFAULT_SPAN_ATTRIBUTES)))
    assert (len(traces.calls), traces.rejected_span_count) == (1, 1)
    assert "1,500,000 values" in traces.error_message


def test_large_request_with_every_wire_type_is_decoded():
    span = make_span(
        DEFAULT_SPAN_ATTRIBUTES | {"note": "\n" * 1_000_000, "share": 0.5}, flags=257, kind=3
    )
    (call,) = otlp.decode_traces(to_protobuf(make_document(span)), otlp.PROTOBUF_MEDIA_TYPE).calls
    assert call.cache_read_tokens == 8000


def test_responses_are_encoded_in_request_media_type():
    assert otlp.encode_success_response(otlp.JSON_MEDIA_TYPE) == b"{}"
    assert otlp.encode_success_response(otlp.PROTOBUF_MEDIA_TYPE) == b""
    assert json.loads(otlp.encode_success_response(otlp.JSON_MEDIA_TYPE, 2, "reason")) == {
        "partialSuccess": {"rejectedSpans": "2", "errorMessage": "reason"}
    }
    response = ExportTraceServiceResponse.FromString(
        otlp.encode_success_response(otlp.PROTOBUF_MEDIA_TYPE, 2, "reason")
    )
    assert response.partial_success.rejected_spans == 2
    assert json.loads(otlp.encode_error_response(otlp.JSON_MEDIA_TYPE, "reason")) == {
        "message": "reason"
    }
    assert (
        Status.FromString(otlp.encode_error_response(otlp.PROTOBUF_MEDIA_TYPE, "reason")).message
        == "reason"
    )


NESTED_KEYS = st.sampled_from(
    [
        *("role", "parts", "content", "type", "text", "usage", "id", "model", "messages"),
        *("input_tokens", "anthropic", "providerOptions", "cacheControl", "service_tier"),
    ]
)
SCALAR_VALUES = (
    st.sampled_from(["text", "chat", "LLM", "system", "resp_bGl0ZWxsbTp", "[{", "{'", "log"])
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5)
    | st.booleans()
    | st.none()
)
ATTRIBUTE_VALUES = st.recursive(
    SCALAR_VALUES,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(NESTED_KEYS, children),
    max_leaves=8,
)
CONTENT_KEYS = [
    key for key, (_, parser) in PARSER_BY_ATTRIBUTE.items() if parser.__name__ == "_parse_content"
]
ATTRIBUTES = st.dictionaries(
    st.sampled_from(sorted(PARSER_BY_ATTRIBUTE)) | st.sampled_from(CONTENT_KEYS),
    ATTRIBUTE_VALUES | ATTRIBUTE_VALUES.map(json.dumps),
    max_size=6,
)
SCOPES = st.sampled_from(["", "ai", "litellm", "logfire.openai", "openinference.x", "openlit.x"])


@settings(max_examples=200)
@given(st.sampled_from([{}, DEFAULT_SPAN_ATTRIBUTES]), ATTRIBUTES, SCOPES)
def test_any_attributes_decode_identically_in_both_encodings(base_attributes, attributes, scope):
    document = make_document(
        make_span(base_attributes | attributes), scope=scope, resource=attributes
    )
    json_traces, protobuf_traces = (
        otlp.decode_traces(encode(document), media_type)
        for media_type, encode in ENCODER_BY_MEDIA_TYPE.items()
    )
    assert json_traces.calls == protobuf_traces.calls
    assert (
        json_traces.rejected_span_count
        == protobuf_traces.rejected_span_count
        <= 1 - len(json_traces.calls)
    )
    for call in json_traces.calls:
        assert min(call.uncached_tokens or 0, call.input_tokens or 0) >= 0
        assert msgspec.msgpack.encode(call)


CAPTURED_DOCUMENT = load_capture(CAPTURES_DIRECTORY / "litellm-1.115.1-chat-content.json")
CAPTURED_BODIES = [
    (encode(CAPTURED_DOCUMENT), media_type) for media_type, encode in ENCODER_BY_MEDIA_TYPE.items()
]


@settings(max_examples=300)
@given(st.integers(0, 1), st.randoms(use_true_random=False))
def test_corrupt_body_decodes_or_raises_bad_record_error(encoding_index, rng):
    body, media_type = CAPTURED_BODIES[encoding_index]
    corrupt_body = bytearray(body)
    for _ in range(rng.randint(1, 4)):
        corrupt_body[rng.randrange(len(body))] = rng.randrange(256)
    with suppress(BadRecordError):
        traces = otlp.decode_traces(bytes(corrupt_body), media_type)
        assert len(traces.calls) + traces.rejected_span_count <= 2
