import random
from collections import defaultdict

import pytest
from msgspec.structs import replace

from cachewatch.call import HOUR_US, MINUTE_US, Call
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.totals import query_usage_by_step, query_usage_report
from tests.support.calls import NOON_US, make_call


def test_empty_database_has_no_hit_ratio_or_savings(analysis_context):
    report = query_usage_report(analysis_context, CallFilter(), ["feature"])
    assert (report.total.call_count, report.total.hit_ratio, report.total.saved_usd) == (
        0,
        None,
        None,
    )
    assert report.groups == []


def test_unreported_calls_are_counted_but_excluded_from_hit_ratio(analysis_context):
    aborted_calls = [
        Call(f"aborted-{index}", NOON_US, model="claude-sonnet-4-5", unreported_input_tokens=7)
        for index in range(10)
    ]
    analysis_context.store.add_calls([*(make_call() for _ in range(90)), *aborted_calls])
    total = query_usage_report(analysis_context, CallFilter()).total
    assert (total.call_count, total.unreported_call_count, total.unreported_input_tokens) == (
        100,
        10,
        70,
    )
    assert (total.hit_ratio, total.saved_usd) == (0.8, 1.8765)


def test_usage_by_step_omits_steps_without_calls(analysis_context):
    analysis_context.store.add_calls(
        [make_call(start_us=NOON_US + minute * MINUTE_US) for minute in (0, 1, 30, 200)]
    )
    for step_us, expected_counts in ((5 * MINUTE_US, [2, 1, 1]), (HOUR_US, [3, 1])):
        assert [
            row.totals.call_count
            for row in query_usage_by_step(analysis_context, CallFilter(), step_us)
        ] == expected_counts


@pytest.mark.parametrize("seed", range(3))
def test_totals_reflect_late_calls_merges_and_retention_in_any_time_range(analysis_context, seed):
    rng = random.Random(seed)
    calls_by_id = {}

    def choose_time_us():
        return NOON_US + rng.choice([1, MINUTE_US, HOUR_US]) * rng.randrange(6) * rng.choice(
            [1, 17]
        )

    for round_number in range(8):
        batch = [
            make_call(
                start_us=choose_time_us(),
                feature=rng.choice("ab"),
                prompt_hash=rng.choice(["p", None]),
                cache_read_tokens=rng.randrange(300_000),
            )
            for _ in range(12)
        ]
        for call in rng.sample(list(calls_by_id.values()), min(len(calls_by_id), round_number % 3)):
            earlier_us = min(call.start_us, choose_time_us())
            batch.append(replace(call, output_tokens=call.output_tokens + 1, start_us=earlier_us))
        analysis_context.store.add_calls(batch, is_backfill=True)
        calls_by_id |= {call.id: call for call in batch}
        if round_number == 5:
            analysis_context.store.delete_expired_calls(NOON_US + 20 * MINUTE_US)
            calls_by_id = {
                call_id: call
                for call_id, call in calls_by_id.items()
                if call.start_us >= NOON_US + 20 * MINUTE_US
            }

        since_us, until_us = sorted([choose_time_us(), choose_time_us()])
        label = rng.choice(["feature", "prompt_hash"])
        expected = defaultdict(lambda: [0, 0, 0.0])
        for call in calls_by_id.values():
            if since_us <= call.start_us < until_us:
                sums = expected[getattr(call, label)]
                sums[0] += 1
                sums[1] += call.output_tokens
                sums[2] += analysis_context.prices.get_rates(call).compute_input_cost_usd(call)
        rows = query_usage_report(
            analysis_context, CallFilter(since_us=since_us, until_us=until_us), [label]
        ).groups
        assert {
            row.group_key[label]: pytest.approx(
                [row.totals.call_count, row.totals.output_tokens, row.totals.input_cost_usd]
            )
            for row in rows
        } == expected
        assert query_usage_report(analysis_context, CallFilter()).total.call_count == len(
            calls_by_id
        )


def test_unreported_input_of_reported_call_is_excluded_from_hit_ratio(analysis_context):
    analysis_context.store.add_calls([make_call(unreported_input_tokens=92_000)])
    total = query_usage_report(analysis_context, CallFilter(), []).total
    assert (total.unreported_input_tokens, total.unreported_call_count) == (92_000, 0)
    assert total.hit_ratio == 0.8
