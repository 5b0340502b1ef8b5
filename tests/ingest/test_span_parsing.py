"""Parsing the token counts, labels and prompt of a single span."""

import json

import pytest

from cachewatch.call import CallFlag
from cachewatch.fingerprint import UnobservedParts, decode_fingerprint
from cachewatch_ingest import otlp
from tests.support.calls import NOON_US
from tests.support.spans import DEFAULT_SPAN_ATTRIBUTES, make_document, make_span, to_protobuf

DEFAULT_TOKENS = (1000, 8000, 1000)  # Uncached, cache read and cache write tokens.
UNREPORTED = (None, None, None)
CHAT_ATTRIBUTES = {
    key: value for key, value in DEFAULT_SPAN_ATTRIBUTES.items() if ".usage." not in key
}
OFFICIAL_SCOPE = "opentelemetry.instrumentation.genai.openai"


def decode_calls(document):
    """Decode `document`, and assert that JSON and protobuf agree and no span is rejected."""
    traces = otlp.decode_traces_json(document)
    assert otlp.decode_traces(to_protobuf(document), otlp.PROTOBUF_MEDIA_TYPE).calls == traces.calls
    assert traces.rejected_span_count == 0
    return traces.calls


def parse_call(attributes, span_fields=None, **document_options):
    (call,) = decode_calls(
        make_document(make_span(attributes, **span_fields or {}), **document_options)
    )
    return call


def make_usage(**counts):
    """Build `gen_ai.usage.*` attributes. A double underscore in a name stands for a dot."""
    return {f"gen_ai.usage.{name.replace('__', '.')}": count for name, count in counts.items()}


def get_input_tokens(call):
    return call.uncached_tokens, call.cache_read_tokens, call.cache_write_tokens


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        (
            CHAT_ATTRIBUTES
            | make_usage(input_tokens=10_000, cache_read_tokens=8000, cache_write_tokens=1000),
            DEFAULT_TOKENS,
        ),
        (make_usage(input_tokens=2000, cache_read__input_tokens=8000), (2000, 8000, 0)),
        (DEFAULT_SPAN_ATTRIBUTES | make_usage(cache_creation__input_tokens=1000), DEFAULT_TOKENS),
        (
            DEFAULT_SPAN_ATTRIBUTES
            | make_usage(cache_creation__input_tokens=0, cache_read_input_tokens=0),
            DEFAULT_TOKENS,
        ),
        (
            DEFAULT_SPAN_ATTRIBUTES
            | make_usage(input_tokens="10000", cache_read__input_tokens=8000.0),
            DEFAULT_TOKENS,
        ),
        (DEFAULT_SPAN_ATTRIBUTES | make_usage(input_tokens=0), (0, 8000, 1000)),
        (DEFAULT_SPAN_ATTRIBUTES | make_usage(total_tokens=19_050), (10_000, 8000, 1000)),
        (CHAT_ATTRIBUTES | make_usage(input_tokens=900, cache_read__input_tokens=0), (900, 0, 0)),
        (
            CHAT_ATTRIBUTES | make_usage(input_tokens=900, cache_write__input_tokens=800),
            (100, 0, 800),
        ),
        (CHAT_ATTRIBUTES | make_usage(input_tokens=900), UNREPORTED),
        (
            CHAT_ATTRIBUTES
            | make_usage(input_tokens=0, output_tokens=0, cache_read__input_tokens=0),
            UNREPORTED,
        ),
        (
            {
                "openinference.span.kind": "LLM",
                "llm.token_count.prompt": 1000,
                "llm.token_count.completion": 200,
                "llm.token_count.total": 10_200,
                "llm.token_count.prompt_details.cache_read": 8000,
                "llm.token_count.prompt_details.cache_write": 1000,
            },
            DEFAULT_TOKENS,
        ),
    ],
)
def test_usage_attributes_give_expected_input_tokens(attributes, expected):
    assert get_input_tokens(parse_call(attributes)) == expected


def test_input_count_convention_depends_on_scope_not_provider():
    bedrock_attributes = DEFAULT_SPAN_ATTRIBUTES | {"gen_ai.provider.name": "aws.bedrock"}
    assert get_input_tokens(parse_call(bedrock_attributes)) == DEFAULT_TOKENS
    assert (
        get_input_tokens(
            parse_call(bedrock_attributes, scope="openinference.instrumentation.bedrock")
        )
        == DEFAULT_TOKENS
    )
    assert (
        parse_call(
            bedrock_attributes, scope="opentelemetry.instrumentation.bedrock"
        ).uncached_tokens
        == 10_000
    )
    assert (
        parse_call(
            DEFAULT_SPAN_ATTRIBUTES, scope="openlit.instrumentation.anthropic"
        ).uncached_tokens
        == 10_000
    )


