"""The hook with the real anthropic and openai SDKs against a mock provider on loopback."""

import asyncio
import gc
import json
import tracemalloc

import anthropic
import httpx2
import openai
import pytest

import cachewatch
from cachewatch.call import Call, CallFlag, SourceLayer
from cachewatch.fingerprint import fill_fingerprint
from tests.collector.hook.instrumented_app import (
    EXPECTED_TOKEN_COUNTS,
    MESSAGES,
    SECRET,
    get_recorded_token_counts,
    read_spool_bytes,
)
from tests.support.mock_provider import ANTHROPIC_USAGE, CHAT_USAGE

MESSAGES_REQUEST = {
    "model": "claude-sonnet-4-5",
    "max_tokens": 9,
    "system": SECRET,
    "messages": MESSAGES,
}
CHAT_REQUEST = {"model": "gpt-5", "messages": MESSAGES}
CHAT_STREAM_REQUEST = CHAT_REQUEST | {"stream_options": {"include_usage": True}}
RESPONSES_REQUEST = {"model": "gpt-5", "input": SECRET}
API_CASES = {
    "messages": (anthropic, lambda client: client.messages, MESSAGES_REQUEST, MESSAGES_REQUEST),
    "beta": (anthropic, lambda client: client.beta.messages, MESSAGES_REQUEST, MESSAGES_REQUEST),
    "chat": (openai, lambda client: client.chat.completions, CHAT_REQUEST, CHAT_STREAM_REQUEST),
    "responses": (openai, lambda client: client.responses, RESPONSES_REQUEST, RESPONSES_REQUEST),
}


def create_client(sdk, url, class_prefix="", **options):
    class_name = class_prefix + ("Anthropic" if sdk is anthropic else "OpenAI")
    return getattr(sdk, class_name)(base_url=url, api_key="dummy", **options)


@pytest.fixture
def anthropic_client(provider):
    with create_client(anthropic, provider.url) as client:
        yield client


@pytest.fixture
def openai_client(provider):
    with create_client(openai, provider.url) as client:
        yield client


def call_each_api_method(api, request, stream_request):
    api.create(**request)
    api.parse(**request)
    api.with_raw_response.create(**request).parse()
    with api.with_streaming_response.create(**request) as response:
        response.parse()
    list(api.create(**stream_request, stream=True))
    with api.stream(**stream_request) as stream:
        stream.until_done()


async def call_each_async_api_method(api, request, stream_request):
    await api.create(**request)
    await api.parse(**request)
    await api.with_raw_response.create(**request)
    async with api.with_streaming_response.create(**request) as response:
        await response.parse()
    [_ async for _ in await api.create(**stream_request, stream=True)]
    async with api.stream(**stream_request) as stream:
        await stream.until_done()


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("class_prefix", ["", "Async"])
@pytest.mark.parametrize("api_name", API_CASES)
def test_each_sdk_method_records_one_call(
    api_name, class_prefix, is_compressed, provider, recorded_calls, tmp_path
):
    sdk, get_api, request, stream_request = API_CASES[api_name]
    provider.should_compress = is_compressed
    api = get_api(create_client(sdk, provider.url, class_prefix))
    with cachewatch.feature("reply", conversation=7):
        if class_prefix:
            asyncio.run(call_each_async_api_method(api, request, stream_request))
        else:
            call_each_api_method(api, request, stream_request)

    calls = recorded_calls()
    assert [get_recorded_token_counts(call) for call in calls] == [EXPECTED_TOKEN_COUNTS] * 6
    assert [call.ttft_ms is not None for call in calls] == [False] * 4 + [True] * 2
    for call, (_, _, body) in zip(calls, provider.requests, strict=True):
        assert (call.feature, call.conversation, call.status) == ("reply", "7", "ok")
        assert (call.provider, call.model) == (sdk.__name__, request["model"])
        assert (call.distance, call.flags) == (SourceLayer.WIRE, 0)
        expected_call = Call("sent", 0, provider=call.provider, model=call.model)
        fill_fingerprint(expected_call, body)
        assert (call.prompt_hash, call.fingerprint) == (
            expected_call.prompt_hash,
            expected_call.fingerprint,
        )
    assert b"swordfish" not in read_spool_bytes(tmp_path / "data")


