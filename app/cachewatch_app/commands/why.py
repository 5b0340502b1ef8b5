"""The `cachewatch why` command."""

from textwrap import fill
from typing import Annotated

from typer import Option

from cachewatch.text import escape_control_characters
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import format_usd
from cachewatch_analysis.misses import MissFinding
from cachewatch_app import options
from cachewatch_app.operation_executor import execute_operation
from cachewatch_app.operations.analysis import list_findings
from cachewatch_app.serializers.analysis import serialize_findings
from cachewatch_app.terminal import print_json


@options.add_filter_options
def run_command(
    max_finding_count: Annotated[
        int, Option("--top", min=1, help="The number of findings to print. --json prints all.")
    ] = 10,
    as_json: options.JsonOption = False,
    call_filter: CallFilter = options.ALL_CALLS,
) -> None:
    """Show the causes of cache misses, most costly first, each with its fix."""
    findings = execute_operation(list_findings, call_filter)
    if as_json:
        print_json(serialize_findings(findings))
        return
    avoidable_findings = [finding for finding in findings if finding.is_avoidable]
    for rank, finding in enumerate(avoidable_findings[:max_finding_count], 1):
        _print_finding(rank, finding)
    if (omitted_count := len(avoidable_findings) - max_finding_count) > 0:
        print(f"{omitted_count:,} more: pass --top {len(avoidable_findings)} to see them.")
    if not findings:
        print(
            "No cache misses found. `cachewatch doctor` shows whether calls and usage are received."
        )
    elif not avoidable_findings:
        print("No avoidable misses found.")
    if first_use_count := sum(
        finding.call_count for finding in findings if not finding.is_avoidable
    ):
        print(f"Calls with a new or edited prompt (first_use, not avoidable): {first_use_count:,}.")


def _print_finding(rank: int, finding: MissFinding) -> None:
    cost_text = "unpriced" if finding.lost_usd is None else format_usd(finding.lost_usd)
    cost_text = cost_text if finding.missed_tokens else "cost unknown"
    title = f"{rank}. {finding.service} / {finding.feature}: {finding.cause}, {cost_text}"
    print(escape_control_characters(title))
    for text in (finding.description, f"Fix: {finding.fix}"):
        escaped_text = escape_control_characters(text)
        print(fill(escaped_text, 100, initial_indent="   ", subsequent_indent="   "))
    print()
