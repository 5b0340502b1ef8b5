"""Parsing of usage objects, and normalisation of provider names."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewatch.call import BadRecordError, Call
from cachewatch.providers import get_provider_from_url, normalize_provider
from cachewatch.usage import add_price_variant, fill_usage
from tests.support.environment import require_shared_data

EXPECTED_INPUT_COUNTS = (1000, 8000, 1000)
MESSAGES_USAGE = {
    "input_tokens": 1000,
    "cache_read_input_tokens": 8000,
    "cache_creation_input_tokens": 1000,
}


def parse_usage(usage):
    call = Call("id", 0)
    fill_usage(call, usage)
    return call


def get_input_counts(call):
    return call.uncached_tokens, call.cache_read_tokens, call.cache_write_tokens


def test_recorded_usage_objects_parse_to_expected_counts():
    cases = [
        json.loads(line)
        for line in require_shared_data("usage_blocks.jsonl").read_text().splitlines()
    ]
    assert len(cases) == 267
    for case in cases:
        call = parse_usage(case["usage"])
        has_cache_counts = call.cache_read_tokens is not None
        assert has_cache_counts == (case["cache_reported"] or case["api"] == "generate_content"), (
            case["id"]
        )
        assert {
            "uncached": call.uncached_tokens if has_cache_counts else call.unreported_input_tokens,
            "cache_read": call.cache_read_tokens or 0,
            "cache_write": call.cache_write_tokens or 0,
            "cache_write_1h": call.cache_write_1h_tokens or 0,
            "output": call.output_tokens,
        } == case["expect"], case["id"]
        assert call.reported_cost_usd == pytest.approx(case["billed_usd"]), case["id"]


@pytest.mark.parametrize(
    "usage",
    [
        MESSAGES_USAGE,
        [MESSAGES_USAGE | {"output_tokens": 1}, None, MESSAGES_USAGE | {"output_tokens": 50}],
        [MESSAGES_USAGE, dict.fromkeys(MESSAGES_USAGE, 0) | {"output_tokens": 50}],
        [MESSAGES_USAGE, dict.fromkeys(MESSAGES_USAGE) | {"output_tokens": 50}],
        {key: str(count) for key, count in MESSAGES_USAGE.items()},
        {key: float(count) for key, count in MESSAGES_USAGE.items()},
        MESSAGES_USAGE | {"prompt_tokens": None, "input_tokens_details": None},
        MESSAGES_USAGE | {"prompt_tokens": 10_000, "completion_tokens": 50, "total_tokens": 10_050},
        MESSAGES_USAGE | {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 10_050},
        {
            "input_tokens": 10_000,
            "input_tokens_details": {"cached_tokens": 8000, "cache_write_tokens": 1000},
        },
        {
            "prompt_tokens": 10_000,
            "cache_hit": False,
            "prompt_tokens_details": {"cached_tokens": 8000, "cache_creation_tokens": 1000},
        },
        {
            "input_tokens": 10_000,
            "input_token_details": {"cache_read": 8000, "cache_creation": 1000},
        },
        {"input_tokens": 10_000, "cache_read_tokens": 8000, "cache_write_tokens": 1000},
        {"inputTokens": 1000, "cacheReadInputTokens": 8000, "cacheWriteInputTokens": 1000},
        {
            "inputTokenCount": 1000,
            "cacheReadInputTokenCount": 8000,
            "cacheWriteInputTokenCount": 1000,
        },
    ],
)
def test_equivalent_usage_formats_parse_to_same_counts(usage):
    assert get_input_counts(parse_usage(usage)) == EXPECTED_INPUT_COUNTS


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_token_count": 900, "cached_content_token_count": None}, (900, 0, 0)),
        ({"input_tokens": 900, "cached_input_tokens": 800}, (100, 800, 0)),
        ({"prompt_n": 7, "cache_n": 1689, "predicted_n": 4}, (7, 1689, 0)),
        ({"input_tokens": 9, "cache_creation_input_tokens": 2000}, (9, 0, 2000)),
    ],
)
def test_gemini_codex_llamacpp_and_write_only_usage_is_parsed(usage, expected):
    assert get_input_counts(parse_usage(usage)) == expected


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 900, "prompt_tokens_details": None},
        {"prompt_tokens": 900, "prompt_tokens_details": {"cached_tokens": None}},
        {"input_tokens": 900, "cache_creation_input_tokens": 0},
        {"inputTokens": 900},
    ],
)
def test_usage_without_cache_read_count_is_unreported(usage):
    call = parse_usage(usage)
    assert (get_input_counts(call), call.unreported_input_tokens) == ((None, None, None), 900)


@pytest.mark.parametrize("usage", [None, {}, [], [None], {"trafficType": "ON_DEMAND"}])
def test_empty_usage_leaves_call_unchanged(usage):
    assert parse_usage(usage) == Call("id", 0)


@pytest.mark.parametrize(
    "usage",
    [
        {"id": "msg_01", "usage": MESSAGES_USAGE},
        [{"message": {"usage": MESSAGES_USAGE}}, {"type": "ping"}, {"usage": {"output_tokens": 9}}],
    ],
)
def test_usage_is_extracted_from_response_or_stream_events(usage):
    assert get_input_counts(parse_usage(usage)) == EXPECTED_INPUT_COUNTS


def test_compaction_iterations_are_added_to_input_tokens():
    message = {"type": "message", "input_tokens": 5000, "cache_read_input_tokens": 0}
    compaction = {"type": "compaction", "input_tokens": 2000, "cache_read_input_tokens": 90_000}
    assert (
        parse_usage({"input_tokens": 5000, "iterations": [compaction, message]}).input_tokens
        == 97_000
    )


def test_cache_writes_are_broken_down_by_ttl():
    messages_usage = MESSAGES_USAGE | {"cache_creation": {"ephemeral_1h_input_tokens": 700}}
    assert (
        parse_usage(
            [messages_usage, MESSAGES_USAGE | {"cache_creation": None}]
        ).cache_write_1h_tokens
        == 700
    )
    converse_usage = {"inputTokens": 1, "cacheReadInputTokens": 0, "cacheWriteInputTokens": 900}
    converse_usage["cacheDetails"] = [
        {"ttl": "1h", "inputTokens": 700},
        {"ttl": "5m", "inputTokens": 200},
    ]
    assert parse_usage(converse_usage).cache_write_1h_tokens == 700
    details = {"cache_write_tokens": 900, "cache_write_tokens_details": {"ttl_12h_tokens": 700}}
    call = parse_usage({"input_tokens": 1000, "input_tokens_details": details})
    assert (call.cache_write_tokens, call.cache_write_12h_tokens) == (900, 700)


def test_price_variant_lists_only_options_that_change_the_price():
    assert (
        parse_usage(
            MESSAGES_USAGE | {"service_tier": "standard", "inference_geo": "global"}
        ).price_variant
        is None
    )
    assert parse_usage({"promptTokenCount": 5, "trafficType": "ON_DEMAND"}).price_variant is None
    flex_call = parse_usage({"promptTokenCount": 5, "trafficType": "ON_DEMAND_FLEX"})
    assert flex_call.price_variant == "service_tier=flex"
    call = parse_usage(MESSAGES_USAGE | {"speed": "fast", "service_tier": "batch"})
    add_price_variant(call, inference_geo="us", speed="fast", service_tier=None)
    assert call.price_variant == "inference_geo=us,processing=batch,speed=fast"


@pytest.mark.parametrize("count", [-1, 1.5, True, "many", 10**30, float("nan"), [1], {}])
def test_invalid_count_raises_error_with_field_name(count):
    with pytest.raises(BadRecordError, match="cache_read_input_tokens"):
        parse_usage(MESSAGES_USAGE | {"cache_read_input_tokens": count})


@pytest.mark.parametrize("usage", ["lots", 5, [[MESSAGES_USAGE]]])
def test_usage_of_invalid_type_raises_error(usage):
    with pytest.raises(BadRecordError, match="usage"):
        parse_usage(usage)


USAGE_FIELD_NAMES = """input_tokens prompt_tokens inputTokens promptTokenCount total_input_tokens
    prompt_n output_tokens completion_tokens total_tokens cached_tokens cache_write_tokens
    audio_tokens cache_read_input_tokens cache_creation_input_tokens cache_creation
    ephemeral_1h_input_tokens ttl_12h_tokens cache_write_tokens_details prompt_tokens_details
    input_tokens_details input_token_details iterations cacheDetails cachedContentTokenCount cost
    service_tier"""
USAGE_KEYS = st.sampled_from(USAGE_FIELD_NAMES.split())
JSON_SCALARS = st.integers(0, 20) | st.none() | st.integers() | st.floats() | st.text(max_size=4)
JSON_VALUES = st.recursive(
    JSON_SCALARS,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(USAGE_KEYS, children),
    max_leaves=6,
)


@given(st.dictionaries(USAGE_KEYS, st.integers(0, 20) | JSON_VALUES, max_size=6), st.booleans())
def test_arbitrary_usage_gives_consistent_counts_or_error(usage, is_streamed):
    with suppress(BadRecordError):
        call = parse_usage([usage, usage] if is_streamed else usage)
        assert set(get_input_counts(call)) == {None} or min(get_input_counts(call)) >= 0
        long_ttl_write_tokens = (call.cache_write_1h_tokens or 0) + (
            call.cache_write_12h_tokens or 0
        )
        assert long_ttl_write_tokens <= (call.cache_write_tokens or 0)


@given(*[st.integers(0, 10**6)] * 4)
def test_inclusive_and_exclusive_formats_parse_to_same_call(
    uncached_tokens, read_tokens, write_tokens, output_tokens
):
    input_tokens = uncached_tokens + read_tokens + write_tokens
    details = {"cached_tokens": read_tokens, "cache_write_tokens": write_tokens}
    chat_usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    messages_usage = dict(
        zip(MESSAGES_USAGE, (uncached_tokens, read_tokens, write_tokens), strict=True),
        output_tokens=output_tokens,
    )
    assert parse_usage(chat_usage | {"prompt_tokens_details": details}) == parse_usage(
        messages_usage
    )
    assert get_input_counts(parse_usage(messages_usage)) == (
        uncached_tokens,
        read_tokens,
        write_tokens,
    )


def test_normalize_provider_resolves_aliases():
    provider_by_alias = {
        "Anthropic": "anthropic",
        "anthropic.messages": "anthropic",
        "aws.bedrock": "bedrock",
        "amazon-bedrock": "bedrock",
        "gcp.gen_ai": "gemini",
        "gcp.vertex_ai": "vertex",
        "google.vertex.chat": "vertex",
        "google.generative-ai": "gemini",
        "azure.ai.openai": "azure",
        "x_ai": "xai",
        "llama.cpp": "llamacpp",
        " My-Gateway ": "my-gateway",
        "": "unknown",
    }
    assert {name: normalize_provider(name) for name in provider_by_alias} == provider_by_alias


def test_get_provider_from_url_matches_only_provider_hosts():
    provider_by_url = {
        "https://api.openai.com/v1": "openai",
        "https://shop.openai.azure.com/openai/v1/": "azure",
        "bedrock-runtime.eu-west-1.amazonaws.com": "bedrock",
        "us-east5-aiplatform.googleapis.com:443": "vertex",
        "https://key@API.DeepSeek.com/anthropic": "deepseek",
        "https://api.x.ai": "xai",
        "https://notx.ai": None,
        "https://api.openai.com.example.org/api.openai.com": None,
        "http://[::1]:8080": None,
        "": None,
    }
    assert {url: get_provider_from_url(url) for url in provider_by_url} == provider_by_url
