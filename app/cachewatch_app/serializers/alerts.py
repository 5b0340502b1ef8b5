"""The JSON of `alerts`. The alerts layer serializes the alert itself, since webhooks send it."""

from collections.abc import Sequence

from cachewatch_alerts.storage.models import AlertView, Delivery, Mute, serialize_alert
from cachewatch_app.serializers import JsonObject
from cachewatch_ingest.timestamps import format_time


def serialize_alert_list(views: Sequence[AlertView]) -> JsonObject:
    return {
        "alerts": [
            {
                **serialize_alert(view),
                "muted_until": view.muted_until_us and format_time(view.muted_until_us),
                **serialize_deliveries(view.deliveries),
            }
            for view in views
        ]
    }


def serialize_replayed_alerts(views: Sequence[AlertView]) -> JsonObject:
    return {"alerts": [serialize_alert(view) for view in views]}


def serialize_deliveries(deliveries: Sequence[Delivery]) -> JsonObject:
    return {
        "deliveries": [
            {
                "destination": delivery.destination,
                "reason": delivery.reason,
                "status": delivery.status,
                "attempts": delivery.attempt_count,
                "error": delivery.error,
                "created_at": format_time(delivery.created_us),
            }
            for delivery in deliveries
        ]
    }


def serialize_mute(mute: Mute) -> JsonObject:
    return {
        "id": mute.id,
        "service": mute.service,
        "feature": mute.feature,
        "alert_id": mute.alert_id,
        "until": format_time(mute.until_us),
    }