def test_retries_record_one_call_and_failed_call_has_no_usage(
    anthropic_client, openai_client, provider, recorded_calls
):
    provider.failure_statuses = [500, 429]
    anthropic_client.messages.create(**MESSAGES_REQUEST)
    provider.failure_statuses = [500]
    list(openai_client.chat.completions.create(**CHAT_STREAM_REQUEST, stream=True))
    provider.failure_statuses = [500] * 3
    with pytest.raises(openai.InternalServerError):
        openai_client.responses.create(**RESPONSES_REQUEST)

    first_call, second_call, failed_call = recorded_calls()
    assert len(provider.requests) == 8
    assert (
        get_recorded_token_counts(first_call)
        == get_recorded_token_counts(second_call)
        == EXPECTED_TOKEN_COUNTS
    )
    assert (failed_call.status, failed_call.model, failed_call.input_tokens) == (
        "error",
        "gpt-5",
        None,
    )
    assert failed_call.fingerprint


def test_connection_error_is_recorded_with_error_status(recorded_calls):
    def raise_connect_error(request):
        raise httpx2.ConnectError("refused")

    http_client = httpx2.Client(transport=httpx2.MockTransport(raise_connect_error))
    client = create_client(anthropic, "http://127.0.0.1", http_client=http_client, max_retries=0)
    with pytest.raises(anthropic.APIConnectionError):
        client.messages.create(**MESSAGES_REQUEST)
    assert [call.status for call in recorded_calls()] == ["error"]


def test_non_generation_requests_are_not_recorded(
    anthropic_client, openai_client, provider, recorded_calls
):
    anthropic_client.messages.count_tokens(model="claude-sonnet-4-5", messages=MESSAGES)
    anthropic_client.post("/v1/messages/batches", body={}, cast_to=object)
    openai_client.embeddings.create(
        model="text-embedding-3-small", input="x", encoding_format="float"
    )
    openai_client.post("/threads/t1/messages", body={}, cast_to=object)
    httpx2.post(f"{provider.url}/v1/messages", json={"to": "a phone"}, trust_env=False)
    assert len(provider.requests) == 5
    assert recorded_calls() == []


def test_calls_with_repeated_response_id_are_counted_separately(
    anthropic_client, provider, recorded_calls
):
    provider.fixed_response_id = "msg_1"
    for _ in range(3):
        anthropic_client.messages.create(**MESSAGES_REQUEST)
    assert len(recorded_calls()) == 3


def test_unfinished_streams_are_recorded_as_aborted_or_error(
    anthropic_client, openai_client, provider, recorded_calls
):
    with anthropic_client.messages.create(**MESSAGES_REQUEST, stream=True) as closed_stream:
        next(closed_stream)
    abandoned_stream = openai_client.chat.completions.create(**CHAT_STREAM_REQUEST, stream=True)
    next(abandoned_stream)
    unread_stream = anthropic_client.messages.create(**MESSAGES_REQUEST, stream=True)
    del abandoned_stream, unread_stream
    gc.collect()
    provider.disconnect_after_event_count = 2
    with pytest.raises(Exception, match=r"(?i)connection"):
        list(openai_client.chat.completions.create(**CHAT_STREAM_REQUEST, stream=True))

    assert [(call.status, call.cache_read_tokens) for call in recorded_calls()] == [
        ("aborted", 8000),
        ("aborted", None),
        ("aborted", None),
        ("error", None),
    ]


def test_stream_with_error_event_is_recorded_with_error_status(recorded_calls):
    event = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=iter([event])))
    client = create_client(
        anthropic, "http://127.0.0.1", http_client=httpx2.Client(transport=transport)
    )
    with pytest.raises(anthropic.APIError):
        list(client.messages.create(**MESSAGES_REQUEST, stream=True))
    assert [(call.status, call.input_tokens) for call in recorded_calls()] == [("error", None)]


