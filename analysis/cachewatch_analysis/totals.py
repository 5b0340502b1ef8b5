"""Queries for call counts, tokens, hit ratio and costs, with any filter and grouping."""

from collections.abc import Sequence
from typing import Any, Final

from msgspec import Struct
from sqlalchemy import Subquery, select, union_all

from cachewatch.call import DAY_US, HOUR_US, Call
from cachewatch.dimensions import BOUNDED_LABELS, GROUP_LABELS
from cachewatch_analysis import rollup
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.prices.rates import round_usd
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store.schema import calls, floor_time_us

_STEP_US_BY_NAME: Final = {"hour": HOUR_US, "day": DAY_US}
GROUPINGS: Final = (*GROUP_LABELS, *_STEP_US_BY_NAME)


class UsageTotals(Struct, frozen=True):
    """Tokens cover the calls with cache token counts. Costs cover those that also have a price."""

    call_count: int
    unreported_call_count: int
    unpriced_call_count: int
    uncached_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    unreported_input_tokens: int
    hit_ratio: float | None
    input_cost_usd: float | None
    input_cost_without_cache_usd: float | None
    saved_usd: float | None

    @property
    def reported_call_count(self) -> int:
        return self.call_count - self.unreported_call_count


class UsageGroup(Struct, frozen=True):
    group_key: dict[str, Any]  # Label values. "hour" and "day" are start times in microseconds.
    totals: UsageTotals
    first_us: int | None  # The start times of the first and the last call.
    last_us: int | None


class UsageReport(Struct, frozen=True):
    total: UsageTotals
    groups: list[UsageGroup]


def count_cached_tokens(call: Call) -> int:
    """Return the sum of the cache read and cache write tokens of `call`."""
    return (call.cache_read_tokens or 0) + (call.cache_write_tokens or 0)


def query_usage_report(
    analysis_context: AnalysisContext, call_filter: CallFilter, group_by: Sequence[str] = ()
) -> UsageReport:
    """Return the total, and one group per combination of `group_by` (names from `GROUPINGS`)."""
    seq = rollup.refresh_rollup(analysis_context)
    steps_us = {name: _STEP_US_BY_NAME[name] for name in group_by if name in _STEP_US_BY_NAME}
    # Read one snapshot, so that the groups add up to the total.
    with analysis_context.store.db.transaction():
        (total,) = _query_groups(analysis_context, seq, call_filter, (), {})
        groups = (
            _query_groups(analysis_context, seq, call_filter, group_by, steps_us)
            if group_by
            else []
        )
    return UsageReport(total.totals, groups)


def query_usage_by_step(
    analysis_context: AnalysisContext,
    call_filter: CallFilter,
    step_us: int,
    group_by: Sequence[str] = (),
) -> list[UsageGroup]:
    """Return the groups of each step that has calls, oldest first. "time_us" is its start."""
    seq = rollup.refresh_rollup(analysis_context)
    return _query_groups(
        analysis_context, seq, call_filter, ("time_us", *group_by), {"time_us": step_us}
    )


def _query_groups(
    analysis_context: AnalysisContext,
    seq: int,
    call_filter: CallFilter,
    group_by: Sequence[str],
    steps_us: dict[str, int],
) -> list[UsageGroup]:
    """Group and sort by `group_by`. A name in `steps_us` is a time step, and any other a label."""
    labels = [name for name in dict.fromkeys(group_by) if name not in steps_us]
    unbounded_columns = [calls.c[name] for name in labels if name not in BOUNDED_LABELS]
    if unbounded_columns or any(step_us % HOUR_US for step_us in steps_us.values()):
        condition = call_filter.build_condition(calls)
        source = rollup.select_priced_calls(condition, seq, *unbounded_columns).subquery()
    else:
        source = _select_usage_rows(call_filter, seq)
    key_by_name = {name: source.c[name].label(f"by_{name}") for name in labels} | {
        name: floor_time_us(source.c.time_us, step_us).label(f"by_{name}")
        for name, step_us in steps_us.items()
    }
    keys = [key_by_name[name] for name in group_by]
    rows = analysis_context.store.db.fetch_rows(rollup.select_sums(source, keys).order_by(*keys))
    return [
        UsageGroup(
            dict(zip(group_by, row, strict=False)), _build_totals(*row[len(keys) : -2]), *row[-2:]
        )
        for row in rows
    ]


def _select_usage_rows(call_filter: CallFilter, seq: int) -> Subquery:
    """Select whole hours from the rollup, and the partial hours at each end from the calls."""
    whole_hours, partial_hours = call_filter.split_at_hour_boundaries()
    table = rollup.hourly_totals
    return union_all(
        select(table).where(whole_hours.build_condition(table, "time_us")),
        *(
            rollup.select_priced_calls(partial_hour.build_condition(calls), seq)
            for partial_hour in partial_hours
        ),
    ).subquery()


def _build_totals(*measures: Any) -> UsageTotals:
    *counts, cost_usd, without_cache_usd = measures
    uncached_tokens, read_tokens, write_tokens = counts[3:6]
    input_tokens = uncached_tokens + read_tokens + write_tokens
    hit_ratio = read_tokens / input_tokens if input_tokens else None
    saved_usd = None if cost_usd is None else without_cache_usd - cost_usd
    amounts_usd = map(round_usd, (cost_usd, without_cache_usd, saved_usd))
    fields: tuple[Any, ...] = (*counts, hit_ratio, *amounts_usd)
    return UsageTotals(*fields)


def compute_fraction(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def compute_difference(earlier: float | None, later: float | None) -> float | None:
    return None if earlier is None or later is None else later - earlier
