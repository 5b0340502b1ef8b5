"""Creation of the deliveries that are due, from alert records, mutes and routes."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from cachewatch.call import DAY_US, HOUR_US, get_now_us
from cachewatch_alerts.notification import policy
from cachewatch_alerts.notification.config import AlertsConfig
from cachewatch_alerts.notification.formatting import (
    NotificationMessage,
    build_message,
    build_test_message,
)
from cachewatch_alerts.notification.routing import AlertRouter
from cachewatch_alerts.storage.models import AlertRecord, Delivery, Mute, NotificationState


class NotificationDispatcher:
    def __init__(self, config: AlertsConfig, dashboard_url: str) -> None:
        self._router = AlertRouter(config)
        self.notifier_by_destination = self._router.notifier_by_destination
        self._reminder_interval_us = round(config.remind_hours * HOUR_US)
        self._dashboard_url = dashboard_url.rstrip("/")
        self.is_in_group_wait = False  # Whether a notification is due within seconds.

    def create_due_deliveries(
        self,
        records: Iterable[AlertRecord],
        mutes: Sequence[Mute],
        now_us: int,
        mark_changed: Callable[[AlertRecord], None],
    ) -> list[Delivery]:
        """Return the deliveries that are due, and update the notification state of `records`.

        Each updated record is passed to `mark_changed`, to be saved with the deliveries.
        """
        groups: dict[tuple[str, policy.AlertGroupKey], list[AlertRecord]] = defaultdict(list)
        for record in records:
            is_stale = (record.closed_us or now_us) < now_us - DAY_US
            is_tracked = record.notification_state_by_destination and not is_stale
            if is_tracked or policy.is_notifiable(record, now_us):
                for destination in self._update_recipients(record, mutes, now_us, mark_changed):
                    groups[destination, policy.get_group_key(record.alert)].append(record)
        deliveries = []
        for (destination, _), group in groups.items():
            notification = policy.decide_notification(
                group, destination, now_us, self._reminder_interval_us
            )
            if notification is None:
                continue
            is_resolved = notification.reason == "resolved"
            new_state = NotificationState("ended" if is_resolved else "told", now_us)
            for record in notification.records:
                record.notification_state_by_destination[destination] = new_state
                mark_changed(record)
            message = build_message(notification, self._dashboard_url, now_us)
            deliveries.append(self._create_delivery(destination, message))
        self.is_in_group_wait = any(
            state.stage == "waiting" and now_us - state.since_us < policy.CAUSE_TIMEOUT_US
            for group in groups.values()
            for record in group
            for state in record.notification_state_by_destination.values()
        )
        return deliveries

    def create_test_deliveries(self) -> list[Delivery]:
        return [
            self._create_delivery(name, build_test_message(name, self._dashboard_url, get_now_us()))
            for name in self.notifier_by_destination
        ]

    def _update_recipients(
        self,
        record: AlertRecord,
        mutes: Sequence[Mute],
        now_us: int,
        mark_changed: Callable[[AlertRecord], None],
    ) -> list[str]:
        """Apply mutes and routes to the notification state of `record`.

        Returns the configured destinations in that state, or none if `record` is muted.
        """
        previous_states = dict(record.notification_state_by_destination)
        is_muted = any(mute.matches_record(record) for mute in mutes)
        if is_muted:
            record.notification_state_by_destination = {
                name: state for name, state in previous_states.items() if state.stage != "waiting"
            }
            is_notified = any(state.stage == "told" for state in previous_states.values())
            if is_notified and not record.is_open:
                record.end_notifications(now_us)
        elif not record.accepted_us and policy.is_notifiable(record, now_us):
            for destination in self._router.get_destination_names(record.alert):
                record.notification_state_by_destination.setdefault(
                    destination, NotificationState("waiting", now_us)
                )
        states = record.notification_state_by_destination
        if states != previous_states:
            mark_changed(record)
        return [] if is_muted else [name for name in states if name in self.notifier_by_destination]

    def _create_delivery(self, destination: str, message: NotificationMessage) -> Delivery:
        return Delivery(
            id=f"msg_{secrets.token_hex(12)}",
            destination=destination,
            reason=message.reason,
            alert_ids=tuple(item.view.id for item in message.items),
            created_us=get_now_us(),
            body=self.notifier_by_destination[destination].build_body(message),
        )
