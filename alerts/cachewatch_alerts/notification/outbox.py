"""The persistent queue of deliveries, with retries.

Each destination has its own worker thread, so that an unreachable one blocks no other.
"""

import logging
import random
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from msgspec.structs import replace

from cachewatch.call import DAY_US, SECOND_US, get_now_us
from cachewatch_alerts.notification.http_transport import DeliveryAttemptResult, post_message
from cachewatch_alerts.notification.notifier_protocol import Notifier
from cachewatch_alerts.storage.document_store import (
    DELIVERIES_TABLE,
    DocumentStore,
    write_documents,
)
from cachewatch_alerts.storage.models import Delivery, DeliveryCounts
from cachewatch_ingest.store import Database

MAX_RETRY_AGE_US: Final = 3 * DAY_US
_MAX_BACKOFF_S: Final = 300
_CLOSE_TIMEOUT_S: Final = 3
_logger: Final = logging.getLogger(__name__)


class Outbox:
    """Delivers at least once: the result of an attempt is saved only after the request."""

    def __init__(self, db: Database, notifier_by_destination: Mapping[str, Notifier]) -> None:
        self._db = db
        self._notifier_by_destination = notifier_by_destination
        self._queue_condition = threading.Condition()
        self._deliveries = DocumentStore(db, DELIVERIES_TABLE, Delivery)
        self._gone_destinations: set[str] = set()  # Those that responded with HTTP 410 Gone.
        self._workers: list[threading.Thread] | None = None
        self._stop_event = threading.Event()
        self._is_closed = False

    def start_workers(self) -> None:
        """On the first call, fail the deliveries to removed destinations and start the threads."""
        with self._queue_condition:
            if self._workers is not None:
                return
            for delivery in self._deliveries:
                is_configured = delivery.destination in self._notifier_by_destination
                if delivery.status == "pending" and not is_configured:
                    error = "the destination is no longer in the settings"
                    self._save_delivery(replace(delivery, status="failed", error=error))
            self._workers = [
                threading.Thread(
                    target=self._run_worker, args=item, name="alert-delivery", daemon=True
                )
                for item in self._notifier_by_destination.items()
            ]
            for worker in self._workers:
                worker.start()

    def close(self) -> None:
        self._stop_event.set()
        with self._queue_condition:
            self._queue_condition.notify_all()
        deadline_s = time.monotonic() + _CLOSE_TIMEOUT_S
        for worker in self._workers or ():
            worker.join(max(deadline_s - time.monotonic(), 0))
        with self._queue_condition:
            self._is_closed = True

    def write_deliveries(self, deliveries: Sequence[Delivery]) -> None:
        """Write `deliveries` in the caller's transaction. Call `enqueue_deliveries` on commit."""
        delivery_by_id = {delivery.id: delivery for delivery in deliveries}
        write_documents(self._db, DELIVERIES_TABLE, delivery_by_id)

    def enqueue_deliveries(self, deliveries: Sequence[Delivery]) -> None:
        with self._queue_condition:
            for delivery in deliveries:
                self._deliveries.put_document(delivery.id, delivery)
            self._queue_condition.notify_all()

    def send_once(self, delivery: Delivery) -> Delivery:
        """Attempt `delivery` once without storing it. Success re-enables a gone destination."""
        notifier = self._notifier_by_destination[delivery.destination]
        result = post_message(notifier, delivery.id, delivery.body)
        if result.outcome != "delivered":
            return replace(delivery, status="failed", attempt_count=1, error=result.error, body=b"")
        self._gone_destinations.discard(delivery.destination)
        return replace(delivery, status="delivered", attempt_count=1, body=b"")

    def get_deliveries_by_alert(self) -> dict[str, list[Delivery]]:
        """Return the deliveries by alert id, oldest first, without `body` and `alert_ids`."""
        deliveries_by_alert = defaultdict(list)
        for delivery in self._list_deliveries():
            summary = replace(delivery, body=b"", alert_ids=())
            for alert_id in delivery.alert_ids:
                deliveries_by_alert[alert_id].append(summary)
        return deliveries_by_alert

    def get_delivery_counts(self) -> dict[str, DeliveryCounts]:
        counts_by_destination = {name: DeliveryCounts() for name in self._notifier_by_destination}
        for delivery in self._list_deliveries():
            counts = counts_by_destination.setdefault(delivery.destination, DeliveryCounts())
            counts.pending_count += delivery.status == "pending"
            counts.failed_count += delivery.status == "failed"
            counts.failed_attempt_count += delivery.attempt_count - (delivery.status == "delivered")
        return counts_by_destination

    def _list_deliveries(self) -> list[Delivery]:
        with self._queue_condition:
            return sorted(self._deliveries, key=lambda delivery: (delivery.created_us, delivery.id))

    def _run_worker(self, destination: str, notifier: Notifier) -> None:
        while delivery := self._wait_for_due_delivery(destination):
            if destination in self._gone_destinations:
                error = "not sent: the destination responded with HTTP 410 earlier"
                self._save_delivery(replace(delivery, status="failed", error=error))
            elif delivery.reason == "resolved" and not self._is_alert_delivered(delivery):
                error = "not sent: no earlier notification of this alert was delivered"
                self._save_delivery(replace(delivery, status="skipped", error=error))
            else:
                self._record_attempt(delivery, post_message(notifier, delivery.id, delivery.body))
                self._stop_event.wait(notifier.min_interval_s)

    def _wait_for_due_delivery(self, destination: str) -> Delivery | None:
        """Block until a delivery to `destination` is due. Return None if the outbox closes."""
        with self._queue_condition:
            while not self._stop_event.is_set():
                queue = [
                    item for item in self._list_deliveries() if item.destination == destination
                ]
                delivery = min(
                    _select_unblocked_deliveries(queue),
                    key=lambda delivery: delivery.next_attempt_us,
                    default=None,
                )
                wait_s = (delivery.next_attempt_us - get_now_us()) / SECOND_US if delivery else None
                if wait_s is not None and wait_s <= 0:
                    return delivery
                self._queue_condition.wait(wait_s)
        return None

    def _is_alert_delivered(self, recovery: Delivery) -> bool:
        """Return whether the destination of `recovery` was notified of any of its alerts."""
        resolved_ids = set(recovery.alert_ids)
        return any(
            delivery.destination == recovery.destination
            and delivery.status == "delivered"
            and not resolved_ids.isdisjoint(delivery.alert_ids)
            for delivery in self._list_deliveries()
        )

    def _record_attempt(self, delivery: Delivery, result: DeliveryAttemptResult) -> None:
        delivery = replace(delivery, attempt_count=delivery.attempt_count + 1, error=result.error)
        if result.outcome == "delivered":
            self._save_delivery(replace(delivery, status="delivered"))
        elif result.outcome == "retry" and get_now_us() < delivery.created_us + MAX_RETRY_AGE_US:
            delay_s = max(compute_backoff_s(delivery.attempt_count), result.retry_after_s)
            _logger.warning(
                "Notification to %s failed: %s. Retrying in %.0f s",
                *(delivery.destination, result.error, delay_s),
            )
            next_attempt_us = get_now_us() + round(delay_s * SECOND_US)
            # HTTP 500 can be caused by this body alone, while the destination accepts others.
            is_overtakable = result.status_code == 500 and not result.retry_after_s
            self._save_delivery(
                replace(delivery, next_attempt_us=next_attempt_us, is_overtakable=is_overtakable)
            )
        else:
            if result.outcome == "gone":
                self._gone_destinations.add(delivery.destination)
            _logger.error(
                "Notification to %s failed and will not be retried: %s",
                *(delivery.destination, result.error),
            )
            self._save_delivery(replace(delivery, status="failed"))

    def _save_delivery(self, delivery: Delivery) -> None:
        if delivery.status != "pending":
            delivery = replace(delivery, body=b"")
        with self._queue_condition:
            self._deliveries.put_document(delivery.id, delivery)
            if self._is_closed:
                return
            try:
                self._deliveries.write_changes()
            except Exception as error:  # The change stays in memory, and the next save retries it.
                _logger.warning("Could not save the delivery status of a notification: %s", error)
            else:
                self._deliveries.mark_committed()


def _select_unblocked_deliveries(queue: Sequence[Delivery]) -> Iterator[Delivery]:
    """Yield the pending deliveries in `queue` that no earlier one blocks.

    A pending delivery blocks all later ones or, if `is_overtakable`, only those of its alerts.
    """
    blocked_alert_ids: set[str] = set()
    for delivery in queue:
        if delivery.status != "pending":
            continue
        if blocked_alert_ids.isdisjoint(delivery.alert_ids):
            yield delivery
            if not delivery.is_overtakable:
                return
        blocked_alert_ids.update(delivery.alert_ids)


def compute_backoff_s(attempt_count: int) -> float:
    """Return 1 s for the first attempt, doubled for each later one, plus up to 1 s of jitter."""
    # Capped before the addition too, because a large power of two overflows a float.
    delay_s: int = min(2 ** (attempt_count - 1), _MAX_BACKOFF_S)
    return min(delay_s + random.random(), _MAX_BACKOFF_S)
