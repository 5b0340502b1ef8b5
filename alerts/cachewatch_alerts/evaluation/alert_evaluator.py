"""Incremental evaluation of stored calls into alert records, for any order of arrival.

In-order calls go directly to the live detectors. Late calls, such as imported history, start a
rebuild of their series on another thread, whose detectors replace the live ones once it catches up.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Final

import msgspec
from msgspec.structs import replace

from cachewatch_alerts.evaluation.alert_repository import AlertRepository
from cachewatch_alerts.evaluation.call_cursor import CallCursor
from cachewatch_alerts.evaluation.series_detectors import (
    STATE_FORMAT,
    AlertSnapshot,
    SeriesDetectors,
    SeriesKey,
    SeriesState,
    get_series_key,
)
from cachewatch_alerts.storage.document_store import DETECTORS_TABLE, DocumentStore, write_documents
from cachewatch_alerts.storage.models import AlertRecord
from cachewatch_analysis.query_context import AnalysisContext

_SEQ_STATE_NAME: Final = "alerts.seq"
_FORMAT_STATE_NAME: Final = "alerts.format"
# A rebuild reads every call of a series, so occasional late calls must not rerun it continuously.
# Its cooldown is proportional to its work, and is ignored if a large fraction of calls are late.
_COOLDOWN_US_PER_CALL: Final = 200
_URGENT_LATE_FRACTION: Final = 0.25
_CATCH_UP_STEP_COUNT: Final = 100


class _Rebuild(msgspec.Struct):
    series_keys: set[SeriesKey]
    cursor: CallCursor
    cancel_event: threading.Event
    future: Future[None]


def _load_detectors(analysis_context: AnalysisContext) -> SeriesDetectors:
    """Load the saved state. If its format is not `STATE_FORMAT`, mark every series for rebuild."""
    store = analysis_context.store
    if int(store.get_state(_FORMAT_STATE_NAME) or 0) == STATE_FORMAT:
        states = DocumentStore(store.db, DETECTORS_TABLE, tuple[SeriesKey, SeriesState])
        return SeriesDetectors(analysis_context, dict(states))
    detectors = SeriesDetectors(analysis_context)
    for series_key, _ in DocumentStore(store.db, DETECTORS_TABLE, tuple[SeriesKey, msgspec.Raw]):
        detectors.get_state_for_update(series_key).late_call_count = 1
    return detectors


class AlertEvaluator:
    """Not thread-safe."""

    def __init__(self, analysis_context: AnalysisContext) -> None:
        self._analysis_context = analysis_context
        self._store = store = analysis_context.store
        self.repository = AlertRepository(store.db)
        self._detectors = _load_detectors(analysis_context)
        self._saved_seq = int(store.get_state(_SEQ_STATE_NAME) or 0)
        self._cursor = CallCursor(store, self._detectors, self._saved_seq)
        self._executor = ThreadPoolExecutor(1, "alert-rebuild")
        self._rebuild: _Rebuild | None = None
        self._cooldown_until_us = 0
        self.is_behind = False

    def close(self) -> None:
        self._cancel_rebuild()
        self._executor.shutdown()

    def evaluate_new_calls(self, now_us: int) -> None:
        """Evaluate one step of new calls, and finish or start a rebuild if one is due."""
        until_seq = self._store.seq
        self._cursor.read_next_calls(until_seq, now_us)
        self.is_behind = self._cursor.seq < until_seq
        self.repository.apply_snapshots(self._take_snapshots(self._detectors), now_us)
        if self._rebuild and self._rebuild.future.done():
            rebuild, self._rebuild = self._rebuild, None
            self._finish_rebuild(rebuild, now_us)
        if self._rebuild is None and (series_keys := self._select_series_to_rebuild(now_us)):
            self._rebuild = self._start_rebuild(series_keys, now_us)
        self._detectors.advance_idle_series(self._cursor.skew_estimator.clock_lag_us_by_series)
        self.repository.apply_snapshots(self._take_snapshots(self._detectors), now_us)

    @property
    def is_rebuilding(self) -> bool:
        return self._rebuild is not None

    def has_evaluated(self, seq: int) -> bool:
        return self._cursor.seq >= seq and self._rebuild is None

    def is_provisional(self, record: AlertRecord) -> bool:
        """Return whether `record` is a `waste` alert of a series that is being rebuilt.

        Without its history a regression looks like waste, so the notification waits.
        """
        series_keys = self._rebuild.series_keys if self._rebuild else ()
        return record.alert.kind == "waste" and get_series_key(record.alert) in series_keys

    def end_rebuild_cooldown(self) -> None:
        self._cooldown_until_us = 0

    def accept_alert(self, record: AlertRecord, now_us: int) -> None:
        # A running rebuild does not include this acceptance. The next step starts another.
        self._cancel_rebuild()
        self._detectors.accept_alert(record.alert, now_us)
        self.repository.apply_snapshots(self._take_snapshots(self._detectors), now_us)
        if record.is_open:  # Its detector has not been rebuilt yet.
            record.alert = replace(record.alert, resolved_us=max(now_us, record.alert.fired_us))
        record.accepted_us = now_us
        record.end_notifications(now_us)
        self.repository.mark_changed(record)

    @property
    def has_changes(self) -> bool:
        return (
            self._cursor.seq != self._saved_seq
            or bool(self._detectors.unsaved_series_keys)
            or self.repository.records.has_changes
        )

    def write_changes(self) -> None:
        """Write the detectors, the alerts and the cursor in the caller's transaction."""
        documents = {
            msgspec.json.encode(key).decode(): (key, self._detectors.export_state(key))
            for key in self._detectors.unsaved_series_keys
        }
        write_documents(self._store.db, DETECTORS_TABLE, documents)
        self.repository.records.write_changes()
        self._store.put_state(_SEQ_STATE_NAME, str(self._cursor.seq).encode())
        self._store.put_state(_FORMAT_STATE_NAME, str(STATE_FORMAT).encode())

    def mark_committed(self) -> None:
        self._detectors.unsaved_series_keys.clear()
        self.repository.records.mark_committed()
        self._saved_seq = self._cursor.seq

    def _take_snapshots(self, detectors: SeriesDetectors) -> Iterator[AlertSnapshot]:
        """Yield new snapshots with `last_active_us` on the server's clock, for `is_notifiable`."""
        lag_us_by_series = self._cursor.skew_estimator.clock_lag_us_by_series
        for snapshot in detectors.take_snapshots():
            lag_us = lag_us_by_series.get(get_series_key(snapshot.alert), 0)
            yield replace(snapshot, last_active_us=snapshot.last_active_us + lag_us)

    def _select_series_to_rebuild(self, now_us: int) -> set[SeriesKey]:
        max_late_fraction = 0 if now_us >= self._cooldown_until_us else _URGENT_LATE_FRACTION
        return {
            series_key
            for series_key, state in self._detectors.state_by_series.items()
            if state.late_call_count > max_late_fraction * state.call_count
        }

    def _start_rebuild(self, series_keys: set[SeriesKey], now_us: int) -> _Rebuild:
        accepted_alerts = [
            record.alert
            for record in self.repository.records
            if record.accepted_us and get_series_key(record.alert) in series_keys
        ]
        detectors = SeriesDetectors(self._analysis_context, accepted_alerts=accepted_alerts)
        cursor = CallCursor(self._store, detectors, 0, series_keys)
        cancel_event = threading.Event()

        def run_rebuild() -> None:
            for _ in cursor.read_all_calls(self._cursor.seq, now_us):
                if cancel_event.is_set():
                    return
            # Catch up on this thread, so that `_finish_rebuild` blocks the alert loop only briefly.
            for _ in range(_CATCH_UP_STEP_COUNT):
                if not cancel_event.is_set():
                    cursor.read_next_calls(self._cursor.seq, now_us)

        return _Rebuild(series_keys, cursor, cancel_event, self._executor.submit(run_rebuild))

    def _finish_rebuild(self, rebuild: _Rebuild, now_us: int) -> None:
        rebuild.future.result()
        cursor, detectors = rebuild.cursor, rebuild.cursor.detectors
        while cursor.seq < self._cursor.seq:
            cursor.read_next_calls(self._cursor.seq, now_us)
        detectors.accept_remaining_alerts()
        self._detectors.adopt_rebuilt_series(detectors, rebuild.series_keys)
        first_start_us_by_series = {
            key: state.first_start_us for key, state in detectors.state_by_series.items()
        }
        self.repository.replace_series_alerts(
            first_start_us_by_series, self._take_snapshots(detectors), now_us
        )
        call_count = sum(state.call_count for state in detectors.state_by_series.values())
        self._cooldown_until_us = now_us + call_count * _COOLDOWN_US_PER_CALL

    def _cancel_rebuild(self) -> None:
        if self._rebuild:
            self._rebuild.cancel_event.set()
            self._rebuild = None
