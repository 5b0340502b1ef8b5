"""Colours, axes, text escaping and layout that all charts share."""

import html
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Final

import plotly.graph_objects as go
import streamlit as st

from cachewatch_alerts.notification.formatting import truncate_label
from cachewatch_dashboard.page_context import PageContext

type PlotlySpec = dict[str, Any]

# The token classes, from the Okabe-Ito colour-blind palette. style.css repeats these three.
CACHE_READ_COLOR: Final = "#2f7fd6"
CACHE_WRITE_COLOR: Final = "#e69f00"
UNCACHED_COLOR: Final = "#939cab"
SUCCESS_COLOR: Final = "#0f9d78"
ERROR_COLOR: Final = "#e0475b"
ANNOTATION_COLOR: Final = "#757f93"
REFERENCE_LINE_COLOR: Final = "rgba(128,138,157,0.55)"
# For features, causes and other series. None may resemble the colour of a token class.
SERIES_COLORS: Final = ("#8b5cf6", "#0f9d78", "#e377b5", "#a8a432", "#3cc0cf", "#a5694f")
_TRANSPARENT: Final = "rgba(0,0,0,0)"


def escape_plotly_text(text: str) -> str:
    """Escape the HTML, `%{templates}` and `$LaTeX$` that Plotly interprets in any text."""
    return html.escape(text, quote=False).replace("%", "&#37;").replace("$", "&#36;")


def format_label(label: str) -> str:
    return escape_plotly_text(truncate_label(label))


def format_axis_time(page_context: PageContext, time_us: int) -> str:
    """Format `time_us` as a naive local time, because Plotly does not support time zones."""
    return page_context.to_local_time(time_us).replace(tzinfo=None).isoformat()


def format_step_midpoints(page_context: PageContext) -> list[str]:
    return [
        format_axis_time(page_context, (start_us + end_us) // 2)
        for start_us, end_us in pairwise(page_context.time_steps.boundaries_us)
    ]


def format_step_ranges(page_context: PageContext) -> list[str]:
    return [
        page_context.format_time_range(start_us, end_us)
        for start_us, end_us in pairwise(page_context.time_steps.boundaries_us)
    ]


def build_time_axis(page_context: PageContext) -> PlotlySpec:
    boundaries_us = page_context.time_steps.boundaries_us
    return {
        "type": "date",
        "range": [
            format_axis_time(page_context, boundaries_us[0]),
            format_axis_time(page_context, boundaries_us[-1]),
        ],
        "tickformatstops": [
            {"dtickrange": [None, 999], "value": "%H:%M:%S.%L"},
            {"dtickrange": [999, 59_999], "value": "%H:%M:%S"},
            {"dtickrange": [59_999, 86_399_999], "value": "%H:%M\n%-d %b"},
            {"dtickrange": [86_399_999, "M1"], "value": "%-d %b"},
        ],
        "tickangle": 0,
    }


def build_usd_axis(amounts_usd: Iterable[float | None]) -> PlotlySpec:
    max_usd = max((abs(usd) for usd in amounts_usd if usd), default=0)
    tick_format = "$,.0f" if max_usd >= 10 else "$,.2f" if max_usd >= 0.1 else "$.2~r"
    return {"tickformat": tick_format, "zeroline": True, "zerolinecolor": REFERENCE_LINE_COLOR}


def build_bar_trace(
    page_context: PageContext,
    name: str,
    values: Sequence[float | None],
    hover_texts: Sequence[str],
    color: str,
) -> PlotlySpec:
    """Build a trace with one bar per time step. A step whose value is `None` has no bar."""
    step_ranges = format_step_ranges(page_context)
    return {
        "type": "bar",
        "name": name,
        "x": format_step_midpoints(page_context),
        "y": list(values),
        "width": page_context.time_steps.step_us / 1000 * 0.82,
        "marker": {"color": color, "line": {"width": 0}},
        "hovertext": [
            f"{step_range}<br>{text}"
            for step_range, text in zip(step_ranges, hover_texts, strict=True)
        ],
        "hoverinfo": "text",
    }


def render_chart(
    key: str,
    alt_text: str,
    traces: Sequence[PlotlySpec],
    *,
    x_axis: PlotlySpec,
    y_axis: PlotlySpec,
    height_px: int = 240,
    **layout_overrides: Any,
) -> None:
    layout = {
        "height": height_px,
        "margin": {"l": 0, "r": 4, "t": 6, "b": 0},
        "paper_bgcolor": _TRANSPARENT,
        "plot_bgcolor": _TRANSPARENT,
        "barmode": "relative",
        "dragmode": False,
        "hoverlabel": {"align": "left"},
        "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "traceorder": "normal"},
        "uirevision": key,
        "xaxis": {"fixedrange": True, "automargin": True} | x_axis,
        "yaxis": {"fixedrange": True, "automargin": True} | y_axis,
    } | layout_overrides
    # Validating every value against Plotly's schema would take longer than the queries.
    figure = go.Figure({"data": list(traces), "layout": layout}, _validate=False)
    st.plotly_chart(figure, key=f"chart-{key}", config={"displayModeBar": False}, alt=alt_text)
