"""Queries that aggregate classified misses into findings, time buckets and recoverable costs."""

from collections import defaultdict
from operator import itemgetter
from typing import Any, Final

import pyarrow as pa
from msgspec.structs import replace
from sqlalchemy import Subquery, column, select, table, union_all

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import finding_messages
from cachewatch_analysis.misses.materialization import refresh_classifications
from cachewatch_analysis.misses.results import (
    MISS_CAUSES,
    ExampleCall,
    MissCauseBucket,
    MissFinding,
    RecoverableCost,
)
from cachewatch_analysis.misses.tables import (
    CAUSE_COLUMNS,
    MissedCall,
    hourly_misses,
    missed_calls,
    select_miss_sums,
    select_missed_calls,
)
from cachewatch_analysis.prices.rates import round_usd
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store.database import DatabaseRow
from cachewatch_ingest.store.schema import floor_time_us

_GROUP_COLUMNS: Final = ("service", "feature", *CAUSE_COLUMNS)
# A finding has a cost per day only if it covers at least this duration and this many calls.
_MIN_DAILY_RATE_DURATION_US: Final = 10 * MINUTE_US
_MIN_DAILY_RATE_CALLS: Final = 10


def query_miss_findings(
    analysis_context: AnalysisContext, call_filter: CallFilter, max_calls: int | None = None
) -> list[MissFinding]:
    """Return the avoidable misses by descending extra cost, followed by the first uses.

    With `max_calls`, classify only about that many pending calls first. The remaining pending
    calls are excluded from the result.
    """
    key_length = len(_GROUP_COLUMNS)
    with analysis_context.locks["misses"]:
        refresh_classifications(analysis_context, max_calls)
        source = _select_miss_rows(call_filter)
        statement = select_miss_sums(source, *(source.c[name] for name in _GROUP_COLUMNS))
        # Each row is the group key, then `call_count`, the other measures and finally `last_us`.
        rows = [row for row in analysis_context.store.db.fetch_rows(statement) if row[key_length]]
        examples = _query_example_misses(analysis_context, call_filter, [row[-1] for row in rows])
    findings = [
        _build_finding(analysis_context, examples[(*row[:key_length], row[-1])], row[key_length:])
        for row in rows
    ]
    return sorted(findings, key=_get_sort_key)


def query_cause_buckets(
    analysis_context: AnalysisContext,
    call_filter: CallFilter,
    step_us: int = HOUR_US,
    max_calls: int | None = None,
) -> list[MissCauseBucket]:
    """Sum the misses by cause in buckets of `step_us`, aligned to the epoch."""
    with analysis_context.locks["misses"]:
        refresh_classifications(analysis_context, max_calls)
        source = _select_miss_rows(call_filter, should_use_rollup=step_us % HOUR_US == 0)
        keys = floor_time_us(source.c.time_us, step_us).label("step_us"), source.c.cause
        rows = analysis_context.store.db.fetch_rows(select_miss_sums(source, *keys).order_by(*keys))
    return [
        MissCauseBucket(time_us, cause, call_count, missed_tokens, round_usd(lost_usd))
        for time_us, cause, call_count, _, _, missed_tokens, lost_usd, *_ in rows
        if call_count
    ]


def query_recoverable_costs(
    analysis_context: AnalysisContext, call_filter: CallFilter, max_calls: int | None = None
) -> list[RecoverableCost]:
    """Return the extra cost of each feature's avoidable misses, highest first."""
    findings_by_feature: defaultdict[tuple[str, str], list[MissFinding]] = defaultdict(list)
    for finding in query_miss_findings(analysis_context, call_filter, max_calls):
        if finding.is_avoidable:
            findings_by_feature[finding.service, finding.feature].append(finding)
    costs = []
    for (service, feature), findings in findings_by_feature.items():
        amounts_usd = [finding.lost_usd for finding in findings if finding.lost_usd is not None]
        missed_tokens = sum(finding.missed_tokens for finding in findings)
        lost_usd = sum(amounts_usd) if amounts_usd else None
        costs.append(RecoverableCost(service, feature, missed_tokens, lost_usd, findings[0].cause))
    return sorted(costs, key=lambda cost: (-(cost.lost_usd or 0), -cost.missed_tokens))


