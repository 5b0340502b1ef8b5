"""The tiles of the four key metrics, each compared with the previous period."""

from collections.abc import Callable
from typing import Final, NamedTuple

from markupsafe import Markup

from cachewatch.call import SECOND_US
from cachewatch_analysis.formatting import (
    format_count,
    format_duration,
    format_percent,
    format_quantity,
    format_usd,
)
from cachewatch_analysis.page_queries import time_ranges
from cachewatch_analysis.page_queries.feature_summaries import CostSummary
from cachewatch_analysis.totals import UsageTotals, compute_difference
from cachewatch_dashboard import query_params
from cachewatch_dashboard.formatting import format_percentage_points
from cachewatch_dashboard.markup import (
    build_caption,
    build_tag,
    build_tile,
    build_tile_row,
    join_html,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext


class _KeyMetric(NamedTuple):
    name: str
    tooltip: str
    get_value: Callable[[CostSummary], float | None]
    is_higher_better: bool | None  # `None` if neither direction is better.
    format_value: Callable[[float | None], str] = format_usd
    format_change: Callable[[float], str] = format_usd


_KEY_METRICS: Final = (
    _KeyMetric(
        "Hit ratio",
        "Cache read tokens as a percentage of input tokens.",
        lambda summary: summary.totals.hit_ratio,
        is_higher_better=True,
        format_value=format_percent,
        format_change=format_percentage_points,
    ),
    _KeyMetric(
        "Savings",
        "The input cost without caching, minus the actual input cost.",
        lambda summary: summary.totals.saved_usd,
        is_higher_better=True,
    ),
    _KeyMetric(
        "Recoverable cost",
        "The extra cost of avoidable cache misses: all misses except first uses.",
        lambda summary: summary.recoverable_usd,
        is_higher_better=False,
    ),
    _KeyMetric(
        "Input cost",
        "The cost of the input tokens.",
        lambda summary: summary.totals.input_cost_usd,
        is_higher_better=None,
    ),
)


def render_key_metrics(page_context: PageContext) -> None:
    summary = page_context.feature_ranking.overall
    periods = page_context.run_query(
        time_ranges.find_comparison_periods,
        page_context.call_filter,
        page_context.current_minute_us,
    )
    tiles = []
    for metric in _KEY_METRICS:
        if (value := metric.get_value(summary)) is None:
            caption = _get_unknown_reason(summary.totals)
        else:
            caption = _build_trend_caption(page_context, metric, periods)
        tiles.append(
            build_tile(metric.name, metric.format_value(value), caption, tooltip=metric.tooltip)
        )
    exclusions = _build_exclusion_caption(summary.totals)
    render_html(build_tag("div", build_tile_row(*tiles), exclusions, css="stack"))


def _get_unknown_reason(totals: UsageTotals) -> str:
    if totals.hit_ratio is None:
        return "no call has cache token counts"
    return "no price is known" if totals.input_cost_usd is None else "still classifying misses"


def _build_trend_caption(
    page_context: PageContext, metric: _KeyMetric, periods: time_ranges.ComparisonPeriods | None
) -> str:
    if periods is None:
        return "no earlier period"
    earlier_value, later_value = (
        metric.get_value(page_context.query_feature_ranking(period).overall)
        for period in (periods.earlier, periods.later)
    )
    change = _build_change_label(metric, compute_difference(earlier_value, later_value))
    suffix = " (partly recorded)" if periods.is_earlier_partial else ""
    if periods.later == page_context.call_filter:
        duration = format_duration(periods.duration_us / SECOND_US).removeprefix("1 ")
        return join_html([change, f" from the previous {duration}{suffix}"])
    last_day = f"Last day {metric.format_value(later_value)}, "
    return join_html([last_day, change, f" day over day{suffix}"])


def _build_change_label(metric: _KeyMetric, change: float | None) -> str:
    if change is None:
        return "unknown change"
    magnitude = metric.format_change(abs(change))
    if magnitude == metric.format_change(0):
        return "no change"
    is_better = (change > 0) == metric.is_higher_better
    tone = "neutral" if metric.is_higher_better is None else "success" if is_better else "error"
    return build_tag("span", f"{'▲' if change > 0 else '▼'} {magnitude}", css=f"status-text {tone}")


def _build_exclusion_caption(totals: UsageTotals) -> Markup | None:
    """Describe the unreported and unpriced calls that the tiles exclude, if there are any."""
    clauses = [
        f"{format_count(call_count)} without {missing_data} "
        f"{'is' if call_count == 1 else 'are'} excluded from {affected_metrics}"
        for call_count, missing_data, affected_metrics in (
            (totals.unreported_call_count, "cache token counts", "tokens and costs"),
            (totals.unpriced_call_count, "a price", "costs"),
        )
        if call_count
    ]
    if not clauses:
        return None
    return build_caption(
        f"Of {format_quantity(totals.call_count, 'call')}, {', and '.join(clauses)}.",
        build_tag("a", "See why", href=query_params.build_page_url("setup")),
    )
