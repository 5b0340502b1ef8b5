"""The operations of `cachewatch alerts` and `GET /api/alerts`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import msgspec

from cachewatch_alerts.evaluation.replay import replay_calls
from cachewatch_alerts.storage.models import AlertError, AlertView, Delivery, Mute
from cachewatch_analysis.filtering import CallFilter
from cachewatch_app.app_context import AppContext
from cachewatch_app.errors import UserError
from cachewatch_app.operations import operation

# `list_alerts` waits for evaluation, so that it includes the alerts of a preceding import.
_EVALUATION_TIMEOUT_S: Final = 10


class AlertListing(msgspec.Struct):
    alerts: list[AlertView]
    mutes: list[Mute]
    has_destinations: bool


class MuteRequest(msgspec.Struct):
    duration_us: int
    service: str | None
    feature: str | None
    alert_id: str | None


class NotificationTestResult(msgspec.Struct):
    delivery: Delivery
    is_unsigned: bool


@operation
def list_alerts(app_context: AppContext, call_filter: CallFilter) -> AlertListing:
    service = app_context.alert_service
    service.wait_until_evaluated(_EVALUATION_TIMEOUT_S)
    return AlertListing(
        service.list_alerts(call_filter),
        service.list_mutes(),
        bool(service.get_is_unsigned_by_destination()),
    )


@operation
def replay_alerts(app_context: AppContext, call_filter: CallFilter) -> list[AlertView]:
    return replay_calls(app_context.analysis_context, call_filter)


@operation
def send_test_notifications(app_context: AppContext, _: None) -> list[NotificationTestResult]:
    is_unsigned_by_destination = app_context.alert_service.get_is_unsigned_by_destination()
    return [
        NotificationTestResult(delivery, is_unsigned_by_destination[delivery.destination])
        for delivery in app_context.alert_service.send_test_notifications()
    ]


@operation
def add_mute(app_context: AppContext, request: MuteRequest) -> Mute:
    with _convert_alert_errors():
        return app_context.alert_service.add_mute(
            request.duration_us,
            service=request.service,
            feature=request.feature,
            alert_id=request.alert_id,
        )


@operation
def remove_mutes(app_context: AppContext, target_id: str | None) -> list[Mute]:
    return app_context.alert_service.remove_mutes(target_id)


@operation
def accept_alert(app_context: AppContext, alert_id: str) -> AlertView:
    with _convert_alert_errors():
        return app_context.alert_service.accept_alert(alert_id)


@contextmanager
def _convert_alert_errors() -> Iterator[None]:
    try:
        yield
    except AlertError as error:
        raise UserError(str(error)) from None
