"""The layout that all pages share: navigation, filters, the time zone and auto-refresh."""

from collections.abc import Callable
from datetime import timedelta, timezone, tzinfo
from functools import partial
from pathlib import Path
from typing import Final
from zoneinfo import ZoneInfo, available_timezones

import streamlit as st

from cachewatch.call import MINUTE_US, SECOND_US, get_now_us
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.page_queries import miss_charts, time_ranges
from cachewatch_dashboard import query_params
from cachewatch_dashboard.context import DashboardContext
from cachewatch_dashboard.filters import render_filters
from cachewatch_dashboard.markup import build_badge, build_banner, build_tag, render_html
from cachewatch_dashboard.page_context import PageContext
from cachewatch_dashboard.pages import alerts, feature, misses, overview, releases, setup

# The title and render function of each URL path. The first is the default page.
_PAGES: Final[dict[str, tuple[str, Callable[[PageContext], None]]]] = {
    "overview": ("Overview", overview.render_overview_page),
    "feature": ("Feature", feature.render_feature_page),
    "releases": ("Releases", releases.render_releases_page),
    "misses": ("Misses", misses.render_misses_page),
    "alerts": ("Alerts", alerts.render_alerts_page),
    "setup": ("Setup", setup.render_setup_page),
}
# Like the equivalent commands, these pages cover all stored calls unless a time range is set.
_ALL_TIME_PAGES: Final = ("releases", "alerts", "setup")
_PAGES_WITHOUT_CAUSES: Final = ("alerts", "setup")
_STYLESHEET_PATH: Final = Path(__file__).with_name("style.css")
_ICON_SVG: Final = Path(__file__).with_name("icon.svg").read_text()
_TIME_ZONE_NAMES: Final = available_timezones()
_POLL_INTERVAL_S: Final = 3
# Alerts and causes lag a call by some seconds, so a page keeps refreshing for this long after it.
_MAX_PROCESSING_LAG_US: Final = 20 * SECOND_US
# The delay before a refresh, as a multiple of the render duration. It leaves CPU time for ingest.
_REFRESH_DELAY_FACTOR: Final = 15


def render_dashboard(context: DashboardContext) -> None:
    pages = [
        st.Page(partial(render_page, context, path), title=title, url_path=path, default=index == 0)
        for index, (path, (title, _)) in enumerate(_PAGES.items())
    ]
    current_page = st.navigation(pages, position="hidden")
    st.set_page_config(f"{current_page.title} · cachewatch", _ICON_SVG, layout="wide")
    st.html(_STYLESHEET_PATH)
    with st.container(key="header", horizontal=True, vertical_alignment="center", gap="xsmall"):
        logo = build_tag("span", build_tag("i"), build_tag("i"), build_tag("i"), css="logo")
        demo_badge = build_badge("Simulated data", "warning") if context.is_simulated else None
        render_html(build_tag("div", logo, build_tag("b", "cachewatch"), demo_badge, css="brand"))
        with st.container(key="nav", horizontal=True, gap=None, width="content"):
            for page in pages:
                key = "nav-current" if page is current_page else None
                with st.container(key=key, width="content"):
                    st.page_link(page, query_params=query_params.get_filter_params())
    current_page.run()


def render_page(context: DashboardContext, path: str) -> None:
    """Render the filter bar and the page at `path`.

    While the database has no calls, the Setup page replaces every page except Alerts.
    """
    start_us, analysis_context = get_now_us(), context.analysis_context
    store_seq = analysis_context.store.seq
    call_filter, warnings = query_params.read_call_filter()
    if query_params.get_value("since") != query_params.ALL_TIME and path not in _ALL_TIME_PAGES:
        call_filter = time_ranges.apply_default_range(analysis_context, call_filter, start_us)
    has_causes = path not in _PAGES_WITHOUT_CAUSES and miss_charts.try_refresh_classifications(
        analysis_context
    )
    page_context = PageContext(
        context, call_filter, _get_browser_time_zone(), start_us, store_seq, has_causes
    )
    has_calls = page_context.call_time_range or page_context.run_query(
        time_ranges.query_call_time_range, CallFilter()
    )
    with st.container(key="controls", gap="xsmall"):
        if has_calls:
            render_filters(
                page_context,
                is_all_time_default=path in _ALL_TIME_PAGES,
                has_version_filter=path != "releases",
            )
            setup.render_first_call_banner(page_context)
        for warning in warnings:
            render_html(build_banner(warning, tone="warning"))
    with st.container(key=f"page-{path}"):
        _, render_body = _PAGES[path if has_calls or path == "alerts" else "setup"]
        render_body(page_context)
    with st.container(key="refresh"):
        _refresh_stale_page(context, start_us, get_now_us())


@st.fragment(run_every=_POLL_INTERVAL_S)
def _refresh_stale_page(
    context: DashboardContext, render_start_us: int, render_end_us: int
) -> None:
    idle_us = get_now_us() - render_end_us
    has_new_calls = context.analysis_context.store.seq > render_start_us - _MAX_PROCESSING_LAG_US
    delay_us = _REFRESH_DELAY_FACTOR * (render_end_us - render_start_us)
    if idle_us > MINUTE_US or (has_new_calls and idle_us > max(SECOND_US, delay_us)):
        st.rerun()


def _get_browser_time_zone() -> tzinfo:
    name = st.context.timezone
    if name and name in _TIME_ZONE_NAMES:
        return ZoneInfo(name)
    return timezone(-timedelta(minutes=st.context.timezone_offset or 0))
