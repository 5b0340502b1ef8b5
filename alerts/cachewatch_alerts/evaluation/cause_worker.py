"""A background worker that finds the causes of alerts, those with notifications first."""

import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from cachewatch_alerts.detection import Alert
from cachewatch_alerts.evaluation.call_cursor import CLAMPED_TIME_READER
from cachewatch_alerts.evaluation.cause_analysis import find_cause
from cachewatch_alerts.storage.models import AlertExplanation, AlertRecord
from cachewatch_analysis.query_context import AnalysisContext

_RETRY_INTERVAL_S: Final = 60
_logger: Final = logging.getLogger(__name__)


class CauseWorker:
    """Runs `find_cause` on its own thread, so that a slow or failing analysis blocks no alert."""

    def __init__(self, analysis_context: AnalysisContext) -> None:
        self._analysis_context = analysis_context
        self._executor = ThreadPoolExecutor(1, "alert-causes")
        self._queue_lock = threading.Lock()
        self._queued_alerts: list[Alert] = []  # The highest priority is last.
        self._explanation_by_alert_id: dict[str, AlertExplanation] = {}
        self._attempt_time_s_by_alert_id: dict[str, float] = {}
        self._is_running = False

    def close(self) -> None:
        with self._queue_lock:
            self._queued_alerts = []
        self._executor.shutdown()

    def fill_explanations(self, records: Iterable[AlertRecord]) -> list[AlertRecord]:
        """Set `explanation` on the `records` whose result is ready, and return those.

        The other records replace the queue, except those attempted within `_RETRY_INTERVAL_S`.
        """
        with self._queue_lock:
            explanations, self._explanation_by_alert_id = self._explanation_by_alert_id, {}
            explained: list[AlertRecord] = []
            unexplained: list[AlertRecord] = []
            for record in records:
                record.explanation = explanations.get(record.alert.id)
                (explained if record.explanation else unexplained).append(record)
            unexplained.sort(key=_get_priority)
            retry_cutoff_s = time.monotonic() - _RETRY_INTERVAL_S
            self._attempt_time_s_by_alert_id = {
                alert_id: time_s
                for alert_id, time_s in self._attempt_time_s_by_alert_id.items()
                if time_s > retry_cutoff_s
            }
            self._queued_alerts = [
                record.alert
                for record in unexplained
                if record.alert.id not in self._attempt_time_s_by_alert_id
            ]
            if self._queued_alerts and not self._is_running:
                self._is_running = True
                self._executor.submit(self._process_queue)
        return explained

    @property
    def is_idle(self) -> bool:
        with self._queue_lock:
            return not (self._is_running or self._explanation_by_alert_id)

    def _process_queue(self) -> None:
        while alert := self._dequeue_alert():
            try:
                explanation = find_cause(self._analysis_context, alert, CLAMPED_TIME_READER)
            except Exception:
                _logger.exception("Could not determine the cause of alert %s", alert.id)
            else:
                with self._queue_lock:
                    self._explanation_by_alert_id[alert.id] = explanation
                    self._attempt_time_s_by_alert_id.pop(alert.id, None)

    def _dequeue_alert(self) -> Alert | None:
        with self._queue_lock:
            self._is_running = bool(self._queued_alerts)
            if not self._queued_alerts:
                return None
            alert = self._queued_alerts.pop()
            self._attempt_time_s_by_alert_id[alert.id] = time.monotonic()
            return alert


def _get_priority(record: AlertRecord) -> tuple[bool, bool, float]:
    return (
        bool(record.notification_state_by_destination),
        record.is_open,
        record.alert.lost_usd_per_day or 0,
    )
