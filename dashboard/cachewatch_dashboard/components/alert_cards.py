"""Alert cards: the headline, cause, extra cost and fix of an alert."""

from collections.abc import Sequence
from typing import Final

from markupsafe import Markup

from cachewatch_alerts.notification.formatting import build_dashboard_url, format_headline
from cachewatch_alerts.storage.models import AlertView
from cachewatch_analysis.formatting import format_percent, format_quantity, format_usd
from cachewatch_dashboard import query_params
from cachewatch_dashboard.markup import (
    StatusTone,
    build_badge,
    build_caption,
    build_cost_label,
    build_fix_paragraph,
    build_tag,
    format_inline_code,
    join_html,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext

_MAX_TOP_ALERTS: Final = 3


def sort_alerts_by_priority(alert_views: Sequence[AlertView]) -> list[AlertView]:
    """Sort open alerts first: `waste` last, then by descending cost. Sort the rest newest first."""

    def get_sort_key(alert_view: AlertView) -> tuple[float, ...]:
        alert = alert_view.alert
        if alert_view.status != "open":
            return (1, -alert.fired_us)
        return (0, alert.kind == "waste", -(alert.lost_usd_per_day or 0), -alert.fired_us)

    return sorted(alert_views, key=get_sort_key)


def render_open_alerts(page_context: PageContext, alert_views: Sequence[AlertView]) -> None:
    """Render the highest-priority open alert as a full card, and the next ones as single lines.

    If none is open, render the latest `drop` alert, because a notification's link may be
    opened after the recovery.
    """
    alert_views = sort_alerts_by_priority(alert_views)
    open_alerts = [alert_view for alert_view in alert_views if alert_view.status == "open"]
    drop_alerts = [alert_view for alert_view in alert_views if alert_view.alert.kind == "drop"]
    top_alerts = open_alerts[:_MAX_TOP_ALERTS] or drop_alerts[:1]
    if not top_alerts:
        return
    first_card = build_alert_card(page_context, top_alerts[0])
    cards = [
        build_tag("div", first_card, css=f"alert {_get_alert_tone(top_alerts[0])}"),
        *map(_build_compact_card, top_alerts[1:]),
    ]
    if omitted_alerts := open_alerts[_MAX_TOP_ALERTS:]:
        link_text = format_quantity(len(omitted_alerts), "more open alert")
        link = build_tag("a", link_text, href=query_params.build_page_url("alerts"))
        cards.append(build_caption(link))
    render_html(build_tag("div", *cards, css="stack"))


def build_alert_card(page_context: PageContext, alert_view: AlertView) -> Markup:
    alert, explanation = alert_view.alert, alert_view.explanation
    before, after = format_percent(alert.ratio_before, 0), format_percent(alert.ratio_after, 0)
    details = [
        f"Hit ratio {after}" if alert.kind == "waste" else f"Hit ratio {before} → {after}",
        join_html([alert.service, alert.environment], ", "),
        join_html([alert.previous_version, alert.version], " → "),
        f"since {page_context.format_time(alert.began_us)}"
        if alert.resolved_us is None
        else page_context.format_time_range(alert.began_us, alert.resolved_us),
        _build_comparison_link(alert_view),
    ]
    is_fix_repeated = explanation and explanation.fix and explanation.fix in explanation.description
    description = build_tag(
        "div",
        _build_title(alert_view),
        build_caption(join_html(details, " · ")),
        build_tag("p", format_inline_code(explanation.description)) if explanation else None,
        build_fix_paragraph(explanation.fix) if explanation and not is_fix_repeated else None,
    )
    css = f"card-summary {_get_alert_tone(alert_view)}"
    return build_tag("div", description, _build_alert_cost(alert_view), css=css)


def _get_alert_tone(alert_view: AlertView) -> StatusTone:
    if alert_view.status != "open":
        return "neutral"
    return "error" if alert_view.alert.kind == "drop" else "warning"


def _build_compact_card(alert_view: AlertView) -> Markup:
    title = build_tag("div", _build_title(alert_view))
    summary = build_tag("div", title, _build_alert_cost(alert_view), css="card-summary")
    return build_tag("div", summary, css=f"alert compact {_get_alert_tone(alert_view)}")


def _build_title(alert_view: AlertView) -> Markup:
    alert, status = alert_view.alert, alert_view.status
    link = build_tag("a", format_headline([alert]), href=build_dashboard_url([alert], "."))
    status_badge = build_badge(status.capitalize(), "success") if status != "open" else None
    mute_badge = build_badge("Muted") if alert_view.muted_until_us else None
    return build_tag("h3", join_html([link, status_badge, mute_badge], " "))


def _build_alert_cost(alert_view: AlertView) -> Markup | None:
    alert = alert_view.alert
    if alert_view.status != "open" and alert.lost_usd is not None:
        return build_cost_label(format_usd(alert.lost_usd), "in total")
    if alert.lost_usd_per_day is not None:
        return build_cost_label(format_usd(alert.lost_usd_per_day), "extra per day")
    if alert.kind == "telemetry":
        return None
    return build_tag("div", build_caption("cost unknown"), css="cost")


def _build_comparison_link(alert_view: AlertView) -> Markup | None:
    alert = alert_view.alert
    if not (alert.previous_version and alert.version):
        return None
    url = query_params.build_page_url(
        "releases",
        service=[alert.service],
        old=[alert.previous_version],
        new=[alert.version],
        version=(),
    )
    return build_tag("a", "compare versions", href=url)
