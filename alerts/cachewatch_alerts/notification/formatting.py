"""The text of a notification: the version, the features, the cause and the extra cost."""

from collections.abc import Iterable, Sequence
from typing import Final
from urllib.parse import quote, urlencode

from msgspec import Struct

from cachewatch.call import HOUR_US, MINUTE_US, SECOND_US
from cachewatch_alerts.detection.alert import Alert
from cachewatch_alerts.notification.policy import Notification
from cachewatch_alerts.storage.models import AlertView, NotificationReason, to_alert_view
from cachewatch_analysis.formatting import (
    format_duration,
    format_percent,
    format_quantity,
    format_usd,
)
from cachewatch_ingest.timestamps import format_time

_MAX_URL_CHARS: Final = 1500
_MAX_DISPLAYED_LABEL_CHARS: Final = 60
_HEADLINE_PREFIX_BY_REASON: Final = {"updated": "Update: ", "reminder": "Still open: "}
_TELEMETRY_CAUSE: Final = (
    "Calls still arrive, but without cache token counts, so the hit ratio and the cost are "
    "unknown. The cache itself may still work."
)
_TELEMETRY_FIX: Final = (
    "Run `cachewatch doctor`. The common causes are a change to the instrumentation or gateway, "
    "and a streaming request that no longer asks for usage."
)
_PENDING_CAUSE: Final = (
    "The cause has not been determined yet. The dashboard and `cachewatch why` will show it."
)


class MessageItem(Struct):
    """The part of a message for one alert. Its strings are plain text."""

    view: AlertView
    metrics: list[tuple[str, str]]
    advice_lines: list[str]
    url: str


class NotificationMessage(Struct, kw_only=True):
    """The content of a notification, independent of the destination's format."""

    reason: NotificationReason
    time_us: int
    headline: str
    scope: str
    cost_text: str = ""
    note: str = ""
    items: list[MessageItem] = []  # The highest extra cost per day first.
    url: str

    @property
    def summary(self) -> str:
        """One line with the headline, the scope, and the metrics or total cost."""
        metrics = self.items[0].metrics if len(self.items) == 1 else []
        details = [f"{name}: {value}" for name, value in metrics] or [self.cost_text]
        sentences = (f"{self.headline} ({self.scope})", *details)
        return " ".join(f"{sentence}." for sentence in sentences if sentence)


def build_message(
    notification: Notification, dashboard_url: str, now_us: int
) -> NotificationMessage:
    records, reason = notification.records, notification.reason
    views = sorted(
        map(to_alert_view, records),
        key=lambda view: (-(view.alert.lost_usd_per_day or 0), view.alert.feature),
    )
    alerts = [view.alert for view in views]
    if reason == "resolved" and all(record.is_closed_by_inactivity for record in records):
        headline = f"Resolved without a fix: no calls from {_format_features(alerts)} for days"
    else:
        prefix = _HEADLINE_PREFIX_BY_REASON.get(reason, "")
        headline = prefix + format_headline(alerts, is_recovered=reason == "resolved")
    note = ""
    if notification.open_alert_count:
        note = f"Not yet recovered: {format_quantity(notification.open_alert_count, 'feature')}."
    return NotificationMessage(
        reason=reason,
        time_us=now_us,
        headline=headline,
        scope=format_scope(alerts),
        cost_text=_format_total_cost(alerts, reason),
        note=note,
        items=[_build_item(view, reason, dashboard_url) for view in views],
        url=build_dashboard_url(alerts, dashboard_url),
    )


def build_test_message(destination: str, dashboard_url: str, now_us: int) -> NotificationMessage:
    return NotificationMessage(
        reason="test",
        time_us=now_us,
        headline="Test notification from cachewatch: this destination works",
        scope=f"destination {destination}",
        note="No alert fired. A real alert names the version, feature and extra cost per day.",
        url=f"{dashboard_url}/alerts",
    )


def format_headline(alerts: Sequence[Alert], *, is_recovered: bool = False) -> str:
    """Return the headline for `alerts`, which belong to one group."""
    first_alert = alerts[0]
    features = _format_features(alerts)
    is_after_deploy = first_alert.version and any(alert.previous_version for alert in alerts)
    version = truncate_label(first_alert.version or "")
    if first_alert.kind == "telemetry":
        if is_recovered:
            return f"Recovered: cache token counts are reported again for {features}"
        if is_after_deploy:
            return f"Version {version} stopped reporting cache token counts for {features}"
        return f"Cache token counts are no longer reported for {features}"
    if first_alert.kind == "waste":
        waste_kinds = {alert.waste_kind for alert in alerts}
        if waste_kinds == {"costs_more"}:
            return f"Caching costs more than it saves in {features}"
        if waste_kinds == {"never_cached"}:
            return f"A large static prefix is never cached in {features}"
        return f"Prompt caching could save more in {features}"
    if is_recovered:
        return f"Recovered: the prompt cache of {features}"
    if is_after_deploy:
        return f"Release {version} broke the prompt cache of {features}"
    return f"The prompt cache of {features} regressed, with no deploy detected"


