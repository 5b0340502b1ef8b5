"""The Setup page: instrumentation instructions, and diagnostics of the received calls."""

from typing import Final

import streamlit as st

from cachewatch.call import HOUR_US, MINUTE_US
from cachewatch_analysis import doctor
from cachewatch_analysis.doctor import DiagnosticProblem, DiagnosticReport, SourceSummary
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import format_count, format_percent, format_quantity
from cachewatch_analysis.page_queries import time_ranges
from cachewatch_analysis.totals import compute_fraction
from cachewatch_dashboard.components.empty_state import render_empty_state
from cachewatch_dashboard.markup import (
    build_badge,
    build_banner,
    build_caption,
    build_fix_paragraph,
    build_tag,
    build_tile,
    build_tile_row,
    format_inline_code,
    join_html,
    render_card,
    render_html,
)
from cachewatch_dashboard.page_context import PageContext
from cachewatch_dashboard.tables import TableColumn, build_time_column, render_table

# The key in `st.session_state` of the time when this session last saw an empty database.
_LAST_EMPTY_TIME_KEY: Final = "last-empty-us"
_FIRST_CALL_BANNER_DURATION_US: Final = 2 * MINUTE_US
_MAX_LISTED_PROBLEMS: Final = 30
_PYTHON_SNIPPET: Final = """\
import cachewatch

cachewatch.instrument(
    service="my-app",
    version="v1",  # For example, a commit hash.
    endpoint="{url}",
)

with cachewatch.feature("support-reply"):
    ...  # Your LLM calls, unchanged."""
_OTLP_SNIPPET: Final = """\
export OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={url}/v1/traces
export OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf"""


def render_setup_page(page_context: PageContext) -> None:
    if page_context.run_query(time_ranges.query_call_time_range, CallFilter()) is None:
        st.session_state[_LAST_EMPTY_TIME_KEY] = page_context.now_us
        render_html(build_tag("h1", "Send your first call"))
        status = build_tag("b", "Waiting for the first call.")
        render_html(build_banner(status, "This page refreshes when it is received."))
        report = _run_diagnostics(page_context)
        problems = [problem for problem in report.problems if problem.kind != "no_calls"]
        _render_problems(page_context, problems)
        _render_instructions(page_context)
        return
    if page_context.call_time_range is None:
        render_empty_state(page_context, "setup")
    else:
        _render_diagnostics(page_context, _run_diagnostics(page_context))
    with st.expander("Connect another app"):
        _render_instructions(page_context)


def render_first_call_banner(page_context: PageContext) -> None:
    """Confirm the first call, if this session recently saw an empty database."""
    last_empty_us = st.session_state.get(_LAST_EMPTY_TIME_KEY, 0)
    if page_context.now_us - last_empty_us < _FIRST_CALL_BANNER_DURATION_US:
        status = build_tag("b", "Your first call was received.")
        render_html(build_banner(status, "cachewatch is working.", tone="success"))


def _run_diagnostics(page_context: PageContext) -> DiagnosticReport:
    # Not cached, because the spool backlog and dropped calls can grow while no call is stored.
    dashboard = page_context.dashboard
    return doctor.run_diagnostics(
        dashboard.analysis_context, page_context.call_filter, dashboard.spool_directory
    )


def _render_instructions(page_context: PageContext) -> None:
    url = page_context.dashboard.server_url
    left_column, right_column = st.columns((4, 5))
    with left_column, render_card("python", "From a Python app"):
        _render_step(
            "Install the hook in the app's environment, from a checkout of cachewatch:",
            "pip install .",
        )
        _render_step("Then add these lines:", _PYTHON_SNIPPET.format(url=url), "python")
        caption = (
            "The hook sends token counts and hashes, never prompts. "
            "If this server requires a token, set `CACHEWATCH_TOKEN` in the app's environment."
        )
        render_html(build_caption(format_inline_code(caption)))
    with right_column:
        with render_card("otlp", "From any language"):
            _render_step(
                "If the app already traces its LLM calls, export the traces to this server:",
                _OTLP_SNIPPET.format(url=url),
            )
            caption = "If this server requires a token, send `Authorization: Bearer TOKEN`."
            render_html(build_caption(format_inline_code(caption)))
        with render_card("logs", "From existing logs"):
            _render_step(
                "Import call logs, CSV or OTLP files, or the logs of Claude Code, Codex or pi:",
                "cachewatch import path/to/logs",
            )


def _render_step(instruction: str, code: str, language: str = "bash") -> None:
    render_html(build_tag("p", instruction))
    st.code(code, language)


def _render_diagnostics(page_context: PageContext, report: DiagnosticReport) -> None:
    unreported_count, unpriced_count = report.unreported_call_count, report.unpriced_call_count
    last_call_us = report.last_call_us or 0
    is_receiving = page_context.now_us - last_call_us < HOUR_US
    render_html(build_tag("h1", "Receiving calls" if is_receiving else "Received calls"))
    render_html(
        build_tile_row(
            build_tile(
                "Calls",
                format_count(report.call_count),
                f"the latest on {page_context.format_time(last_call_us)}",
            ),
            build_tile(
                "Unreported",
                format_percent(compute_fraction(unreported_count, report.call_count)),
                f"{format_quantity(unreported_count, 'call')} without cache token counts",
            ),
            build_tile(
                "Unpriced",
                format_percent(compute_fraction(unpriced_count, report.call_count)),
                f"{format_quantity(unpriced_count, 'call')} without a known price",
            ),
        )
    )
    if not report.problems:
        render_html(build_banner("No problems found.", tone="success"))
    _render_problems(page_context, report.problems)
    is_truncated = report.examined_call_count < report.call_count
    caption = f"the latest {report.examined_call_count:,} calls" if is_truncated else None
    with render_card("sources", "Sources", caption):
        columns: list[TableColumn[SourceSummary]] = [
            TableColumn("Service", lambda row: row.service),
            TableColumn("Source", lambda row: row.source),
            TableColumn("Calls", lambda row: row.call_count, format_count),
            TableColumn(
                "Unreported",
                lambda row: compute_fraction(row.unreported_call_count, row.call_count),
                format_percent,
            ),
            TableColumn(
                "Unpriced",
                lambda row: compute_fraction(row.unpriced_call_count, row.call_count),
                format_percent,
            ),
            TableColumn(
                "Fingerprinted",
                lambda row: compute_fraction(row.fingerprinted_call_count, row.call_count),
                format_percent,
                is_on_mobile=False,
            ),
            build_time_column(
                page_context, "Last call", lambda row: row.last_call_us, is_on_mobile=False
            ),
        ]
        render_table("sources", columns, report.source_summaries)


def _render_problems(page_context: PageContext, problems: list[DiagnosticProblem]) -> None:
    for index, problem in enumerate(problems[:_MAX_LISTED_PROBLEMS]):
        is_advice = problem.severity == "advice"
        badge = build_badge("Advice") if is_advice else build_badge("Problem", "error")
        details = [problem.service_label] if problem.service_label else []
        if problem.last_seen_us:
            details.append(f"last seen {page_context.format_time(problem.last_seen_us)}")
        with render_card(f"problem-{index}"):
            render_html(
                build_caption(badge, join_html(details, " · ")),
                build_tag("p", format_inline_code(problem.summary)),
                build_fix_paragraph(problem.fix),
            )
            if problem.snippet:
                st.code(problem.snippet, None, wrap_lines=True)
    if omitted_problems := problems[_MAX_LISTED_PROBLEMS:]:
        caption = f"And {len(omitted_problems):,} more. Run `cachewatch doctor` to list them all."
        render_html(build_caption(format_inline_code(caption)))