def test_llama_server_calls_have_provider_and_token_counts(llama_server, recorded_calls):
    messages = [{"role": "user", "content": "Tell me about caches. " * 10}]
    request = {"model": "any", "max_tokens": 4, "messages": messages}
    usage = create_client(anthropic, llama_server).messages.create(**request).usage
    list(
        create_client(openai, f"{llama_server}/v1").chat.completions.create(**request, stream=True)
    )
    first_call, second_call = recorded_calls()
    assert first_call.provider == second_call.provider == "llamacpp"
    assert first_call.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    # The request asked for no usage, so this count comes from llama.cpp's timings.
    assert second_call.input_tokens == first_call.input_tokens
    assert second_call.cache_read_tokens > 0


def test_cancelled_task_is_recorded_as_aborted(provider, recorded_calls):
    provider.output_delay_s = 30

    async def cancel_stream_read():
        client = create_client(openai, provider.url, "Async")
        stream = await client.chat.completions.create(**CHAT_STREAM_REQUEST, stream=True)
        await anext(stream)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.05)

    asyncio.run(cancel_stream_read())
    assert [call.status for call in recorded_calls()] == ["aborted"]


def test_chat_stream_without_usage_is_flagged(openai_client, recorded_calls):
    list(openai_client.chat.completions.create(**CHAT_REQUEST, stream=True))
    (call,) = recorded_calls()
    assert (call.status, call.input_tokens) == ("ok", None)
    assert call.flags & CallFlag.STREAM_WITHOUT_USAGE


@pytest.mark.parametrize("api_name", ["messages", "chat", "responses"])
def test_stream_records_ttft_and_feature_at_request_time(api_name, provider, recorded_calls):
    sdk, get_api, _, stream_request = API_CASES[api_name]
    provider.output_delay_s = 0.2
    with cachewatch.feature("started-here"):
        stream = get_api(create_client(sdk, provider.url)).create(**stream_request, stream=True)
    with cachewatch.feature("read-here"):
        list(stream)
    (call,) = recorded_calls()
    assert call.feature == "started-here"
    assert 200 <= call.ttft_ms <= call.duration_ms


def test_long_stream_uses_bounded_memory(recorded_calls):
    def generate_events():
        for _ in range(20_000):
            yield b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % (b"x" * 500)
        yield f"data: {json.dumps({'usage': CHAT_USAGE})}\n\ndata: [DONE]\n\n".encode()

    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=generate_events()))
    client = create_client(
        openai, "http://127.0.0.1", http_client=httpx2.Client(transport=transport)
    )
    with client.chat.completions.with_streaming_response.create(
        **CHAT_REQUEST, stream=True
    ) as response:
        tracemalloc.start()
        read_bytes = sum(map(len, response.iter_bytes()))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < read_bytes / 4
    assert get_recorded_token_counts(recorded_calls()[0]) == EXPECTED_TOKEN_COUNTS


def test_each_tool_runner_turn_is_recorded_as_a_call(anthropic_client, provider, recorded_calls):
    @anthropic.beta_tool
    def get_weather() -> str:
        """Return the current weather."""
        return "sunny"

    tool_use = {"type": "tool_use", "id": "t1", "name": "get_weather", "input": {}}
    provider.extra_fields = [{"content": [tool_use], "stop_reason": "tool_use"}]
    anthropic_client.beta.messages.tool_runner(**MESSAGES_REQUEST, tools=[get_weather]).until_done()
    assert [call.feature for call in recorded_calls()] == [
        "test_each_tool_runner_turn_is_recorded_as_a_call"
    ] * 2


def test_price_variant_and_provider_miss_reason_are_recorded(
    anthropic_client, openai_client, provider, recorded_calls
):
    provider.extra_fields = [
        {
            "usage": ANTHROPIC_USAGE | {"speed": "fast"},
            "diagnostics": {"cache_miss_reason": {"type": "system_changed"}},
        },
        {"service_tier": "flex", "prompt_cache_diagnostics": {"reason": "tools_changed"}},
    ]
    anthropic_client.messages.create(**MESSAGES_REQUEST)
    list(openai_client.responses.create(**RESPONSES_REQUEST, stream=True))
    assert [(call.price_variant, call.provider_miss_reason) for call in recorded_calls()] == [
        ("speed=fast", "system_changed"),
        ("service_tier=flex", "tools_changed"),
    ]


