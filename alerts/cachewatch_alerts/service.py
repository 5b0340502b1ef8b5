"""`AlertService`, the interface of the alerts layer to the server, commands and dashboard."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import filterfalse
from typing import Final

import msgspec
import xxhash

from cachewatch.call import SECOND_US, get_now_us
from cachewatch_alerts.evaluation.alert_evaluator import AlertEvaluator
from cachewatch_alerts.evaluation.cause_worker import CauseWorker
from cachewatch_alerts.notification.config import AlertsConfig
from cachewatch_alerts.notification.dispatch import NotificationDispatcher
from cachewatch_alerts.notification.outbox import Outbox
from cachewatch_alerts.storage.document_store import MIGRATIONS, MUTES_TABLE, DocumentStore
from cachewatch_alerts.storage.models import (
    AlertError,
    AlertRecord,
    AlertView,
    Delivery,
    DeliveryCounts,
    Mute,
    is_alert_selected,
    to_alert_view,
)
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store.migrations import apply_migrations

# A crash between saves loses nothing: the calls since the last save are evaluated again.
_SAVE_INTERVAL_US: Final = 30 * SECOND_US
_POLL_INTERVAL_S: Final = 0.02


class AlertService:
    """Thread-safe. It sends no alert notification until `run_cycle` has been called."""

    def __init__(
        self, analysis_context: AnalysisContext, config: AlertsConfig, dashboard_url: str
    ) -> None:
        self._store = analysis_context.store
        db = analysis_context.store.db
        apply_migrations(db, "alerts", MIGRATIONS)
        self._state_lock = threading.RLock()
        self._evaluator = AlertEvaluator(analysis_context)
        self._repository = self._evaluator.repository
        self._mutes = DocumentStore(db, MUTES_TABLE, Mute)
        self._cause_worker = CauseWorker(analysis_context)
        self._dispatcher = NotificationDispatcher(config, dashboard_url)
        self._outbox = Outbox(db, self._dispatcher.notifier_by_destination)
        self._unsaved_deliveries: list[Delivery] = []
        self._last_save_us = 0
        self._is_loop_running = False
        self._is_closed = False

    def run_cycle(self, now_us: int) -> None:
        """Evaluate a bounded number of new calls, and enqueue the notifications that are due."""
        with self._state_lock:
            if self._is_closed:
                return
            self._is_loop_running = True
            self._outbox.start_workers()
            try:
                self._evaluator.evaluate_new_calls(now_us)
            finally:  # An error in new calls must not delay notifications of existing alerts.
                self._fill_explanations()
                records = filterfalse(self._evaluator.is_provisional, self._repository.records)
                self._unsaved_deliveries += self._dispatcher.create_due_deliveries(
                    records, self._list_active_mutes(now_us), now_us, self._repository.mark_changed
                )
                is_save_due = abs(now_us - self._last_save_us) >= _SAVE_INTERVAL_US
                if self._unsaved_deliveries or is_save_due:
                    self._save_changes()
                    self._last_save_us = now_us

    def wait_until_evaluated(self, timeout_s: float = math.inf) -> None:
        """Block until the calls stored so far are evaluated and their alerts have causes.

        Returns after `timeout_s` without an error. Sends no notification.
        """
        until_seq = self._store.seq
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s:
            with self._state_lock:
                if self._is_closed:
                    return
                if not self._is_loop_running:
                    self._evaluator.end_rebuild_cooldown()
                if not (self._is_loop_running and self._evaluator.has_evaluated(until_seq)):
                    self._evaluator.evaluate_new_calls(get_now_us())
                self._fill_explanations()
                if self._evaluator.has_evaluated(until_seq) and self._cause_worker.is_idle:
                    return
            time.sleep(_POLL_INTERVAL_S)

    @property
    def is_behind(self) -> bool:
        """Whether the last cycle left calls unevaluated, so the next should run immediately."""
        return self._evaluator.is_behind

    @property
    def is_in_group_wait(self) -> bool:
        """Whether a notification is due within seconds, so cycles should not be deferred."""
        return self._dispatcher.is_in_group_wait

    @property
    def is_rebuilding(self) -> bool:
        """Whether series with late calls are being evaluated again in the background."""
        return self._evaluator.is_rebuilding

    def close(self) -> None:
        self._outbox.close()
        with self._state_lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._evaluator.close()
            self._cause_worker.close()
            self._save_changes()

    def list_alerts(self, call_filter: CallFilter) -> list[AlertView]:
        """Return the matching alerts that were open in the time range, ordered by `fired_us`."""
        self._evaluate_unless_loop_is_running()
        with self._state_lock:
            deliveries_by_alert = self._outbox.get_deliveries_by_alert()
            mutes = self._list_active_mutes(get_now_us())
            views = []
            for record in self._repository.records:
                if is_alert_selected(record.alert, call_filter):
                    view = to_alert_view(record)
                    view.deliveries = deliveries_by_alert.get(record.id, [])
                    view.muted_until_us = max(
                        (mute.until_us for mute in mutes if mute.matches_record(record)),
                        default=None,
                    )
                    views.append(view)
        return sorted(views, key=lambda view: (view.alert.fired_us, view.id))

    def add_mute(
        self,
        duration_us: int,
        *,
        service: str | None = None,
        feature: str | None = None,
        alert_id: str | None = None,
    ) -> Mute:
        """Mute the alerts that match `service`, `feature` and `alert_id`; None matches any.

        Replaces an existing mute with the same scope. Raises `AlertError` if `duration_us` is not
        positive or `alert_id` is unknown.
        """
        if duration_us <= 0:
            raise AlertError("The duration of a mute must be greater than zero.")
        with self._state_lock:
            if alert_id is not None:
                self._require_record(alert_id)
            scope = msgspec.json.encode((service, feature, alert_id))
            mute = Mute(
                id=xxhash.xxh3_64_hexdigest(scope)[:8],
                until_us=get_now_us() + duration_us,
                service=service,
                feature=feature,
                alert_id=alert_id,
            )
            self._mutes.put_document(mute.id, mute)
            self._save_changes()
            return mute

    def remove_mutes(self, mute_or_alert_id: str | None = None) -> list[Mute]:
        """Remove and return the active mutes that have `mute_or_alert_id`, or all if it is None."""
        with self._state_lock:
            removed_mutes = [
                mute
                for mute in self.list_mutes()
                if mute_or_alert_id in (None, mute.id, mute.alert_id)
            ]
            for mute in removed_mutes:
                self._mutes.remove_document(mute.id)
            self._save_changes()
            return removed_mutes

    def list_mutes(self) -> list[Mute]:
        with self._state_lock:
            return self._list_active_mutes(get_now_us())

    def accept_alert(self, alert_id: str) -> AlertView:
        """Accept an open alert without a notification, making its calls the feature's baseline.

        Raises `AlertError` if the alert is unknown or resolved.
        """
        with self._state_lock:
            record = self._require_record(alert_id)
            if record.is_open:
                self._evaluator.accept_alert(record, get_now_us())
                self._save_changes()
            elif not record.accepted_us:
                raise AlertError(f"Alert {alert_id} is already resolved and cannot be accepted.")
            return to_alert_view(record)

    def send_test_notifications(self) -> list[Delivery]:
        """Send a test notification to each destination, without retries, and return the results."""
        with ThreadPoolExecutor(16) as executor:
            deliveries = self._dispatcher.create_test_deliveries()
            return list(executor.map(self._outbox.send_once, deliveries))

    def get_is_unsigned_by_destination(self) -> dict[str, bool]:
        """Map the name of each destination to whether its notifier lacks a signing secret."""
        notifiers = self._dispatcher.notifier_by_destination
        return {name: notifier.is_unsigned for name, notifier in notifiers.items()}

    def get_delivery_counts(self) -> dict[str, DeliveryCounts]:
        """Return the counts by destination name, without waiting for a running cycle."""
        return self._outbox.get_delivery_counts()

    def _evaluate_unless_loop_is_running(self) -> None:
        if not self._is_loop_running:
            self.wait_until_evaluated()

    def _require_record(self, alert_id: str) -> AlertRecord:
        self._evaluate_unless_loop_is_running()
        record = self._repository.records.get_document(alert_id)
        if record is None:
            raise AlertError(f"There is no alert {alert_id!r}. See `cachewatch alerts list`.")
        return record

    def _list_active_mutes(self, now_us: int) -> list[Mute]:
        active_mutes = (mute for mute in self._mutes if mute.until_us > now_us)
        return sorted(active_mutes, key=lambda mute: mute.until_us)

    def _fill_explanations(self) -> None:
        unexplained = (record for record in self._repository.records if record.is_missing_cause)
        for record in self._cause_worker.fill_explanations(unexplained):
            self._repository.mark_changed(record)

    def _save_changes(self) -> None:
        """Use one transaction, so after a crash a notification is still due or in the outbox."""
        if not (self._evaluator.has_changes or self._mutes.has_changes or self._unsaved_deliveries):
            return
        with self._store.db.transaction():
            self._evaluator.write_changes()
            self._mutes.write_changes()
            self._outbox.write_deliveries(self._unsaved_deliveries)
        self._evaluator.mark_committed()
        self._mutes.mark_committed()
        self._outbox.enqueue_deliveries(self._unsaved_deliveries)
        self._unsaved_deliveries = []
