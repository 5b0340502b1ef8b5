"""The `cachewatch alerts` command and its subcommands."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from cachewatch.call import SECOND_US, get_now_us
from cachewatch.text import escape_control_characters
from cachewatch_alerts.notification.formatting import (
    format_advice,
    format_headline,
    format_metrics,
    format_notification_type,
    format_scope,
)
from cachewatch_alerts.notification.notifiers import NOTIFIERS
from cachewatch_alerts.storage.models import AlertView, Delivery, Mute
from cachewatch_analysis.filtering import CallFilter
from cachewatch_app import options
from cachewatch_app.errors import UserError
from cachewatch_app.operation_executor import execute_operation
from cachewatch_app.operations import alerts as operations
from cachewatch_app.serializers.alerts import (
    serialize_alert_list,
    serialize_deliveries,
    serialize_mute,
    serialize_replayed_alerts,
)
from cachewatch_app.settings import get_variable_name
from cachewatch_app.terminal import format_time_to_second, print_json
from cachewatch_ingest.timestamps import parse_time_us

command_group = Typer(help="List, replay, test, mute and accept alerts.", no_args_is_help=True)


@command_group.command("list")
@options.add_filter_options
def list_alerts(
    as_json: options.JsonOption = False,
    call_filter: CallFilter = options.ALL_CALLS,
) -> None:
    """List alerts with their causes and deliveries."""
    listing = execute_operation(operations.list_alerts, call_filter)
    if as_json:
        return print_json(serialize_alert_list(listing.alerts))
    _print_alerts(listing.alerts)
    for mute in listing.mutes:
        print(_format_mute(mute))
    if not listing.has_destinations:
        print(_format_no_destination_hint())
    return None


@command_group.command("replay")
@options.add_filter_options
def replay_alerts(
    as_json: options.JsonOption = False,
    call_filter: CallFilter = options.ALL_CALLS,
) -> None:
    """Run the detector over the stored calls. Nothing is sent or added to the alert history."""
    views = execute_operation(operations.replay_alerts, call_filter)
    if as_json:
        print_json(serialize_replayed_alerts(views))
    else:
        _print_alerts(views)


@command_group.command("test")
def send_test_notifications(as_json: options.JsonOption = False) -> None:
    """Send a test notification to every destination. Exits 1 if a delivery fails."""
    results = execute_operation(operations.send_test_notifications, None)
    if not results:
        raise UserError(_format_no_destination_hint())
    if as_json:
        print_json(serialize_deliveries([result.delivery for result in results]))
    else:
        for result in results:
            line = _format_delivery(result.delivery)
            if result.is_unsigned:
                line += (
                    f" (unsigned: set {_format_variables('_secret', result.delivery.destination)})"
                )
            print(escape_control_characters(line))
    if any(result.delivery.status != "delivered" for result in results):
        raise Exit(1)


@command_group.command("mute")
def add_mute(
    alert_id: Annotated[str | None, Argument(help="The id of one alert.")] = None,
    service: Annotated[str | None, Option(help="A service, or a pattern like 'shop-*'.")] = None,
    feature: Annotated[str | None, Option(help="A feature, or a pattern.")] = None,
    is_all: Annotated[bool, Option("--all", help="Every alert.")] = False,
    duration: Annotated[str, Option("--for", help="The duration, such as 90m, 12h or 7d.")] = "24h",
    as_json: options.JsonOption = False,
) -> None:
    """Suppress the notifications of an alert, a feature or a service temporarily."""
    if is_all == bool(alert_id or service or feature):
        raise UserError(
            "Specify what to mute: either --all, or any of an alert id, --service and --feature."
        )
    request = operations.MuteRequest(_parse_duration_us(duration), service, feature, alert_id)
    mute = execute_operation(operations.add_mute, request)
    if as_json:
        print_json(serialize_mute(mute))
    else:
        print(_format_mute(mute))


@command_group.command("unmute")
def remove_mutes(
    target_id: Annotated[
        str | None, Argument(metavar="id", help="The id of a mute, or of a muted alert.")
    ] = None,
    is_all: Annotated[bool, Option("--all", help="Every mute.")] = False,
) -> None:
    """End a mute early. Notifications resume for alerts that are still open."""
    if is_all == bool(target_id):
        raise UserError("Specify either a mute id from `cachewatch alerts list`, or --all.")
    removed_mutes = execute_operation(operations.remove_mutes, target_id)
    if target_id and not removed_mutes:
        raise UserError(f"No active mute has the id {target_id!r}. See `cachewatch alerts list`.")
    print(f"Mutes ended: {len(removed_mutes)}.")


@command_group.command("accept")
def accept_alert(alert_id: Annotated[str, Argument(help="The id of an open alert.")]) -> None:
    """Accept an open alert, and make its calls the feature's new baseline."""
    view = execute_operation(operations.accept_alert, alert_id)
    message = f"Accepted as the baseline for {view.alert.feature} ({format_scope([view.alert])})."
    print(escape_control_characters(message))


