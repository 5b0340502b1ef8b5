"""Finding cards: the cause, extra cost, prompt diagram and fix of a finding."""

from markupsafe import Markup

from cachewatch_analysis import misses
from cachewatch_analysis.formatting import format_count, format_usd
from cachewatch_analysis.misses import MissFinding
from cachewatch_analysis.page_queries.miss_charts import PAGE_MAX_CLASSIFIED_CALLS
from cachewatch_dashboard import query_params
from cachewatch_dashboard.components.prompt_breakdown import build_prompt_diagram
from cachewatch_dashboard.formatting import get_cause_label
from cachewatch_dashboard.markup import (
    build_badge,
    build_caption,
    build_cost_label,
    build_fix_paragraph,
    build_tag,
    format_inline_code,
    join_html,
    render_card,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext


def query_findings(page_context: PageContext) -> list[MissFinding]:
    """Return the findings of the filtered calls, or none while classification has a backlog."""
    if not page_context.has_causes:
        return []
    return page_context.run_query(
        misses.query_miss_findings, page_context.call_filter, PAGE_MAX_CLASSIFIED_CALLS
    )


def build_finding_card(page_context: PageContext, finding: MissFinding) -> Markup:
    feature_url = query_params.build_page_url(
        "feature", service=[finding.service], feature=[finding.feature]
    )
    title = join_html(
        [build_tag("a", finding.feature, href=feature_url), get_cause_label(finding.cause)], " · "
    )
    time_range = page_context.format_time_range(finding.first_us, finding.last_us)
    description = build_tag(
        "div",
        build_tag("h3", title, " ", None if finding.is_avoidable else build_badge("Not avoidable")),
        build_caption(f"{finding.service} · {time_range}"),
        build_tag("p", format_inline_code(finding.description)),
    )
    if finding.lost_usd is None and finding.missed_tokens:
        cost = build_cost_label(format_count(finding.missed_tokens), "missed tokens")
    else:
        cost = build_cost_label(format_usd(finding.lost_usd), "extra cost")
    tone = "error" if finding.is_avoidable else "neutral"
    breakdown = page_context.run_query(misses.query_prompt_breakdown, finding)
    return build_tag(
        "div",
        build_tag("div", description, cost, css=f"card-summary {tone}"),
        build_prompt_diagram(page_context, breakdown) if breakdown and breakdown.blocks else None,
        build_fix_paragraph(finding.fix) if finding.is_avoidable else None,
        css="stack",
    )


def render_top_finding(page_context: PageContext) -> None:
    """Render the first avoidable finding, with a link to the Misses page if there are more."""
    findings = [finding for finding in query_findings(page_context) if finding.is_avoidable]
    if not findings:
        return
    with render_card("finding"):
        url = query_params.build_page_url(
            "misses",
            feature=page_context.call_filter.get_values("feature"),
            version=page_context.call_filter.get_values("version"),
        )
        link = build_tag("a", f"See all findings ({len(findings):,})", href=url)
        footer = build_caption(link) if len(findings) > 1 else None
        card = build_finding_card(page_context, findings[0])
        render_html(build_tag("div", card, footer, css="stack"))
