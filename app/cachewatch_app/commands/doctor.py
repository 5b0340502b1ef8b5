"""The `cachewatch doctor` command."""

import shutil
import textwrap
from typing import Final

from cachewatch.text import escape_control_characters
from cachewatch_analysis.doctor import DiagnosticProblem, DiagnosticReport
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import format_count, format_percent, format_quantity
from cachewatch_app import options
from cachewatch_app.operation_executor import execute_operation
from cachewatch_app.operations.analysis import diagnose_ingestion
from cachewatch_app.serializers.analysis import serialize_diagnostic_report
from cachewatch_app.terminal import format_time_to_second, print_json, print_table

_HEADINGS: Final = (
    "service",
    "source",
    "calls",
    "unreported",
    "unpriced",
    "fingerprinted",
    "last call",
)


@options.add_filter_options
def run_command(
    as_json: options.JsonOption = False,
    call_filter: CallFilter = options.ALL_CALLS,
) -> None:
    """Show the calls received, the data that they lack, and how to fix it."""
    report = execute_operation(diagnose_ingestion, call_filter)
    if as_json:
        print_json(serialize_diagnostic_report(report))
        return
    if report.call_count:
        _print_sources(report)
    for problem in report.problems:
        _print_problem(problem)
    if not report.problems:
        print("\nNo problems found.")


def _print_sources(report: DiagnosticReport) -> None:
    unreported_fraction = report.unreported_call_count / report.call_count
    unpriced_fraction = report.unpriced_call_count / report.call_count
    print(
        f"{format_quantity(report.call_count, 'call')}: "
        f"{format_percent(unreported_fraction)} without cache token counts, "
        f"{format_percent(unpriced_fraction)} without a price."
    )
    if report.examined_call_count < report.call_count:
        print(f"The latest {report.examined_call_count:,} calls were examined.")
    print()
    rows = [
        [
            row.service,
            row.source,
            format_count(row.call_count),
            format_percent(row.unreported_call_count / row.call_count),
            format_percent(row.unpriced_call_count / row.call_count),
            format_percent(row.fingerprinted_call_count / row.call_count),
            format_time_to_second(row.last_call_us),
        ]
        for row in report.source_summaries
    ]
    print_table(_HEADINGS, rows, text_column_count=2)


def _print_problem(problem: DiagnosticProblem) -> None:
    service = f" ({problem.service_label})" if problem.service_label else ""
    text = f"{problem.severity.capitalize()}{service}: {problem.summary}"
    if problem.last_seen_us:
        text += f" Last seen {format_time_to_second(problem.last_seen_us)}."
    print()
    _print_wrapped(text, "")
    _print_wrapped(f"Fix: {problem.fix}", "  ")
    for line in problem.snippet.split("\n") if problem.snippet else ():
        print(f"    {escape_control_characters(line)}")


def _print_wrapped(text: str, indent: str) -> None:
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size((100, 24)).columns,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    print(wrapper.fill(escape_control_characters(text)))