def test_call_with_invalid_token_counts_is_unreported(anthropic_client, provider, recorded_calls):
    provider.extra_fields = [{"usage": {"input_tokens": -5, "output_tokens": 1}}]
    assert anthropic_client.messages.create(**MESSAGES_REQUEST).usage.input_tokens == -5
    assert [call.input_tokens for call in recorded_calls()] == [None]


def test_provider_is_resolved_from_base_url(recorded_calls):
    response_body = {"id": "r1", "model": "deepseek-chat", "choices": [], "usage": CHAT_USAGE}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=response_body))
    http_client = httpx2.Client(transport=transport)
    client = create_client(openai, "https://api.deepseek.com", http_client=http_client)
    client.chat.completions.create(**CHAT_REQUEST)
    assert [(call.provider, get_recorded_token_counts(call)) for call in recorded_calls()] == [
        ("deepseek", EXPECTED_TOKEN_COUNTS)
    ]


def test_cloud_clients_record_provider_and_model(provider, recorded_calls):
    azure_client = openai.AzureOpenAI(azure_endpoint=provider.url, api_key="dummy", api_version="v")
    provider.extra_fields = [{"model": "gpt-5-2025-08-07"}]
    azure_client.chat.completions.create(model="my-deployment", messages=MESSAGES)
    inference_profile = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    bedrock_client = anthropic.AnthropicBedrock(
        base_url=provider.url, aws_access_key="a", aws_secret_key="b", aws_region="us-east-1"
    )
    bedrock_client.messages.create(**MESSAGES_REQUEST | {"model": inference_profile})
    list(
        bedrock_client.messages.create(
            **MESSAGES_REQUEST | {"model": inference_profile}, stream=True
        )
    )
    vertex_client = anthropic.AnthropicVertex(
        base_url=provider.url, region="us-east5", project_id="p", access_token="dummy"
    )
    list(vertex_client.messages.create(**MESSAGES_REQUEST, stream=True))
    vertex_client.messages.count_tokens(model="claude-sonnet-4-5", messages=MESSAGES)
    foundry_client = anthropic.AnthropicFoundry(base_url=provider.url, api_key="dummy")
    foundry_client.messages.create(**MESSAGES_REQUEST)

    calls = recorded_calls()
    assert [(call.provider, call.model) for call in calls] == [
        ("azure", "gpt-5-2025-08-07"),
        ("bedrock", inference_profile),
        ("bedrock", inference_profile),
        ("vertex", "claude-sonnet-4-5-20250929"),
        ("azure", "claude-sonnet-4-5"),
    ]
    assert all(
        get_recorded_token_counts(call) == EXPECTED_TOKEN_COUNTS
        and call.status == "ok"
        and call.fingerprint
        for call in calls
    )


@pytest.mark.parametrize(
    "target",
    [
        "cachewatch.feature_inference.get_current_feature_labels",
        "cachewatch.instrumentation.request_context.match_route",
        "cachewatch.recorder.response_buffer.ResponseBuffer.add_chunk",
        "cachewatch.recorder.event_queue.Recorder.submit_event",
        "cachewatch.recorder.exchange_parser.fill_fingerprint",
        "cachewatch.recorder.exchange_parser.parse_response",
    ],
)
def test_internal_error_is_suppressed_and_logged_without_prompt_text(
    target, anthropic_client, recorded_calls, monkeypatch, caplog
):
    def raise_internal_error(*_):
        raise ZeroDivisionError(SECRET)

    monkeypatch.setattr("cachewatch.internal_errors._logged_warnings", set())
    with monkeypatch.context() as patch:
        patch.setattr(target, raise_internal_error)
        assert anthropic_client.messages.create(**MESSAGES_REQUEST).content[0].text == "Hello there"
        with anthropic_client.messages.stream(**MESSAGES_REQUEST) as stream:
            assert stream.get_final_text() == "Hello there"
        previous_call_count = len(recorded_calls())
    anthropic_client.messages.create(**MESSAGES_REQUEST)
    assert len(recorded_calls()) == previous_call_count + 1
    assert caplog.text.count("ZeroDivisionError") == 1
    assert "swordfish" not in caplog.text
