"""The operations of `report`, `why`, `compare`, `whatif` and `doctor`."""

import msgspec

from cachewatch_analysis.filtering import CallFilter
from cachewatch_app.app_context import AppContext
from cachewatch_app.errors import UserError
from cachewatch_app.operations import operation

# Lazy, so that a command loads only its own analysis.
lazy from cachewatch_alerts.comparison.release_comparison import ReleaseComparison, compare_releases
lazy from cachewatch_analysis import misses, totals
lazy from cachewatch_analysis.doctor import DiagnosticReport, run_diagnostics
lazy from cachewatch_analysis.whatif import WhatIfResult, compare_scenarios


class ReportRequest(msgspec.Struct):
    call_filter: CallFilter
    groupings: tuple[str, ...]


class CompareRequest(msgspec.Struct):
    old_version: str
    new_version: str
    call_filter: CallFilter


class WhatIfRequest(msgspec.Struct):
    call_filter: CallFilter
    max_call_count: int | None


def parse_groupings(option_values: list[str] | None) -> tuple[str, ...]:
    names = [
        name.strip().lower() for text in option_values or ["feature"] for name in text.split(",")
    ]
    groupings = tuple(dict.fromkeys(name.replace("-", "_") for name in names if name))
    for name in groupings:
        if name not in totals.GROUPINGS:
            raise UserError(f"by: {name!r} is not one of {', '.join(totals.GROUPINGS)}")
    return groupings


@operation
def build_report(app_context: AppContext, request: ReportRequest) -> totals.UsageReport:
    return totals.query_usage_report(
        app_context.analysis_context, request.call_filter, request.groupings
    )


@operation
def list_findings(app_context: AppContext, call_filter: CallFilter) -> list[misses.MissFinding]:
    return misses.query_miss_findings(app_context.analysis_context, call_filter)


@operation
def compare_versions(app_context: AppContext, request: CompareRequest) -> ReleaseComparison:
    return compare_releases(
        app_context.analysis_context, request.old_version, request.new_version, request.call_filter
    )


@operation
def simulate_scenarios(app_context: AppContext, request: WhatIfRequest) -> list[WhatIfResult]:
    # Unlike a dashboard page, a command can wait until every miss is classified.
    misses.refresh_classifications(app_context.analysis_context)
    return compare_scenarios(
        app_context.analysis_context, request.call_filter, request.max_call_count
    )


@operation
def diagnose_ingestion(app_context: AppContext, call_filter: CallFilter) -> DiagnosticReport:
    return run_diagnostics(app_context.analysis_context, call_filter, app_context.spool_directory)
