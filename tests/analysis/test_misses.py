import random
from contextlib import closing

import pytest
from msgspec.structs import replace

from cachewatch.cache_rules import CacheRules, RuleOverride
from cachewatch.call import DAY_US, HOUR_US, SECOND_US
from cachewatch.fingerprint import KeyedHasher, UnobservedParts, fill_fingerprint
from cachewatch.usage import fill_usage
from cachewatch_analysis import misses
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import classifier_state, materialization, miss_classifier
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_app.demo.simulated_provider import SimulatedProvider
from cachewatch_ingest.store import CallStore
from tests.support.calls import NOON_US, make_call
from tests.support.miss_simulation.accuracy import find_misclassifications
from tests.support.miss_simulation.cases import LABELLED_CASES
from tests.support.miss_simulation.generator import generate_case_calls, generate_text

CASE_BY_NAME = {case.name: case for case in LABELLED_CASES}
SYSTEM_PROMPT = generate_text(8000, random.Random(0))
CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


def find_avoidable_misses(analysis_context, calls=(), **filter_fields):
    """Store `calls`, and return the avoidable findings of all stored calls."""
    assert not analysis_context.store.add_calls(list(calls)).rejections
    return [
        finding
        for finding in misses.query_miss_findings(analysis_context, CallFilter(**filter_fields))
        if finding.is_avoidable
    ]


def count_avoidable_misses(analysis_context, calls=(), **filter_fields):
    """Store `calls`, and return the cause and the call count of each avoidable finding."""
    return [
        (finding.cause, finding.call_count)
        for finding in find_avoidable_misses(analysis_context, calls, **filter_fields)
    ]


def make_usage_call(
    offset_s,
    read_tokens=0,
    write_tokens=0,
    uncached_tokens=200,
    request=None,
    unobserved_parts=UnobservedParts.NONE,
    **fields,
):
    call = make_call(
        start_us=NOON_US + round(offset_s * SECOND_US),
        uncached_tokens=uncached_tokens,
        cache_read_tokens=read_tokens,
        cache_write_tokens=write_tokens,
        **fields,
    )
    if request:
        fill_fingerprint(call, request, unobserved_parts)
    return call


def make_question_request(index, system=SYSTEM_PROMPT, cache_breakpoint=CACHE_BREAKPOINT):
    return {
        "system": [{"type": "text", "text": system, **cache_breakpoint}],
        "messages": [{"role": "user", "content": generate_text(800, random.Random(index + 1))}],
    }


def simulate_calls(bodies, interval_s=20):
    """Return one call per request body, with the usage that `SimulatedProvider` reports."""
    provider, calls = SimulatedProvider(), []
    for index, body in enumerate(bodies):
        name = "anthropic" if "claude" in body["model"] else "openai"
        call = make_usage_call(
            index * interval_s, request=body, model=body["model"], provider=name, ttft_ms=500
        )
        fill_usage(call, provider.simulate_usage(body, call.start_us))
        calls.append(call)
    return calls


@pytest.mark.duckdb_only
def test_top_finding_matches_label_of_simulated_traffic(analysis_context):
    run_count, misclassifications = find_misclassifications(analysis_context, [7])
    assert len(misclassifications) <= 0.02 * run_count, misclassifications


def test_leading_timestamp_misses_whole_static_prefix_at_cache_write_price(analysis_context):
    requests = [
        make_question_request(index, f"It is 12:{index:02}:00. {SYSTEM_PROMPT}")
        for index in range(21)
    ]
    (finding,) = find_avoidable_misses(
        analysis_context,
        [
            make_usage_call(index * 60, 0, 1800, request=request)
            for index, request in enumerate(requests)
        ],
    )
    assert (finding.cause, finding.part, finding.change) == (
        "prefix_changed",
        "system",
        "timestamp",
    )
    assert (finding.call_count, finding.missed_tokens) == (20, 36_000)
    assert finding.lost_usd == pytest.approx(36_000 * 3.45e-6)
    assert finding.lost_usd_per_day == pytest.approx(1440 * 1800 * 3.45e-6)
    assert finding.description.startswith(
        "System block 1 differs from call to call. The first difference is in the first 64 "
        "characters and looks like a timestamp. 20 calls missed about 1,800 tokens each."
    )
    assert "after the last cache breakpoint" in finding.fix
    breakdown = misses.query_prompt_breakdown(analysis_context, finding)
    assert [(block.input_tokens, block.is_breakpoint) for block in breakdown.blocks] == [
        (1800, True),
        (200, False),
    ]
    assert (breakdown.divergence_block_index, breakdown.divergence_token_index) == (0, 0)


