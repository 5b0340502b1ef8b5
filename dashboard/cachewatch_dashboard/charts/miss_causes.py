"""Charts of the extra cost by miss cause, and of the intervals between reuses of a prefix."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Final

from cachewatch_analysis.formatting import format_count, format_ttl, format_usd
from cachewatch_analysis.page_queries.miss_charts import MissCostSeries, ReuseIntervalBin
from cachewatch_dashboard.charts import base
from cachewatch_dashboard.formatting import get_cause_label
from cachewatch_dashboard.page_context import PageContext

# Causes differ in fill pattern as well as in colour.
_FILL_PATTERNS: Final = ("", "/", ".", "\\", "x", "-", "|")


def plot_cost_by_cause(page_context: PageContext, cost_series: MissCostSeries) -> None:
    def format_amount(amount: float | None) -> str:
        if cost_series.is_priced:
            return format_usd(amount)
        return f"{format_count(round(amount or 0))} tokens"

    traces = []
    for index, (cause, amounts) in enumerate(cost_series.series_by_cause.items()):
        label, total = get_cause_label(cause), cost_series.total_by_cause[cause]
        trace = base.build_bar_trace(
            page_context,
            base.escape_plotly_text(f"{label}, {format_amount(total)}"),
            amounts,
            [base.escape_plotly_text(f"{label}: {format_amount(amount)}") for amount in amounts],
            base.SERIES_COLORS[index % len(base.SERIES_COLORS)],
        )
        trace["marker"]["pattern"] = {
            "shape": _FILL_PATTERNS[index % len(_FILL_PATTERNS)],
            "fillmode": "overlay",
            "size": 5,
            "fgcolor": "white",
            "fgopacity": 0.35,
        }
        traces.append(trace)
    all_amounts = (*amounts for amounts in cost_series.series_by_cause.values())
    base.render_chart(
        "cost-by-cause",
        f"{'Extra cost' if cost_series.is_priced else 'Missed tokens'} by cause over time",
        traces,
        x_axis=base.build_time_axis(page_context),
        y_axis=base.build_usd_axis(all_amounts) if cost_series.is_priced else {"tickformat": "~s"},
        height_px=270,
        showlegend=True,
    )


def plot_reuse_intervals(bins: Sequence[ReuseIntervalBin], ttl_s: int | None) -> None:
    bound_labels = [format_ttl(bin.upper_bound_s) for bin in bins if bin.upper_bound_s]
    bin_labels = [
        f"Under {bound_labels[0]}",
        *(f"{lower} to {upper}" for lower, upper in pairwise(bound_labels)),
        f"Over {bound_labels[-1]}",
    ]
    traces = [
        {
            "type": "bar",
            "name": name,
            "x": [index + 0.5 for index in range(len(bins))],
            "y": call_counts,
            "marker": {"color": color},
            "hovertext": [
                f"{label}: {format_count(call_count)}"
                for label, call_count in zip(bin_labels, call_counts, strict=True)
            ],
            "hoverinfo": "text+name",
        }
        for name, color, call_counts in (
            ("Cache hit", base.CACHE_READ_COLOR, [bin.hit_count for bin in bins]),
            ("Cache miss", base.UNCACHED_COLOR, [bin.miss_count for bin in bins]),
        )
    ]
    shapes, annotations = [], []
    if ttl_s:
        x = bound_labels.index(format_ttl(ttl_s)) + 1
        line = {"color": base.ERROR_COLOR, "width": 2, "dash": "dot"}
        shapes = [
            {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}
        ]
        position = {"x": x, "y": 1, "yref": "paper", "xanchor": "left", "showarrow": False}
        annotations = [position | {"text": "TTL", "font": {"color": base.ERROR_COLOR}}]
    base.render_chart(
        "reuse-intervals",
        "Reuses of a prefix, by the time since its previous use",
        traces,
        x_axis={"tickvals": list(range(1, len(bins))), "ticktext": bound_labels, "tickangle": 0},
        y_axis={"tickformat": "~s"},
        height_px=190,
        shapes=shapes,
        annotations=annotations,
    )
