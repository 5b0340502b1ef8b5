"""The page title and the time series charts that several pages share."""

from collections.abc import Mapping, Sequence
from typing import Final

import streamlit as st
from markupsafe import Markup
from msgspec.structs import replace

from cachewatch.call import SECOND_US
from cachewatch_alerts.notification.formatting import truncate_label
from cachewatch_alerts.storage.models import AlertView
from cachewatch_analysis import totals
from cachewatch_analysis.formatting import format_duration, format_percent, format_quantity
from cachewatch_analysis.page_queries import call_details, time_ranges, time_series
from cachewatch_analysis.page_queries.deploys import query_deploys
from cachewatch_analysis.page_queries.time_series import UsageSeries
from cachewatch_dashboard import query_params
from cachewatch_dashboard.charts.hit_ratio import plot_hit_ratio
from cachewatch_dashboard.charts.tokens_and_savings import plot_savings, plot_tokens
from cachewatch_dashboard.markup import (
    build_caption,
    build_heading,
    build_tag,
    join_html,
    render_card,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext

# Up to this many calls are also plotted one by one, as a step's sum can hide a regression's start.
_MAX_PLOTTED_CALLS: Final = 150
_MAX_LISTED_VERSIONS: Final = 5


def render_page_title(page_context: PageContext, title: str, *details: str) -> None:
    """Render `title`, captioned with `details`, the call count and the time range."""
    call_filter, call_time_range = page_context.call_filter, page_context.call_time_range
    assert call_time_range
    since_us = call_filter.since_us or call_time_range.first_us
    until_us = min(call_filter.until_us or call_time_range.last_us, page_context.now_us)
    time_range = page_context.format_time_range(since_us, max(until_us, call_time_range.last_us))
    caption_parts = [
        *details,
        format_quantity(call_time_range.call_count, "call"),
        f"{time_range} ({page_context.time_zone})",
        _build_earlier_calls_link(page_context),
    ]
    render_html(build_heading("h1", title, join_html(caption_parts, " · ")))


def format_step_caption(page_context: PageContext) -> str:
    time_steps = page_context.time_steps
    suffix = ", zoomed in on the calls" if time_steps.is_zoomed else ""
    return f"in steps of {format_duration(time_steps.step_us / SECOND_US)}{suffix}"


def render_time_series_charts(
    page_context: PageContext,
    total_name: str,
    extra_series_by_name: Mapping[str, UsageSeries],
    alert_views: Sequence[AlertView],
) -> None:
    """Render the hit ratio, token and savings charts of all filtered calls.

    The hit ratio chart labels their series `total_name`, and adds `extra_series_by_name`.
    """
    assert page_context.call_time_range
    call_filter = page_context.call_filter
    total_series = page_context.run_query(
        time_series.query_usage_series, call_filter, page_context.time_steps
    )
    if not any(total_series):
        return
    priced_calls = []
    if page_context.call_time_range.call_count <= _MAX_PLOTTED_CALLS:
        priced_calls = page_context.run_query(
            call_details.query_latest_calls, call_filter, _MAX_PLOTTED_CALLS
        )
    with render_card("hit-ratio", "Hit ratio", format_step_caption(page_context)):
        plot_hit_ratio(
            page_context,
            {total_name: total_series, **extra_series_by_name},
            page_context.run_query(query_deploys, call_filter),
            [alert_view.alert for alert_view in alert_views],
            priced_calls,
        )
        if not extra_series_by_name and (caption := _build_version_caption(page_context)):
            render_html(caption)
    if not any(point and point.saved_usd is not None for point in total_series):
        with render_card("tokens", "Input tokens"):
            plot_tokens(page_context, total_series)
        return
    tokens_column, savings_column = st.columns(2)
    with tokens_column, render_card("tokens", "Input tokens"):
        plot_tokens(page_context, total_series)
    with savings_column, render_card("savings", "Savings", "net of cache write costs"):
        plot_savings(page_context, total_series)


def _build_earlier_calls_link(page_context: PageContext) -> Markup | None:
    """Link to this page for all time, if the default time range excludes earlier calls."""
    call_filter = page_context.call_filter
    if query_params.get_value("since") or call_filter.since_us is None:
        return None
    earlier_filter = replace(call_filter, since_us=None, until_us=call_filter.since_us)
    earlier_range = page_context.run_query(time_ranges.query_call_time_range, earlier_filter)
    if earlier_range is None:
        return None
    # A URL that is only a query string resolves to the current page.
    url = query_params.build_page_url("", since=[query_params.ALL_TIME]).removeprefix("./")
    text = f"include {format_quantity(earlier_range.call_count, 'earlier call')}"
    return build_tag("a", text, href=url)


def _build_version_caption(page_context: PageContext) -> Markup | None:
    """List the hit ratios of the latest versions, if there are at least two."""
    report = page_context.run_query(
        totals.query_usage_report, page_context.call_filter, ("version",)
    )
    groups = sorted(
        (group for group in report.groups if group.group_key["version"]),
        key=lambda group: group.first_us or 0,
    )
    entries = (
        join_html(
            [
                truncate_label(group.group_key["version"]),
                build_tag("b", format_percent(group.totals.hit_ratio)),
            ],
            " at ",
        )
        for group in groups[-_MAX_LISTED_VERSIONS:]
    )
    return build_caption("By version:", join_html(entries, " → ")) if len(groups) > 1 else None
