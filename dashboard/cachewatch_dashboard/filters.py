"""The filter bar: the time range and one selector per label."""

from datetime import datetime
from functools import partial
from typing import Final

import streamlit as st

from cachewatch.dimensions import FILTER_LABELS
from cachewatch_analysis.page_queries.filter_options import query_label_values
from cachewatch_dashboard import query_params
from cachewatch_dashboard.page_context import PageContext

_DEFAULT_RANGE: Final = "latest"
_CUSTOM_RANGE: Final = "custom"
_TITLE_BY_RANGE: Final = {
    _DEFAULT_RANGE: "Latest week",
    "1h": "Last hour",
    "6h": "Last 6 hours",
    "24h": "Last 24 hours",
    "7d": "Last 7 days",
    "30d": "Last 30 days",
    "90d": "Last 90 days",
    query_params.ALL_TIME: "All time",
    _CUSTOM_RANGE: "Custom range",
}
_MIN_DATETIME: Final = datetime.fromisoformat("1969-12-30")
_MAX_DATETIME: Final = datetime.fromisoformat("2113-01-01")


def render_filters(
    page_context: PageContext, *, is_all_time_default: bool, has_version_filter: bool
) -> None:
    """Render the filter bar.

    The default time range is all time if `is_all_time_default`, and the latest week otherwise.
    """
    call_filter = page_context.call_filter
    title_by_range = _TITLE_BY_RANGE | ({_DEFAULT_RANGE: "Any time"} if is_all_time_default else {})
    values_by_label = page_context.run_query(query_label_values, call_filter.get_values("service"))
    since = query_params.get_value("since") or _DEFAULT_RANGE
    has_until = query_params.get_value("until") is not None
    selected_range = since if since in _TITLE_BY_RANGE and not has_until else _CUSTOM_RANGE
    with st.container(key="filters", horizontal=True, gap="xsmall"):
        st.selectbox(
            "Time range",
            _TITLE_BY_RANGE,
            format_func=title_by_range.__getitem__,
            label_visibility="collapsed",
            filter_mode=None,
            **query_params.bind_widget(
                f"range-{is_all_time_default}",
                selected_range,
                partial(_set_time_range, page_context),
            ),
        )
        if selected_range == _CUSTOM_RANGE:
            until_us = call_filter.until_us if has_until else None
            _render_time_input(page_context, "since", "From", call_filter.since_us)
            _render_time_input(page_context, "until", "Until now", until_us)
        for label in FILTER_LABELS:
            values, selected_values = values_by_label[label], query_params.get_values(label)
            if selected_values or (len(values) > 1 and (has_version_filter or label != "version")):
                st.multiselect(
                    label.capitalize(),
                    list(dict.fromkeys([*values, *selected_values])),
                    placeholder=f"All {label}s",
                    label_visibility="collapsed",
                    select_all=False,
                    **query_params.bind_widget(
                        label, selected_values, partial(query_params.set_values, label)
                    ),
                )


def _set_time_range(page_context: PageContext, selected_range: str) -> None:
    query_params.set_values("until", [])
    since = selected_range
    if selected_range == _CUSTOM_RANGE:
        call_time_range = page_context.call_time_range
        since_us = page_context.call_filter.since_us or (
            call_time_range.first_us if call_time_range else page_context.now_us
        )
        since = page_context.to_local_time(since_us).isoformat(timespec="minutes")
    query_params.set_values("since", [] if since == _DEFAULT_RANGE else [since])


def _render_time_input(
    page_context: PageContext, param_name: str, label: str, time_us: int | None
) -> None:
    def set_time_param(naive_time: datetime | None) -> None:
        aware_time = naive_time and naive_time.replace(tzinfo=page_context.time_zone)
        values = [aware_time.isoformat(timespec="minutes")] if aware_time else []
        query_params.set_values(param_name, values)

    value = None
    if time_us is not None:
        value = page_context.to_local_time(time_us).replace(tzinfo=None, second=0, microsecond=0)
    st.datetime_input(
        label,
        None,
        min_value=_MIN_DATETIME,
        max_value=_MAX_DATETIME,
        format="YYYY-MM-DD",
        label_visibility="collapsed",
        **query_params.bind_widget(param_name, value, set_time_param),
    )
