"""Bar charts of the input tokens and the savings per time step."""

from cachewatch_analysis.formatting import format_count, format_usd
from cachewatch_analysis.page_queries.time_series import UsageSeries
from cachewatch_dashboard.charts import base
from cachewatch_dashboard.page_context import PageContext


def plot_tokens(page_context: PageContext, series: UsageSeries) -> None:
    tokens_by_class = {
        "Cache read": [point.cache_read_tokens if point else None for point in series],
        "Cache write": [point.cache_write_tokens if point else None for point in series],
        "Uncached": [point.uncached_tokens if point else None for point in series],
    }
    colors = (base.CACHE_READ_COLOR, base.CACHE_WRITE_COLOR, base.UNCACHED_COLOR)
    hover_texts = [
        "<br>".join(
            f"{name}: {format_count(tokens[index])}" for name, tokens in tokens_by_class.items()
        )
        for index in range(len(series))
    ]
    traces = [
        base.build_bar_trace(page_context, name, tokens, hover_texts, color)
        for (name, tokens), color in zip(tokens_by_class.items(), colors, strict=True)
    ]
    base.render_chart(
        "tokens",
        "Cache read, cache write and uncached input tokens over time",
        traces,
        x_axis=base.build_time_axis(page_context),
        y_axis={"tickformat": "~s"},
    )


def plot_savings(page_context: PageContext, series: UsageSeries) -> None:
    savings_usd = [point.saved_usd if point else None for point in series]
    hover_texts = [f"Savings: {base.format_label(format_usd(usd))}" for usd in savings_usd]
    positive_usd = [usd if usd is not None and usd >= 0 else None for usd in savings_usd]
    negative_usd = [usd if usd is not None and usd < 0 else None for usd in savings_usd]
    traces = [
        base.build_bar_trace(page_context, name, amounts_usd, hover_texts, color)
        for name, amounts_usd, color in (
            ("Savings", positive_usd, base.SUCCESS_COLOR),
            ("Negative savings", negative_usd, base.ERROR_COLOR),
        )
        if any(usd is not None for usd in amounts_usd)
    ]
    base.render_chart(
        "savings",
        "Savings from caching over time, in US dollars",
        traces,
        x_axis=base.build_time_axis(page_context),
        y_axis=base.build_usd_axis(savings_usd),
        showlegend=True,
    )