def test_omitted_cache_read_is_zero_only_if_provider_always_reports_it():
    base_attributes = CHAT_ATTRIBUTES | make_usage(input_tokens=900)
    openai_attributes = base_attributes | {"server.address": "api.openai.com"}
    gemini_attributes = base_attributes | {
        "gen_ai.provider.name": "gcp.gemini",
        "gen_ai.request.model": "gemini-2.5-pro",
    }
    google_scope = "openinference.instrumentation.google_genai"
    assert get_input_tokens(parse_call(openai_attributes, scope=OFFICIAL_SCOPE)) == (900, 0, 0)
    assert get_input_tokens(
        parse_call(gemini_attributes, scope=google_scope, version="1.4.14")
    ) == (900, 0, 0)
    assert (
        get_input_tokens(parse_call(gemini_attributes, scope=google_scope, version="0.1.2"))
        == UNREPORTED
    )
    assert (
        get_input_tokens(
            parse_call(base_attributes | {"server.address": "vllm.internal"}, scope=OFFICIAL_SCOPE)
        )
        == UNREPORTED
    )
    assert (
        get_input_tokens(
            parse_call(openai_attributes, scope="opentelemetry.instrumentation.openai_v2")
        )
        == UNREPORTED
    )
    assert (
        get_input_tokens(
            parse_call(openai_attributes, {"droppedAttributesCount": 3}, scope=OFFICIAL_SCOPE)
        )
        == UNREPORTED
    )


def test_openlit_estimated_stream_usage_is_ignored():
    attributes = (
        CHAT_ATTRIBUTES
        | make_usage(input_tokens=54, output_tokens=6)
        | {"gen_ai.request.stream": True}
    )
    call = parse_call(attributes, scope="openlit.instrumentation.openai")
    assert (call.input_tokens, call.output_tokens) == (None, None)
    assert call.flags & CallFlag.STREAM_WITHOUT_USAGE


@pytest.mark.parametrize(
    ("provider", "counts", "metadata", "expected"),
    [
        (
            "anthropic.messages",
            {"promptTokens": 10_000},
            {"anthropic": {"cacheReadInputTokens": 8000, "cacheCreationInputTokens": 1000}},
            (10_000, 8000, 1000),
        ),
        (
            "amazon-bedrock",
            {"inputTokens": 1000, "cachedInputTokens": 8000},
            {"bedrock": {"usage": {"cacheWriteInputTokens": 1000}}},
            DEFAULT_TOKENS,
        ),
        (
            "openai.chat",
            {"promptTokens": 900},
            {"openai": {"cachedPromptTokens": 800}},
            (100, 800, 0),
        ),
        ("openai.responses", {"inputTokens": 900, "cachedInputTokens": 800}, {}, (100, 800, 0)),
    ],
)
def test_ai_sdk_usage_before_version_6_is_parsed(provider, counts, metadata, expected):
    attributes = {f"ai.usage.{name}": count for name, count in counts.items()} | {
        "ai.operationId": "ai.streamText.doStream",
        "ai.model.provider": provider,
        "ai.response.providerMetadata": json.dumps(metadata),
    }
    assert get_input_tokens(parse_call(attributes, scope="ai")) == expected


def test_legacy_logfire_attributes_are_parsed():
    usage = {"prompt_tokens": 900, "prompt_tokens_details": {"cached_tokens": 800}}
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
    attributes = {
        "request_data": json.dumps(request),
        "response_data": json.dumps({"usage": usage}),
    }
    call = parse_call(attributes, scope="logfire.openai")
    assert (call.provider, call.model, get_input_tokens(call)) == (
        "openai",
        "gpt-4o",
        (100, 800, 0),
    )
    assert call.fingerprint


