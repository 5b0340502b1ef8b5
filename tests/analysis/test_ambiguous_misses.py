"""Misses that match several causes, or whose token counts match the text only approximately."""

import random

import pytest

from tests.analysis.test_misses import (
    CACHE_BREAKPOINT,
    SYSTEM_PROMPT,
    count_avoidable_misses,
    find_avoidable_misses,
    make_question_request,
    make_usage_call,
)
from tests.support.miss_simulation.generator import generate_text

OPENAI_FIELDS = {"provider": "openai", "model": "gpt-4.1"}
TOOLS = [{"name": name, "description": name * 200} for name in "abc"]


def make_chat_request(messages, system=SYSTEM_PROMPT):
    return {"messages": [{"role": "system", "content": system}, *messages]}


def make_history(turn_count, edit_text=lambda message_index, text: text, seed=""):
    texts = [
        generate_text(1200, random.Random(f"{seed}{message_index}"))
        for message_index in range(2 * turn_count + 1)
    ]
    return [
        {
            "role": ("user", "assistant")[message_index % 2],
            "content": edit_text(message_index, text),
        }
        for message_index, text in enumerate(texts)
    ]


@pytest.mark.parametrize(
    ("interval_s", "cause"), [(7200, "expired"), (0.05, "concurrent"), (20, "breakpoint_misplaced")]
)
def test_timing_causes_take_precedence_over_implicit_breakpoint(
    analysis_context, interval_s, cause
):
    fields = {"provider": "openai", "model": "gpt-5.6"}
    calls = [
        make_usage_call(
            index * interval_s, 0, 2300, 0, make_chat_request(make_history(0, seed=index)), **fields
        )
        for index in range(6)
    ]
    assert count_avoidable_misses(analysis_context, calls) == [(cause, 5)]


@pytest.mark.parametrize(
    ("other_variant", "cause"),
    [({"tools": TOOLS[::-1]}, "prefix_changed"), ({"speed": "fast"}, "settings_changed")],
)
@pytest.mark.parametrize("is_each_variant_read", [False, True])
def test_alternating_variants_are_downstream_only_after_both_were_read(
    analysis_context, other_variant, cause, is_each_variant_read
):
    calls = []
    for index in range(12):
        read_tokens = 2000 * (is_each_variant_read and index in (2, 3))
        request = (
            make_question_request(index) | {"tools": TOOLS} | (other_variant if index % 2 else {})
        )
        calls.append(make_usage_call(index * 9, read_tokens, 2000 - read_tokens, request=request))
    assert count_avoidable_misses(analysis_context, calls)[0] == (
        ("downstream", 8) if is_each_variant_read else (cause, 11)
    )


@pytest.mark.parametrize("has_breakpoint", [True, False])
def test_trailing_timestamp_misses_whole_block_without_cache_read(analysis_context, has_breakpoint):
    texts = [f"{SYSTEM_PROMPT} It is 12:{index:02}." for index in range(6)]
    calls = [
        make_usage_call(index * 9, 0, 2048, request=make_question_request(index, text))
        if has_breakpoint
        else make_usage_call(
            index * 9, uncached_tokens=2100, request=make_chat_request([], text), **OPENAI_FIELDS
        )
        for index, text in enumerate(texts)
    ]
    (finding,) = find_avoidable_misses(analysis_context, calls)
    assert (finding.cause, finding.change) == ("prefix_changed", "timestamp")
    assert finding.missed_tokens == pytest.approx(5 * 2048, rel=0.01)


def test_three_nonces_in_three_calls_are_prefix_changed(analysis_context):
    calls = [
        make_usage_call(
            index, 0, 2000, request=make_question_request(index, f"{'xyz'[index]}q {SYSTEM_PROMPT}")
        )
        for index in range(3)
    ]
    assert count_avoidable_misses(analysis_context, calls) == [("prefix_changed", 2)]


def test_previously_read_prefix_is_not_reported_as_never_cached(analysis_context):
    read_counts = [0, 2048, 0, 0, 0, 0]
    calls = [
        make_usage_call(
            index * 9, read_tokens, 0, 2100 - read_tokens, make_chat_request([]), **OPENAI_FIELDS
        )
        for index, read_tokens in enumerate(read_counts)
    ]
    (finding,) = find_avoidable_misses(analysis_context, calls)
    assert (finding.cause, finding.is_never_cached) == ("downstream", False)