def build_dashboard_url(alerts: Sequence[Alert], dashboard_url: str) -> str:
    """Return the URL of the dashboard, filtered to `alerts` with a time margin on each side.

    The time range has no end while any alert is open.
    """
    first_alert = alerts[0]
    began_us = min(alert.began_us for alert in alerts)
    margin_us = max(HOUR_US, 3 * (max(alert.fired_us for alert in alerts) - began_us))
    time_range_us = {"since": began_us - margin_us}
    if all(alert.resolved_us for alert in alerts):
        time_range_us["until"] = max(alert.resolved_us or 0 for alert in alerts) + margin_us
    # No version filter, because the charts must also show the previous version.
    labels = {"service": first_alert.service, "environment": first_alert.environment}
    page = ""
    if len(alerts) == 1:
        page, labels["feature"] = "feature", first_alert.feature
    query = {name: value for name, value in labels.items() if value is not None} | {
        name: format_time(time_us - time_us % MINUTE_US).replace("+00:00", "Z")
        for name, time_us in time_range_us.items()
    }
    url = f"{dashboard_url}/{page}?{urlencode(query, quote_via=quote, safe=':')}"
    return url if len(url) <= _MAX_URL_CHARS else f"{dashboard_url}/alerts"


def truncate_label(label: str) -> str:
    """Remove the middle of a long `label`, because generated names differ at either end."""
    if len(label) <= _MAX_DISPLAYED_LABEL_CHARS:
        return label
    half_length = _MAX_DISPLAYED_LABEL_CHARS // 2
    return f"{label[: half_length - 1]}…{label[-half_length:]}"


def sum_known_amounts(amounts: Iterable[float | None]) -> float | None:
    """Sum the `amounts` that are not None, or return None if there are none."""
    values = [amount for amount in amounts if amount is not None]
    return sum(values) if values else None


def format_scope(alerts: Sequence[Alert]) -> str:
    first_alert = alerts[0]
    parts = [f"service {truncate_label(first_alert.service)}"]
    if first_alert.environment:
        parts.append(truncate_label(first_alert.environment))
    if first_alert.version and all(alert.version == first_alert.version for alert in alerts):
        previous_version = next(filter(None, (alert.previous_version for alert in alerts)), None)
        prefix = f"{truncate_label(previous_version)} → " if previous_version else ""
        parts.append(f"version {prefix}{truncate_label(first_alert.version)}")
    return ", ".join(parts)


def format_metrics(alert: Alert, *, should_include_total: bool) -> list[tuple[str, str]]:
    """Return the name and the formatted value of each metric of `alert`."""
    ratio_before = format_percent(alert.ratio_before, 0)
    ratio_after = format_percent(alert.ratio_after, 0)
    if alert.kind == "telemetry":
        return [("Hit ratio", f"{ratio_before} → unknown")]
    cost_metric = ("Extra cost", _format_cost(alert.lost_usd_per_day, " per day"))
    if alert.kind == "waste":
        return [("Hit ratio", ratio_after), cost_metric]
    metrics = [("Hit ratio", f"{ratio_before} → {ratio_after}"), cost_metric]
    if should_include_total and alert.lost_usd is not None:
        name = "Extra cost so far" if alert.resolved_us is None else "Total extra cost"
        metrics.append((name, format_usd(alert.lost_usd)))
    return metrics


def format_advice(view: AlertView) -> list[str]:
    """Return a line for the cause, followed by a line for the fix if there is one."""
    if view.alert.kind == "telemetry":
        return [_TELEMETRY_CAUSE, f"Fix: {_TELEMETRY_FIX}"]
    if view.explanation is None:
        return [_PENDING_CAUSE]
    fix = view.explanation.fix
    return [view.explanation.description, *([f"Fix: {fix}"] if fix else [])]


def _build_item(view: AlertView, reason: NotificationReason, dashboard_url: str) -> MessageItem:
    alert = view.alert
    url = build_dashboard_url([alert], dashboard_url)
    if reason != "resolved":
        metrics = format_metrics(alert, should_include_total=reason != "fired")
        return MessageItem(view, metrics, format_advice(view), url)
    duration_us = (alert.resolved_us or alert.fired_us) - alert.began_us
    metrics = [("Total extra cost", _format_cost(alert.lost_usd))] if alert.kind == "drop" else []
    metrics += [
        ("Duration", format_duration(duration_us / SECOND_US)),
        ("Affected calls", f"{alert.affected_call_count:,}"),
    ]
    return MessageItem(view, metrics, [], url)


def _format_features(alerts: Sequence[Alert]) -> str:
    """Return the feature's name for one alert, or the number of features for several."""
    if len(alerts) == 1:
        return truncate_label(alerts[0].feature)
    return format_quantity(len(alerts), "feature")


def _format_total_cost(alerts: Sequence[Alert], reason: NotificationReason) -> str:
    if alerts[0].kind == "telemetry":
        return ""
    is_resolved = reason == "resolved"
    costs_usd = [alert.lost_usd if is_resolved else alert.lost_usd_per_day for alert in alerts]
    total_usd = sum_known_amounts(costs_usd)
    if total_usd is None:
        return "The extra cost is unknown"
    unpriced_count = costs_usd.count(None)
    cost = f"{'at least ' if unpriced_count else ''}{format_usd(total_usd)}"
    text = f"Total extra cost: {cost}" if is_resolved else f"Combined extra cost: {cost} per day"
    if unpriced_count:
        text += f" (the cost of {format_quantity(unpriced_count, 'feature')} is unknown)"
    return text


def _format_cost(cost_usd: float | None, suffix: str = "") -> str:
    return "unknown (the model has no price)" if cost_usd is None else format_usd(cost_usd) + suffix


def format_notification_type(reason: NotificationReason) -> str:
    """The label in a list of deliveries, such as "Notification (alert fired)"."""
    label = reason if reason in ("reminder", "test") else f"alert {reason}"
    return f"Notification ({label})"