@pytest.mark.parametrize(
    "attributes",
    [
        {"http.request.method": "POST", "server.address": "api.openai.com", "duration": 3},
        *(
            DEFAULT_SPAN_ATTRIBUTES | {"gen_ai.operation.name": operation}
            for operation in ("embeddings", "invoke_agent", "execute_tool", "invoke_workflow")
        ),
        *(
            DEFAULT_SPAN_ATTRIBUTES | {"openinference.span.kind": kind}
            for kind in ("CHAIN", "AGENT", "EMBEDDING")
        ),
        DEFAULT_SPAN_ATTRIBUTES | {"traceloop.span.kind": "workflow"},
        DEFAULT_SPAN_ATTRIBUTES | {"ai.operationId": "ai.generateText"},
        DEFAULT_SPAN_ATTRIBUTES | {"litellm.cache_hit": True},
        DEFAULT_SPAN_ATTRIBUTES | {"logfire.span_type": "pending_span"},
        DEFAULT_SPAN_ATTRIBUTES
        | {"gen_ai.operation.name": "execute_tool"}
        | make_usage(input_tokens="not a number"),
        make_usage(input_tokens=900) | {"llm.request.type": "embedding"},
        make_usage(input_tokens=900) | {"gen_ai.request.model": "text-embedding-3-small"},
        make_usage(input_tokens=900) | {"agent_name": "reply", "model_name": "gpt-4o"},
    ],
)
def test_non_call_span_is_ignored(attributes):
    assert decode_calls(make_document(make_span(attributes))) == []


def test_count_tokens_span_is_ignored():
    attributes = {"gen_ai.provider.name": "anthropic", "gen_ai.request.model": "claude-sonnet-4-5"}
    span = make_span(attributes, name="anthropic.messages.count_tokens")
    assert decode_calls(make_document(span, scope="com.anthropic.sdk.python")) == []
    assert parse_call(attributes).input_tokens is None


def test_labels_and_timings_are_parsed():
    resource = {"service.name": "shop", "service.version": 41, "deployment.environment": "prod"}
    attributes = DEFAULT_SPAN_ATTRIBUTES | {
        "gen_ai.conversation.id": "c7",
        "gen_ai.response.id": "msg_1",
        "gen_ai.response.model": "deepseek-chat",
        "server.address": "api.deepseek.com",
        "gen_ai.response.time_to_first_chunk": 0.25,
        "openai.response.service_tier": "flex",
        "cachewatch.prompt_hash": "9f2c",
    }
    call = parse_call(attributes, resource=resource)
    assert (call.service, call.version, call.environment) == ("shop", "41", "prod")
    assert (call.id, call.conversation, call.prompt_hash) == ("msg_1", "c7", "9f2c")
    assert (call.provider, call.model) == ("deepseek", "deepseek-chat")
    assert (call.start_us, call.duration_ms, call.ttft_ms) == (NOON_US, 900, 250)
    assert (call.price_variant, call.status, call.flags) == ("service_tier=flex", "ok", 0)
    assert (
        parse_call(
            DEFAULT_SPAN_ATTRIBUTES, resource={"service.name": "unknown_service:node"}
        ).service
        == "unknown"
    )


def test_feature_attributes_follow_precedence_order():
    names = ["cachewatch.feature", "gen_ai.prompt.name", "gen_ai.agent.name", "code.function.name"]
    for index, name in enumerate(names):
        call = parse_call(DEFAULT_SPAN_ATTRIBUTES | {key: key for key in names[index:]})
        assert call.feature == name
        assert bool(call.flags & CallFlag.FEATURE_INFERRED) == (name == "code.function.name")


def test_call_inherits_labels_from_ancestor_spans():
    agent_span = make_span({"gen_ai.agent.name": "reply", "gen_ai.conversation.id": "c7"})
    step_span = make_span({}, parentSpanId=agent_span["spanId"])
    agent_span["parentSpanId"] = step_span["spanId"]  # A cycle of parents must terminate.
    child_span = make_span(DEFAULT_SPAN_ATTRIBUTES, parentSpanId=step_span["spanId"])
    calls = decode_calls(
        make_document(child_span, make_span(DEFAULT_SPAN_ATTRIBUTES), step_span, agent_span)
    )
    assert [(call.feature, call.conversation) for call in calls] == [
        ("reply", "c7"),
        ("untagged", None),
    ]


