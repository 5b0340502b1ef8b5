"""The stored documents for alerts, mutes and deliveries, and the views returned to callers.

msgspec ignores unknown keys, so a renamed field must keep its encoded name with `rename=`.
"""

from typing import Any, Literal

from msgspec import Struct

from cachewatch.dimensions import ALERT_LABELS
from cachewatch_alerts.detection.alert import Alert
from cachewatch_alerts.storage.label_patterns import matches_label
from cachewatch_analysis.filtering import CallFilter
from cachewatch_ingest.timestamps import format_time

type NotificationReason = Literal["fired", "updated", "reminder", "resolved", "test"]
type DeliveryStatus = Literal["pending", "delivered", "failed", "skipped"]
type AlertStatus = Literal["open", "resolved", "accepted"]


class AlertError(ValueError):
    """An invalid operation on an alert or a mute. The message is shown to the user."""


class AlertExplanation(
    Struct, frozen=True, rename={"description": "sentence", "location": "where"}
):
    cause: str
    description: str
    fix: str | None = None
    location: str | None = None
    change: str | None = None


class NotificationState(Struct, frozen=True):
    """The notification stage of one alert at one destination, and when it was last set."""

    # "waiting": not yet notified. "told": notified as open. "ended": no more notifications.
    stage: Literal["waiting", "told", "ended"]
    since_us: int


class AlertRecord(
    Struct,
    kw_only=True,
    rename={
        "last_active_us": "active_us",
        "is_closed_by_inactivity": "went_idle",
        "notification_state_by_destination": "notices",
    },
):
    id: str  # The first `alert.id`. It stays the same when a rebuild changes `alert.id`.
    alert: Alert
    last_active_us: int  # The approximate end of the latest affected call.
    explanation: AlertExplanation | None = None
    closed_us: int | None = None  # When the server detected the resolution, on its own clock.
    is_closed_by_inactivity: bool = False
    accepted_us: int | None = None
    notification_state_by_destination: dict[str, NotificationState] = {}

    @property
    def is_open(self) -> bool:
        return self.alert.resolved_us is None

    @property
    def is_missing_cause(self) -> bool:
        return self.explanation is None and self.alert.kind != "telemetry"

    def end_notifications(self, now_us: int) -> None:
        """Suppress further notifications to every destination that has a state."""
        self.notification_state_by_destination = dict.fromkeys(
            self.notification_state_by_destination, NotificationState("ended", now_us)
        )


class Mute(Struct, frozen=True, kw_only=True):
    """Mutes the alerts that match every set field. `service` and `feature` are glob patterns."""

    id: str
    until_us: int
    service: str | None = None
    feature: str | None = None
    alert_id: str | None = None

    def matches_record(self, record: AlertRecord) -> bool:
        return (
            self.alert_id in (None, record.id)
            and matches_label(record.alert.service, self.service or "*")
            and matches_label(record.alert.feature, self.feature or "*")
        )


class Delivery(
    Struct,
    frozen=True,
    kw_only=True,
    rename={"attempt_count": "attempts", "is_overtakable": "may_be_passed"},
):
    """One notification to one destination."""

    id: str  # The same on every attempt, so that the destination can deduplicate.
    destination: str
    reason: NotificationReason
    alert_ids: tuple[str, ...] = ()
    created_us: int
    status: DeliveryStatus = "pending"
    attempt_count: int = 0
    error: str | None = None
    next_attempt_us: int = 0
    is_overtakable: bool = False  # Its error may be specific to it, so later ones may go first.
    body: bytes = b""  # Cleared once the delivery is no longer pending.


class DeliveryCounts(Struct):
    pending_count: int = 0
    failed_count: int = 0
    failed_attempt_count: int = 0


class AlertView(Struct, kw_only=True):
    id: str
    alert: Alert
    explanation: AlertExplanation | None
    status: AlertStatus
    muted_until_us: int | None = None
    deliveries: list[Delivery] = []  # Oldest first.


def to_alert_view(record: AlertRecord) -> AlertView:
    status: AlertStatus = "open" if record.is_open else "resolved"
    return AlertView(
        id=record.id,
        alert=record.alert,
        explanation=record.explanation,
        status="accepted" if record.accepted_us else status,
    )


def is_alert_selected(alert: Alert, call_filter: CallFilter) -> bool:
    """Return whether `alert` matches the labels of `call_filter` and was open in its time range."""
    for label in ALERT_LABELS:
        if (values := call_filter.get_values(label)) and getattr(alert, label) not in values:
            return False
    if call_filter.until_us is not None and alert.fired_us >= call_filter.until_us:
        return False
    return alert.resolved_us is None or alert.resolved_us >= (call_filter.since_us or 0)


def serialize_alert(view: AlertView) -> dict[str, Any]:
    """Serialize `view` for commands, the API and webhooks. The keys are documented."""
    alert, explanation = view.alert, view.explanation
    return {
        "kind": alert.kind,
        "service": alert.service,
        "feature": alert.feature,
        "version": alert.version,
        "fired_at": format_time(alert.fired_us),
        "resolved_at": None if alert.resolved_us is None else format_time(alert.resolved_us),
        "ratio_before": alert.ratio_before,
        "ratio_after": alert.ratio_after,
        "lost_usd_per_day": alert.lost_usd_per_day,
        "cause": explanation and explanation.cause,
        "id": view.id,
        "status": view.status,
        "environment": alert.environment,
        "previous_version": alert.previous_version,
        "began_at": format_time(alert.began_us),
        "affected_calls": alert.affected_call_count,
        "lost_usd": alert.lost_usd,
        "where": explanation and explanation.location,
        "change": explanation and explanation.change,
        "explanation": explanation and explanation.description,
        "fix": explanation and explanation.fix,
    }
