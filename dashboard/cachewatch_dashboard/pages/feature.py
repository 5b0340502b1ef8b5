"""The Feature page: one feature's metrics, top finding, what-if, latency and recent calls."""

from typing import Final

import streamlit as st

from cachewatch_dashboard.components import feature_details, title_and_charts
from cachewatch_dashboard.components.alert_cards import render_open_alerts
from cachewatch_dashboard.components.empty_state import render_empty_state
from cachewatch_dashboard.components.finding_cards import render_top_finding
from cachewatch_dashboard.components.key_metrics import render_key_metrics
from cachewatch_dashboard.components.whatif_card import render_whatif_card
from cachewatch_dashboard.page_context import PageContext

_MAX_LISTED_SERVICES: Final = 3


def render_feature_page(page_context: PageContext) -> None:
    """Render the highest-ranked of the features that match the filter."""
    if page_context.call_time_range is None:
        render_empty_state(page_context, "feature")
        return
    summaries = page_context.feature_ranking.features
    feature = summaries[0].feature
    page_context = page_context.replace_labels(feature=(feature,))
    alert_views = page_context.dashboard.alert_service.list_alerts(page_context.call_filter)
    services = [summary.service for summary in summaries if summary.feature == feature]
    service_caption = ", ".join(services[:_MAX_LISTED_SERVICES])
    if len(services) > _MAX_LISTED_SERVICES:
        service_caption += ", …"
    rank_caption = ""
    if len(summaries) > len(services):
        rank_caption = f"first of {len(summaries):,} features by recoverable cost"
    title_and_charts.render_page_title(page_context, feature, rank_caption, service_caption)
    render_open_alerts(page_context, alert_views)
    render_key_metrics(page_context)
    title_and_charts.render_time_series_charts(page_context, feature, {}, alert_views)
    render_top_finding(page_context)
    left_column, right_column = st.columns(2)
    feature_details.render_prompt_hashes(page_context)
    feature_details.render_recent_calls(page_context)
    # These columns replay calls, which is slowest, so they are filled last.
    with right_column:
        feature_details.render_ttft(page_context)
        feature_details.render_reuse_intervals(page_context)
    with left_column:
        render_whatif_card(page_context)
