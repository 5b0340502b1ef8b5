"""Incremental classification of stored calls into the tables of `misses.tables`.

Calls are classified in order of `start_us`. The classifier's state is checkpointed, more densely
near the latest call. A late, merged or deleted call restarts classification from the last
checkpoint before it, so the result depends neither on arrival order nor on restarts.
"""

from typing import Final

from msgspec import Struct, msgpack
from sqlalchemy import func, select

from cachewatch.call import HOUR_US
from cachewatch.dimensions import FILTER_LABELS
from cachewatch_analysis.materialized_view import update_materialized_view
from cachewatch_analysis.misses.classifier_state import PromptIndex
from cachewatch_analysis.misses.miss_classifier import MissClassifier
from cachewatch_analysis.misses.tables import (
    CAUSE_COLUMNS,
    MissedCall,
    hourly_misses,
    miss_checkpoints,
    missed_calls,
    select_miss_sums,
    select_missed_calls,
)
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store import StoreChanges
from cachewatch_ingest.store.database import to_arrow
from cachewatch_ingest.store.schema import calls, floor_time_us

_REVISION: Final = 3
_MAX_TIME_US: Final = 2**62
_MAX_CALLS_PER_TRANSACTION: Final = 400_000
_MAX_CALLS_PER_PAGE: Final = 25_000
_MIN_CALLS_PER_CHECKPOINT: Final = 2000
# Each checkpoint is about this many times as many calls behind the latest call as the next one.
_CHECKPOINT_RATIO: Final = 6


class _ClassificationCursor(Struct, array_like=True):
    pending_since_us: int = 0  # Classifications from this time on are missing or stale.
    oldest_us: int = 0  # The start of the oldest stored call.


def refresh_classifications(
    analysis_context: AnalysisContext, max_calls: int | None = None
) -> bool:
    """Classify the pending calls, or about `max_calls` of them. Return true if none remain."""
    if max_calls is not None:
        return _classify_pending_calls(analysis_context, max_calls, None)
    # Stop at the latest call stored so far, or continuous ingest could block the caller forever.
    ((latest_us,),) = analysis_context.store.db.fetch_rows(select(func.max(calls.c.start_us)))
    while not _classify_pending_calls(analysis_context, _MAX_CALLS_PER_TRANSACTION, latest_us):
        pass
    return True


def _classify_pending_calls(
    analysis_context: AnalysisContext, max_calls: int, target_us: int | None
) -> bool:
    """Run one transaction. Return true if no call up to `target_us` (None: any time) is pending."""
    store = analysis_context.store
    cache_key = f"{_REVISION}/{analysis_context.prices.digest}/{analysis_context.rules.revision}"
    tables = (missed_calls, hourly_misses, miss_checkpoints)
    seq = store.seq  # Read first, because the transaction does not see later commits.
    with update_materialized_view(analysis_context, "misses", cache_key, tables) as state:
        cursor = (
            msgpack.decode(state.encoded_cursor, type=_ClassificationCursor)
            if state.encoded_cursor
            else _ClassificationCursor()
        )
        if seq > state.seq:
            _apply_store_changes(analysis_context, store.get_changes(state.seq, seq), cursor)
            state.seq = seq
        if cursor.pending_since_us < _MAX_TIME_US:
            cursor.pending_since_us = _ClassificationPass(
                analysis_context, state.seq, cursor.pending_since_us
            ).classify_calls(max_calls)
        state.encoded_cursor = msgpack.encode(cursor)
        return cursor.pending_since_us > (_MAX_TIME_US - 1 if target_us is None else target_us)


