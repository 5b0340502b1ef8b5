"""`feature()`, feature inference, `record()` and response parsing."""

import asyncio
import contextvars
import enum
import functools
import inspect
import json
import threading

import anthropic
import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

import cachewatch
from cachewatch.call import CallFlag
from cachewatch.limits import MAX_LABEL_CHARS
from cachewatch.recorder.response_buffer import ResponseBuffer
from cachewatch.recorder.response_parser import parse_response
from tests.collector.hook.instrumented_app import (
    EXPECTED_TOKEN_COUNTS,
    MESSAGES,
    get_recorded_token_counts,
)
from tests.support.mock_provider import ANTHROPIC_USAGE, CONVERSE_USAGE

RESPONSE = {"model": "claude-sonnet-4-5", "usage": ANTHROPIC_USAGE}
REQUEST = {"model": "claude-sonnet-4-5", "max_tokens": 9, "messages": MESSAGES}


def record_call():
    cachewatch.record(RESPONSE)


def get_features(calls):
    return [call.feature for call in calls]


def test_nested_scopes_inherit_omitted_labels(recorded_calls):
    class FeatureName(str, enum.Enum):  # noqa: UP042
        INNER = "inner"

    with cachewatch.feature("outer", conversation="c1"):
        with cachewatch.feature(FeatureName.INNER):
            record_call()
        with pytest.raises(KeyError), cachewatch.feature(conversation="c2"):
            record_call()
            raise KeyError
        record_call()
    record_call()
    assert [(call.feature, call.conversation) for call in recorded_calls()] == [
        ("inner", "c1"),
        ("outer", "c2"),
        ("outer", "c1"),
        ("record_call", None),
    ]


def test_labels_are_isolated_between_threads_and_tasks(recorded_calls):
    shared_scope = cachewatch.feature("shared")
    barrier = threading.Barrier(3)

    def record_in_thread(conversation_id):
        with shared_scope, cachewatch.feature(conversation=conversation_id):
            barrier.wait()
            record_call()

    async def record_in_task(conversation_id):
        async with shared_scope, cachewatch.feature(conversation=conversation_id):
            await asyncio.sleep(0)
            record_call()

    async def run_tasks():
        await asyncio.gather(*map(record_in_task, range(3, 6)))

    threads = [
        threading.Thread(target=record_in_thread, args=(conversation_id,))
        for conversation_id in range(3)
    ]
    for thread in threads:
        thread.start()
    asyncio.run(run_tasks())
    for thread in threads:
        thread.join()
    assert sorted((call.feature, call.conversation) for call in recorded_calls()) == [
        ("shared", str(conversation_id)) for conversation_id in range(6)
    ]


def test_feature_decorator_labels_functions_coroutines_and_generators(recorded_calls):
    @cachewatch.feature("function")
    def call_function():
        record_call()

    @cachewatch.feature("generator")
    def generate_items():
        try:
            record_call()
            assert (yield) == "sent"
            yield
        finally:
            record_call()

    @cachewatch.feature("async-generator")
    async def generate_async_items():
        record_call()
        yield
        record_call()

    @cachewatch.feature("coroutine")
    async def consume_async_items():
        async for _ in generate_async_items():
            record_call()

    call_function()
    active_generator = generate_items()
    # Starlette reads a streaming response in a copied context.
    contextvars.copy_context().run(next, active_generator)
    record_call()
    active_generator.send("sent")
    active_generator.close()
    asyncio.run(consume_async_items())

    assert get_features(recorded_calls()) == [
        *("function", "generator", "record_call", "generator"),
        *("async-generator", "coroutine", "async-generator"),
    ]
    assert inspect.isgeneratorfunction(generate_items) and inspect.isasyncgenfunction(
        generate_async_items
    )
    assert (
        inspect.iscoroutinefunction(consume_async_items)
        and consume_async_items.__name__ == "consume_async_items"
    )


def test_feature_defaults_to_prompt_or_agent_name_of_enclosing_span(recorded_calls):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(cachewatch.CacheSpanProcessor())
    start_span = provider.get_tracer("app").start_as_current_span
    with start_span(
        "run", attributes={"gen_ai.agent.name": "triage", "gen_ai.conversation.id": "c9"}
    ):
        with start_span("step"):
            record_call()
        with start_span("step", attributes={"gen_ai.prompt.name": "summary"}):
            record_call()
            with cachewatch.feature("explicit"):
                record_call()
    calls = recorded_calls()
    assert get_features(calls) == ["triage", "summary", "explicit"]
    assert all(
        call.conversation == "c9" and not call.flags & CallFlag.FEATURE_INFERRED for call in calls
    )


