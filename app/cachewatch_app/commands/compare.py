"""The `cachewatch compare` command."""

from typing import Annotated, Final

from typer import Argument, Exit

from cachewatch.text import escape_control_characters
from cachewatch_alerts.comparison.release_comparison import ReleaseComparison
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import format_count, format_percent, format_usd
from cachewatch_app import options
from cachewatch_app.errors import UserError
from cachewatch_app.operation_executor import execute_operation
from cachewatch_app.operations.analysis import CompareRequest, compare_versions
from cachewatch_app.serializers.analysis import serialize_comparison
from cachewatch_app.terminal import print_json, print_table

_EXIT_STATUS_BY_VERDICT: Final = {"ok": 0, "drop": 1, "too_little_data": 3}
_TEXT_HEADINGS: Final = ("service", "feature", "environment", "verdict")
_NUMBER_HEADINGS: Final = (
    "old calls",
    "new calls",
    "old hit ratio",
    "new hit ratio",
    "extra cost per day",
)


@options.add_filter_options
def run_command(
    old: Annotated[str, Argument(help="The version to compare against.")],
    new: Annotated[str, Argument(help="The version under test.")],
    as_json: options.JsonOption = False,
    call_filter: CallFilter = options.ALL_CALLS,
) -> None:
    """Compare the hit ratios of two versions. Exits 1 on a regression, 3 on too little data."""
    if old == new:
        raise UserError("OLD and NEW are the same version")
    if (versions := call_filter.get_values("version")) and not {old, new} <= set(versions):
        raise UserError("--version excludes OLD or NEW. Omit it: compare does not need it.")
    comparison = execute_operation(compare_versions, CompareRequest(old, new, call_filter))
    if as_json:
        print_json(serialize_comparison(comparison))
    else:
        _print_features(comparison)
        print(escape_control_characters(_format_conclusion(comparison)))
    raise Exit(_EXIT_STATUS_BY_VERDICT[comparison.verdict])


def _print_features(comparison: ReleaseComparison) -> None:
    rows = [
        [
            row.service,
            row.feature,
            row.environment or "(none)",
            row.verdict.replace("_", " "),
            format_count(row.old_call_count),
            format_count(row.new_call_count),
            format_percent(row.ratio_before),
            format_percent(row.ratio_after),
            format_usd(row.lost_usd_per_day) if row.verdict == "drop" else "",
        ]
        for row in comparison.features
    ]
    if rows:
        print_table(
            [*_TEXT_HEADINGS, *_NUMBER_HEADINGS], rows, text_column_count=len(_TEXT_HEADINGS)
        )


def _format_conclusion(comparison: ReleaseComparison) -> str:
    old, new = comparison.old_version, comparison.new_version
    if comparison.verdict == "drop":
        return (
            f"Drop: version {new} has a lower hit ratio than version {old}. "
            f"`cachewatch why --version {new}` shows the causes."
        )
    if comparison.verdict == "ok":
        return f"No drop from {old} to {new}."
    versions_hint = "`cachewatch report --by version` lists the versions."
    if not comparison.features:
        return f"Too little data: no calls with version {new} were found. {versions_hint}"
    if not any(row.old_call_count for row in comparison.features):
        return f"Too little data: these features have no calls with version {old}. {versions_hint}"
    return "Too little data: try again when more calls have cache token counts."