def _apply_store_changes(
    analysis_context: AnalysisContext, changes: StoreChanges, cursor: _ClassificationCursor
) -> None:
    """Delete the rows of expired calls, and rewind `cursor` to the earliest of `changes`."""
    db, removed_hours_us = analysis_context.store.db, changes.removed_hours_us
    oldest_us = db.fetch_rows(select(func.min(calls.c.start_us)))[0][0]
    if oldest_us is None:
        oldest_us, cursor.pending_since_us = 0, 0
    elif oldest_us > cursor.oldest_us:
        # Retention deleted calls. The remaining ones keep their classifications, which could not
        # be recomputed without the deleted calls.
        removed_hours_us = [hour_us for hour_us in removed_hours_us if hour_us > oldest_us]
        db.delete_rows(missed_calls, missed_calls.c.time_us < oldest_us)
        db.delete_rows(miss_checkpoints, miss_checkpoints.c.time_us <= oldest_us)
        _rebuild_hourly_misses(analysis_context, 0, oldest_us + HOUR_US)
    cursor.oldest_us = oldest_us
    stale_us = changes.earliest_added_us or _MAX_TIME_US
    if removed_hours_us and removed_hours_us[0] < stale_us:
        stale_us = _find_first_stale_us(analysis_context, removed_hours_us[0], stale_us)
    cursor.pending_since_us = min(cursor.pending_since_us, stale_us)


def _find_first_stale_us(analysis_context: AnalysisContext, hour_us: int, added_us: int) -> int:
    """Return the time from which to reclassify after a merge removed a call in `hour_us`.

    Only the hour of the removed call is known. The last checkpoint up to `added_us` is still
    valid if the number of calls before it is unchanged.
    """
    db, columns = analysis_context.store.db, miss_checkpoints.c
    statement = select(columns.time_us, columns.calls).where(columns.time_us <= added_us)
    checkpoints = [(0, 0), *db.fetch_rows(statement)]
    from_us, from_count = max(checkpoint for checkpoint in checkpoints if checkpoint[0] <= hour_us)
    to_us, to_count = max(checkpoints)
    ((stored_count,),) = db.fetch_rows(
        select(func.count()).where(calls.c.start_us.between(from_us, to_us - 1))
    )
    return max(to_us, hour_us) if stored_count == to_count - from_count else hour_us