@pytest.mark.parametrize(
    ("attributes", "trace_state", "is_sampled"),
    [
        ({}, "ot=th:c", True),
        ({}, "vendor=1,ot=rv:9b8233f7e3a151;th:08", True),
        ({}, "ot=th:0", False),
        ({}, "pilot=th:c", False),
        ({"sampling.probability": 0.1}, "", True),
        ({"SampleRate": 1}, "", False),
    ],
)
def test_sampled_flag_follows_trace_state_and_attributes(attributes, trace_state, is_sampled):
    call = parse_call(DEFAULT_SPAN_ATTRIBUTES | attributes, {"traceState": trace_state})
    assert bool(call.flags & CallFlag.SAMPLED) == is_sampled


def test_failed_span_has_error_or_aborted_status():
    assert parse_call(CHAT_ATTRIBUTES, {"status": {"code": 2}}).status == "error"
    assert (
        parse_call(CHAT_ATTRIBUTES | {"error.type": "asyncio.CancelledError"}).status == "aborted"
    )


def test_short_response_id_is_replaced_by_local_id():
    ollama_attributes = DEFAULT_SPAN_ATTRIBUTES | {"gen_ai.response.id": "chatcmpl-41"}
    first, second = decode_calls(
        make_document(make_span(ollama_attributes), make_span(ollama_attributes))
    )
    assert first.id != second.id


SYSTEM = [{"type": "text", "content": "Answer briefly."}]
MESSAGES = [{"role": "user", "parts": [{"type": "text", "content": "Hello"}]}]


def parse_prompt_call(system=SYSTEM, messages=MESSAGES, **options):
    prompt = {"gen_ai.system_instructions": system, "gen_ai.input.messages": messages}
    return parse_call(DEFAULT_SPAN_ATTRIBUTES | prompt, **options)


def test_structured_and_string_content_have_same_fingerprint():
    call = parse_prompt_call()
    assert (
        parse_prompt_call(json.dumps(SYSTEM), json.dumps(MESSAGES)).fingerprint == call.fingerprint
    )
    assert parse_prompt_call("Answer briefly.").fingerprint == call.fingerprint
    assert parse_prompt_call("Answer at length.").prompt_hash != call.prompt_hash
    assert decode_fingerprint(call.fingerprint).unobserved_parts & UnobservedParts.BREAKPOINTS


def test_truncated_content_gives_partial_or_no_fingerprint():
    truncated_history_call = parse_prompt_call(messages=json.dumps(MESSAGES)[:-9])
    assert truncated_history_call.prompt_hash == parse_prompt_call().prompt_hash
    assert (
        decode_fingerprint(truncated_history_call.fingerprint).unobserved_parts
        & UnobservedParts.HISTORY
    )
    truncated_attributes = {"gen_ai.input.messages": MESSAGES, "anthropic.content.truncated": True}
    assert parse_call(DEFAULT_SPAN_ATTRIBUTES | truncated_attributes).fingerprint is None
    truncated_system_call = parse_prompt_call(system=json.dumps(SYSTEM)[:-9])
    assert (truncated_system_call.fingerprint, get_input_tokens(truncated_system_call)) == (
        None,
        DEFAULT_TOKENS,
    )


def test_library_specific_breakpoint_does_not_change_block_records():
    text = {"type": "text", "content": "Hello"}
    result = {"type": "tool-result", "output": "42"}
    options = {"providerOptions": {"anthropic": {"cacheControl": {"type": "ephemeral"}}}}
    cache_point = {"type": "text", "content": '{"cachePoint": {"type": "default"}}'}
    for base_parts, breakpoint_parts in (
        ([text], [text, cache_point]),
        ([result], [result | options]),
    ):
        without_breakpoint, with_breakpoint = (
            decode_fingerprint(
                parse_prompt_call(messages=[{"role": "user", "parts": parts}]).fingerprint
            )
            for parts in (base_parts, breakpoint_parts)
        )
        assert without_breakpoint.records == with_breakpoint.records
        assert (
            len(without_breakpoint.breakpoint_ttls_s),
            len(with_breakpoint.breakpoint_ttls_s),
        ) == (0, 1)


def test_compaction_input_is_counted_as_unreported():
    compaction = {
        "anthropic.usage.compaction.input_tokens": 92_000,
        "anthropic.usage.compaction.output_tokens": 7,
    }
    call = parse_call(DEFAULT_SPAN_ATTRIBUTES | compaction, scope="com.anthropic.sdk.python")
    assert (get_input_tokens(call), call.unreported_input_tokens, call.output_tokens) == (
        DEFAULT_TOKENS,
        92_000,
        57,
    )
