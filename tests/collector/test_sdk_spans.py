"""In-process parsing of spans created by the real OpenTelemetry SDK."""

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from cachewatch.call import BadRecordError, CallFlag
from cachewatch.spans import is_dropping_sampler, is_llm_span_candidate, parse_sdk_span
from cachewatch_ingest import otlp
from tests.support.spans import CAPTURES_DIRECTORY, DEFAULT_SPAN_ATTRIBUTES, load_capture


def make_finished_span(
    attributes, scope="my-app", version=None, name="span", has_failed=False, max_attributes=4096
):
    exporter = InMemorySpanExporter()
    provider = TracerProvider(
        resource=Resource({"service.name": "shop"}),
        span_limits=SpanLimits(max_span_attributes=max_attributes),
        shutdown_on_exit=False,
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with provider.get_tracer(scope, version).start_span(name, attributes=attributes) as span:
        span.set_status(StatusCode.ERROR if has_failed else StatusCode.OK)
    return exporter.get_finished_spans()[0]


def unwrap_value(value):
    ((kind, content),) = value.items()
    if kind == "arrayValue":
        return [unwrap_value(item) for item in content.get("values", [])]
    return int(content) if kind == "intValue" else content


def test_sdk_and_otlp_parsers_agree_on_every_captured_span():
    call_count = 0
    for path in CAPTURES_DIRECTORY.glob("*-*.json"):
        resources = load_capture(path)["resourceSpans"]
        for scope_spans in (*resource["scopeSpans"] for resource in resources):
            for captured_span in scope_spans["spans"]:
                span = make_finished_span(
                    {
                        pair["key"]: unwrap_value(pair["value"])
                        for pair in captured_span.get("attributes", [])
                    },
                    scope_spans["scope"]["name"],
                    scope_spans["scope"].get("version"),
                    captured_span["name"],
                    has_failed=captured_span.get("status", {}).get("code") == 2,
                )
                body = encode_spans([span]).SerializeToString()
                call = parse_sdk_span(span) if is_llm_span_candidate(span) else None
                traces = otlp.decode_traces(body, otlp.PROTOBUF_MEDIA_TYPE)
                assert traces.calls == ([call] if call else []), path
                call_count += call is not None
    assert call_count > 200


def test_http_span_is_not_llm_span_candidate():
    span = make_finished_span({"http.request.method": "GET", "server.address": "api.openai.com"})
    assert not is_llm_span_candidate(span)
    assert parse_sdk_span(span) is None


def test_dropped_attributes_and_sampling_set_call_flags():
    span = make_finished_span(
        DEFAULT_SPAN_ATTRIBUTES | {"extra": 1}, max_attributes=len(DEFAULT_SPAN_ATTRIBUTES)
    )
    assert (
        parse_sdk_span(span).flags & (CallFlag.ATTRIBUTES_DROPPED | CallFlag.SAMPLED)
        == CallFlag.ATTRIBUTES_DROPPED
    )
    assert parse_sdk_span(span, is_sampled=True).flags & CallFlag.SAMPLED


def test_is_dropping_sampler_classifies_sdk_samplers():
    always_on_samplers = [
        sampling.ALWAYS_ON,
        sampling.DEFAULT_ON,
        sampling.ParentBasedTraceIdRatio(1.0),
    ]
    dropping_samplers = [
        sampling.DEFAULT_OFF,
        sampling.TraceIdRatioBased(0.1),
        sampling.ParentBasedTraceIdRatio(0.5),
    ]
    assert not any(map(is_dropping_sampler, always_on_samplers))
    assert all(map(is_dropping_sampler, dropping_samplers))


def test_negative_token_count_is_rejected():
    with pytest.raises(BadRecordError, match=r"gen_ai\.usage\.input_tokens"):
        parse_sdk_span(
            make_finished_span(DEFAULT_SPAN_ATTRIBUTES | {"gen_ai.usage.input_tokens": -5})
        )