@pytest.mark.parametrize("has_request", [True, False])
def test_never_cached_prefix_has_extra_cost(analysis_context, has_request):
    request = {"system": SYSTEM_PROMPT * 5, "messages": [{"role": "user", "content": "?"}]}
    fields = {"request": request} if has_request else {"prompt_hash": "h"}
    (finding,) = find_avoidable_misses(
        analysis_context,
        [make_usage_call(index * 10, uncached_tokens=9000, **fields) for index in range(500)],
    )
    assert (
        finding.cause == ("no_breakpoint" if has_request else "unknown") and finding.is_never_cached
    )
    assert finding.lost_usd == pytest.approx(499 * 9000 * 2.7e-6)
    if has_request:
        assert finding.gain_usd == pytest.approx(finding.lost_usd - 9000 * 0.75e-6, abs=1e-4)


def test_removed_breakpoints_take_precedence_over_model_change_to_profile_arn(analysis_context):
    arn = "arn:aws:bedrock:us-east-1:1:application-inference-profile/x"
    earlier_calls = [
        make_usage_call(
            index * 9, 2000 * (index > 0), 2000 * (index == 0), request=make_question_request(index)
        )
        for index in range(5)
    ]
    later_calls = [
        make_usage_call(
            index * 9,
            uncached_tokens=2200,
            request=make_question_request(index, cache_breakpoint={}),
            provider="bedrock",
            model=arn,
        )
        for index in range(5, 10)
    ]
    (finding,) = find_avoidable_misses(analysis_context, earlier_calls + later_calls)
    assert (finding.cause, finding.call_count, finding.lost_usd) == ("no_breakpoint", 5, None)
    assert "cachePoint" in finding.fix


@pytest.mark.parametrize(
    "fields", [{"request": make_question_request(0)}, {"prompt_hash": "h"}], ids=["body", "hash"]
)
def test_call_timing_distinguishes_concurrent_downstream_and_expired(analysis_context, fields):
    calls = [
        make_usage_call(0, 0, 2000, **fields),
        make_usage_call(0.2, 0, 2000, **fields),
        make_usage_call(30, 2000, **fields),
        make_usage_call(60, 0, 2000, **fields),
        make_usage_call(780, 0, 2000, cache_write_1h_tokens=2000, **fields),
        make_usage_call(1500, 2000, **fields),
    ]
    assert sorted(count_avoidable_misses(analysis_context, calls)) == [
        ("concurrent", 1),
        ("downstream", 1),
        ("expired", 1),
    ]


def test_changing_prompt_hash_is_prefix_changed_without_location(analysis_context):
    healthy_calls = [
        make_usage_call(index * 9, 2000 * (index > 0), 2000 * (index == 0), prompt_hash="h")
        for index in range(9)
    ]
    changing_calls = [
        make_usage_call(index * 9, 0, 2010, prompt_hash=f"h{index}") for index in range(9, 29)
    ]
    (finding,) = find_avoidable_misses(analysis_context, healthy_calls + changing_calls)
    assert (finding.cause, finding.part, finding.change) == ("prefix_changed", None, None)
    assert finding.missed_tokens == 20 * 2000


