"""The Misses page: the extra cost by cause, and one card per finding."""

from typing import Final

import streamlit as st

from cachewatch_analysis.misses import MissFinding
from cachewatch_analysis.page_queries import miss_charts
from cachewatch_dashboard.charts.miss_causes import plot_cost_by_cause
from cachewatch_dashboard.components import title_and_charts
from cachewatch_dashboard.components.empty_state import render_empty_state
from cachewatch_dashboard.components.finding_cards import build_finding_card, query_findings
from cachewatch_dashboard.markup import build_banner, render_card, render_html
from cachewatch_dashboard.page_context import PageContext
from cachewatch_dashboard.tables import TableColumn, render_pagination

_FINDINGS_PER_PAGE: Final = 6
_CSV_COLUMNS: Final[list[TableColumn[MissFinding]]] = [
    TableColumn("service", lambda finding: finding.service),
    TableColumn("feature", lambda finding: finding.feature),
    TableColumn("cause", lambda finding: finding.cause),
    TableColumn("where", lambda finding: finding.part),
    TableColumn("change", lambda finding: finding.change),
    TableColumn("place", lambda finding: finding.location),
    TableColumn("calls", lambda finding: finding.call_count),
    TableColumn("missed_tokens", lambda finding: finding.missed_tokens),
    TableColumn("lost_usd", lambda finding: finding.lost_usd),
    TableColumn("lost_usd_per_day", lambda finding: finding.lost_usd_per_day),
    TableColumn("sentence", lambda finding: finding.description),
    TableColumn("fix", lambda finding: finding.fix),
]


def render_misses_page(page_context: PageContext) -> None:
    if page_context.call_time_range is None:
        render_empty_state(page_context, "misses")
        return
    title_and_charts.render_page_title(page_context, "Misses")
    if not page_context.has_causes:
        message = "Cache misses are still being classified. This page refreshes automatically."
        render_html(build_banner(message))
        return
    findings = query_findings(page_context)
    cost_series = page_context.run_query(
        miss_charts.query_miss_cost_series, page_context.call_filter, page_context.time_steps
    )
    if cost_series.series_by_cause:
        title = "Extra cost by cause" if cost_series.is_priced else "Missed tokens by cause"
        caption = f"{title_and_charts.format_step_caption(page_context)}; first uses are excluded"
        with render_card("cost-by-cause", title, caption):
            plot_cost_by_cause(page_context, cost_series)
    if not any(finding.is_avoidable for finding in findings):
        if page_context.feature_ranking.overall.totals.reported_call_count:
            render_html(build_banner("No avoidable miss was found in these calls.", tone="success"))
        else:
            message = "None of these calls has cache token counts, so their misses are unknown."
            render_html(build_banner(message))
    if findings:
        card_container = st.container()
        page_findings = render_pagination("findings", _CSV_COLUMNS, findings, _FINDINGS_PER_PAGE)
        for index, finding in enumerate(page_findings):
            with card_container, render_card(f"finding-{index}"):
                render_html(build_finding_card(page_context, finding))
