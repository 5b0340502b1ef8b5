"""The Feature page's cards: prompt hashes, time to first token, reuse intervals, recent calls."""

from typing import Final

from markupsafe import Markup

from cachewatch_analysis import misses
from cachewatch_analysis.formatting import (
    format_count,
    format_percent,
    format_quantity,
    format_ttl,
    format_usd,
)
from cachewatch_analysis.page_queries import call_details
from cachewatch_analysis.page_queries.call_details import (
    PricedCall,
    PromptHashUsage,
    TtftPercentiles,
)
from cachewatch_analysis.page_queries.miss_charts import build_reuse_histogram
from cachewatch_dashboard.charts.miss_causes import plot_reuse_intervals
from cachewatch_dashboard.components.prompt_breakdown import build_token_bar
from cachewatch_dashboard.formatting import format_milliseconds
from cachewatch_dashboard.markup import (
    build_badge,
    build_caption,
    build_inline_caption,
    build_tag,
    render_card,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext
from cachewatch_dashboard.tables import TableColumn, build_time_column, render_table

_MAX_RECENT_CALLS: Final = 200


def render_prompt_hashes(page_context: PageContext) -> None:
    report = page_context.run_query(
        call_details.query_prompt_hashes, page_context.recent_calls_filter
    )
    caption = (
        f"{report.distinct_count:,} distinct, {report.single_use_count:,} of them used once"
        f"{_format_truncation_suffix(page_context)}"
    )
    with render_card("prompts", "Prompt hashes", caption if report.distinct_count else None):
        if not report.distinct_count:
            render_html(build_caption("These calls have no prompt hash. The Python hook adds one."))
            return
        columns: list[TableColumn[PromptHashUsage]] = [
            TableColumn("Prompt hash", lambda row: row.prompt_hash, cell_builder=_build_hash_cell),
            build_time_column(
                page_context, "First seen", lambda row: row.first_us, is_on_mobile=False
            ),
            build_time_column(
                page_context, "Last seen", lambda row: row.last_us, is_on_mobile=False
            ),
            TableColumn("Calls", lambda row: row.call_count, format_count),
            TableColumn(
                "Cache read/write ratio",
                lambda row: row.reads_per_write,
                _format_reads_per_write,
                csv_header="Reads per write",
            ),
            TableColumn("Hit ratio", lambda row: row.hit_ratio, format_percent),
        ]
        render_table("prompts", columns, report.top_prompts, page_size=6)
        if report.distinct_count > (row_count := len(report.top_prompts)):
            render_html(build_caption(f"The {row_count:,} hashes with the most calls are listed."))


def render_ttft(page_context: PageContext) -> None:
    ttft = page_context.run_query(
        call_details.query_ttft_comparison, page_context.recent_calls_filter
    )
    caption = f"median{_format_truncation_suffix(page_context)}"
    with render_card("ttft", "Time to first token", caption):
        medians_ms = [group.median_ms for group in (ttft.hits, ttft.misses) if group]
        if not medians_ms:
            message = "None of these calls reports it. It is measured only on streamed calls."
            render_html(build_caption(message))
            return
        render_html(
            build_tag(
                "div",
                _build_ttft_bar("Cache hits", "cache-read", ttft.hits, max(medians_ms)),
                _build_ttft_bar("Cache misses", "uncached", ttft.misses, max(medians_ms)),
                build_caption(
                    "A call is a cache hit if at least half of its input is a cache read."
                ),
                css="stack",
            )
        )


def render_reuse_intervals(page_context: PageContext) -> None:
    intervals = page_context.run_query(
        misses.query_reuse_intervals, page_context.recent_calls_filter
    )
    with render_card("reuse-intervals", "Prefix reuse intervals", "over the latest calls"):
        if not (intervals.hit_intervals_s or intervals.miss_intervals_s):
            render_html(build_caption("No prefix was used more than once."))
            return
        plot_reuse_intervals(build_reuse_histogram(intervals), intervals.ttl_s)
        if intervals.ttl_s is None:
            render_html(build_caption("The TTL of this cache is unknown."))
            return
        percentage, ttl = format_percent(intervals.fraction_within_ttl), format_ttl(intervals.ttl_s)
        render_html(build_caption(f"{percentage} of reuses were within the {ttl} TTL."))


def render_recent_calls(page_context: PageContext) -> None:
    columns: list[TableColumn[PricedCall]] = [
        build_time_column(page_context, "Time", lambda row: row.call.start_us),
        TableColumn("Version", lambda row: row.call.version),
        TableColumn("Model", lambda row: row.call.model, is_on_mobile=False),
        TableColumn("Input", None, cell_builder=_build_input_cell),
        TableColumn(
            "Cache read",
            lambda row: row.call.cache_read_tokens,
            format_count,
            is_on_mobile=False,
            csv_header="Read",
        ),
        TableColumn(
            "Cache write",
            lambda row: row.call.cache_write_tokens,
            format_count,
            is_on_mobile=False,
            csv_header="Written",
        ),
        TableColumn(
            "Uncached", lambda row: row.call.uncached_tokens, format_count, is_on_mobile=False
        ),
        TableColumn("Hit ratio", lambda row: row.hit_ratio, format_percent),
        TableColumn("Input cost", lambda row: row.input_cost_usd, format_usd, is_on_mobile=False),
        TableColumn("First token (ms)", lambda row: row.call.ttft_ms, is_on_page=False),
        TableColumn("Status", lambda row: row.call.status, is_on_page=False),
        TableColumn("Prompt hash", lambda row: row.call.prompt_hash, is_on_page=False),
        TableColumn("Id", lambda row: row.call.id, is_on_page=False),
    ]
    priced_calls = page_context.run_query(
        call_details.query_latest_calls, page_context.recent_calls_filter, _MAX_RECENT_CALLS
    )
    with render_card("calls", "Recent calls", f"the latest {len(priced_calls):,}"):
        render_table("calls", columns, priced_calls, page_size=10)


def _format_truncation_suffix(page_context: PageContext) -> str:
    """Return a caption suffix if `recent_calls_filter` truncates the page's time range."""
    since_us = page_context.recent_calls_filter.since_us
    if since_us == page_context.call_filter.since_us:
        return ""
    return f", among the calls since {page_context.format_time(since_us or 0)}"


def _build_hash_cell(usage: PromptHashUsage) -> Markup:
    prompt_hash = usage.prompt_hash
    truncated_hash = prompt_hash if len(prompt_hash) <= 16 else f"{prompt_hash[:15]}…"
    return build_tag("code", truncated_hash, title=prompt_hash)


def _format_reads_per_write(reads_per_write: float | None) -> str:
    return "no cache writes" if reads_per_write is None else f"{reads_per_write:,.1f}"


def _build_ttft_bar(
    name: str, css: str, percentiles: TtftPercentiles | None, max_median_ms: float
) -> Markup:
    if percentiles is None:
        return build_tag("p", build_tag("b", name), " ", build_inline_caption("none measured"))
    title = build_tag("b", f"{name} {format_milliseconds(percentiles.median_ms)}")
    caption = build_inline_caption(
        f"{format_quantity(percentiles.call_count, 'call')}, "
        f"p90 {format_milliseconds(percentiles.p90_ms)}"
    )
    style = f"width:{percentiles.median_ms / (max_median_ms or 1):.1%}"
    return build_tag(
        "div",
        build_tag("p", title, " ", caption),
        build_tag("div", css=f"meter {css}", style=style),
    )


def _build_input_cell(priced_call: PricedCall) -> Markup:
    call = priced_call.call
    if call.cache_read_tokens is None:
        return build_badge("Unreported" if call.status == "ok" else call.status.capitalize())
    bar = build_token_bar(call.cache_read_tokens, call.cache_write_tokens, call.uncached_tokens)
    return build_tag("div", bar, css="token-bar")