@pytest.mark.parametrize("name", [case.name for case in LABELLED_CASES if not case.label])
@pytest.mark.duckdb_only
def test_usage_classifier_reports_no_false_positive_on_healthy_traffic(analysis_context, name):
    calls = [
        call
        for request_format in CASE_BY_NAME[name].request_formats[:2]
        for call in generate_case_calls(CASE_BY_NAME[name], request_format, 7, request_format)
    ]
    cause_counts = count_avoidable_misses(
        analysis_context, [replace(call, fingerprint=None) for call in calls]
    )
    # Usage alone cannot distinguish a new document from an evicted one.
    allowed_causes = {"concurrent", "unknown"} if "document" in name else {"concurrent"}
    assert {cause for cause, _ in cause_counts} <= allowed_causes


def test_provider_miss_reason_replaces_unknown_cause(analysis_context):
    turns = [make_usage_call(index * 9, 2000 * index, 2000, conversation="c") for index in range(3)]
    missed_call = make_usage_call(40, 2000, 6000, conversation="c")
    assert count_avoidable_misses(analysis_context, [*turns, missed_call]) == [("unknown", 1)]
    (finding,) = find_avoidable_misses(
        analysis_context, [replace(missed_call, provider_miss_reason="messages_changed")]
    )
    assert (finding.cause, finding.missed_tokens) == ("history_rewritten", 4000)
    assert finding.provider_reason == "messages_changed"


def test_incomparable_calls_get_no_specific_cause(analysis_context):
    first = make_usage_call(0, 0, 2000, request=make_question_request(0))
    unreported_call = make_usage_call(
        9, None, None, None, make_question_request(1), unreported_input_tokens=2200
    )
    other_key_call = make_usage_call(18, 0, 2000, request=make_question_request(2))
    KeyedHasher(b"another store").apply_key(other_key_call)
    assert count_avoidable_misses(analysis_context, [first, unreported_call, other_key_call]) == []
    unobserved_tools_call = make_usage_call(
        27, 0, 2000, request=make_question_request(3), unobserved_parts=UnobservedParts.TOOLS
    )
    assert count_avoidable_misses(analysis_context, [unobserved_tools_call]) == [("unknown", 1)]


