"""The dashboard's default time range, and the earlier period that it is compared with."""

from typing import Final

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import func, select

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US
from cachewatch_analysis import rollup
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store.schema import calls

_DEFAULT_DURATION_US: Final = 7 * DAY_US
# A call that is further in the future than this is attributed to clock skew.
_CLOCK_TOLERANCE_US: Final = 5 * MINUTE_US


class CallTimeRange(Struct, frozen=True):
    """The number of calls, and the start times of the first and the last."""

    call_count: int
    first_us: int
    last_us: int


class ComparisonPeriods(Struct, frozen=True):
    """Two consecutive time ranges of equal duration."""

    earlier: CallFilter
    later: CallFilter
    duration_us: int
    is_earlier_partial: bool  # The first call is over a quarter into it, so its sums are low.


def query_call_time_range(
    analysis_context: AnalysisContext, call_filter: CallFilter
) -> CallTimeRange | None:
    seq, hourly = rollup.refresh_rollup(analysis_context), rollup.hourly_totals.c
    whole_hours, partial_hours = call_filter.split_at_hour_boundaries()
    rollup_statement = select(
        func.sum(hourly.calls), func.min(hourly.first_us), func.max(hourly.last_us)
    )
    calls_statement = select(func.count(), func.min(calls.c.start_us), func.max(calls.c.start_us))
    statements = [
        rollup_statement.where(whole_hours.build_condition(rollup.hourly_totals, "time_us")),
        *(
            calls_statement.where(partial_hour.build_condition(calls), calls.c.seq <= seq)
            for partial_hour in partial_hours
        ),
    ]
    rows = [
        row
        for statement in statements
        for row in analysis_context.store.db.fetch_rows(statement)
        if row[0]
    ]
    if not rows:
        return None
    call_counts, first_times_us, last_times_us = zip(*rows, strict=True)
    return CallTimeRange(sum(call_counts), min(first_times_us), max(last_times_us))


def _compute_default_until_us(now_us: int) -> int:
    """Return a time shortly after `now_us`. It changes once per minute, to allow caching."""
    return now_us - now_us % MINUTE_US + _CLOCK_TOLERANCE_US


def apply_default_range(
    analysis_context: AnalysisContext, call_filter: CallFilter, now_us: int
) -> CallFilter:
    """Default `until_us` to the present, and `since_us` to one week before the latest call."""
    until_us = (
        _compute_default_until_us(now_us) if call_filter.until_us is None else call_filter.until_us
    )
    if call_filter.since_us is not None:
        is_in_future = call_filter.until_us is None and call_filter.since_us >= until_us
        return call_filter if is_in_future else replace(call_filter, until_us=until_us)
    bounded_filter = replace(call_filter, until_us=until_us)
    call_range = query_call_time_range(analysis_context, bounded_filter)
    if call_range is None:  # Any calls are in the future. Show them instead of an empty page.
        bounded_filter, call_range = (
            call_filter,
            query_call_time_range(analysis_context, call_filter),
        )
    if call_range is None:
        return call_filter
    last_us = call_range.last_us
    # Prefer the unfiltered week if it has matching calls, so that filtering keeps the time range.
    unfiltered_range = query_call_time_range(
        analysis_context, CallFilter(until_us=bounded_filter.until_us)
    )
    if unfiltered_range and unfiltered_range.last_us - last_us < _DEFAULT_DURATION_US:
        last_us = unfiltered_range.last_us
    since_us = last_us - _DEFAULT_DURATION_US
    if call_filter.until_us is None and not until_us - DAY_US <= last_us < until_us:
        bounded_filter = replace(bounded_filter, until_us=last_us - last_us % HOUR_US + HOUR_US)
    return replace(bounded_filter, since_us=since_us - since_us % HOUR_US)


def find_comparison_periods(
    analysis_context: AnalysisContext, call_filter: CallFilter, now_us: int
) -> ComparisonPeriods | None:
    """Return the time range of `call_filter` and the period before it.

    If that period has no calls, use the range's last day and the day before. Return None if there
    are no earlier calls to compare with.
    """
    since_us, until_us = call_filter.since_us, call_filter.until_us
    if since_us is None or until_us is None:
        return None
    hourly = rollup.hourly_totals
    all_time_condition = replace(call_filter, since_us=None, until_us=None).build_condition(
        hourly, "time_us"
    )
    rollup.refresh_rollup(analysis_context)
    ((first_call_us,),) = analysis_context.store.db.fetch_rows(
        select(func.min(hourly.c.first_us)).where(all_time_condition)
    )
    end_us = min(until_us, now_us)
    candidate_starts_us = (
        [since_us, end_us - DAY_US] if end_us - since_us >= 2 * DAY_US else [since_us]
    )
    for start_us in candidate_starts_us:
        duration_us = end_us - start_us
        earlier = replace(call_filter, since_us=start_us - duration_us, until_us=start_us)
        if duration_us > 0 and query_call_time_range(analysis_context, earlier):
            is_partial = first_call_us > start_us - duration_us * 3 // 4
            return ComparisonPeriods(
                earlier, replace(call_filter, since_us=start_us), duration_us, is_partial
            )
    return None
