"""The hook with the app's own tracing. The tracer provider is global, so apps are subprocesses."""

import json
import textwrap

import pytest

from cachewatch.call import SourceLayer
from tests.collector.hook.instrumented_app import (
    EXPECTED_TOKEN_COUNTS,
    get_recorded_token_counts,
    read_spool_bytes,
)

TRACING_SETUP = """
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_tracer_provider

resource = Resource.create({"service.name": "store", "service.version": "v3"})
provider, exporter = TracerProvider(resource=resource), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
tracer = provider.get_tracer("some.instrumentation")
LLM_ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": "claude-sonnet-4-5",
    "gen_ai.usage.input_tokens": 10_000,
    "gen_ai.usage.cache_read.input_tokens": 8000,
    "gen_ai.usage.cache_write.input_tokens": 1000,
    "gen_ai.usage.output_tokens": 50,
}
"""
ANTHROPIC_SETUP = """
import anthropic
client = anthropic.Anthropic(base_url=os.environ["PROVIDER_URL"], api_key="dummy", max_retries=0)
REQUEST = dict(model="claude-sonnet-4-5", max_tokens=9, messages=[dict(role="user", content="Hi")])
"""


@pytest.mark.parametrize(
    "setup_code",
    [
        "cachewatch.instrument(); set_tracer_provider(provider)",
        "set_tracer_provider(provider); cachewatch.instrument()",
        "provider.add_span_processor(cachewatch.CacheSpanProcessor())",
        "provider.add_span_processor(cachewatch.CacheSpanProcessor())\n"
        "set_tracer_provider(provider); cachewatch.instrument(); cachewatch.instrument()",
    ],
)
def test_third_party_spans_are_recorded_once_and_not_modified(app, setup_code):
    code = """
        with cachewatch.feature("reply", conversation="c1"):
            span = tracer.start_span("chat")
        span.set_attributes(LLM_ATTRIBUTES)
        span.end()
        tracer.start_span("GET /").end()
        exported = [dict(span.attributes) for span in exporter.get_finished_spans()]
        assert exported == [LLM_ATTRIBUTES, {}], exported
    """
    assert app.run_script(TRACING_SETUP + setup_code + textwrap.dedent(code)) == ("", "")
    (call,) = app.read_calls()
    assert get_recorded_token_counts(call) == EXPECTED_TOKEN_COUNTS
    assert (call.service, call.version) == ("store", "v3")
    assert (call.feature, call.conversation) == ("reply", "c1")


def test_call_captured_by_hook_and_spans_is_counted_once(app, provider, cli_runner):
    server = cli_runner.start_server(CACHEWATCH_DATA=str(app.working_directory / "server"))
    provider.failure_statuses = [400]
    code = """
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        otlp_exporter = OTLPSpanExporter(os.environ["OTLP_URL"])
        provider.add_span_processor(SimpleSpanProcessor(otlp_exporter))
        cachewatch.instrument()
        assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        set_tracer_provider(provider)
        try:
            client.messages.create(**REQUEST)
        except anthropic.BadRequestError:
            pass
        client.messages.create(**REQUEST)
        with client.messages.stream(**REQUEST) as stream:
            stream.until_done()
        with client.messages.create(**REQUEST, stream=True) as stream:
            next(stream)
        # A span with no response id, in a separate trace.
        local_provider = TracerProvider(resource=resource)
        local_provider.add_span_processor(cachewatch.CacheSpanProcessor())
        span = local_provider.get_tracer("other").start_span("chat", attributes=LLM_ATTRIBUTES)
        client.messages.create(**REQUEST)
        span.end()
        # A call that only a span reports.
        time.sleep(0.01)
        tracer.start_span("chat", attributes=LLM_ATTRIBUTES).end()
        import json
        print(json.dumps([s.instrumentation_scope.name for s in exporter.get_finished_spans()]))
    """
    code = TRACING_SETUP + ANTHROPIC_SETUP + textwrap.dedent(code)
    stdout, stderr = app.run_script(
        code, PROVIDER_URL=provider.url, OTLP_URL=f"{server.url}/v1/traces"
    )
    assert stderr == ""
    assert set(json.loads(stdout)) == {"com.anthropic.sdk.python", "some.instrumentation"}
    calls = app.read_calls()
    assert [call.status for call in calls] == ["error", "ok", "ok", "aborted", "ok", "ok"]
    assert [call.distance == SourceLayer.WIRE for call in calls] == [True] * 5 + [False]
    assert {(call.service, call.version) for call in calls} == {("store", "v3")}
    app.run_script("cachewatch.instrument(); cachewatch.flush(60)", CACHEWATCH_ENDPOINT=server.url)
    assert read_spool_bytes(app.data_directory) == b""
    assert server.get_report()["total"]["calls"] == 6


def test_unsampled_calls_and_stream_open_at_exit_are_recorded(app, provider):
    code = """
        for _ in range(3):
            client.messages.create(**REQUEST)
        stream = client.messages.create(**REQUEST, stream=True)
        next(stream)
    """
    setup_code = (
        "cachewatch.instrument()\n"
        + TRACING_SETUP
        + "set_tracer_provider(provider)\n"
        + ANTHROPIC_SETUP
    )
    app.run_script(
        setup_code + textwrap.dedent(code),
        PROVIDER_URL=provider.url,
        OTEL_TRACES_SAMPLER="always_off",
    )
    assert [call.status for call in app.read_calls()] == ["ok"] * 3 + ["aborted"]


@pytest.mark.parametrize("service", ["store", "other-service"])
def test_exported_span_in_separate_trace_merges_with_its_call(app, cli_runner, service):
    """As in LangChain's instrumentations, the span has no response id and is never current."""
    server = cli_runner.start_server(CACHEWATCH_DATA=str(app.working_directory / "server"))
    code = """
        import anthropic, httpx2, openai
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        cachewatch.instrument(service=os.environ["SERVICE"], endpoint=os.environ["SERVER_URL"])
        set_tracer_provider(provider)
        message = dict(input_tokens=1000, cache_read_input_tokens=8000, output_tokens=50,
                       cache_creation_input_tokens=1000)
        compaction = dict(type="compaction", input_tokens=2000, cache_read_input_tokens=90_000)
        chat = dict(prompt_tokens=10_000, prompt_tokens_details=dict(cached_tokens=8000))
        usages = [message, message | {"iterations": [compaction, message]}, chat]
        for index, usage in enumerate(usages):
            body = dict(id=f"r{index}", model="claude-sonnet-4-5", content=[], usage=usage)
            transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=body))
            options = dict(base_url="http://127.0.0.1", api_key="dummy",
                           http_client=httpx2.Client(transport=transport))
            api = (openai.OpenAI(**options).chat.completions if usage is chat
                   else anthropic.Anthropic(**options).beta.messages)
            span = tracer.start_span("chat", attributes=LLM_ATTRIBUTES)
            api.create(model="claude-sonnet-4-5", max_tokens=9, messages=[])
            span.end()
            assert cachewatch.flush(60)
        late_exporter = OTLPSpanExporter(os.environ["SERVER_URL"] + "/v1/traces")
        for span in exporter.get_finished_spans():
            if os.environ["SERVICE"] == "store" or span.name == "chat":
                assert late_exporter.export([span]).name == "SUCCESS"
    """
    app.run_script(TRACING_SETUP + textwrap.dedent(code), SERVICE=service, SERVER_URL=server.url)
    total = server.get_report()["total"]
    assert (total["calls"], total["cache_read_tokens"]) == (3, 3 * 8000 + 90_000)
    assert total["unreported_input_tokens"] == 0
