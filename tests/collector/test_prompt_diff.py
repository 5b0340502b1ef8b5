"""The first difference between two requests, and the size of the resulting cache miss."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewatch.prompt_diff import RequestSnapshot, compute_prompt_diff, format_prompt_diff

SYSTEM_PROMPT = "rule" * 2000
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


def make_messages_request(system, *messages, **extra_fields):
    return {
        "model": "claude-sonnet-4-5",
        "system": [{"type": "text", "text": system, **BREAKPOINT}],
        "messages": [{"role": "user", "content": text} for text in messages],
    } | extra_fields


def make_responses_request(system, *messages):
    turns = [{"role": "user", "content": text} for text in messages]
    return {"model": "gpt-4.1", "instructions": system, "input": turns}


def diff_requests(a, b):
    return compute_prompt_diff(RequestSnapshot(a), RequestSnapshot(b))


def test_edit_invalidates_whole_breakpoint_block_but_only_suffix_of_automatic_cache():
    edited_prompt = SYSTEM_PROMPT[:6000] + "X" + SYSTEM_PROMPT[6001:]
    breakpoint_diff, automatic_diff = (
        diff_requests(
            make_request(SYSTEM_PROMPT, "a" * 2000), make_request(edited_prompt, "b" * 2000)
        )
        for make_request in (make_messages_request, make_responses_request)
    )
    assert (
        breakpoint_diff.prompt_part,
        breakpoint_diff.character_position,
        breakpoint_diff.shared_fraction,
    ) == (
        "system",
        6001,
        0.6,
    )
    assert (
        breakpoint_diff.readable_fraction,
        breakpoint_diff.lost_fraction,
        breakpoint_diff.lost_tokens,
    ) == (0, 0.8, 2000)
    assert (automatic_diff.readable_fraction, automatic_diff.lost_fraction) == (0.6, 0.2)


@pytest.mark.parametrize("make_request", [make_messages_request, make_responses_request])
@pytest.mark.parametrize("later_messages", [["first"], ["another question"], ["first", "and more"]])
def test_new_trailing_text_is_not_an_avoidable_miss(make_request, later_messages):
    assert (
        diff_requests(
            make_request(SYSTEM_PROMPT, "first"), make_request(SYSTEM_PROMPT, *later_messages)
        ).lost_fraction
        == 0
    )


def test_tools_are_compared_before_system_prompt():
    tools = [{"name": "search"}, {"name": "refund"}]
    diff = diff_requests(
        make_messages_request("old", "hi", tools=tools),
        make_messages_request("new", "hi", tools=tools[::-1]),
    )
    assert (diff.prompt_part, diff.location, diff.change) == ("tools", "tool refund", "order")


def test_changed_setting_invalidates_its_prompt_part():
    a = make_messages_request(SYSTEM_PROMPT, "q" * 2000, **BREAKPOINT)
    diff = diff_requests(a, a | {"tool_choice": {"type": "any"}})
    assert diff.changed_settings == {"tool_choice": ("null", '{"type":"any"}')}
    assert (diff.prompt_part, diff.readable_fraction, diff.lost_fraction) == (None, 0.8, 0.2)


@given(st.lists(st.text(), min_size=1, max_size=4), st.lists(st.text(), min_size=1, max_size=4))
def test_fractions_are_bounded_and_output_has_no_control_characters(a, b):
    for make_request in (make_messages_request, make_responses_request):
        diff = diff_requests(make_request(*a), make_request(*b))
        assert 0 <= diff.readable_fraction <= diff.shared_fraction <= 1
        assert diff.readable_fraction + diff.lost_fraction <= 1 + 1e-9
        assert all(line.isprintable() for line in format_prompt_diff(diff))


def test_breakpoint_only_on_changed_message_misses_preceding_blocks():
    a, b = (
        make_messages_request(SYSTEM_PROMPT, letter * 2000, **BREAKPOINT)
        | {"system": SYSTEM_PROMPT}
        for letter in "ab"
    )
    diff = diff_requests(a, b)
    assert (diff.readable_fraction, diff.lost_fraction) == (0, 0.8)
    assert "no cache breakpoint before message 1" in format_prompt_diff(diff)[-1]
