"""The simulated provider follows the published cache rules."""

import pytest

from cachewatch.call import MINUTE_US, SECOND_US
from cachewatch_app.demo.simulated_provider import SimulatedProvider

CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
SYSTEM_TEXT = "rule" * 2000


def make_claude_request(
    question="ask?", system=SYSTEM_TEXT, cache_breakpoint=CACHE_BREAKPOINT, **settings
):
    return {
        "model": "claude-sonnet-4-5",
        "system": [{"type": "text", "text": system, **cache_breakpoint}],
        "messages": [{"role": "user", "content": question}],
    } | settings


def make_chat_request(question="ask?", system=SYSTEM_TEXT, **settings):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"model": "gpt-4.1", "messages": messages} | settings


def simulate_usages(requests, gap_us=SECOND_US, **options):
    provider = SimulatedProvider(**options)
    return [
        provider.simulate_usage(request, index * gap_us) for index, request in enumerate(requests)
    ]


def simulate_cache_reads(*requests, gap_us=SECOND_US):
    return [usage["cache_read_input_tokens"] for usage in simulate_usages(requests, gap_us)]


def test_prefix_with_breakpoint_is_written_once_then_read():
    first, second = simulate_usages([make_claude_request("one?"), make_claude_request("two?")])
    assert (first["input_tokens"], first["cache_creation_input_tokens"]) == (1, 2000)
    assert (second["cache_read_input_tokens"], second["cache_creation_input_tokens"]) == (2000, 0)


@pytest.mark.parametrize(
    "request_body",
    [
        make_claude_request(cache_breakpoint={}),
        make_claude_request(system="rule" * 1023),
        make_claude_request(model="claude-haiku-4-5"),
    ],
)
def test_short_prefix_or_prefix_without_breakpoint_is_not_cached(request_body):
    for usage in simulate_usages([request_body] * 2):
        assert usage["cache_creation_input_tokens"] == usage["cache_read_input_tokens"] == 0


def test_cache_read_renews_ttl_and_unused_entry_expires():
    one_hour_request = make_claude_request(
        cache_breakpoint={"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    )
    assert simulate_cache_reads(*[make_claude_request()] * 3, gap_us=5 * MINUTE_US) == [
        0,
        2000,
        2000,
    ]
    assert simulate_cache_reads(*[make_claude_request()] * 2, gap_us=6 * MINUTE_US) == [0, 0]
    assert simulate_cache_reads(one_hour_request, one_hour_request, gap_us=59 * MINUTE_US) == [
        0,
        2000,
    ]
    assert (
        simulate_usages([one_hour_request])[0]["cache_creation"]["ephemeral_1h_input_tokens"]
        == 2000
    )


def test_cache_write_is_readable_only_after_first_token():
    assert simulate_cache_reads(*[make_claude_request()] * 4, gap_us=200_000) == [0, 0, 0, 2000]


@pytest.mark.parametrize(("added_block_count", "expected_read_tokens"), [(19, 2001), (20, 0)])
def test_breakpoint_looks_back_20_positions(added_block_count, expected_read_tokens):
    def make_request_with_blocks(block_count):
        return make_claude_request(
            [{"type": "text", "text": "ask?"}] * block_count,
            cache_breakpoint={},
            **CACHE_BREAKPOINT,
        )

    assert simulate_cache_reads(
        make_request_with_blocks(1), make_request_with_blocks(1 + added_block_count)
    ) == [0, expected_read_tokens]


def test_tool_choice_invalidates_messages_but_not_system():
    forced_tool_request = make_claude_request(tool_choice={"type": "any"}, **CACHE_BREAKPOINT)
    assert simulate_cache_reads(
        make_claude_request(**CACHE_BREAKPOINT),
        make_claude_request(**CACHE_BREAKPOINT),
        forced_tool_request,
    ) == [0, 2001, 2000]


def test_older_gpt_models_cache_automatically_in_128_token_steps():
    edited_text = SYSTEM_TEXT[:6000] + "!" + SYSTEM_TEXT[6000:]
    requests = [
        make_chat_request("one?"),
        make_chat_request("two?"),
        make_chat_request(system=edited_text),
        make_chat_request(system="!" + SYSTEM_TEXT),
    ]
    cache_read_counts = [
        usage["prompt_tokens_details"]["cached_tokens"] for usage in simulate_usages(requests)
    ]
    assert cache_read_counts == [0, 1920, 1408, 0]


def test_newer_gpt_models_read_only_at_breakpoints():
    def make_gpt_request(question, **cache_breakpoint):
        system = {
            "role": "system",
            "content": [{"type": "input_text", "text": SYSTEM_TEXT, **cache_breakpoint}],
        }
        return {"model": "gpt-5.6", "input": [system, {"role": "user", "content": question}]}

    cache_breakpoint = {"prompt_cache_breakpoint": {"mode": "explicit"}}
    implicit_details = simulate_usages([make_gpt_request("one?"), make_gpt_request("two?")])[1][
        "input_tokens_details"
    ]
    explicit_details = simulate_usages(
        [make_gpt_request("one?", **cache_breakpoint), make_gpt_request("two?", **cache_breakpoint)]
    )[1]["input_tokens_details"]
    assert (implicit_details["cached_tokens"], implicit_details["cache_write_tokens"]) == (0, 2001)
    assert (explicit_details["cached_tokens"], explicit_details["cache_write_tokens"]) == (2000, 1)


def test_miss_rate_sets_fraction_of_random_misses():
    usages = simulate_usages([make_claude_request()] * 500, miss_rate=0.2)
    assert 70 < sum(not usage["cache_read_input_tokens"] for usage in usages) < 130
