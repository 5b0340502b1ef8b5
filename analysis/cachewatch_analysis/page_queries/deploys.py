"""Queries for versions and their deploy times, as inferred from the calls."""

from collections.abc import Iterator
from itertools import groupby
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import func, select

from cachewatch.call import HOUR_US
from cachewatch_analysis import rollup
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext

# A rollback needs an hour in which only the older version has calls, and at least this many.
_MIN_ROLLBACK_CALLS: Final = 3


class DeployEvent(Struct, frozen=True):
    time_us: int
    service: str
    environment: str | None
    version: str
    is_rollback: bool


class ReleaseSummary(Struct, frozen=True):
    service: str
    version: str
    first_us: int
    last_us: int
    call_count: int


class _VersionHour(NamedTuple):
    """One version's calls in one hour."""

    service: str
    environment: str | None
    hour_us: int
    version: str
    first_us: int
    call_count: int


def query_releases(
    analysis_context: AnalysisContext, call_filter: CallFilter
) -> list[ReleaseSummary]:
    """Return the versions, newest first, ignoring the time range and version of `call_filter`."""
    rollup.refresh_rollup(analysis_context)
    hourly = rollup.hourly_totals.c
    all_time_filter = replace(call_filter, since_us=None, until_us=None).with_labels(version=())
    first_us = func.min(hourly.first_us)
    statement = (
        select(hourly.service, hourly.version, first_us, func.max(hourly.last_us))
        .add_columns(func.sum(hourly.calls))
        .where(
            all_time_filter.build_condition(rollup.hourly_totals, "time_us"),
            hourly.version.is_not(None),
        )
        .group_by(hourly.service, hourly.version)
        .order_by(first_us.desc(), hourly.service, hourly.version)
    )
    return [ReleaseSummary(*row) for row in analysis_context.store.db.fetch_rows(statement)]


def query_deploys(analysis_context: AnalysisContext, call_filter: CallFilter) -> list[DeployEvent]:
    """Return the new versions and the rollbacks in the time range, oldest first.

    The first version of a service in an environment does not count as a deploy.
    """
    rollup.refresh_rollup(analysis_context)
    hourly, since_us = rollup.hourly_totals.c, call_filter.since_us or 0
    target_columns = (hourly.service, hourly.environment)
    first_hour_us = since_us - since_us % HOUR_US
    condition = (
        replace(call_filter, since_us=None)
        .with_labels(version=())
        .build_condition(rollup.hourly_totals, "time_us")
    )
    condition &= hourly.version.is_not(None)
    measures = (func.min(hourly.first_us), func.sum(hourly.calls))
    earlier_statement = (
        select(*target_columns, func.max(hourly.time_us), hourly.version, *measures)
        .where(condition, hourly.time_us < first_hour_us)
        .group_by(*target_columns, hourly.version)
    )
    range_statement = (
        select(*target_columns, hourly.time_us, hourly.version, *measures)
        .where(condition, hourly.time_us >= first_hour_us)
        .group_by(*target_columns, hourly.time_us, hourly.version)
    )
    hours = [
        _VersionHour(*row)
        for statement in (earlier_statement, range_statement)
        for row in analysis_context.store.db.fetch_rows(statement)
    ]
    hours.sort(key=lambda hour: (hour.service, hour.environment or "", hour.hour_us, hour.first_us))
    deploys = [
        deploy
        for _, target_hours in groupby(hours, lambda hour: hour[:2])
        for deploy in _detect_deploys(target_hours, first_hour_us)
        if deploy.time_us >= since_us
        and (call_filter.until_us is None or deploy.time_us < call_filter.until_us)
    ]
    return sorted(deploys, key=lambda deploy: deploy.time_us)


def _detect_deploys(hours: Iterator[_VersionHour], first_hour_us: int) -> Iterator[DeployEvent]:
    """Yield the deploys in `hours`, which are of one service and environment, oldest first."""
    observed_versions: set[str] = set()
    current_version, deployed_us = None, 0
    # For each version in the last hour with calls, the start of its uninterrupted run of hours.
    active_since_us: dict[str, int] = {}
    for hour_us, group in groupby(hours, lambda hour: hour.hour_us):
        rows = list(group)
        active_since_us = {
            row.version: active_since_us.get(row.version, row.first_us) for row in rows
        }
        for row in rows:
            is_new = row.version not in observed_versions
            is_restored = (
                row.version != current_version
                and len(rows) == 1
                and row.call_count >= _MIN_ROLLBACK_CALLS
            )
            if not (is_new or is_restored):
                continue
            run_start_us = active_since_us[row.version]
            time_us = run_start_us if run_start_us > deployed_us else row.first_us
            if observed_versions and hour_us >= first_hour_us:
                yield DeployEvent(time_us, row.service, row.environment, row.version, not is_new)
            observed_versions.add(row.version)
            current_version, deployed_us = row.version, time_us
