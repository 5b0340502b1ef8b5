"""The `cachewatch report` command."""

from typing import Annotated, Final

from typer import Option

from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import (
    UNKNOWN_VALUE_TEXT,
    format_count,
    format_percent,
    format_quantity,
    format_usd,
)
from cachewatch_analysis.totals import GROUPINGS, UsageReport, UsageTotals
from cachewatch_app import options
from cachewatch_app.operation_executor import execute_operation
from cachewatch_app.operations.analysis import ReportRequest, build_report, parse_groupings
from cachewatch_app.serializers.analysis import format_group_keys, serialize_report
from cachewatch_app.terminal import NO_CALLS_MESSAGE, print_json, print_table

_TOTALS_HEADINGS: Final = (
    "calls",
    "hit ratio",
    "cache read",
    "cache write",
    "uncached",
    "input cost",
    "savings",
)


@options.add_filter_options
def run_command(
    by: Annotated[
        list[str] | None,
        Option(help=f"Group by any of: {', '.join(GROUPINGS)}.", show_default="feature"),
    ] = None,
    as_json: options.JsonOption = False,
    call_filter: CallFilter = options.ALL_CALLS,
) -> None:
    """Show calls, tokens, hit ratio and savings."""
    groupings = parse_groupings(by)
    report = execute_operation(build_report, ReportRequest(call_filter, groupings))
    if as_json:
        print_json(serialize_report(report))
    elif report.total.call_count:
        _print_report(report, groupings)
    else:
        print(NO_CALLS_MESSAGE)


def _print_report(report: UsageReport, groupings: tuple[str, ...]) -> None:
    headings = groupings or ("",)
    rows = [
        [*(key or "(none)" for key in format_group_keys(row).values()), *_format_totals(row.totals)]
        for row in report.groups
    ]
    rows.append(["total", *[""] * (len(headings) - 1), *_format_totals(report.total)])
    print_table([*headings, *_TOTALS_HEADINGS], rows, text_column_count=len(headings))
    for excluded_count, missing_data, affected_totals in (
        (report.total.unreported_call_count, "cache token counts", "tokens and costs"),
        (report.total.unpriced_call_count, "price", "costs"),
    ):
        if excluded_count:
            has_verb, is_verb = ("has", "is") if excluded_count == 1 else ("have", "are")
            print(
                f"{excluded_count:,} of {format_quantity(report.total.call_count, 'call')} "
                f"{has_verb} no {missing_data} and {is_verb} excluded from {affected_totals}. "
                "See `cachewatch doctor`."
            )


def _format_totals(totals: UsageTotals) -> list[str]:
    token_counts = (totals.cache_read_tokens, totals.cache_write_tokens, totals.uncached_tokens)
    return [
        format_count(totals.call_count),
        format_percent(totals.hit_ratio),
        *(
            format_count(token_count) if totals.reported_call_count else UNKNOWN_VALUE_TEXT
            for token_count in token_counts
        ),
        format_usd(totals.input_cost_usd),
        format_usd(totals.saved_usd),
    ]
