"""Queries over the time windows that `rollup.query_recent_windows` returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Subquery, case, func, select, union_all

from cachewatch.call import UNTAGGED
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store.schema import calls


class RecentCallGroup(NamedTuple):
    """Calls that are equal in every attribute that the checks examine."""

    # The first six fields are named after columns of `calls`.
    service: str
    source: str
    provider: str
    model: str
    status: str
    flags: int
    has_cache_counts: bool
    has_unreported_input: bool
    has_version: bool
    has_feature: bool
    has_fingerprint: bool
    call_count: int
    last_us: int


def select_calls_in_windows(
    windows: Sequence[CallFilter], *columns: ColumnElement[Any]
) -> Subquery:
    # One SELECT per window, because the database prunes old rows for a range but not for an OR.
    return union_all(
        *(select(*columns).where(window.build_condition(calls)) for window in windows)
    ).subquery()


def query_call_groups(
    analysis_context: AnalysisContext, windows: Sequence[CallFilter]
) -> list[RecentCallGroup]:
    stored_columns = [calls.c[name] for name in RecentCallGroup._fields[:6]]
    conditions = {
        "has_cache_counts": calls.c.cache_read_tokens.is_not(None),
        "has_unreported_input": calls.c.unreported_input_tokens.is_not(None),
        "has_version": calls.c.version.is_not(None),
        "has_feature": calls.c.feature != UNTAGGED,
        "has_fingerprint": calls.c.fingerprint.is_not(None),
    }
    boolean_columns = [
        case((condition, 1), else_=0).label(name) for name, condition in conditions.items()
    ]
    recent = select_calls_in_windows(windows, *stored_columns, *boolean_columns, calls.c.start_us)
    *keys, start_us = recent.c
    statement = select(*keys, func.count(), func.max(start_us)).group_by(*keys)
    return [RecentCallGroup(*row) for row in analysis_context.store.db.fetch_rows(statement)]
