"""The what-if card: the cost of one feature's calls under other cache configurations."""

from cachewatch_analysis.formatting import format_percent, format_quantity, format_usd
from cachewatch_analysis.whatif import PAGE_MAX_REPLAYED_CALLS, WhatIfScenario, compare_scenarios
from cachewatch_dashboard.markup import (
    build_badge,
    build_caption,
    build_tag,
    format_inline_code,
    join_html,
    render_card,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext
from cachewatch_dashboard.tables import TableColumn, render_table


def render_whatif_card(page_context: PageContext) -> None:
    """Render the card. If several services have the feature, use the highest-ranked service."""
    if not page_context.has_causes:
        with render_card("whatif", "What if"):
            render_html(build_caption("Available once the cache misses are classified."))
        return
    service = page_context.feature_ranking.features[0].service
    call_filter = page_context.call_filter.with_labels(service=(service,))
    result = page_context.run_query(compare_scenarios, call_filter, PAGE_MAX_REPLAYED_CALLS)[0]

    def build_label_cell(scenario: WhatIfScenario) -> str:
        is_recommended = scenario.name == result.recommended_scenario_name
        badge = build_badge("Cheapest", "success") if is_recommended else None
        return join_html([scenario.label, badge], " ")

    columns: list[TableColumn[WhatIfScenario]] = [
        TableColumn(
            "Configuration",
            lambda row: row.label,
            cell_builder=build_label_cell,
            csv_header="Set-up",
        ),
        TableColumn("Hit ratio", lambda row: row.hit_ratio, format_percent),
        TableColumn("Input cost", lambda row: row.input_cost_usd, format_usd),
        TableColumn("Would save", lambda row: row.saving_usd, format_usd),
    ]
    notes = list(result.notes)
    if fidelity := result.fidelity:
        notes.append(
            "Replaying the current configuration gives a hit ratio of "
            f"{format_percent(fidelity.replayed_hit_ratio)}, compared with "
            f"{format_percent(fidelity.observed_hit_ratio)} observed."
        )
    caption = f"{format_quantity(result.call_count, 'call')} of service {service} replayed"
    with render_card("whatif", "What if", caption):
        render_html(build_tag("p", format_inline_code(result.recommendation)))
        render_table("whatif", columns, result.scenarios)
        render_html(build_caption(*map(format_inline_code, notes)))
