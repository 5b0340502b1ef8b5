"""The hourly rollup of tokens and costs, which makes a month about as fast to query as a day."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Final

from msgspec.structs import replace
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Double,
    FromClause,
    MetaData,
    Select,
    String,
    Table,
    and_,
    case,
    cast,
    func,
    select,
    union_all,
)

from cachewatch.call import HOUR_US, get_now_us
from cachewatch.dimensions import BOUNDED_LABELS
from cachewatch.limits import MAX_TOKENS
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.materialized_view import update_materialized_view
from cachewatch_analysis.prices.rates import compute_input_cost
from cachewatch_analysis.prices.resolver import PRICE_SLOT_US
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store.database import to_arrow
from cachewatch_ingest.store.schema import calls, floor_time_us

_REVISION: Final = 1
_RECENT_CALL_COUNT: Final = 100_000
_MAX_INACTIVE_SERVICES: Final = 50
_COUNT_COLUMNS: Final = (
    "calls",
    "unreported_calls",
    "unpriced_calls",
    "uncached_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "unreported_input_tokens",
)
_USD_COLUMNS: Final = ("input_cost_usd", "input_cost_without_cache_usd")
_RATE_COLUMNS: Final = ("input", "read", "write", "write_1h", "write_12h")

_metadata = MetaData()
hourly_totals: Final = Table(
    "hourly_totals",
    _metadata,
    Column("time_us", BigInteger, nullable=False),
    *(Column(name, String) for name in BOUNDED_LABELS),
    *(Column(name, BigInteger) for name in _COUNT_COLUMNS),
    *(Column(name, Double) for name in _USD_COLUMNS),
    Column("first_us", BigInteger),
    Column("last_us", BigInteger),
)
# The prices of the stored calls, one row per tier. An unpriced model has one row with null rates.
_slot_rates: Final = Table(
    "slot_rates",
    _metadata,
    Column("slot_us", BigInteger, nullable=False),
    *(Column(name, String, nullable=False) for name in ("provider", "model", "variant")),
    *(Column(name, BigInteger, nullable=False) for name in ("above_tokens", "up_to_tokens")),
    *(Column(name, Double) for name in _RATE_COLUMNS),
)
# For each key column of `_slot_rates`, the expression over `calls` that it is joined on.
_PRICE_KEY: Final = {
    "slot_us": floor_time_us(calls.c.start_us, PRICE_SLOT_US),
    "provider": calls.c.provider,
    "model": calls.c.model,
    "variant": func.coalesce(calls.c.price_variant, ""),
}


def refresh_rollup(analysis_context: AnalysisContext) -> int:
    """Update `hourly_totals`, and return the sequence number up to which it covers the calls."""
    db, seq = analysis_context.store.db, analysis_context.store.seq
    cache_key = f"{_REVISION}/{analysis_context.prices.digest}"
    tables = (hourly_totals, _slot_rates)
    with update_materialized_view(analysis_context, "rollup", cache_key, tables) as state:
        changes = analysis_context.store.get_changes(state.seq, seq)
        changed_hours_us = sorted({*changes.added_hours_us, *changes.removed_hours_us})
        if not changed_hours_us:
            return state.seq
        is_new_call = calls.c.seq.between(state.seq + 1, changes.seq)
        _insert_missing_rates(analysis_context, is_new_call)
        # New calls are added to an hour's sums. An hour with a removed call is recomputed.
        stale_hours_us = changes.removed_hours_us if state.seq else []
        is_changed_hour = hourly_totals.c.time_us.in_(changed_hours_us)
        is_valid_hour = hourly_totals.c.time_us.not_in(stale_hours_us)
        statements = [
            select(hourly_totals).where(is_changed_hour, is_valid_hour),
            _select_call_measures(is_new_call),
        ]
        if stale_hours_us:
            is_in_stale_hour = and_(
                calls.c.start_us.between(stale_hours_us[0], stale_hours_us[-1] + HOUR_US - 1),
                floor_time_us(calls.c.start_us).in_(stale_hours_us),
            )
            statements.append(select_priced_calls(is_in_stale_hour, state.seq))
        source = union_all(*statements).subquery("usage_rows")
        hour_us = floor_time_us(source.c.time_us).label("hour_us")
        keys = [hour_us, *(source.c[label] for label in BOUNDED_LABELS)]
        sums = db.fetch_arrow(select_sums(source, keys).order_by(hour_us))
        db.delete_rows(hourly_totals, is_changed_hour)
        db.insert_rows(hourly_totals, sums.rename_columns(hourly_totals.c.keys()))
        state.seq = changes.seq
        return state.seq


def select_priced_calls(
    condition: ColumnElement[bool], seq: int, *extra_columns: ColumnElement[Any]
) -> Select[Any]:
    """Select one row per call, with the columns of `hourly_totals`.

    `seq` must come from `refresh_rollup`. Later calls are excluded, because they may lack rates.
    """
    return _select_call_measures(condition & (calls.c.seq <= seq)).add_columns(*extra_columns)


def select_sums(source: FromClause, keys: Sequence[ColumnElement[Any]]) -> Select[Any]:
    """Select `keys` and the aggregated measures of `source`, which is like `hourly_totals`."""
    return select(
        *keys,
        *(cast(func.coalesce(func.sum(source.c[name]), 0), BigInteger) for name in _COUNT_COLUMNS),
        *(func.sum(source.c[name]) for name in _USD_COLUMNS),
        func.min(source.c.first_us),
        func.max(source.c.last_us),
    ).group_by(*keys)


def query_recent_windows(
    analysis_context: AnalysisContext, call_filter: CallFilter
) -> list[CallFilter]:
    """Return filters that bound a scan to recent calls. Call `refresh_rollup` first.

    The first filter covers the whole hours that contain the latest `_RECENT_CALL_COUNT` calls.
    Each further filter covers the last active hour of a service that has no calls in the first.
    """
    db, columns, since_us = analysis_context.store.db, hourly_totals.c, call_filter.since_us
    hour_filter = replace(call_filter, since_us=since_us and since_us - since_us % HOUR_US)
    condition = hour_filter.build_condition(hourly_totals, "time_us")
    # Calls that clock skew has put in the future must not displace current ones.
    counts = select(columns.time_us, func.sum(columns.calls)).where(
        condition, columns.time_us <= get_now_us()
    )
    hour_rows = sorted(db.fetch_rows(counts.group_by(columns.time_us)), reverse=True)
    cumulative_counts = list(accumulate(call_count for _, call_count in hour_rows))
    index = bisect_left(cumulative_counts, _RECENT_CALL_COUNT)
    if index >= len(hour_rows) - 1:
        return [call_filter]
    first_hour_us = hour_rows[index][0]
    last_hour_us = func.max(columns.time_us)
    inactive_services = (
        select(columns.service, last_hour_us)
        .where(condition)
        .group_by(columns.service)
        .having(last_hour_us < first_hour_us)
        .order_by(last_hour_us.desc(), columns.service)
        .limit(_MAX_INACTIVE_SERVICES)
    )
    return [
        replace(call_filter, since_us=max(first_hour_us, since_us or 0)),
        *(
            replace(
                call_filter, since_us=max(hour_us, since_us or 0), until_us=hour_us + HOUR_US
            ).with_labels(service=[service])
            for service, hour_us in db.fetch_rows(inactive_services)
        ),
    ]


def _select_call_measures(condition: ColumnElement[bool]) -> Select[Any]:
    uncached_tokens, read_tokens, write_tokens, write_1h_tokens, write_12h_tokens = (
        func.coalesce(calls.c[f"{name}_tokens"], 0)
        for name in ("uncached", "cache_read", "cache_write", "cache_write_1h", "cache_write_12h")
    )
    input_tokens = uncached_tokens + read_tokens + write_tokens
    is_reported = calls.c.cache_read_tokens.is_not(None)
    rates = _slot_rates.c
    calls_with_rates = calls.join(
        _slot_rates,
        and_(
            *(rates[name] == value for name, value in _PRICE_KEY.items()),
            input_tokens > rates.above_tokens,
            input_tokens <= rates.up_to_tokens,
        ),
    )
    input_cost_usd = compute_input_cost(
        rates, uncached_tokens, read_tokens, write_tokens, write_1h_tokens, write_12h_tokens
    )
    measures: dict[str, ColumnElement[Any]] = {
        "calls": cast(1, BigInteger),
        "unreported_calls": case((is_reported, 0), else_=1),
        "unpriced_calls": case((rates.input.is_(None), 1), else_=0),
        "uncached_tokens": case((is_reported, uncached_tokens)),
        "cache_read_tokens": calls.c.cache_read_tokens,
        "cache_write_tokens": case((is_reported, write_tokens)),
        "output_tokens": case((is_reported, calls.c.output_tokens)),
        "unreported_input_tokens": calls.c.unreported_input_tokens,
        "input_cost_usd": case((is_reported, input_cost_usd)),
        "input_cost_without_cache_usd": case((is_reported, input_tokens * rates.input)),
        "first_us": calls.c.start_us,
        "last_us": calls.c.start_us,
    }
    return (
        select(
            calls.c.start_us.label("time_us"),
            *(calls.c[name].label(name) for name in BOUNDED_LABELS),
            *(measure.label(name) for name, measure in measures.items()),
        )
        .select_from(calls_with_rates)
        .where(condition)
    )


def _insert_missing_rates(
    analysis_context: AnalysisContext, condition: ColumnElement[bool]
) -> None:
    """Add to `_slot_rates` the rows that the calls matching `condition` need."""
    db = analysis_context.store.db
    required_keys = set(db.fetch_rows(select(*_PRICE_KEY.values()).where(condition).distinct()))
    if not required_keys:
        return
    slots_us = [key[0] for key in required_keys]
    select_stored_keys = select(*(_slot_rates.c[name] for name in _PRICE_KEY)).where(
        _slot_rates.c.slot_us.between(min(slots_us), max(slots_us))
    )
    rows = []
    for key in sorted(required_keys.difference(db.fetch_rows(select_stored_keys))):
        slot_us, provider, model, variant = key
        tiers = analysis_context.prices.get_tiers(provider, model, variant or None, slot_us)
        # The lowest threshold is -1, so that a call with 0 input tokens is in the lowest tier.
        rates_by_threshold: dict[int, Sequence[float | None]] = {-1: [None] * len(_RATE_COLUMNS)}
        for above_tokens, rates in tiers:
            rates_by_threshold[above_tokens or -1] = rates[: len(_RATE_COLUMNS)]
        for above_tokens, up_to_tokens in pairwise([*rates_by_threshold, 3 * MAX_TOKENS]):
            rows.append((*key, above_tokens, up_to_tokens, *rates_by_threshold[above_tokens]))
    db.insert_rows(_slot_rates, to_arrow(_slot_rates, rows))