class _ClassificationPass:
    """Classifies the calls up to `seq`, from the last checkpoint at or before `since_us`."""

    def __init__(self, analysis_context: AnalysisContext, seq: int, since_us: int) -> None:
        self._analysis_context, self._db = analysis_context, analysis_context.store.db
        self._is_visible = calls.c.seq <= seq
        columns = miss_checkpoints.c
        self._db.delete_rows(miss_checkpoints, columns.time_us > since_us)
        # The time and the call count of each checkpoint, oldest first.
        self._checkpoints: list[tuple[int, int]] = self._db.fetch_rows(
            select(columns.time_us, columns.calls).order_by(columns.time_us)
        )
        self._cursor_us, prompt_index = 0, PromptIndex()
        if self._checkpoints:
            self._cursor_us = self._checkpoints[-1][0]
            statement = select(columns.memory).where(columns.time_us == self._cursor_us)
            prompt_index = PromptIndex.from_bytes(self._db.fetch_rows(statement)[0][0])
        self._classifier = MissClassifier(analysis_context, prompt_index)
        is_stale = missed_calls.c.decided_us >= self._cursor_us
        ((first_us,),) = self._db.fetch_rows(
            select(func.min(missed_calls.c.time_us)).where(is_stale)
        )
        self._first_modified_us = _MAX_TIME_US if first_us is None else first_us
        if first_us is not None:
            self._db.delete_rows(missed_calls, is_stale)

    def classify_calls(self, max_calls: int) -> int:
        """Classify about `max_calls` calls, and return the time from which calls are pending."""
        prompt_index = self._classifier.prompt_index
        ((pending_count,),) = self._db.fetch_rows(
            select(func.count()).where(self._is_visible, calls.c.start_us >= self._cursor_us)
        )
        total_count = prompt_index.call_count + pending_count
        stop_count = prompt_index.call_count + max_calls
        while self._cursor_us < _MAX_TIME_US and prompt_index.call_count < stop_count:
            page_size = total_count - prompt_index.call_count
            # Pages shrink towards the latest call, so that a checkpoint lies shortly before it.
            if page_size > _MIN_CALLS_PER_CHECKPOINT:
                page_size -= page_size // _CHECKPOINT_RATIO
            self._classify_page(
                min(page_size, _MAX_CALLS_PER_PAGE, stop_count - prompt_index.call_count)
            )
            call_count = prompt_index.call_count
            unsaved_count = call_count - (self._checkpoints[-1][1] if self._checkpoints else 0)
            min_unsaved_count = max(
                _MIN_CALLS_PER_CHECKPOINT, (_CHECKPOINT_RATIO - 2) * (total_count - call_count)
            )
            should_save = unsaved_count >= min_unsaved_count or call_count >= stop_count
            if should_save and self._cursor_us < _MAX_TIME_US:
                self._save_checkpoint()
        provisional_misses = self._classifier.get_provisional_misses()
        for miss in provisional_misses:
            miss.decided_us = _MAX_TIME_US  # So that the next pass replaces the row.
        self._insert_misses(provisional_misses)
        if self._first_modified_us < _MAX_TIME_US:
            _rebuild_hourly_misses(self._analysis_context, self._first_modified_us, _MAX_TIME_US)
        return self._cursor_us

    def _classify_page(self, page_size: int) -> None:
        """Classify `page_size` calls, and any others with the same start as the last of them.

        A page never splits the calls of one start time, because the cursor is a time.
        """
        is_pending = self._is_visible & (calls.c.start_us >= self._cursor_us)
        starts = select(calls.c.start_us).where(is_pending).order_by(calls.c.start_us)
        boundary_rows = self._db.fetch_rows(starts.offset(max(page_size - 1, 0)).limit(2))
        self._cursor_us = boundary_rows[0][0] + 1 if len(boundary_rows) == 2 else _MAX_TIME_US
        for batch in self._analysis_context.store.scan_calls(
            is_pending & (calls.c.start_us < self._cursor_us), batch_size=2048
        ):
            for call in batch:
                self._classifier.classify_call(call)
        self._insert_misses(self._classifier.final_misses)
        self._classifier.final_misses = []

    def _insert_misses(self, misses: list[MissedCall]) -> None:
        if misses:
            first_us = min(miss.time_us for miss in misses)
            self._first_modified_us = min(self._first_modified_us, first_us)
            rows = [miss.to_row() for miss in misses]
            self._db.insert_rows(missed_calls, to_arrow(missed_calls, rows))

    def _save_checkpoint(self) -> None:
        """Insert a checkpoint at the cursor, and prune older ones to a geometric spacing."""
        prompt_index = self._classifier.prompt_index
        call_count = prompt_index.call_count
        row = (self._cursor_us, call_count, prompt_index.to_bytes())
        self._db.insert_rows(miss_checkpoints, to_arrow(miss_checkpoints, [row]))
        candidates, retained = [*self._checkpoints], [(self._cursor_us, call_count)]
        while candidates:
            checkpoint = candidates.pop()
            # A checkpoint is redundant if its two neighbours are within `_CHECKPOINT_RATIO`.
            older_lag_count = call_count - (candidates[-1][1] if candidates else 0)
            newer_lag_count = call_count - retained[-1][1] + _MIN_CALLS_PER_CHECKPOINT
            if len(retained) == 1 or older_lag_count > _CHECKPOINT_RATIO * newer_lag_count:
                retained.append(checkpoint)
        self._checkpoints = retained[::-1]
        retained_times_us = [time_us for time_us, _ in retained]
        self._db.delete_rows(miss_checkpoints, miss_checkpoints.c.time_us.not_in(retained_times_us))


def _rebuild_hourly_misses(analysis_context: AnalysisContext, since_us: int, until_us: int) -> None:
    """Recompute `hourly_misses` from the hour of `since_us` to that of `until_us`, exclusive."""
    db = analysis_context.store.db
    bounds_us = since_us - since_us % HOUR_US, until_us - until_us % HOUR_US - 1
    source = select_missed_calls(missed_calls.c.time_us.between(*bounds_us)).subquery("miss_rows")
    hour_us = floor_time_us(source.c.time_us).label("hour_us")
    db.delete_rows(hourly_misses, hourly_misses.c.time_us.between(*bounds_us))
    sums = select_miss_sums(
        source, hour_us, *(source.c[name] for name in (*FILTER_LABELS, *CAUSE_COLUMNS))
    )
    db.insert_from_select(hourly_misses, sums.order_by(hour_us))
