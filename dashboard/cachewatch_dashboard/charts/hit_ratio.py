"""The chart of the hit ratio over time, annotated with deploys and alerts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from cachewatch_alerts.detection.alert import Alert
from cachewatch_alerts.notification.formatting import format_headline
from cachewatch_analysis.formatting import format_percent, format_quantity
from cachewatch_analysis.page_queries.call_details import PricedCall
from cachewatch_analysis.page_queries.deploys import DeployEvent
from cachewatch_analysis.page_queries.time_series import UsageSeries
from cachewatch_dashboard.charts import base
from cachewatch_dashboard.page_context import PageContext

_DEPLOY_SYMBOL_Y: Final = 1.07
_MAX_DEPLOY_LINES: Final = 16  # More vertical lines would hide the data.
_MAX_SHADED_REGRESSIONS: Final = 3
_MAX_HOVER_LINES: Final = 6
_LABELS_PER_CHART_WIDTH: Final = 20
# Series differ in dash pattern as well as in colour.
_DASH_PATTERNS: Final = ("solid", "solid", "6px,2px", "2px,2px", "8px,2px,2px,2px")


def plot_hit_ratio(
    page_context: PageContext,
    series_by_name: Mapping[str, UsageSeries],
    deploys: Sequence[DeployEvent],
    alerts: Sequence[Alert],
    priced_calls: Sequence[PricedCall],
) -> None:
    """Plot one line per series, the first thickest and on top, and one point per priced call."""
    boundaries_us = page_context.time_steps.boundaries_us
    start_us, end_us = boundaries_us[0], boundaries_us[-1]
    deploys = [deploy for deploy in deploys if start_us <= deploy.time_us < end_us]
    alerts = [alert for alert in alerts if start_us <= alert.fired_us <= end_us]
    traces = [
        _build_line_trace(page_context, index, name, series)
        for index, (name, series) in enumerate(series_by_name.items())
    ][::-1]
    if priced_calls:
        traces.insert(0, _build_call_trace(page_context, priced_calls))
    if deploys:
        traces.append(_build_deploy_trace(page_context, deploys, alerts))
    if alerts:
        traces.append(_build_alert_trace(page_context, alerts))
    shapes = []
    if len(deploys) <= _MAX_DEPLOY_LINES:
        shapes = [_build_deploy_line(page_context, deploy.time_us) for deploy in deploys]
    drop_alerts = [alert for alert in alerts if alert.kind == "drop"]
    shapes += _build_regression_bands(page_context, drop_alerts[-_MAX_SHADED_REGRESSIONS:])
    base.render_chart(
        "hit-ratio",
        "Hit ratio over time, with deploys and alerts",
        traces,
        x_axis=base.build_time_axis(page_context),
        y_axis={"range": [-0.05, 1.19], "tickvals": [0, 0.25, 0.5, 0.75, 1], "tickformat": ".0%"},
        height_px=310,
        shapes=shapes,
        showlegend=True,
    )


def _build_line_trace(
    page_context: PageContext, series_index: int, name: str, series: UsageSeries
) -> base.PlotlySpec:
    ratios = [point.hit_ratio if point else None for point in series]
    padded_ratios = [None, *ratios, None]
    # A line needs two points, so a point with a gap on both sides gets a visible symbol.
    symbol_sizes = [
        6 if padded_ratios[index] is None and padded_ratios[index + 2] is None else 0
        for index in range(len(series))
    ]
    return {
        "type": "scatter",
        "name": base.format_label(name),
        "legendrank": series_index,
        "mode": "lines+markers",
        "x": base.format_step_midpoints(page_context),
        "y": ratios,
        "line": {
            "color": base.SERIES_COLORS[series_index],
            "width": 1.6 if series_index else 3,
            "dash": _DASH_PATTERNS[series_index],
        },
        "marker": {"size": symbol_sizes, "opacity": 1, "line": {"width": 0}},
        "hovertext": [
            f"<b>{base.format_label(name)}</b><br>{step_range}<br>"
            f"{format_percent(point.hit_ratio)} over {format_quantity(point.call_count, 'call')}"
            if point
            else ""
            for step_range, point in zip(base.format_step_ranges(page_context), series, strict=True)
        ],
        "hoverinfo": "text",
    }


def _build_call_trace(
    page_context: PageContext, priced_calls: Sequence[PricedCall]
) -> base.PlotlySpec:
    def format_hover_text(priced_call: PricedCall) -> str:
        call = priced_call.call
        return (
            f"{base.format_label(call.feature)} {base.format_label(call.version or '')}<br>"
            f"{page_context.format_time(call.start_us, has_seconds=True)}<br>"
            f"{format_percent(priced_call.hit_ratio)}"
        )

    return {
        "type": "scatter",
        "name": "One call",
        "mode": "markers",
        "x": [
            base.format_axis_time(page_context, priced_call.call.start_us)
            for priced_call in priced_calls
        ],
        "y": [priced_call.hit_ratio for priced_call in priced_calls],
        "cliponaxis": False,
        "marker": {
            "size": 7,
            "color": base.ANNOTATION_COLOR,
            "symbol": "circle-open",
            "line": {"width": 1.5},
        },
        "hovertext": list(map(format_hover_text, priced_calls)),
        "hoverinfo": "text",
    }


def _build_deploy_trace(
    page_context: PageContext, deploys: Sequence[DeployEvent], alerts: Sequence[Alert]
) -> base.PlotlySpec:
    """Build one symbol per time step with deploys. Label the versions that have an alert first."""
    time_steps = page_context.time_steps
    alert_versions = {(alert.service, alert.version) for alert in alerts if alert.previous_version}

    def has_alert(deploy: DeployEvent) -> bool:
        return (deploy.service, deploy.version) in alert_versions

    deploys_by_step: dict[int | None, list[DeployEvent]] = defaultdict(list)
    for deploy in sorted(deploys, key=lambda deploy: (not has_alert(deploy), -deploy.time_us)):
        deploys_by_step[time_steps.find_step_index(deploy.time_us)].append(deploy)
    primary_deploys = [step_deploys[0] for step_deploys in deploys_by_step.values()]
    end_us = time_steps.boundaries_us[-1]
    label_width_us = (end_us - time_steps.boundaries_us[0]) // _LABELS_PER_CHART_WIDTH
    label_times_us: list[int] = []
    labels = []
    for deploy in primary_deploys:
        should_label = (len(primary_deploys) <= _MAX_DEPLOY_LINES or has_alert(deploy)) and all(
            abs(deploy.time_us - time_us) > label_width_us for time_us in label_times_us
        )
        if should_label:
            label_times_us.append(deploy.time_us)
        version = deploy.version if len(deploy.version) <= 12 else f"{deploy.version[:10]}…"
        labels.append(base.format_label(version) if should_label else "")
    return {
        "type": "scatter",
        "name": "Deploy",
        "mode": "markers+text",
        "x": [base.format_axis_time(page_context, deploy.time_us) for deploy in primary_deploys],
        "y": [_DEPLOY_SYMBOL_Y] * len(primary_deploys),
        "text": labels,
        "textposition": [
            "top left" if end_us - deploy.time_us < label_width_us else "top center"
            for deploy in primary_deploys
        ],
        "cliponaxis": False,
        "marker": {"symbol": "triangle-down", "size": 9, "color": base.ANNOTATION_COLOR},
        "hovertext": [
            _join_hover_lines([_format_deploy(page_context, deploy) for deploy in step_deploys])
            for step_deploys in deploys_by_step.values()
        ],
        "hoverinfo": "text",
    }


def _format_deploy(page_context: PageContext, deploy: DeployEvent) -> str:
    scope = " ".join(
        base.format_label(label) for label in (deploy.service, deploy.environment) if label
    )
    action = "rolled back to" if deploy.is_rollback else "deployed"
    version = base.format_label(deploy.version)
    return f"{page_context.format_time(deploy.time_us)}: {scope} {action} <b>{version}</b>"


def _join_hover_lines(lines: list[str]) -> str:
    if omitted_lines := lines[_MAX_HOVER_LINES:]:
        lines = [*lines[:_MAX_HOVER_LINES], f"and {len(omitted_lines):,} more"]
    return "<br>".join(lines)


def _build_alert_trace(page_context: PageContext, alerts: Sequence[Alert]) -> base.PlotlySpec:
    return {
        "type": "scatter",
        "name": "Alert",
        "mode": "markers",
        "x": [base.format_axis_time(page_context, alert.fired_us) for alert in alerts],
        "y": [alert.ratio_after or 0 for alert in alerts],
        "cliponaxis": False,
        "marker": {"symbol": "diamond", "size": 11, "color": base.ERROR_COLOR},
        "hovertext": [
            f"{page_context.format_time(alert.fired_us)}<br>"
            f"{base.escape_plotly_text(format_headline([alert]))}"
            for alert in alerts
        ],
        "hoverinfo": "text",
    }


def _build_deploy_line(page_context: PageContext, time_us: int) -> base.PlotlySpec:
    x = base.format_axis_time(page_context, time_us)
    line = {"color": base.REFERENCE_LINE_COLOR, "width": 1, "dash": "dot"}
    return {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": _DEPLOY_SYMBOL_Y, "line": line}


def _build_regression_bands(
    page_context: PageContext, drop_alerts: Sequence[Alert]
) -> Iterator[base.PlotlySpec]:
    """Yield rectangles that shade the time ranges of `drop_alerts`, without overlapping."""
    shaded_until_us = 0
    for alert in sorted(drop_alerts, key=lambda alert: alert.began_us):
        start_us = max(alert.began_us, shaded_until_us)
        end_us = alert.resolved_us or page_context.time_steps.boundaries_us[-1]
        if start_us < end_us:
            shaded_until_us = end_us
            yield {
                "type": "rect",
                "x0": base.format_axis_time(page_context, start_us),
                "x1": base.format_axis_time(page_context, end_us),
                "y0": 0,
                "y1": 1,
                "fillcolor": base.ERROR_COLOR,
                "opacity": 0.08,
                "line": {"width": 0},
                "layer": "below",
            }
