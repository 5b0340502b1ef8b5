"""The hook with the real google-genai and boto3 against a mock provider on loopback."""

import asyncio
import gc
import json

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError
from google import genai

import cachewatch
from tests.collector.hook.instrumented_app import (
    EXPECTED_TOKEN_COUNTS,
    MESSAGES,
    SECRET,
    get_recorded_token_counts,
)

GEMINI_REQUEST = {"model": "gemini-2.5-flash", "contents": SECRET}
GEMINI_TOKEN_COUNTS = (2000, 8000, 0, 50)
INFERENCE_PROFILE_ARN = (
    "arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-sonnet-4-5-v1:0"
)
CONVERSE_REQUEST = {
    "modelId": INFERENCE_PROFILE_ARN,
    "messages": [{"role": "user", "content": [{"text": SECRET}]}],
}
INVOKE_REQUEST = {
    "modelId": INFERENCE_PROFILE_ARN,
    "body": json.dumps({"max_tokens": 9, "messages": MESSAGES}),
}


def create_gemini_client(provider, **options):
    retry_options = {"attempts": 2, "initial_delay": 0.001, "jitter": 0.001}
    http_options = {"base_url": provider.url, "retry_options": retry_options}
    return genai.Client(api_key="dummy", http_options=http_options, **options)


@pytest.fixture
def bedrock_client(provider):
    return boto3.client(
        "bedrock-runtime",
        endpoint_url=provider.url,
        region_name="us-east-1",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=Config(retries={"total_max_attempts": 2, "mode": "standard"}),
    )


@pytest.mark.parametrize(("provider_name", "is_vertex"), [("gemini", False), ("vertex", True)])
def test_gemini_sync_async_and_streaming_calls_are_recorded(
    provider_name, is_vertex, provider, recorded_calls
):
    client = create_gemini_client(provider, vertexai=is_vertex)

    async def send_async_requests():
        with cachewatch.feature("ask"):
            await client.aio.models.generate_content(**GEMINI_REQUEST)
            stream = await client.aio.models.generate_content_stream(**GEMINI_REQUEST)
        assert "".join([chunk.text async for chunk in stream]) == "Hello there"

    provider.failure_statuses = [503]
    with cachewatch.feature("ask"):
        client.models.generate_content(**GEMINI_REQUEST)
        client.models.count_tokens(**GEMINI_REQUEST)
        stream = client.models.generate_content_stream(**GEMINI_REQUEST)
        chat_stream = client.chats.create(model=GEMINI_REQUEST["model"]).send_message_stream(SECRET)
    assert len(list(stream)) == len(list(chat_stream)) == 3
    asyncio.run(send_async_requests())

    calls = recorded_calls()
    assert [get_recorded_token_counts(call) for call in calls] == [GEMINI_TOKEN_COUNTS] * 5
    assert {(call.provider, call.model, call.feature, call.status) for call in calls} == {
        (provider_name, "gemini-2.5-flash", "ask", "ok")
    }
    assert all(call.fingerprint for call in calls)
    assert sum(call.ttft_ms is not None for call in calls) == 3


def test_gemini_interactions_call_is_recorded(provider, recorded_calls):
    client = create_gemini_client(provider)
    client.interactions.create(model="gemini-2.5-flash", input=SECRET)
    assert [(call.provider, get_recorded_token_counts(call)) for call in recorded_calls()] == [
        ("gemini", GEMINI_TOKEN_COUNTS)
    ]


def test_unfinished_gemini_calls_are_recorded_as_aborted_or_error(provider, recorded_calls):
    client = create_gemini_client(provider)
    stream = client.models.generate_content_stream(**GEMINI_REQUEST)
    next(stream)
    stream.close()
    gc.collect()
    provider.failure_statuses = [400]
    with pytest.raises(genai.errors.ClientError):
        client.models.generate_content(**GEMINI_REQUEST)
    assert [(call.status, call.cache_read_tokens) for call in recorded_calls()] == [
        ("aborted", None),
        ("error", None),
    ]


def test_bedrock_converse_and_invoke_calls_are_recorded(bedrock_client, provider, recorded_calls):
    provider.failure_statuses = [500]
    bedrock_client.converse(**CONVERSE_REQUEST)
    assert len(list(bedrock_client.converse_stream(**CONVERSE_REQUEST)["stream"])) == 6
    assert json.load(bedrock_client.invoke_model(**INVOKE_REQUEST)["body"])["role"] == "assistant"
    assert json.loads(
        b"".join(bedrock_client.invoke_model(**INVOKE_REQUEST)["body"].iter_chunks(7))
    )
    with bedrock_client.invoke_model(**INVOKE_REQUEST)["body"] as body:
        assert json.load(body)
    bedrock_client.invoke_model(**INVOKE_REQUEST)  # Its body is never read.
    assert (
        len(list(bedrock_client.invoke_model_with_response_stream(**INVOKE_REQUEST)["body"])) == 7
    )
    bedrock_client.invoke_model(modelId="amazon.titan-embed-text-v2:0", body="{}")
    gc.collect()

    calls = recorded_calls()
    assert [get_recorded_token_counts(call) for call in calls] == [EXPECTED_TOKEN_COUNTS] * 7
    assert {(call.provider, call.model, call.status) for call in calls} == {
        ("bedrock", INFERENCE_PROFILE_ARN, "ok")
    }
    assert all(call.fingerprint for call in calls)
    assert sum(call.ttft_ms is not None for call in calls) == 2


def test_unfinished_bedrock_calls_are_recorded_as_aborted_or_error(
    bedrock_client, provider, recorded_calls
):
    stream = bedrock_client.converse_stream(**CONVERSE_REQUEST)["stream"]
    next(iter(stream))
    stream.close()
    provider.failure_statuses = [400]
    with pytest.raises(ClientError):
        bedrock_client.converse(**CONVERSE_REQUEST)
    assert [(call.status, call.input_tokens) for call in recorded_calls()] == [
        ("aborted", None),
        ("error", None),
    ]
