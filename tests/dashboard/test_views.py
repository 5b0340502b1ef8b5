from datetime import UTC, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US, SECOND_US
from cachewatch_analysis import totals
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import PromptBreakdown, PromptBreakdownBlock, ReuseIntervals
from cachewatch_analysis.page_queries import call_details, miss_charts, time_ranges, time_series
from cachewatch_analysis.page_queries.deploys import query_deploys
from cachewatch_analysis.page_queries.feature_summaries import query_feature_ranking
from cachewatch_analysis.page_queries.filter_options import query_label_values
from cachewatch_analysis.page_queries.time_ranges import CallTimeRange
from tests.support.calls import NOON_US, make_call

UNREPORTED_FIELDS = dict.fromkeys(("uncached_tokens", "cache_read_tokens", "cache_write_tokens"))
TIME_ZONES = ("UTC", "Europe/Berlin", "America/Santiago", "Asia/Kathmandu", "Australia/Lord_Howe")


def make_calls_at_hours(*hours, **fields):
    return [make_call(start_us=NOON_US + int(hour * HOUR_US), **fields) for hour in hours]


def choose_steps_for_all_calls(analysis_context, zone):
    call_range = time_ranges.query_call_time_range(analysis_context, CallFilter())
    return time_series.choose_time_steps(CallFilter(), call_range, zone, NOON_US)


def test_default_range_is_week_before_latest_call(analysis_context):
    analysis_context.store.add_calls(make_calls_at_hours(-400, -30, -20.5))
    call_filter = time_ranges.apply_default_range(
        analysis_context, CallFilter(), NOON_US + 20 * DAY_US
    )
    assert (call_filter.since_us, call_filter.until_us) == (
        NOON_US - 189 * HOUR_US,
        NOON_US - 20 * HOUR_US,
    )


def test_filter_changes_default_range_only_if_range_has_no_matching_calls(analysis_context):
    analysis_context.store.add_calls(
        make_calls_at_hours(0)
        + make_calls_at_hours(-50, feature="recent")
        + make_calls_at_hours(-500, feature="retired")
    )
    unfiltered, recent_filter, retired_filter = (
        time_ranges.apply_default_range(
            analysis_context, CallFilter().with_labels(feature=names), NOON_US
        )
        for names in ((), ("recent",), ("retired",))
    )
    assert (recent_filter.since_us, recent_filter.until_us) == (
        unfiltered.since_us,
        unfiltered.until_us,
    )
    assert retired_filter.until_us == NOON_US - 499 * HOUR_US


def test_default_range_ignores_future_calls(analysis_context):
    analysis_context.store.add_calls(make_calls_at_hours(-2, -1, 240))
    call_filter = time_ranges.apply_default_range(analysis_context, CallFilter(), NOON_US)
    assert time_ranges.query_call_time_range(analysis_context, call_filter) == CallTimeRange(
        2, NOON_US - 2 * HOUR_US, NOON_US - HOUR_US
    )


def test_default_range_includes_future_calls_if_there_are_no_others(analysis_context):
    analysis_context.store.add_calls(make_calls_at_hours(3, 4))
    call_filter = time_ranges.apply_default_range(analysis_context, CallFilter(), NOON_US)
    assert time_ranges.query_call_time_range(analysis_context, call_filter).call_count == 2


def test_earlier_period_has_same_duration_as_time_range(analysis_context):
    analysis_context.store.add_calls(make_calls_at_hours(-30, -9, -1))
    call_filter = CallFilter(since_us=NOON_US - 6 * HOUR_US, until_us=NOON_US)
    periods = time_ranges.find_comparison_periods(analysis_context, call_filter, NOON_US + DAY_US)
    assert periods.earlier == CallFilter(
        since_us=NOON_US - 12 * HOUR_US, until_us=call_filter.since_us
    )
    assert (periods.later, periods.is_earlier_partial) == (call_filter, False)


def test_comparison_falls_back_to_last_two_days_or_none(analysis_context):
    analysis_context.store.add_calls(make_calls_at_hours(-30, -1))
    week = CallFilter(since_us=NOON_US - 7 * DAY_US, until_us=NOON_US)
    periods = time_ranges.find_comparison_periods(analysis_context, week, NOON_US)
    assert (periods.later.since_us, periods.is_earlier_partial) == (NOON_US - DAY_US, True)
    hours = CallFilter(since_us=NOON_US - 2 * HOUR_US, until_us=NOON_US)
    assert time_ranges.find_comparison_periods(analysis_context, hours, NOON_US) is None


