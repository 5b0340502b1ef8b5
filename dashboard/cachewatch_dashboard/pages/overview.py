"""The Overview page: open alerts, key metrics, time series charts and the feature ranking."""

from collections.abc import Sequence
from typing import Final

from cachewatch_analysis.formatting import format_count, format_percent, format_usd
from cachewatch_analysis.page_queries.feature_summaries import (
    FeatureSummary,
    ServiceFeatureKey,
    query_feature_trends,
)
from cachewatch_analysis.page_queries.time_series import UsageSeries
from cachewatch_dashboard import query_params
from cachewatch_dashboard.charts.sparkline import build_sparkline
from cachewatch_dashboard.components.alert_cards import render_open_alerts
from cachewatch_dashboard.components.empty_state import render_empty_state
from cachewatch_dashboard.components.key_metrics import render_key_metrics
from cachewatch_dashboard.components.title_and_charts import (
    render_page_title,
    render_time_series_charts,
)
from cachewatch_dashboard.formatting import get_cause_label
from cachewatch_dashboard.markup import build_badge, build_tag, join_html, render_card
from cachewatch_dashboard.page_context import PageContext
from cachewatch_dashboard.tables import TableColumn, render_table

_MAX_PLOTTED_FEATURES: Final = 4


def render_overview_page(page_context: PageContext) -> None:
    if page_context.call_time_range is None:
        render_empty_state(page_context, "")
        return
    alert_views = page_context.dashboard.alert_service.list_alerts(page_context.call_filter)
    summaries = page_context.feature_ranking.features
    regressed_keys = {
        (alert_view.alert.service, alert_view.alert.feature)
        for alert_view in alert_views
        if alert_view.alert.kind == "drop"
    }
    open_alert_keys = {
        (alert_view.alert.service, alert_view.alert.feature)
        for alert_view in alert_views
        if alert_view.status == "open"
    }
    render_page_title(page_context, "Overview")
    render_open_alerts(page_context, alert_views)
    render_key_metrics(page_context)
    if len(summaries) == 1:
        render_time_series_charts(page_context, summaries[0].feature, {}, alert_views)
    else:
        plotted_rows = sorted(
            summaries,
            key=lambda row: (row.key not in regressed_keys, row.key not in open_alert_keys),
        )[:_MAX_PLOTTED_FEATURES]
        has_duplicate_names = len({row.feature for row in plotted_rows}) < len(plotted_rows)
        series_by_name = {
            f"{feature} ({service})" if has_duplicate_names else feature: series
            for (service, feature), series in _query_trends(page_context, plotted_rows).items()
        }
        render_time_series_charts(page_context, "All features", series_by_name, alert_views)
    with render_card("features", "Features", "ranked by recoverable cost"):
        _render_feature_table(page_context, summaries, open_alert_keys)


def _query_trends(
    page_context: PageContext, summaries: Sequence[FeatureSummary]
) -> dict[ServiceFeatureKey, UsageSeries]:
    keys = tuple(summary.key for summary in summaries)
    return page_context.run_query(
        query_feature_trends, page_context.call_filter, page_context.time_steps, keys
    )


def _render_feature_table(
    page_context: PageContext,
    summaries: list[FeatureSummary],
    open_alert_keys: set[ServiceFeatureKey],
) -> None:
    trends: dict[ServiceFeatureKey, UsageSeries] = {}

    def prefetch_trends(rows: Sequence[FeatureSummary]) -> None:
        trends.update(_query_trends(page_context, rows))

    def build_feature_cell(row: FeatureSummary) -> str:
        url = query_params.build_page_url("feature", service=[row.service], feature=[row.feature])
        badge = build_badge("Alert", "error") if row.key in open_alert_keys else None
        return join_html([build_tag("a", row.feature, href=url), badge], " ")

    columns: list[TableColumn[FeatureSummary]] = [
        TableColumn("Feature", lambda row: row.feature, cell_builder=build_feature_cell),
        TableColumn("Service", lambda row: row.service, is_on_mobile=False),
        TableColumn("Trend", None, cell_builder=lambda row: build_sparkline(trends[row.key])),
        TableColumn("Hit ratio", lambda row: row.totals.hit_ratio, format_percent),
        TableColumn(
            "Recoverable cost",
            lambda row: row.recoverable_usd,
            format_usd,
            csv_header="Recoverable",
        ),
        TableColumn(
            "Main cause",
            lambda row: row.top_cause or "",
            cell_builder=lambda row: get_cause_label(row.top_cause) if row.top_cause else "",
            is_on_mobile=False,
        ),
        TableColumn(
            "Savings",
            lambda row: row.totals.saved_usd,
            format_usd,
            is_on_mobile=False,
            csv_header="Saved",
        ),
        TableColumn(
            "Input cost",
            lambda row: row.totals.input_cost_usd,
            format_usd,
            is_on_mobile=False,
            csv_header="Input spend",
        ),
        TableColumn("Calls", lambda row: row.totals.call_count, format_count, is_on_mobile=False),
    ]
    render_table("features", columns, summaries, prefetch=prefetch_trends)
