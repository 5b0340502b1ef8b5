"""All alert records, updated from the detectors' snapshots."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from cachewatch_alerts.evaluation.series_detectors import (
    AlertSnapshot,
    SeriesKey,
    get_series_key,
    is_same_incident,
)
from cachewatch_alerts.storage.document_store import ALERTS_TABLE, DocumentStore
from cachewatch_alerts.storage.models import AlertRecord
from cachewatch_ingest.store import Database


class AlertRepository:
    def __init__(self, db: Database) -> None:
        self.records = DocumentStore(db, ALERTS_TABLE, AlertRecord)
        # Keyed by the detector's `alert.id`, which can differ from `record.id` after a rebuild.
        self._record_by_alert_id = {record.alert.id: record for record in self.records}

    def mark_changed(self, record: AlertRecord) -> None:
        self.records.put_document(record.id, record)

    def apply_snapshots(self, snapshots: Iterable[AlertSnapshot], now_us: int) -> None:
        for snapshot in snapshots:
            self._upsert_record(self._record_by_alert_id.get(snapshot.alert.id), snapshot, now_us)

    def replace_series_alerts(
        self,
        first_start_us_by_series: Mapping[SeriesKey, int],
        snapshots: Iterable[AlertSnapshot],
        now_us: int,
    ) -> None:
        """Replace the alerts of the rebuilt series with `snapshots`, keeping notification state."""
        unmatched_by_series: dict[SeriesKey, list[AlertRecord]] = defaultdict(list)
        for record in self.records:
            if get_series_key(record.alert) in first_start_us_by_series:
                unmatched_by_series[get_series_key(record.alert)].append(record)
                self._record_by_alert_id.pop(record.alert.id, None)
        # Latest first, so that an open record is matched with the open alert.
        for snapshot in sorted(snapshots, key=lambda snapshot: -snapshot.alert.fired_us):
            candidates = unmatched_by_series[get_series_key(snapshot.alert)]
            matching_record = max(
                (record for record in candidates if is_same_incident(record.alert, snapshot.alert)),
                key=lambda record: record.alert.fired_us,
                default=None,
            )
            if matching_record:
                candidates.remove(matching_record)
                if matching_record.alert.id != snapshot.alert.id:
                    matching_record.explanation = None
            self._upsert_record(matching_record, snapshot, now_us)
        for series_key, records in unmatched_by_series.items():
            for record in records:
                self._retract_record(record, first_start_us_by_series[series_key], now_us)

    def _upsert_record(
        self, record: AlertRecord | None, snapshot: AlertSnapshot, now_us: int
    ) -> None:
        alert = snapshot.alert
        if record is None:
            record_id = alert.id
            # The id can belong to a record that a rebuild matched with another alert.
            while self.records.get_document(record_id):
                record_id += "0"
            record = AlertRecord(id=record_id, alert=alert, last_active_us=snapshot.last_active_us)
        if alert.resolved_us is not None:
            record.closed_us = record.closed_us or now_us
        elif record.closed_us is not None:  # Late calls show that the alert is still open.
            record.closed_us = record.accepted_us = None
            record.notification_state_by_destination = {
                destination: state
                for destination, state in record.notification_state_by_destination.items()
                if state.stage != "ended"
            }
        record.alert, record.last_active_us = alert, snapshot.last_active_us
        record.is_closed_by_inactivity = snapshot.is_closed_by_inactivity
        self._record_by_alert_id[alert.id] = record
        self.mark_changed(record)

    def _retract_record(self, record: AlertRecord, first_start_us: int, now_us: int) -> None:
        """Delete a `record` that the rebuild did not reproduce.

        If it was notified or accepted, or its calls have expired, keep it as resolved instead.
        """
        has_expired_calls = not first_start_us or record.alert.began_us < first_start_us
        is_notified = any(
            state.stage != "waiting" for state in record.notification_state_by_destination.values()
        )
        if not (has_expired_calls or is_notified or record.accepted_us):
            self.records.remove_document(record.id)
        elif record.is_open:
            record.alert = replace(record.alert, resolved_us=max(now_us, record.alert.fired_us))
            record.closed_us = now_us
            record.end_notifications(now_us)
            self.mark_changed(record)
