"""The Alerts page: alert history, deliveries, destinations, mutes and accepting an alert."""

from collections.abc import Callable
from functools import partial
from typing import Final

import streamlit as st
from markupsafe import Markup

from cachewatch.call import DAY_US, HOUR_US
from cachewatch_alerts.notification.formatting import format_notification_type
from cachewatch_alerts.storage.models import AlertError, AlertView, Delivery, Mute, serialize_alert
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import format_quantity
from cachewatch_dashboard.components.alert_cards import build_alert_card, sort_alerts_by_priority
from cachewatch_dashboard.markup import (
    StatusTone,
    build_badge,
    build_banner,
    build_caption,
    build_heading,
    build_tag,
    format_inline_code,
    join_html,
    render_card,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext
from cachewatch_dashboard.tables import TableColumn, render_pagination

_MUTE_DURATIONS_US: Final = {"For 1 hour": HOUR_US, "For 1 day": DAY_US, "For 1 week": 7 * DAY_US}
_TONE_BY_DELIVERY_STATUS: Final[dict[str, StatusTone]] = {
    "delivered": "success",
    "failed": "error",
    "pending": "warning",
}
_ALERTS_PER_PAGE: Final = 10
_MAX_LISTED_DELIVERIES: Final = 6
# Keys of `st.session_state`.
_TEST_DELIVERIES_KEY: Final = "test-deliveries"
_ACTION_ERROR_KEY: Final = "alert-action-error"


def render_alerts_page(page_context: PageContext) -> None:
    alert_service = page_context.dashboard.alert_service
    alert_views = sort_alerts_by_priority(alert_service.list_alerts(page_context.call_filter))
    open_count = sum(alert_view.status == "open" for alert_view in alert_views)
    caption = f"{open_count:,} open, {len(alert_views) - open_count:,} resolved or accepted"
    render_html(build_heading("h1", "Alerts", caption))
    if error_message := st.session_state.pop(_ACTION_ERROR_KEY, None):
        render_html(build_banner(format_inline_code(error_message), tone="warning"))
    history_column, side_column = st.columns((5, 2))
    with history_column:
        if alert_views:
            card_container = st.container()
            columns = _build_csv_columns(alert_views[0])
            for alert_view in render_pagination("alerts", columns, alert_views, _ALERTS_PER_PAGE):
                with card_container, render_card(f"alert-{alert_view.id}"):
                    _render_alert(page_context, alert_view)
        elif alert_service.is_behind:
            render_html(build_banner("No alerts so far. Some calls have not been evaluated yet."))
        else:
            render_html(build_banner("No alerts.", tone="success"))
    with side_column:
        _render_destinations(page_context)
        _render_mutes(page_context)


def _render_alert(page_context: PageContext, alert_view: AlertView) -> None:
    alert_service, alert_id = page_context.dashboard.alert_service, alert_view.id
    delivery_captions = [
        _build_delivery_caption(page_context, delivery)
        for delivery in alert_view.deliveries[-_MAX_LISTED_DELIVERIES:]
    ] or [build_caption("No notification sent.")]
    card = build_alert_card(page_context, alert_view)
    render_html(build_tag("div", card, *delivery_captions, css="stack"))
    if alert_view.status != "open":
        return
    with st.container(horizontal=True):
        if not alert_view.muted_until_us:
            _render_mute_menu("Mute", alert_id, partial(alert_service.add_mute, alert_id=alert_id))
        with st.popover("Accept as baseline", key=f"accept-{alert_id}"):
            caption = "The alert stops being open, and its hit ratio becomes the baseline."
            render_html(build_caption(caption))
            on_click = partial(_run_action, partial(alert_service.accept_alert, alert_id))
            st.button("Accept", key=f"confirm-{alert_id}", type="primary", on_click=on_click)


def _render_mute_menu(label: str, key_suffix: str, add_mute: Callable[[int], object]) -> None:
    """Render a menu that calls `add_mute` with the selected duration in microseconds."""
    key = f"mute-{key_suffix}"
    st.menu_button(
        label,
        _MUTE_DURATIONS_US,
        key=key,
        on_click=lambda: _run_action(partial(add_mute, _MUTE_DURATIONS_US[st.session_state[key]])),
    )


def _run_action(action: Callable[[], object]) -> None:
    """Run `action`, and store the message of an `AlertError` for the next render."""
    try:
        action()
    except AlertError as error:  # Another user changed the alert or mute since the last render.
        st.session_state[_ACTION_ERROR_KEY] = str(error)


def _build_delivery_caption(page_context: PageContext, delivery: Delivery) -> Markup:
    details = [
        f"{format_notification_type(delivery.reason)} to {delivery.destination}",
        page_context.format_time(delivery.created_us),
        format_quantity(delivery.attempt_count, "attempt") if delivery.attempt_count > 1 else None,
        delivery.error if delivery.status != "delivered" else None,
    ]
    tone = _TONE_BY_DELIVERY_STATUS.get(delivery.status, "neutral")
    return build_caption(build_badge(delivery.status.capitalize(), tone), join_html(details, " · "))


def _render_destinations(page_context: PageContext) -> None:
    alert_service = page_context.dashboard.alert_service
    with render_card("destinations", "Destinations"):
        is_unsigned_by_destination = alert_service.get_is_unsigned_by_destination()
        counts_by_destination = alert_service.get_delivery_counts()
        if not is_unsigned_by_destination:
            message = (
                "The demo sends no notifications."
                if page_context.dashboard.is_simulated
                else "No destination is configured, so alerts appear only here. Start the server "
                "with `CACHEWATCH_SLACK_WEBHOOK_URL` or `CACHEWATCH_WEBHOOK_URL` set."
            )
            render_html(build_caption(format_inline_code(message)))
        for destination, is_unsigned in is_unsigned_by_destination.items():
            counts = counts_by_destination.get(destination)
            badges = [build_badge("Unsigned")] if is_unsigned else []
            if counts and counts.pending_count:
                badges.append(build_badge(f"{counts.pending_count:,} pending", "warning"))
            if counts and counts.failed_count:
                badges.append(build_badge(f"{counts.failed_count:,} failed", "error"))
            render_html(build_tag("p", join_html([build_tag("b", destination), *badges], " ")))
        st.button(
            "Send a test notification",
            disabled=not is_unsigned_by_destination,
            on_click=lambda: st.session_state.update(
                {_TEST_DELIVERIES_KEY: alert_service.send_test_notifications()}
            ),
        )
        for delivery in st.session_state.get(_TEST_DELIVERIES_KEY, ()):
            render_html(_build_delivery_caption(page_context, delivery))


def _render_mutes(page_context: PageContext) -> None:
    alert_service = page_context.dashboard.alert_service
    with render_card("mutes", "Mutes"):
        mutes = alert_service.list_mutes()
        if not mutes:
            message = "Nothing is muted. Muted alerts stay on this page but send no notifications."
            render_html(build_caption(message))
        for mute in mutes:
            scope = _format_mute_scope(page_context, mute)
            render_html(build_tag("p", f"{scope}, until {page_context.format_time(mute.until_us)}"))
            on_click = partial(_run_action, partial(alert_service.remove_mutes, mute.id))
            st.button("Unmute", key=f"unmute-{mute.id}", on_click=on_click)
        _render_mute_menu("Mute all alerts", "all", alert_service.add_mute)


def _format_mute_scope(page_context: PageContext, mute: Mute) -> str:
    if not mute.alert_id:
        return f"{mute.feature or 'All features'} in {mute.service or 'all services'}"
    for alert_view in page_context.dashboard.alert_service.list_alerts(CallFilter()):
        if alert_view.id == mute.alert_id:
            return f"The {alert_view.alert.kind} alert for {alert_view.alert.feature}"
    return f"Alert {mute.alert_id}"


def _build_csv_columns(sample_alert: AlertView) -> list[TableColumn[AlertView]]:
    """Build one column per JSON key of `sample_alert`, and one for the deliveries."""

    def get_json_value(key: str, alert_view: AlertView) -> object:
        return serialize_alert(alert_view)[key]

    def format_deliveries(alert_view: AlertView) -> str:
        return "; ".join(
            f"{delivery.reason} to {delivery.destination}: {delivery.status}"
            for delivery in alert_view.deliveries
        )

    return [
        *(TableColumn(key, partial(get_json_value, key)) for key in serialize_alert(sample_alert)),
        TableColumn("deliveries", format_deliveries),
    ]