def test_feature_is_inferred_from_awaiting_function(provider, recorded_calls):
    class SupportBot:
        async def answer_question(self):
            client = anthropic.AsyncAnthropic(base_url=provider.url, api_key="dummy")
            await asyncio.gather(client.messages.create(**REQUEST))
            await asyncio.create_task(client.messages.create(**REQUEST))
            [await client.messages.create(**REQUEST) for _ in range(1)]

    asyncio.run(SupportBot().answer_question())
    calls = recorded_calls()
    assert get_features(calls) == ["SupportBot.answer_question"] * 3
    assert all(call.flags & CallFlag.FEATURE_INFERRED for call in calls)


def test_feature_inference_follows_a_done_callback_to_the_awaiting_function(
    provider, recorded_calls
):
    def resolve_future(future, task):
        future.set_result(task.result())

    async def await_future():
        client = anthropic.AsyncAnthropic(base_url=provider.url, api_key="dummy")
        future = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(client.messages.create(**REQUEST))
        task.add_done_callback(functools.partial(resolve_future, future))
        await future

    asyncio.run(await_future())
    assert get_features(recorded_calls()) == ["await_future"]


def test_oversized_and_unencodable_labels_are_sanitized(recorded_calls):
    with cachewatch.feature("x" * 5000, conversation="\udcff"):
        record_call()
    assert [(len(call.feature), call.conversation) for call in recorded_calls()] == [
        (MAX_LABEL_CHARS, "?")
    ]


def test_record_accepts_each_response_type(provider, recorded_calls):
    response = httpx2.post(f"{provider.url}/v1/messages", json=REQUEST, trust_env=False)
    request = dict(REQUEST)
    cachewatch.record(RESPONSE, request=request, duration_ms=250)
    request["messages"] = []
    cachewatch.record(response)
    cachewatch.record(json.dumps(RESPONSE), request=json.dumps(REQUEST))
    cachewatch.record(anthropic.types.Message.construct(**RESPONSE), request=REQUEST)
    events = [{"type": "message_start", "message": RESPONSE}, {"usage": {"output_tokens": 50}}]
    cachewatch.record(events, request=REQUEST)

    calls = recorded_calls()
    assert [(get_recorded_token_counts(call), call.provider, call.status) for call in calls] == [
        (EXPECTED_TOKEN_COUNTS, "anthropic", "ok")
    ] * 5
    assert len({call.fingerprint for call in calls} - {None}) == 1


def test_record_accepts_boto3_arguments_with_unserializable_value(recorded_calls):
    request = {"modelId": "us.amazon.nova-pro-v1:0", "messages": MESSAGES, "timeout": object()}
    cachewatch.record({"usage": CONVERSE_USAGE}, request=request)
    (call,) = recorded_calls()
    assert (call.provider, call.model, get_recorded_token_counts(call)) == (
        "bedrock",
        request["modelId"],
        EXPECTED_TOKEN_COUNTS,
    )
    assert call.fingerprint


def test_record_of_instrumented_call_is_deduplicated(provider, recorded_calls):
    client = anthropic.Anthropic(base_url=provider.url, api_key="dummy")
    cachewatch.record(client.messages.create(**REQUEST), request=REQUEST)
    assert len(recorded_calls()) == 1


def test_record_counts_unparsable_response_as_unreported(recorded_calls):
    for response in (None, object(), b"\xff", {"usage": "many"}):
        cachewatch.record(response, request=object())
    assert [call.input_tokens for call in recorded_calls()] == [None] * 4


@given(st.sets(st.integers(0, 400)), st.sampled_from(["\n", "\r\n"]))
def test_stream_parsing_is_independent_of_chunk_boundaries(split_offsets, newline):
    events = [{"type": "message_start", "message": RESPONSE}, {"usage": {"output_tokens": 7}}]
    text = ": ping\n\n" + "\n\n".join(f"event: e\ndata: {json.dumps(event)}" for event in events)
    data, response_buffer = text.replace("\n", newline).encode(), ResponseBuffer()
    for start, end in zip([0, *sorted(split_offsets)], [*sorted(split_offsets), None], strict=True):
        response_buffer.add_chunk(data[start:end])
    assert parse_response(response_buffer.get_documents()).usage_blocks == [
        ANTHROPIC_USAGE,
        {"output_tokens": 7},
    ]


RESPONSE_KEYS = st.sampled_from(
    ["type", "id", "usage", "message", "choices", "delta", "diagnostics"]
)
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(RESPONSE_KEYS, inner, max_size=4),
    max_leaves=8,
)


@given(
    st.lists(st.binary() | JSON_VALUES.map(lambda value: json.dumps(value).encode()), max_size=3)
)
def test_response_parser_does_not_raise_on_arbitrary_input(chunks):
    response_buffer = ResponseBuffer()
    for chunk in chunks:
        response_buffer.add_chunk(chunk)
    response = parse_response([*response_buffer.get_documents(), *chunks])
    assert all(isinstance(usage, dict) for usage in response.usage_blocks)
    assert response.id is None or isinstance(response.id, str)
