"""The Releases page: the comparison of two versions, their prompt changes, and all versions."""

from collections.abc import Sequence
from functools import partial
from typing import Final

import streamlit as st
from markupsafe import Markup

from cachewatch_alerts.comparison.release_comparison import (
    FeatureComparison,
    ReleaseComparison,
    compare_releases,
)
from cachewatch_analysis.formatting import format_count, format_percent, format_quantity, format_usd
from cachewatch_analysis.page_queries.deploys import ReleaseSummary, query_releases
from cachewatch_analysis.page_queries.filter_options import MAX_FILTER_OPTIONS
from cachewatch_analysis.totals import compute_difference
from cachewatch_dashboard import query_params
from cachewatch_dashboard.components.alert_cards import sort_alerts_by_priority
from cachewatch_dashboard.components.finding_cards import render_top_finding
from cachewatch_dashboard.components.prompt_changes import render_prompt_changes
from cachewatch_dashboard.formatting import format_percentage_points
from cachewatch_dashboard.markup import (
    StatusTone,
    build_badge,
    build_banner,
    build_tag,
    format_inline_code,
    join_html,
    render_card,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext
from cachewatch_dashboard.tables import TableColumn, build_time_column, render_table

_BADGE_BY_VERDICT: Final[dict[str, tuple[str, StatusTone]]] = {
    "drop": ("Drop", "error"),
    "ok": ("No drop", "success"),
    "too_little_data": ("Too little data", "neutral"),
}


def render_releases_page(page_context: PageContext) -> None:
    page_context = page_context.replace_labels(version=())
    releases = page_context.run_query(query_releases, page_context.call_filter)
    render_html(build_tag("h1", "Releases"))
    old_version, new_version = _choose_versions(page_context, releases)
    if old_version and new_version:
        _render_version_selectors(releases, old_version, new_version)
        _render_comparison(page_context, releases, old_version, new_version)
    else:
        fix = "Pass `version=` to `cachewatch.instrument()`, and the next deploy will appear here."
        render_html(
            build_banner("These calls have fewer than two versions.", format_inline_code(fix))
        )
    if releases:
        with render_card("history", "All versions", "newest first"):
            _render_history(page_context, releases)


def _choose_versions(
    page_context: PageContext, releases: list[ReleaseSummary]
) -> tuple[str | None, str | None]:
    """Return the old and the new version to compare.

    A version that the URL omits comes from an open alert, or else from the latest release that
    has a predecessor.
    """
    alert_views = page_context.dashboard.alert_service.list_alerts(page_context.call_filter)
    version_pairs = [
        (alert_view.alert.previous_version, alert_view.alert.version)
        for alert_view in sort_alerts_by_priority(alert_views)
        if alert_view.status == "open" and alert_view.alert.previous_version
    ] + [
        (predecessor.version, release.version)
        for release, predecessor in _find_predecessors(releases).items()
    ]
    versions = [release.version for release in releases]
    old_version = query_params.get_value("old")
    new_version = (
        query_params.get_value("new")
        or query_params.get_value("version")
        or next((new for old, new in version_pairs if old_version in (None, old)), None)
        or next((version for version in versions if version != old_version), None)
    )
    old_version = (
        old_version
        or next((old for old, new in version_pairs if new == new_version), None)
        or next((version for version in versions if version != new_version), None)
    )
    return old_version, new_version


def _render_version_selectors(
    releases: list[ReleaseSummary], old_version: str, new_version: str
) -> None:
    releases = releases[:MAX_FILTER_OPTIONS]
    service_by_version = {release.version: release.service for release in reversed(releases)}
    versions = [release.version for release in releases]
    options = list(dict.fromkeys([*versions, old_version, new_version]))
    has_multiple_services = len(set(service_by_version.values())) > 1
    version_params = {"old": old_version, "new": new_version}

    def format_option(version: str) -> str:
        if has_multiple_services and version in service_by_version:
            return f"{version} ({service_by_version[version]})"
        return version

    def set_version_param(param_name: str, version: str) -> None:
        st.query_params.update(version_params | {param_name: version})

    with st.container(horizontal=True):
        for param_name, version in version_params.items():
            on_change = partial(set_version_param, param_name)
            st.selectbox(
                f"{param_name.capitalize()} version",
                options,
                format_func=format_option,
                **query_params.bind_widget(param_name, version, on_change),
            )


def _find_predecessors(releases: list[ReleaseSummary]) -> dict[ReleaseSummary, ReleaseSummary]:
    """Map each of `releases` to the previous release of its service, keeping the newest first."""
    latest_by_service: dict[str, ReleaseSummary] = {}
    release_pairs = []
    for release in reversed(releases):
        if release.service in latest_by_service:
            release_pairs.append((release, latest_by_service[release.service]))
        latest_by_service[release.service] = release
    return dict(reversed(release_pairs))


def _render_comparison(
    page_context: PageContext, releases: list[ReleaseSummary], old_version: str, new_version: str
) -> None:
    if old_version == new_version:
        render_html(build_banner("Choose two different versions."))
        return
    for version in (old_version, new_version):
        if all(release.version != version for release in releases):
            render_html(build_banner(f"No calls of version “{version}” match these filters."))
            return
    comparison = page_context.run_query(
        compare_releases, old_version, new_version, page_context.call_filter
    )
    render_html(_build_verdict_banner(comparison))
    if not comparison.features:
        return
    page_rows: list[FeatureComparison] = []
    with render_card("comparison", "By feature", "worst first"):
        columns = _build_comparison_columns()
        render_table("comparison", columns, comparison.features, prefetch=page_rows.extend)
    if (worst_row := comparison.features[0]).verdict == "drop":
        render_top_finding(
            page_context.replace_labels(
                service=(worst_row.service,), feature=(worst_row.feature,), version=(new_version,)
            )
        )
    render_prompt_changes(page_context, old_version, new_version, page_rows)


def _build_verdict_banner(comparison: ReleaseComparison) -> Markup:
    old_version, new_version = comparison.old_version, comparison.new_version
    regressed_features = [row.feature for row in comparison.features if row.verdict == "drop"]
    if regressed_features:
        subject = regressed_features[0]
        if len(regressed_features) > 1:
            subject = format_quantity(len(regressed_features), "feature")
        headline = f"{new_version} broke the prompt cache of {subject}."
    elif comparison.verdict == "too_little_data":
        headline = f"There are too few calls to compare {new_version} with {old_version}."
    else:
        headline = f"{new_version} has no regression compared with {old_version}."
    label, tone = _BADGE_BY_VERDICT[comparison.verdict]
    return build_banner(build_tag("h2", build_badge(label, tone), " ", headline), tone=tone)


def _build_comparison_columns() -> Sequence[TableColumn[FeatureComparison]]:
    def build_feature_cell(row: FeatureComparison) -> str:
        url = query_params.build_page_url(
            "feature", service=[row.service], feature=[row.feature], version=()
        )
        scope = join_html([row.service, row.environment], ", ")
        scope_tag = build_tag("span", scope, css="caption scope desktop-only")
        return join_html([build_tag("a", row.feature, href=url), scope_tag], " ")

    def build_cost_cell(row: FeatureComparison) -> str:
        return format_usd(row.lost_usd_per_day) if row.verdict == "drop" else ""

    return [
        TableColumn("Feature", lambda row: row.feature, cell_builder=build_feature_cell),
        TableColumn("Service", lambda row: row.service, is_on_page=False),
        TableColumn("Environment", lambda row: row.environment, is_on_page=False),
        TableColumn(
            "Verdict",
            lambda row: row.verdict,
            cell_builder=lambda row: build_badge(*_BADGE_BY_VERDICT[row.verdict]),
        ),
        TableColumn(
            "Old hit ratio", lambda row: row.ratio_before, format_percent, csv_header="Old ratio"
        ),
        TableColumn(
            "New hit ratio", lambda row: row.ratio_after, format_percent, csv_header="New ratio"
        ),
        TableColumn(
            "Change",
            lambda row: compute_difference(row.ratio_before, row.ratio_after),
            format_percentage_points,
            is_on_mobile=False,
        ),
        TableColumn(
            "Extra cost per day",
            lambda row: row.lost_usd_per_day,
            format_usd,
            cell_builder=build_cost_cell,
            csv_header="Lost a day",
        ),
        TableColumn("Old calls", lambda row: row.old_call_count, format_count, is_on_mobile=False),
        TableColumn("New calls", lambda row: row.new_call_count, format_count, is_on_mobile=False),
    ]


def _render_history(page_context: PageContext, releases: list[ReleaseSummary]) -> None:
    predecessors = _find_predecessors(releases)

    def build_comparison_link(release: ReleaseSummary) -> str:
        if release not in predecessors:
            return ""
        old_version = predecessors[release].version
        url = query_params.build_page_url(
            "releases", service=[release.service], old=[old_version], new=[release.version]
        )
        return build_tag("a", f"Compare with {old_version}", href=url)

    columns: list[TableColumn[ReleaseSummary]] = [
        TableColumn("Version", lambda row: row.version),
        TableColumn("Service", lambda row: row.service),
        build_time_column(page_context, "First call", lambda row: row.first_us, is_on_mobile=False),
        build_time_column(page_context, "Last call", lambda row: row.last_us, is_on_mobile=False),
        TableColumn("Calls", lambda row: row.call_count, format_count, is_on_mobile=False),
        TableColumn("", None, str, cell_builder=build_comparison_link),
    ]
    render_table("releases", columns, releases, page_size=10)
