"""The card that shows how each feature's static prefix changed between two versions."""

from collections.abc import Sequence
from typing import Final

from markupsafe import Markup

from cachewatch_alerts.comparison.release_comparison import FeatureComparison
from cachewatch_analysis import misses
from cachewatch_analysis.formatting import format_count
from cachewatch_analysis.misses import BlockChange
from cachewatch_dashboard import query_params
from cachewatch_dashboard.markup import (
    build_badge,
    build_caption,
    build_inline_caption,
    build_tag,
    join_html,
    render_card,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext

_MAX_FEATURES: Final = 4
_MAX_LISTED_BLOCKS: Final = 8
_DESCRIPTION_BY_CHANGE_KIND: Final = {
    "timestamp": "(looks like a timestamp)",
    "id": "(looks like an id)",
    "order": "only in order",
    "key_order": "only in the order of JSON keys",
    "whitespace": "only in whitespace",
    "text": "(text differs)",
}


def render_prompt_changes(
    page_context: PageContext,
    old_version: str,
    new_version: str,
    comparisons: Sequence[FeatureComparison],
) -> None:
    """Render the changes of the first `_MAX_FEATURES` features, and links to the others."""
    feature_keys = list(dict.fromkeys((row.service, row.feature) for row in comparisons))
    sections, features_without_fingerprints = [], []
    for service, feature in feature_keys[:_MAX_FEATURES]:
        call_filter = page_context.call_filter.with_labels(service=(service,), feature=(feature,))
        changes = page_context.run_query(
            misses.query_prompt_changes, call_filter, old_version, new_version
        )
        if changes is None:
            features_without_fingerprints.append(feature)
        else:
            sections.append(build_tag("div", build_tag("h3", feature), _build_diff(changes)))
    if features_without_fingerprints:
        sections.append(
            build_caption(
                f"Unknown for {', '.join(features_without_fingerprints)}.",
                "Comparing prompts requires fingerprinted calls from both versions.",
            )
        )
    links = [
        build_tag(
            "a",
            feature,
            href=query_params.build_page_url(
                "releases",
                service=[service],
                feature=[feature],
                old=[old_version],
                new=[new_version],
            ),
        )
        for service, feature in feature_keys[_MAX_FEATURES:]
    ]
    footer = build_caption("Other features:", join_html(links, ", ")) if links else None
    caption = "tools and system blocks of each version's most common prompt"
    with render_card("changes", "Prompt changes", caption):
        render_html(build_tag("div", *sections, footer, css="stack"))


def _build_diff(changes: list[BlockChange]) -> Markup:
    differences = [change for change in changes if change.status != "same"]
    if not differences:
        return build_caption("No blocks changed.")
    blocks = (
        build_tag(
            "div",
            build_tag("span", change.label),
            css=f"block {change.status}",
            style=f"flex:{change.new_tokens or change.old_tokens or 0}",
            title=f"{change.label}: {change.status}",
        )
        for change in changes
    )
    omitted_count = len(differences) - _MAX_LISTED_BLOCKS
    return build_tag(
        "div",
        build_tag("div", *blocks, css="blocks diff"),
        *map(_build_change_paragraph, differences[:_MAX_LISTED_BLOCKS]),
        build_caption(f"And {omitted_count:,} more.") if omitted_count > 0 else None,
        css="stack",
    )


def _build_change_paragraph(change: BlockChange) -> Markup:
    description = None
    if change.change and change.status == "changed":
        description = _DESCRIPTION_BY_CHANGE_KIND[change.change]
    location = change.character_range and "first difference in characters {:,} to {:,}".format(
        *change.character_range
    )
    token_counts = dict.fromkeys(
        tokens for tokens in (change.old_tokens, change.new_tokens) if tokens is not None
    )
    parts = [
        build_badge(change.status.capitalize(), "warning"),
        build_tag("b", change.label),
        join_html([description, location], "; "),
        build_inline_caption(f"about {' → '.join(map(format_count, token_counts))} tokens"),
    ]
    return build_tag("p", join_html(parts, " "))
