"""A diagram of a prompt's blocks, with their token classes, breakpoints and first difference."""

from itertools import groupby

from markupsafe import Markup

from cachewatch_analysis.formatting import format_count
from cachewatch_analysis.misses import PromptBreakdown
from cachewatch_analysis.page_queries.miss_charts import PromptBlockGroup, group_prompt_blocks
from cachewatch_analysis.totals import compute_fraction
from cachewatch_dashboard.markup import build_caption, build_tag, join_html
from cachewatch_dashboard.page_context import PageContext


def build_token_bar(
    cache_read_tokens: int | None, cache_write_tokens: int | None, uncached_tokens: int | None
) -> Markup:
    """Build one flex item per token class, with a width proportional to its tokens."""
    tokens_by_css = {
        "cache-read": cache_read_tokens,
        "cache-write": cache_write_tokens,
        "uncached": uncached_tokens,
    }
    return join_html(
        build_tag("i", css=css, style=f"flex:{tokens}")
        for css, tokens in tokens_by_css.items()
        if tokens
    )


def build_prompt_diagram(page_context: PageContext, breakdown: PromptBreakdown) -> Markup:
    groups = group_prompt_blocks(breakdown)
    part_labels = (
        build_tag(
            "div",
            build_tag("span", part),
            style=f"flex:{sum(group.input_tokens for group in part_groups)}",
            title=part,
        )
        for part, part_groups in groupby(groups, lambda group: group.part)
    )
    legend = [
        join_html([build_tag("i", css=f"swatch {css}"), f"{name} {format_count(tokens)}"])
        for name, css, tokens in (
            ("Cache read", "cache-read", breakdown.cache_read_tokens),
            ("Cache write", "cache-write", breakdown.cache_write_tokens),
            ("Uncached", "uncached", sum(group.uncached_tokens for group in groups)),
        )
    ]
    if any(group.has_trailing_breakpoint for group in groups):
        legend.append(join_html([build_tag("i", css="breakpoint"), "Cache breakpoint"]))
    call_time = page_context.format_time(breakdown.start_us)
    legend.append(join_html([f"Tokens of the latest affected call, {call_time}"]))
    blocks = map(_build_block_group, groups)
    return build_tag(
        "div",
        _build_divergence_label(breakdown),
        build_tag("div", *blocks, _build_divergence_line(breakdown), css="blocks"),
        build_tag("div", *part_labels, css="parts caption"),
        build_caption(*(build_tag("span", entry, css="legend-entry") for entry in legend)),
        css="prompt-diagram",
    )


def _build_block_group(group: PromptBlockGroup) -> Markup:
    label = join_html(dict.fromkeys((group.first_label, group.last_label)), " to ")
    return build_tag(
        "div",
        build_token_bar(group.cache_read_tokens, group.cache_write_tokens, group.uncached_tokens),
        build_tag("span", label),
        build_tag("b", css="breakpoint") if group.has_trailing_breakpoint else None,
        css="block",
        style=f"flex:{group.input_tokens}",
        title=f"{label.unescape()}: about {format_count(group.input_tokens)} tokens",
    )


def _compute_divergence_fraction(breakdown: PromptBreakdown) -> float | None:
    if breakdown.divergence_token_index is None:
        return None
    return compute_fraction(breakdown.divergence_token_index, breakdown.input_tokens)


def _build_divergence_line(breakdown: PromptBreakdown) -> Markup | None:
    if (fraction := _compute_divergence_fraction(breakdown)) is None:
        return None
    return build_tag("div", css="divergence", style=f"left:{fraction:.2%}")


def _build_divergence_label(breakdown: PromptBreakdown) -> Markup | None:
    fraction = _compute_divergence_fraction(breakdown)
    if fraction is None or breakdown.divergence_block_index is None:
        return None
    text = f"First difference in {breakdown.blocks[breakdown.divergence_block_index].label}"
    if fraction < 0.5:
        style = f"padding-left:{fraction:.2%}"
    else:
        style = f"text-align:right;padding-right:{1 - fraction:.2%}"
    return build_tag("p", text, css="status-text error", style=style)
