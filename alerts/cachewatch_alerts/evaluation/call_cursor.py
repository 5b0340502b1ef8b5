"""Readers and a cursor that pass each stored call to the detectors once, ordered by end time."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import Final

from sqlalchemy import ColumnElement, and_, case, func, select, true

from cachewatch.call import MINUTE_US, Call
from cachewatch_alerts.evaluation.clock_skew import ClockSkewEstimator
from cachewatch_alerts.evaluation.series_detectors import ClampedCall, SeriesDetectors, SeriesKey
from cachewatch_alerts.notification.policy import ACTIVE_WINDOW_US
from cachewatch_ingest.store import CallStore
from cachewatch_ingest.store.database import DatabaseRow
from cachewatch_ingest.store.schema import CALL_COLUMNS, calls

MAX_CALLS_PER_STEP: Final = 40_000
_CALLS_PER_BATCH: Final = 10_000
_CLOCK_TOLERANCE_US: Final = MINUTE_US
_UNLIMITED_TOLERANCE_US: Final = 2**52


class OrderedCallReader:
    """Reads calls ordered by end time. One that ends after `max_end_us` is shifted to end then."""

    def __init__(self, max_end_us: ColumnElement[int]) -> None:
        self._statement = select(*CALL_COLUMNS, (calls.c.end_us - max_end_us).label("ahead_us"))
        self.end_us = case((calls.c.end_us > max_end_us, max_end_us), else_=calls.c.end_us)
        self._order_columns = self.end_us, calls.c.start_us, calls.c.key

    def read_batches(
        self, store: CallStore, condition: ColumnElement[bool]
    ) -> Iterator[list[Call]]:
        statement = self._statement.where(condition).order_by(*self._order_columns)
        return map(_build_calls, store.db.stream_batches(statement, _CALLS_PER_BATCH))

    def read_latest_calls(
        self, store: CallStore, condition: ColumnElement[bool], until_us: int, limit: int
    ) -> list[Call]:
        """Return the last `limit` calls that ended by `until_us`, oldest first."""
        statement = self._statement.where(condition, self.end_us <= until_us)
        newest_first = statement.order_by(*(column.desc() for column in self._order_columns))
        return _build_calls(store.db.fetch_rows(newest_first.limit(limit))[::-1])


RAW_TIME_READER: Final = OrderedCallReader(calls.c.first_seq + _UNLIMITED_TOLERANCE_US)
# A call cannot end after its arrival time, `first_seq`. Unless it is clamped, a timestamp from a
# fast clock makes all later calls look late.
CLAMPED_TIME_READER: Final = OrderedCallReader(calls.c.first_seq + _CLOCK_TOLERANCE_US)


def _build_calls(rows: list[DatabaseRow]) -> list[Call]:
    batch = Call.from_rows(row[:-1] for row in rows)
    for index, row in enumerate(rows):
        if (ahead_us := row[-1]) > 0:
            (batch[index],) = ClampedCall.from_rows([row[:-1]])
            batch[index].start_us -= ahead_us
    return batch


class CallCursor:
    """Passes `detectors` the calls that arrived after `seq`, of `series_keys` or of all series.

    A call that is merged with a duplicate keeps its `first_seq`, so it is not read again.
    """

    def __init__(
        self,
        store: CallStore,
        detectors: SeriesDetectors,
        seq: int,
        series_keys: Collection[SeriesKey] | None = None,
    ) -> None:
        self.seq = seq
        self.detectors = detectors
        self.skew_estimator = ClockSkewEstimator()
        self._store = store
        self._series_keys = series_keys
        self._series_condition: ColumnElement[bool] = true()
        if series_keys is not None:
            services, features = (set(labels) for labels in zip(*series_keys, strict=True))
            self._series_condition = calls.c.service.in_(services) & calls.c.feature.in_(features)

    def read_next_calls(self, until_seq: int, now_us: int) -> None:
        """Advance towards `until_seq` by about `MAX_CALLS_PER_STEP` recent calls at most.

        If the step has more old calls than that, count them as late and leave them to a rebuild.
        """
        if until_seq <= self.seq:
            return
        recent_since_us = now_us - ACTIVE_WINDOW_US
        is_recent = CLAMPED_TIME_READER.end_us >= recent_since_us
        until_seq, old_call_count = self._plan_step(until_seq, is_recent)
        condition = self._build_arrival_condition(until_seq)
        deferred_counts = []
        if old_call_count > MAX_CALLS_PER_STEP:
            series_columns = calls.c.service, calls.c.feature
            statement = select(*series_columns, func.count()).where(condition, ~is_recent)
            deferred_counts = self._store.db.fetch_rows(statement.group_by(*series_columns))
            condition &= is_recent
        batches = list(CLAMPED_TIME_READER.read_batches(self._store, condition))
        self.seq = until_seq  # Set first, so that no call is evaluated twice after an exception.
        for service, feature, call_count in deferred_counts:
            series_key = service, feature
            if self._series_keys is None or series_key in self._series_keys:
                self.detectors.get_state_for_update(series_key).late_call_count += call_count
        self.skew_estimator.record_arrivals(list(chain.from_iterable(batches)), now_us)
        for batch in batches:
            self._observe_batch(batch, recent_since_us)

    def read_all_calls(self, until_seq: int, now_us: int) -> Iterator[None]:
        """Advance to `until_seq` in one ordered pass, yielding after each batch."""
        condition = self._build_arrival_condition(until_seq)
        for batch in CLAMPED_TIME_READER.read_batches(self._store, condition):
            self._observe_batch(batch, now_us - ACTIVE_WINDOW_US)
            yield
        self.seq = until_seq

    def _observe_batch(self, batch: list[Call], recent_since_us: int) -> None:
        if (series_keys := self._series_keys) is not None:
            batch = [call for call in batch if (call.service, call.feature) in series_keys]
        self.detectors.observe_calls(batch, recent_since_us)

    def _build_arrival_condition(self, until_seq: int) -> ColumnElement[bool]:
        first_seq = calls.c.first_seq
        return and_(self._series_condition, first_seq > self.seq, first_seq <= until_seq)

    def _plan_step(self, until_seq: int, is_recent: ColumnElement[bool]) -> tuple[int, int]:
        """Return the sequence number at which the step ends, and its number of old calls."""
        statement = (
            select(calls.c.first_seq, func.count(), func.sum(case((is_recent, 1), else_=0)))
            .where(self._build_arrival_condition(until_seq))
            .group_by(calls.c.first_seq)
            .order_by(calls.c.first_seq)
        )
        total_recent_count = total_old_count = 0
        for seq, call_count, recent_count in self._store.db.fetch_rows(statement):
            total_recent_count += recent_count
            total_old_count += call_count - recent_count
            if total_recent_count >= MAX_CALLS_PER_STEP:
                return seq, total_old_count
        return until_seq, total_old_count