@given(
    first_us=st.integers(NOON_US - 900 * DAY_US, NOON_US),
    duration_us=st.integers(0, 15).flatmap(lambda digits: st.integers(0, 10**digits // 3)),
    call_count=st.sampled_from((1, 40, 5000, 10**7)),
    zone=st.sampled_from(TIME_ZONES),
)
def test_time_steps_cover_all_calls_and_are_bounded_in_number(
    first_us, duration_us, call_count, zone
):
    call_range = CallTimeRange(call_count, first_us, first_us + duration_us)
    steps = time_series.choose_time_steps(CallFilter(), call_range, ZoneInfo(zone), NOON_US)
    assert None not in (
        steps.find_step_index(call_range.first_us),
        steps.find_step_index(call_range.last_us),
    )
    assert all(start < end for start, end in pairwise(steps.boundaries_us))
    assert steps.step_count <= 102


@pytest.mark.parametrize("zone_name", TIME_ZONES[:4])
def test_daily_steps_start_at_local_midnight_and_match_totals(analysis_context, zone_name):
    zone = ZoneInfo(zone_name)
    analysis_context.store.add_calls(make_calls_at_hours(*(-hour * 5.9 for hour in range(300))))
    steps = choose_steps_for_all_calls(analysis_context, zone)
    series = time_series.query_usage_series(analysis_context, CallFilter(), steps)
    assert steps.step_us == DAY_US
    starts = [datetime.fromtimestamp(time_us // SECOND_US, zone) for time_us in steps.boundaries_us]
    assert {(start.hour, start.minute) for start in starts} == {(0, 0)}
    points_with_bounds = list(zip(series, pairwise(steps.boundaries_us), strict=True))
    for point, (since_us, until_us) in points_with_bounds[::9]:
        day = totals.query_usage_report(
            analysis_context, CallFilter(since_us=since_us, until_us=until_us)
        ).total
        assert (point.call_count, point.saved_usd) == (day.call_count, pytest.approx(day.saved_usd))


def test_series_has_gaps_for_unreported_calls_and_no_savings_for_unpriced_calls(analysis_context):
    analysis_context.store.add_calls(
        make_calls_at_hours(0)
        + make_calls_at_hours(10, **UNREPORTED_FIELDS)
        + make_calls_at_hours(20, model="unlisted-model")
    )
    steps = choose_steps_for_all_calls(analysis_context, UTC)
    priced, *middle_points, unpriced = time_series.query_usage_series(
        analysis_context, CallFilter(), steps
    )
    assert set(middle_points) == {None}
    assert (priced.hit_ratio, unpriced.hit_ratio, unpriced.saved_usd) == (0.8, 0.8, None)


def test_time_steps_zoom_to_one_minute_of_calls_in_week():
    week = CallFilter(since_us=NOON_US - 7 * DAY_US, until_us=NOON_US + HOUR_US)
    steps = time_series.choose_time_steps(
        week, CallTimeRange(36, NOON_US, NOON_US + MINUTE_US), UTC, NOON_US
    )
    assert (steps.is_zoomed, steps.step_us) == (True, 5 * SECOND_US)


def test_deploys_include_new_versions_and_rollbacks_but_not_canary_overlap(analysis_context):
    analysis_context.store.add_calls(
        make_calls_at_hours(0, 1, 2, 3, 4, 5.5, 5.6, 5.7, 6.1, 6.2, 6.3, version="v1")
        + make_calls_at_hours(2.5, 3.5, 4.5, 5.2, version="v2")
        + make_calls_at_hours(1, 7, service="other", version="a")
    )
    deploys = [
        (deploy.version, deploy.is_rollback, deploy.time_us - NOON_US)
        for deploy in query_deploys(analysis_context, CallFilter())
    ]
    assert deploys == [("v2", False, 2.5 * HOUR_US), ("v1", True, int(6.1 * HOUR_US))]
    later_deploys = query_deploys(analysis_context, CallFilter(since_us=NOON_US + 3 * HOUR_US))
    assert [deploy.version for deploy in later_deploys] == ["v1"]


def test_label_values_are_filtered_by_service(analysis_context):
    analysis_context.store.add_calls(
        make_calls_at_hours(0, version="v9")
        + make_calls_at_hours(1, version="v10")
        + make_calls_at_hours(2, service="b", feature="x")
    )
    values = query_label_values(analysis_context, ("shop",))
    assert (values["service"], values["feature"]) == (["b", "shop"], ["reply"])
    assert (values["version"], values["environment"]) == (["v10", "v9"], [])


def test_call_details_report_prompt_hashes_ttft_and_latest_calls(analysis_context):
    miss_fields = {"cache_read_tokens": 0, "cache_write_tokens": 9000}
    analysis_context.store.add_calls(
        make_calls_at_hours(0, prompt_hash="a", ttft_ms=900, **miss_fields)
        + make_calls_at_hours(
            1, 2, prompt_hash="a", ttft_ms=100, cache_write_tokens=0, cache_read_tokens=9000
        )
        + make_calls_at_hours(3, prompt_hash="b", ttft_ms=5, **UNREPORTED_FIELDS)
    )
    prompts = call_details.query_prompt_hashes(analysis_context, CallFilter())
    assert (prompts.distinct_count, prompts.single_use_count) == (2, 1)
    assert [
        (prompt.prompt_hash, prompt.reads_per_write, prompt.hit_ratio)
        for prompt in prompts.top_prompts
    ] == [
        ("a", 2.0, 0.6),
        ("b", None, None),
    ]
    ttft = call_details.query_ttft_comparison(analysis_context, CallFilter())
    assert (ttft.hits, ttft.misses) == (
        call_details.TtftPercentiles(2, 100, 100),
        call_details.TtftPercentiles(1, 900, 900),
    )
    unreported, hit = call_details.query_latest_calls(analysis_context, CallFilter(), 2)
    assert (unreported.hit_ratio, unreported.input_cost_usd) == (None, None)
    assert (hit.hit_ratio, hit.input_cost_usd) == (0.9, pytest.approx(0.0057))


def test_features_are_ranked_by_recoverable_cost_and_unknown_cost_is_none(analysis_context):
    expiring_fields = {"cache_read_tokens": 0, "cache_write_tokens": 10_000, "prompt_hash": "p"}
    analysis_context.store.add_calls(
        make_calls_at_hours(0, 1, 2, feature="expiring", **expiring_fields)
        + make_calls_at_hours(0, feature="big", cache_read_tokens=150_000)
        + make_calls_at_hours(0, feature="unpriced", model="unlisted-model")
    )
    ranking = query_feature_ranking(analysis_context, CallFilter(), should_include_causes=True)
    lost_usd = pytest.approx(2 * 10_000 * (3.75 - 0.30) / 1e6)
    assert [(row.feature, row.recoverable_usd, row.top_cause) for row in ranking.features] == [
        ("expiring", lost_usd, "expired"),
        ("big", 0, None),
        ("unpriced", None, None),
    ]
    ranking = query_feature_ranking(analysis_context, CallFilter(), should_include_causes=False)
    assert ranking.overall.recoverable_usd is None
    steps = choose_steps_for_all_calls(analysis_context, UTC)
    assert miss_charts.query_miss_cost_series(
        analysis_context, CallFilter(), steps
    ).total_by_cause == {"expired": lost_usd}


def test_nonstandard_ttl_is_histogram_bin_boundary():
    bins = miss_charts.build_reuse_histogram(
        ReuseIntervals([5, 420], [421, 10**6], 420, (420,), 0.5)
    )
    nonempty_bins = [
        (interval_bin.upper_bound_s, interval_bin.hit_count, interval_bin.miss_count)
        for interval_bin in bins
        if interval_bin.hit_count or interval_bin.miss_count
    ]
    assert nonempty_bins == [(10, 1, 0), (420, 1, 0), (600, 0, 1), (None, 0, 1)]


@given(
    st.lists(st.tuples(st.integers(0, 5000), st.booleans()), min_size=1, max_size=300), st.data()
)
def test_block_groups_preserve_token_sums_and_breakpoints(block_specs, data):
    input_tokens = sum(tokens for tokens, _ in block_specs)
    read_tokens = data.draw(st.integers(0, input_tokens))
    write_tokens = data.draw(st.integers(0, input_tokens - read_tokens))
    blocks, start = [], 0
    for tokens, is_breakpoint in block_specs:
        blocks.append(
            PromptBreakdownBlock(
                "m",
                "messages",
                "text",
                tokens,
                min(max(read_tokens - start, 0), tokens),
                is_breakpoint,
            )
        )
        start += tokens
    groups = miss_charts.group_prompt_blocks(
        PromptBreakdown(NOON_US, blocks, input_tokens, read_tokens, write_tokens, None, None)
    )
    names = ("cache_read_tokens", "cache_write_tokens", "input_tokens", "has_trailing_breakpoint")
    sums = [sum(getattr(group, name) for group in groups) for name in names]
    assert sums == [
        read_tokens,
        write_tokens,
        input_tokens,
        sum(is_breakpoint for _, is_breakpoint in block_specs),
    ]