def test_provider_side_history_is_not_history_rewritten(analysis_context):
    calls = [
        make_usage_call(
            index * 9,
            2048 * index,
            uncached_tokens=2100,
            request={
                "instructions": SYSTEM_PROMPT,
                "input": f"q{index}",
                "previous_response_id": f"r{index}",
            },
            provider="openai",
            model="gpt-4.1",
        )
        for index in range(9)
    ]
    assert count_avoidable_misses(analysis_context, calls) == []


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "gpt-4.1"])
@pytest.mark.parametrize("kind", ["dense questions", "images", "few-shot", "canned replies"])
@pytest.mark.duckdb_only
def test_inexact_token_estimates_and_similar_prompts_cause_no_false_positive(
    analysis_context, model, kind
):
    def make_messages(index):
        rng = random.Random(index)
        texts = {
            "dense questions": ["".join(chr(rng.randrange(0x4E00, 0x9000)) for _ in range(3000))],
            "images": [[{"type": "image", "source": {"data": generate_text(90_000, rng)}}]],
            "few-shot": [SYSTEM_PROMPT[:900], SYSTEM_PROMPT[900:1800], generate_text(900, rng)],
            "canned replies": [
                SYSTEM_PROMPT[:900]
                if turn % 2
                else generate_text(500, random.Random(f"{index % 4}/{turn}"))
                for turn in range(index // 4 * 2 + 1)
            ],
        }[kind]
        return [
            {"role": ("user", "assistant")[turn % 2], "content": content}
            for turn, content in enumerate(texts)
        ]

    def make_request(index):
        if "claude" in model:
            return make_question_request(index) | {"model": model, "messages": make_messages(index)}
        return {
            "model": model,
            "messages": [{"role": "system", "content": SYSTEM_PROMPT}, *make_messages(index)],
        }

    assert (
        count_avoidable_misses(analysis_context, simulate_calls(map(make_request, range(24)))) == []
    )


def test_reordered_parallel_tool_results_have_location(analysis_context):
    def make_request(turn_count):
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": "go"}]
        for turn in range(turn_count):
            ids = [f"call_{turn}{letter}" for letter in "ab"]
            calls = [
                {"id": call_id, "type": "function", "function": {"name": "f"}} for call_id in ids
            ]
            messages.append({"role": "assistant", "content": None, "tool_calls": calls})
            for name in ids[:: -1 if turn == 1 and turn_count > 3 else 1]:
                text = generate_text(2000, random.Random(name))
                messages.append({"role": "tool", "tool_call_id": name, "content": text})
        return {"model": "gpt-4.1", "messages": messages}

    (finding,) = find_avoidable_misses(
        analysis_context, simulate_calls(map(make_request, range(7)))
    )
    assert (finding.cause, finding.change, finding.call_count) == ("history_rewritten", "order", 1)
    assert finding.location == "message 6 (tool)"
    assert finding.missed_tokens == pytest.approx(2000, rel=0.15)


def test_messages_reordered_by_gateway_are_downstream(analysis_context):
    provider, calls = SimulatedProvider(), []
    turns = [
        {"role": "user", "content": generate_text(2000, random.Random(index))}
        for index in range(12)
    ]
    for index in range(1, 12):
        request = make_question_request(0) | {
            "model": "claude-sonnet-4-5",
            "messages": turns[:index],
            **CACHE_BREAKPOINT,
        }
        forwarded_request = request | {"messages": turns[:index][:: -1 if index > 6 else 1]}
        calls.append(make_usage_call(index * 9, request=request))
        fill_usage(calls[-1], provider.simulate_usage(forwarded_request, calls[-1].start_us))
    assert count_avoidable_misses(analysis_context, calls) == [("downstream", 5)]


def test_date_rollover_is_first_use_with_extra_cost(analysis_context):
    calls = generate_case_calls(CASE_BY_NAME["date rolls over"], "anthropic", 1)
    assert count_avoidable_misses(analysis_context, calls) == []
    rollover_findings = [
        finding
        for finding in misses.query_miss_findings(analysis_context, CallFilter())
        if finding.change == "timestamp"
    ]
    assert [(finding.cause, finding.lost_usd > 0) for finding in rollover_findings] == [
        ("first_use", True)
    ]


def test_filters_select_misses_without_changing_classifications(analysis_context):
    calls = [
        make_usage_call(
            index * 900, 0, 2000, request=make_question_request(index), feature=f"f{index % 2}"
        )
        for index in range(12)
    ]
    assert count_avoidable_misses(analysis_context, calls) == [("expired", 6), ("expired", 5)]
    assert count_avoidable_misses(analysis_context, labels=frozendict(feature=("f1",))) == [
        ("expired", 6)
    ]
    since_us, until_us = calls[3].start_us, calls[9].start_us + 1
    assert count_avoidable_misses(analysis_context, since_us=since_us, until_us=until_us) == [
        ("expired", 4),
        ("expired", 3),
    ]
    for step_us in (HOUR_US // 2, HOUR_US, DAY_US):
        buckets = misses.query_cause_buckets(analysis_context, CallFilter(), step_us)
        assert sum(bucket.missed_tokens for bucket in buckets) == 11 * 2000
    assert [
        cost.missed_tokens
        for cost in misses.query_recoverable_costs(analysis_context, CallFilter())
    ] == [12_000, 10_000]
    intervals = misses.query_reuse_intervals(
        analysis_context, CallFilter().with_labels(feature=("f1",))
    )
    assert (intervals.miss_intervals_s, intervals.ttl_s, intervals.fraction_within_ttl) == (
        [1800] * 5,
        300,
        0,
    )


def test_classifications_update_after_late_call_rule_change_and_retention(analysis_context):
    first, late, last = (
        make_usage_call(offset_s, 0, 2000, request=make_question_request(offset_s))
        for offset_s in (0, 7000, 7200)
    )
    assert count_avoidable_misses(analysis_context, [first, last]) == [("expired", 1)]
    assert sorted(count_avoidable_misses(analysis_context, [late])) == [
        ("downstream", 1),
        ("expired", 1),
    ]
    long_ttl_context = AnalysisContext(
        analysis_context.store, rules=CacheRules([RuleOverride(lifetimes_s=(9000,))])
    )
    assert count_avoidable_misses(long_ttl_context) == [("downstream", 2)]
    analysis_context.store.delete_expired_calls(last.start_us)
    assert count_avoidable_misses(long_ttl_context) == [("downstream", 1)]
    analysis_context.store.delete_expired_calls(last.start_us + 1)
    assert misses.query_miss_findings(long_ttl_context, CallFilter()) == []


def test_findings_are_independent_of_arrival_order_and_restarts(
    analysis_context, tmp_path, monkeypatch
):
    monkeypatch.setattr(materialization, "_MIN_CALLS_PER_CHECKPOINT", 20)
    monkeypatch.setattr(miss_classifier, "_SWEEP_EVERY_CALLS", 50)
    monkeypatch.setattr(classifier_state, "_MAX_PROMPTS", 60)
    names = ("short nonce", "a prompt for each tenant", "sliding window", "slow replies", "fan-out")
    calls = [
        call
        for name in names
        for call in generate_case_calls(CASE_BY_NAME[name], "anthropic", 3, name)
    ]
    calls += [
        replace(call, service=f"usage-only {call.service}", fingerprint=None) for call in calls
    ]
    analysis_context.store.add_calls(calls)
    expected = misses.query_miss_findings(analysis_context, CallFilter())
    rng = random.Random(0)
    calls.sort(key=lambda call: call.start_us + rng.expovariate(1 / 60) * SECOND_US)
    for start in range(0, len(calls), 100):
        with closing(CallStore.open(tmp_path / "other")) as store:
            store.add_calls(calls[start : start + 100])
            misses.refresh_classifications(AnalysisContext(store), rng.choice([30, 1000]))
    with closing(CallStore.open(tmp_path / "other")) as store:
        assert misses.query_miss_findings(AnalysisContext(store), CallFilter()) == expected
    assert len(expected) > 10


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.duckdb_only
def test_random_calls_get_at_most_one_miss_within_unread_tokens(analysis_context, seed):
    rng = random.Random(seed)
    texts = [
        "",
        "ok",
        SYSTEM_PROMPT[:300],
        SYSTEM_PROMPT[:5000],
        f"At 12:00. {SYSTEM_PROMPT[:5000]}",
        SYSTEM_PROMPT[4000:],
    ]

    def make_random_list(make_item, max_length):
        return [
            make_item() | rng.choice([{}, {}, CACHE_BREAKPOINT])
            for _ in range(rng.randint(0, max_length))
        ]

    def make_block():
        image = {"type": "image", "source": {"data": "x"}}
        return image if rng.random() < 0.05 else {"type": "text", "text": rng.choice(texts)}

    rule_overrides = [RuleOverride(model="mine", order=("system", "tools", "messages"))]
    classifier = miss_classifier.MissClassifier(
        AnalysisContext(analysis_context.store, rules=CacheRules(rule_overrides)),
        classifier_state.PromptIndex(),
    )
    offset_s, unread_tokens_by_start_us = 0, {}
    for _ in range(1500):
        offset_s += rng.choice([0.1, 5, 400])
        request = {
            "tools": make_random_list(lambda: {"name": rng.choice("ab")}, 2),
            "system": make_random_list(make_block, 2),
            "messages": make_random_list(
                lambda: {"role": rng.choice(["user", "assistant"]), "content": [make_block()]}, 4
            ),
            "tool_choice": rng.choice([None, None, "any"]),
        }
        counts = [rng.choice([0, 0, 1100, rng.randrange(1100, 9000)]) for _ in range(3)]
        call = make_usage_call(
            offset_s,
            *counts,
            request=rng.choice([request, request, None]),
            model=rng.choice(["claude-sonnet-4-5", "gpt-5.6", "mine"]),
            conversation=rng.choice([None, "a", "b"]),
            prompt_hash=rng.choice([None, "a", "b"]),
        )
        unread_tokens_by_start_us[call.start_us] = sum(counts[1:])
        classifier.classify_call(call)
    missed_calls = classifier.final_misses + classifier.get_provisional_misses()
    assert len({miss.cause for miss in missed_calls}) >= 7
    assert len({miss.time_us for miss in missed_calls}) == len(missed_calls)
    assert [
        miss
        for miss in missed_calls
        if not 0 <= miss.missed_tokens <= unread_tokens_by_start_us[miss.time_us]
    ] == []


def test_cache_read_below_minimum_length_does_not_disable_ttl(analysis_context):
    fields = {"request": make_question_request(0), "model": "claude-opus-4-5"}
    calls = [
        make_usage_call(0, 0, 1800, **fields),
        make_usage_call(9, 1800, **fields),
        make_usage_call(900, 0, 1800, **fields),
    ]
    assert count_avoidable_misses(analysis_context, calls) == [("expired", 1)]


@pytest.mark.parametrize("moved_index", [5, 55])
def test_classifications_update_after_merge_changes_start_time(
    analysis_context, monkeypatch, moved_index
):
    monkeypatch.setattr(materialization, "_MIN_CALLS_PER_CHECKPOINT", 10)
    calls = [
        make_usage_call(index * 9, 2000, request=make_question_request(index))
        for index in range(60)
    ]
    calls[moved_index] = make_usage_call(
        moved_index * 9, 0, 2000, request=make_question_request(moved_index)
    )
    assert count_avoidable_misses(analysis_context, calls) == [("downstream", 1)]
    preferred_duplicate = make_usage_call(
        560,
        2000,
        0,
        request=make_question_request(moved_index),
        id=calls[moved_index].id,
        distance=0,
    )
    analysis_context.store.add_calls([preferred_duplicate], is_backfill=True)
    assert count_avoidable_misses(analysis_context) == []


def test_busy_feature_does_not_evict_prompts_of_low_traffic_feature(analysis_context, monkeypatch):
    monkeypatch.setattr(miss_classifier, "_SWEEP_EVERY_CALLS", 50)
    monkeypatch.setattr(classifier_state, "_MAX_PROMPTS", 20)
    low_traffic_calls = [
        make_usage_call(offset_s, 0, 2000, request=make_question_request(offset_s), feature="quiet")
        for offset_s in (0, 900)
    ]
    busy_calls = [
        make_usage_call(index, 0, 2000, request=make_question_request(index, f"{index}"))
        for index in range(1, 299)
    ]
    classifier = miss_classifier.MissClassifier(analysis_context, classifier_state.PromptIndex())
    for call in (low_traffic_calls[0], *busy_calls, low_traffic_calls[1]):
        classifier.classify_call(call)
    assert classifier.final_misses[-1].cause == "expired"
    assert (
        len({*prompts for prompts in classifier.prompt_index.prompts_by_static_key.values()}) <= 21
    )


def test_prompt_changes_list_moved_added_changed_and_removed_blocks(analysis_context):
    def make_version_call(name, offset_s, tools, system):
        request = make_question_request(0, system) | {"tools": [{"name": tool} for tool in tools]}
        return make_usage_call(offset_s, 0, 2000, request=request, version=name)

    analysis_context.store.add_calls(
        [
            make_version_call("v1", 0, "abc", SYSTEM_PROMPT),
            make_version_call("v2", 9, "bad", f"Hi. {SYSTEM_PROMPT}"),
        ]
    )
    changes = misses.query_prompt_changes(analysis_context, CallFilter(), "v1", "v2")
    assert [(change.label, change.status) for change in changes] == [
        ("tool b", "moved"),
        ("tool a", "moved"),
        ("tool d", "added"),
        ("system block 1", "changed"),
        ("tool c", "removed"),
    ]
    assert misses.query_prompt_changes(analysis_context, CallFilter(), "v1", "v3") is None