def _format_no_destination_hint() -> str:
    return (
        "No destination is set, so no notifications are sent. "
        f"Set {_format_variables('_url')} where `cachewatch serve` runs, and restart it."
    )


def _format_variables(suffix: str, destination: str | None = None) -> str:
    """Name the variables of the notifier settings that end in `suffix`.

    If `destination` is given, only its notifier is included.
    """
    return " or ".join(
        get_variable_name(setting_name)
        for notifier in NOTIFIERS
        if destination is None or destination.startswith(notifier.name)
        for setting_name in notifier.settings_model.model_fields
        if setting_name.endswith(suffix)
    )


def _parse_duration_us(text: str) -> int:
    with suppress(ValueError):
        start_us = parse_time_us(f"{text.strip()} ago")
        if (duration_us := get_now_us() - start_us) >= SECOND_US:
            return duration_us
    raise UserError(f"--for: {text!r} is not a duration such as 90m, 12h or 7d")


def _print_alerts(views: Sequence[AlertView]) -> None:
    if not views:
        print("No alerts.")
    for view in views:
        alert = view.alert
        state: str = view.status
        if alert.resolved_us:
            state += f" {format_time_to_second(alert.resolved_us)}"
        if view.muted_until_us:
            state += f", muted until {format_time_to_second(view.muted_until_us)}"
        lines = [
            f"{alert.kind} {view.id}, fired {format_time_to_second(alert.fired_us)}, {state}",
            ", ".join(
                f"{name}: {value}"
                for name, value in format_metrics(alert, should_include_total=True)
            ),
            *format_advice(view),
            *map(_format_notification, view.deliveries),
        ]
        print(escape_control_characters(f"{format_headline([alert])} ({format_scope([alert])})"))
        print(*(f"  {escape_control_characters(line)}" for line in lines), "", sep="\n")


def _format_notification(delivery: Delivery) -> str:
    return f"{format_notification_type(delivery.reason)} to {_format_delivery(delivery)}"


def _format_delivery(delivery: Delivery) -> str:
    text = f"{delivery.destination}: {delivery.status}"
    if delivery.error:
        text += f" ({delivery.error})"
    if delivery.status == "pending" and delivery.attempt_count:
        retry_time = format_time_to_second(delivery.next_attempt_us)
        text += f", attempt {delivery.attempt_count + 1} at {retry_time}"
    return text


def _format_mute(mute: Mute) -> str:
    criteria = {"alert": mute.alert_id, "service": mute.service, "feature": mute.feature}
    scope = ", ".join(f"{name} {value}" for name, value in criteria.items() if value)
    return escape_control_characters(
        f"Muted until {format_time_to_second(mute.until_us)}: {scope or 'every alert'}. "
        f"To end the mute early: cachewatch alerts unmute {mute.id}"
    )