def _select_miss_rows(call_filter: CallFilter, *, should_use_rollup: bool = True) -> Subquery:
    """Select the matching misses with the columns of `hourly_misses`."""
    if not should_use_rollup:
        condition = call_filter.build_condition(missed_calls, "time_us")
        return select_missed_calls(condition).subquery("miss_rows")
    whole_hours, partial_hours = call_filter.split_at_hour_boundaries()
    return union_all(
        select(hourly_misses).where(whole_hours.build_condition(hourly_misses, "time_us")),
        *(
            select_missed_calls(partial_hour.build_condition(missed_calls, "time_us"))
            for partial_hour in partial_hours
        ),
    ).subquery("miss_rows")


def _query_example_misses(
    analysis_context: AnalysisContext, call_filter: CallFilter, times_us: list[int]
) -> dict[Any, MissedCall]:
    """Return the misses at `times_us`, keyed by their `_GROUP_COLUMNS` and `time_us`."""
    if not times_us:
        return {}
    example_times = table("example_times", column("time_us"))
    rows = analysis_context.store.db.fetch_rows(
        select(missed_calls).where(
            missed_calls.c.time_us.in_(select(example_times)),
            missed_calls.c.time_us >= min(times_us),
            missed_calls.c.call_count > 0,
            call_filter.build_condition(missed_calls, "time_us"),
        ),
        {example_times.name: pa.table({"time_us": times_us})},
    )
    get_key = itemgetter(*map(missed_calls.c.keys().index, (*_GROUP_COLUMNS, "time_us")))
    # Sorted, so that the choice among simultaneous misses is deterministic.
    misses = sorted(
        map(MissedCall.from_row, rows), key=lambda miss: repr(replace(miss, decided_us=0))
    )
    return {get_key(miss.to_row()): miss for miss in misses}


def _build_finding(
    analysis_context: AnalysisContext, miss: MissedCall, measures: DatabaseRow
) -> MissFinding:
    """Build a finding from its latest `miss` and the `measures` of `select_miss_sums`."""
    call_count, unpriced_count, never_cached_count, missed_tokens = measures[:4]
    lost_usd, gain_usd, first_us, last_us = measures[4:]
    # Usage alone can show that a feature is never cached, but not how many tokens were cacheable.
    if unpriced_count == call_count or (miss.cause == "unknown" and not missed_tokens):
        lost_usd = gain_usd = None
    lost_usd, gain_usd = round_usd(lost_usd), round_usd(gain_usd)
    duration_us = last_us - first_us
    lost_usd_per_day = None
    if (
        lost_usd is not None
        and duration_us >= _MIN_DAILY_RATE_DURATION_US
        and call_count >= _MIN_DAILY_RATE_CALLS
    ):
        lost_usd_per_day = lost_usd * (call_count - 1) / call_count * DAY_US / duration_us
    character_range = None
    if miss.from_character is not None and miss.to_character is not None:
        character_range = miss.from_character, miss.to_character
    rule = analysis_context.get_cache_rule(miss.labels["provider"], miss.labels["model"])
    is_never_cached = 2 * never_cached_count > call_count
    sentences = [
        finding_messages.describe_cause(miss, rule, is_never_cached=is_never_cached),
        finding_messages.format_impact(miss, call_count, missed_tokens, lost_usd, lost_usd_per_day),
    ]
    if miss.cause == "no_breakpoint" and gain_usd is not None:
        sentences.append(finding_messages.format_savings(gain_usd))
    return MissFinding(
        service=miss.labels["service"],
        feature=miss.labels["feature"],
        cause=miss.cause,
        part=miss.part,
        change=miss.change,
        call_count=call_count,
        missed_tokens=missed_tokens,
        lost_usd=lost_usd,
        fix=finding_messages.describe_fix(miss, rule, is_never_cached=is_never_cached),
        description=" ".join(sentences),
        location=miss.location,
        lost_usd_per_day=lost_usd_per_day,
        gain_usd=gain_usd,
        is_never_cached=is_never_cached,
        unpriced_call_count=unpriced_count,
        provider_reason=miss.provider_reason,
        first_us=first_us,
        last_us=last_us,
        example=ExampleCall(
            miss.time_us,
            miss.labels["provider"],
            miss.labels["model"],
            miss.input_tokens,
            miss.block_index,
            character_range,
        ),
    )


def _get_sort_key(finding: MissFinding) -> tuple[Any, ...]:
    return (
        not finding.is_avoidable,
        -(finding.lost_usd or 0),
        -finding.missed_tokens,
        MISS_CAUSES.index(finding.cause),
        finding.service,
        finding.feature,
        str((finding.part, finding.change)),
    )
