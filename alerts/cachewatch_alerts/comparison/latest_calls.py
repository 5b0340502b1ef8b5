"""Batched queries for the latest calls of many groups.

One query per group would take longer than evaluating the calls.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Final

from sqlalchemy import and_, func, null, or_, select, tuple_

from cachewatch.call import Call
from cachewatch.dimensions import ALERT_LABELS
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.totals import UsageGroup
from cachewatch_ingest.store import CallStore
from cachewatch_ingest.store.schema import CALL_COLUMNS, calls

type _LabelValues = tuple[str | None, ...]

_get_labels: Final = attrgetter(*ALERT_LABELS)
_LABEL_COLUMNS: Final = tuple(calls.c[name] for name in ALERT_LABELS)
_COLUMNS_WITHOUT_FINGERPRINT: Final = tuple(
    null() if column is calls.c.fingerprint else column for column in CALL_COLUMNS
)


class _WindowSearch:
    """The time window that limits one group's scan. It widens until it holds `limit` calls."""

    def __init__(self, group: UsageGroup, until_us: int, limit: int) -> None:
        self.labels: _LabelValues = tuple(group.group_key[name] for name in ALERT_LABELS)
        self._group_first_us, group_last_us = group.first_us or 0, group.last_us or 0
        self.until_us = min(until_us, group_last_us)
        group_duration_us = group_last_us - self._group_first_us
        self._window_us = 1 + 2 * limit * group_duration_us // group.totals.reported_call_count
        self.calls: list[Call] = []
        self.is_done = False

    @property
    def since_us(self) -> int:
        return self.until_us - self._window_us

    def record_result(self, window_calls: list[Call], limit: int) -> None:
        self.calls = sorted(window_calls, key=lambda call: call.end_us)
        self.is_done = len(window_calls) == limit or self.since_us <= self._group_first_us
        self._window_us *= 8


def read_latest_calls(
    store: CallStore,
    call_filter: CallFilter,
    groups_with_until_us: Iterable[tuple[UsageGroup, int]],
    limit: int,
) -> list[list[Call]]:
    """For each group, return the last `limit` calls with usage that started by its `until_us`.

    The calls are ordered by end time and have no fingerprints.
    """
    searches = [_WindowSearch(group, until_us, limit) for group, until_us in groups_with_until_us]
    # A query assigns rows to searches by their labels, so it can run only one search per group.
    while search_by_labels := {search.labels: search for search in searches if not search.is_done}:
        calls_by_labels = _query_windows(store, call_filter, list(search_by_labels.values()), limit)
        for labels, search in search_by_labels.items():
            search.record_result(calls_by_labels[labels], limit)
    return [search.calls for search in searches]


def _query_windows(
    store: CallStore, call_filter: CallFilter, searches: Sequence[_WindowSearch], limit: int
) -> defaultdict[_LabelValues, list[Call]]:
    start_us, newest_first = calls.c.start_us, (calls.c.start_us.desc(), calls.c.key)
    # Unlike the disjunction of `search_conditions`, this lets the database skip rows.
    pruning_condition = and_(
        start_us.between(
            min(search.since_us for search in searches), max(search.until_us for search in searches)
        ),
        calls.c.feature.in_({search.labels[ALERT_LABELS.index("feature")] for search in searches}),
    )
    search_conditions = (
        and_(
            *(column == label for column, label in zip(_LABEL_COLUMNS, search.labels, strict=True)),
            start_us.between(search.since_us, search.until_us),
        )
        for search in searches
    )
    recency_rank = func.row_number().over(partition_by=_LABEL_COLUMNS, order_by=newest_first)
    ranked = (
        select(calls.c.key, start_us, recency_rank.label("recency_rank"))
        .where(pruning_condition, call_filter.build_condition(calls))
        .where(calls.c.cache_read_tokens.is_not(None), or_(*search_conditions))
        .subquery("ranked")
    )
    latest_keys = select(ranked.c.key, ranked.c.start_us).where(ranked.c.recency_rank <= limit)
    statement = select(*_COLUMNS_WITHOUT_FINGERPRINT).where(
        pruning_condition, tuple_(calls.c.key, start_us).in_(latest_keys)
    )
    calls_by_labels: defaultdict[_LabelValues, list[Call]] = defaultdict(list)
    for call in Call.from_rows(store.db.fetch_rows(statement.order_by(*newest_first))):
        calls_by_labels[_get_labels(call)].append(call)
    return calls_by_labels
