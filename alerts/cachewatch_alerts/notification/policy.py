"""When to notify a destination of a group of alerts, as a pure function of records and time."""

from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from cachewatch.call import HOUR_US, MINUTE_US, SECOND_US
from cachewatch_alerts.detection.alert import Alert
from cachewatch_alerts.storage.models import AlertRecord, NotificationReason

# An open alert with no affected call in this window is historical, and notifies nobody.
ACTIVE_WINDOW_US: Final = 15 * MINUTE_US
# An alert that is already resolved when it is detected notifies only if it fired this recently.
RESOLVED_NOTIFY_WINDOW_US: Final = 2 * MINUTE_US
# A notification waits for the other features of its deploy, and slightly longer for the causes.
GROUP_WAIT_US: Final = 5 * SECOND_US
CAUSE_TIMEOUT_US: Final = 8 * SECOND_US
# Alerts that fire later share one update, this long after the group's last notification.
RELEASE_GROUP_INTERVAL_US: Final = HOUR_US
DEFAULT_GROUP_INTERVAL_US: Final = 5 * MINUTE_US
# A recovery waits this long for the rest of its group, which may have less traffic.
RESOLVE_WAIT_US: Final = 15 * MINUTE_US

type AlertGroupKey = tuple[str, str, str | None, str | None]


class Notification(Struct):
    reason: NotificationReason
    records: list[AlertRecord]
    open_alert_count: int = 0  # For "resolved": the group's other alerts that are still open.


def get_group_key(alert: Alert) -> AlertGroupKey:
    """Return the key that is equal for alerts that share their notifications."""
    version = None if alert.kind == "waste" else alert.version
    return alert.kind, alert.service, alert.environment, version


def is_notifiable(record: AlertRecord, now_us: int) -> bool:
    if record.is_open:
        return record.last_active_us >= now_us - ACTIVE_WINDOW_US
    return record.alert.fired_us >= now_us - RESOLVED_NOTIFY_WINDOW_US


def decide_notification(
    records: Sequence[AlertRecord], destination: str, now_us: int, reminder_interval_us: int
) -> Notification | None:
    """Return the notification that is due for the unmuted `records` of one group, or None.

    A `reminder_interval_us` of 0 disables reminders.
    """
    state_by_id = {
        record.id: record.notification_state_by_destination[destination] for record in records
    }

    def get_since_us(record: AlertRecord) -> int:
        return state_by_id[record.id].since_us

    def is_group_wait_over(new_records: Sequence[AlertRecord]) -> bool:
        is_missing_cause = any(record.is_missing_cause for record in new_records)
        wait_us = CAUSE_TIMEOUT_US if is_missing_cause else GROUP_WAIT_US
        return bool(new_records) and now_us - min(map(get_since_us, new_records)) >= wait_us

    waiting, notified, ended = (
        [record for record in records if state_by_id[record.id].stage == stage]
        for stage in ("waiting", "told", "ended")
    )
    if not notified:
        min_closed_us = now_us - RESOLVED_NOTIFY_WINDOW_US
        waiting = [record for record in waiting if (record.closed_us or now_us) >= min_closed_us]
        return Notification("fired", waiting) if is_group_wait_over(waiting) else None

    elapsed_us = now_us - max(map(get_since_us, notified))
    is_after_deploy = any(record.alert.previous_version for record in notified)
    group_interval_us = RELEASE_GROUP_INTERVAL_US if is_after_deploy else DEFAULT_GROUP_INTERVAL_US
    new_records = [record for record in waiting if record.is_open]
    is_update_due = elapsed_us >= group_interval_us and is_group_wait_over(new_records)
    if records[0].alert.kind == "waste":  # It notifies once, with no reminder or recovery.
        return Notification("fired", new_records) if is_update_due else None

    open_records = [record for record in notified if record.is_open] + new_records
    closed_times_us = [record.closed_us for record in notified if record.closed_us is not None]
    if closed_times_us:
        last_recovery_us = max(map(get_since_us, ended), default=0)
        due_us = max(min(closed_times_us) + RESOLVE_WAIT_US, last_recovery_us + group_interval_us)
        if not open_records or now_us >= due_us:
            resolved_records = [record for record in notified + waiting if not record.is_open]
            return Notification("resolved", resolved_records, open_alert_count=len(open_records))
    if is_update_due:
        return Notification("updated", open_records)
    is_reminder_due = 0 < reminder_interval_us <= elapsed_us
    if is_reminder_due and any(is_notifiable(record, now_us) for record in open_records):
        return Notification("reminder", open_records)
    return None