@pytest.mark.parametrize(
    ("is_split", "expected_text"), [(True, "a later part of"), (False, "Split")]
)
def test_fix_for_document_in_question_depends_on_block_structure(
    analysis_context, is_split, expected_text
):
    def make_request(index):
        texts = [SYSTEM_PROMPT, f"Question {'abcd'[index]}?"]
        parts = [
            {"type": "text", "text": text} for text in (texts if is_split else [" ".join(texts)])
        ]
        return {"messages": [{"role": "user", "content": parts}], **CACHE_BREAKPOINT}

    (finding,) = find_avoidable_misses(
        analysis_context,
        [make_usage_call(index * 9, 0, 2000, 0, make_request(index)) for index in range(4)],
    )
    assert finding.cause == "breakpoint_misplaced" and expected_text in finding.fix


def test_truncated_message_is_detected_after_token_dense_static_prefix(analysis_context):
    def make_request(index):
        messages = make_history(
            index,
            lambda message_index, text: "[cut]" if message_index == 1 and index == 2 else text,
        )
        return make_question_request(0) | {"messages": messages, **CACHE_BREAKPOINT}

    counts = [(0, 10_300), (10_300, 600), (10_300, 900)]
    calls = [
        make_usage_call(index * 9, *token_counts, 0, make_request(index))
        for index, token_counts in enumerate(counts)
    ]
    (finding,) = find_avoidable_misses(analysis_context, calls)
    assert finding.cause == "history_rewritten"
    assert finding.missed_tokens == pytest.approx(300, rel=0.1)


def test_context_removed_from_previous_question_is_history_rewritten(analysis_context):
    def make_turn(index):
        messages = make_history(
            index,
            lambda message_index, text: (
                f"{SYSTEM_PROMPT[:800]} {text}" if message_index == 2 * index else text
            ),
        )
        read_tokens = 0 if index == 0 else 2000 + 600 * (index - 1)
        uncached_tokens = 2500 + 600 * index - read_tokens
        return make_usage_call(
            index * 9,
            read_tokens,
            0,
            uncached_tokens,
            make_chat_request(messages),
            conversation="c",
            **OPENAI_FIELDS,
        )

    assert count_avoidable_misses(analysis_context, map(make_turn, range(5))) == [
        ("history_rewritten", 4)
    ]


def test_interleaved_conversations_with_changing_timestamps_are_history_rewritten(analysis_context):
    def make_turn(index):
        turn_count = index // 2 + 1
        messages = make_history(
            turn_count, lambda message_index, text: f"({index + 1} min ago) {text}", seed=index % 2
        )
        read_tokens = 2000 * (index > 0)
        request = make_question_request(0) | {"messages": messages, **CACHE_BREAKPOINT}
        return make_usage_call(
            index * 60, read_tokens, 2300 + 600 * turn_count - read_tokens, 0, request
        )

    (finding,) = find_avoidable_misses(analysis_context, map(make_turn, range(8)))
    assert (finding.cause, finding.change, finding.call_count) == (
        "history_rewritten",
        "timestamp",
        6,
    )
    assert finding.missed_tokens == pytest.approx(2 * (900 + 1500 + 2100), rel=0.05)


def test_never_cached_usage_without_prompt_hash_is_unknown_with_no_missed_tokens(analysis_context):
    calls = [make_usage_call(index * 10, uncached_tokens=9000 + index) for index in range(18)]
    assert count_avoidable_misses(analysis_context, calls[:10]) == []
    (finding,) = find_avoidable_misses(analysis_context, calls[10:])
    assert (finding.cause, finding.call_count, finding.missed_tokens) == ("unknown", 8, 0)
    assert "The extra cost is unknown" in finding.description


def test_first_cache_write_of_new_version_is_not_avoidable(analysis_context):
    cache_write_flags = [index in (0, 4) for index in range(8)]
    calls = [
        make_usage_call(
            index * 9, 2000 * (not is_cache_write), 2000 * is_cache_write, version=f"v{index // 4}"
        )
        for index, is_cache_write in enumerate(cache_write_flags)
    ]
    assert count_avoidable_misses(analysis_context, calls) == []


@pytest.mark.parametrize("read_tokens", [0, 2000])
def test_repeated_history_write_without_fingerprint_is_unknown(analysis_context, read_tokens):
    counts = [(0, 2500), (2500, 500), (3000, 500), *[(read_tokens, 3500 - read_tokens)] * 5]
    fields = {"prompt_hash": "h", "conversation": "c"}
    calls = [
        make_usage_call(index * 9, *token_counts, **fields)
        for index, token_counts in enumerate(counts)
    ]
    assert count_avoidable_misses(analysis_context, calls) == [("unknown", 5)]


def test_history_written_every_turn_and_never_read_is_unknown(analysis_context):
    calls = [
        make_usage_call(index * 9, 2000, 500 * (index + 1), conversation="c") for index in range(6)
    ]
    assert count_avoidable_misses(analysis_context, calls) == [("unknown", 4)]
