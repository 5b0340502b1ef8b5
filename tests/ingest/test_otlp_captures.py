"""Spans captured from real instrumentation libraries, decoded and stored in a real database."""

import json
import random
from collections import defaultdict

import msgspec
import pytest

from cachewatch.fingerprint import UnobservedParts, decode_fingerprint
from cachewatch_ingest import otlp
from tests.support.spans import (
    CAPTURES_DIRECTORY,
    load_capture,
    merge_documents,
    split_document,
    to_protobuf,
)

EXPECTED_BY_CAPTURE = load_capture(CAPTURES_DIRECTORY / "expected.json")
TOKEN_CLASSES = ("uncached", "cache_read", "cache_write", "cache_write_1h", "output")


def iter_captures(service_prefix=""):
    """Yield each capture under its own service name, because the captures share response ids."""
    for name in EXPECTED_BY_CAPTURE:
        text = (CAPTURES_DIRECTORY / name).read_text()
        document = json.loads(text)
        for resource in document["resourceSpans"]:
            service = {"key": "service.name", "value": {"stringValue": service_prefix + name}}
            resource["resource"]["attributes"].append(service)
        yield document


def get_calls_by_service(store):
    calls_by_service = defaultdict(list)
    for batch in store.scan_calls():
        for call in batch:
            calls_by_service[call.service].append(call)
    return calls_by_service


def decode_capture(name):
    return otlp.decode_traces_json((CAPTURES_DIRECTORY / name).read_bytes()).calls


def test_every_capture_has_expected_totals(store):
    traces = otlp.decode_traces_json(merge_documents(iter_captures()))
    assert (traces.rejected_span_count, store.add_calls(traces.calls).rejections) == (0, [])
    calls_by_service = get_calls_by_service(store)
    for name, expected in EXPECTED_BY_CAPTURE.items():
        calls = calls_by_service[name]
        assert len(calls) == expected["calls"], name
        assert sum(call.status == "error" for call in calls) == expected["failed_calls"], name
        assert sum(call.status == "aborted" for call in calls) == ("closed" in name), name
        assert all(
            call.version == "1.4.2" and "unknown" not in (call.model, call.provider)
            for call in calls
        ), name
        if "cache_read" in expected["lost"] or expected["failed_calls"]:
            assert all(call.cache_read_tokens is None for call in calls), name
            continue
        for token_class in set(TOKEN_CLASSES) - set(expected["lost"]):
            total = sum(getattr(call, f"{token_class}_tokens") or 0 for call in calls)
            assert total == expected[token_class], (name, token_class)
        # `expected["lost"]` omits the 12h cache writes, but only a raw usage object has them.
        has_12h = "12h" in (CAPTURES_DIRECTORY / name).read_text()
        total_12h = sum(call.cache_write_12h_tokens or 0 for call in calls)
        assert total_12h == (expected["cache_write_12h"] if has_12h else 0), name


def test_protobuf_and_json_decode_to_same_traces():
    document = merge_documents(iter_captures())
    json_traces = otlp.decode_traces(json.dumps(document).encode(), otlp.JSON_MEDIA_TYPE)
    assert otlp.decode_traces(to_protobuf(document), otlp.PROTOBUF_MEDIA_TYPE) == json_traces


@pytest.mark.parametrize("seed", range(3))
def test_stored_calls_are_independent_of_order_batching_and_retries(store, seed):
    store.add_calls(otlp.decode_traces_json(merge_documents(iter_captures("whole "))).calls)
    rng = random.Random(seed)
    batches = [[] for _ in range(8)]
    for document in iter_captures():
        for span_document in split_document(document):
            for batch in rng.sample(batches, rng.choice([1, 2])):
                batch.append(span_document)
    for batch in batches:
        store.add_calls(otlp.decode_traces_json(merge_documents(batch)).calls)
    calls_by_service = get_calls_by_service(store)
    for name in EXPECTED_BY_CAPTURE:
        # A feature name on an enclosing span applies only to calls in the same request.
        unsplit_calls, shuffled_calls = (
            [
                msgspec.structs.replace(call, service="", feature="")
                for call in calls_by_service[service]
            ]
            for service in ("whole " + name, name)
        )
        assert shuffled_calls == unsplit_calls, name


def test_estimated_stream_usage_is_ignored():
    calls = [
        call
        for name in EXPECTED_BY_CAPTURE
        if "streamnousage" in name
        for call in decode_capture(name)
    ]
    assert len(calls) == 8
    assert {(call.input_tokens, call.output_tokens) for call in calls} == {(None, None)}


def test_prompt_is_fingerprinted_and_its_text_is_discarded():
    excluded_names = {"otelbotocore-0.66b2-bedrock-content.json"}  # Its content is in log events.
    for name in {
        name for name in EXPECTED_BY_CAPTURE if name.endswith("-content.json")
    } - excluded_names:
        (call,) = decode_capture(name)
        fingerprint = decode_fingerprint(call.fingerprint)
        assert [block.part for block in fingerprint.blocks].count("messages") == 3, name
        has_system = not name.startswith(("openlit-1.45.0-resp", "litellmv2-1.115.1-resp"))
        assert fingerprint.has_unobserved(UnobservedParts.HISTORY) != has_system, name
        assert [block.part for block in fingerprint.blocks].count("system") == has_system, name
        assert b"ferry leaves" not in (encoded_call := msgspec.msgpack.encode(call))
        assert b"Mull" not in encoded_call and b"timetable" not in encoded_call


@pytest.mark.parametrize(
    ("name", "has_unobserved_breakpoints", "has_unobserved_tools"),
    [
        ("openinference-3.1.0-anthropic-content.json", False, False),
        ("otel-1.3b0-anthropic-content.json", True, False),
        ("logfire-6.3.0-anthropic-content.json", True, False),
        ("openlit-1.45.0-anthropic-content.json", True, True),
    ],
)
def test_fingerprint_flags_parts_omitted_by_instrumentation(
    name, has_unobserved_breakpoints, has_unobserved_tools
):
    unobserved_parts = decode_fingerprint(decode_capture(name)[0].fingerprint).unobserved_parts
    assert bool(unobserved_parts & UnobservedParts.BREAKPOINTS) == has_unobserved_breakpoints
    assert bool(unobserved_parts & UnobservedParts.TOOLS) == has_unobserved_tools


@pytest.mark.parametrize(
    "name",
    [
        "pydanticai-2.85.0-anthropic-warm.json",
        "openinference-3.1.0-anthropic-warm.json",
        "openllmetry-0.40.5-anthropic-contentlong.json",
    ],
)
def test_redacted_or_incomplete_prompt_is_not_fingerprinted(name):
    (call,) = decode_capture(name)
    assert (call.fingerprint, call.prompt_hash) == (None, None)
