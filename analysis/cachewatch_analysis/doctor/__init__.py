"""Diagnostics for `cachewatch doctor`: which calls are received, what they lack, and the fixes."""

from collections import defaultdict
from pathlib import Path

from cachewatch_analysis import rollup, totals
from cachewatch_analysis.doctor import ingest_checks, instrumentation_checks, price_checks
from cachewatch_analysis.doctor.recent_calls import RecentCallGroup, query_call_groups
from cachewatch_analysis.doctor.results import DiagnosticProblem, DiagnosticReport, SourceSummary
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext

__all__ = ["DiagnosticProblem", "DiagnosticReport", "SourceSummary", "run_diagnostics"]


def run_diagnostics(
    analysis_context: AnalysisContext, call_filter: CallFilter, spool_directory: Path
) -> DiagnosticReport:
    """Run every check.

    Totals, unpriced models and dropped calls cover all of `call_filter`. The other checks examine
    only its latest calls, so that their run time does not grow with the database.
    """
    model_report = totals.query_usage_report(analysis_context, call_filter, ("provider", "model"))
    total = model_report.total
    windows = rollup.query_recent_windows(analysis_context, call_filter)
    groups = query_call_groups(analysis_context, windows)
    spool_bytes, spool_problems = ingest_checks.check_spool_backlog(spool_directory)
    problems = [
        *([] if total.call_count else [ingest_checks.build_no_calls_problem(call_filter)]),
        *spool_problems,
        *ingest_checks.check_dropped_calls(analysis_context, call_filter),
        *ingest_checks.check_clock_skew(analysis_context, windows),
        *instrumentation_checks.check_instrumentation(groups),
        *price_checks.check_unpriced_models(model_report),
        *price_checks.check_reported_costs(analysis_context, windows),
    ]
    return DiagnosticReport(
        call_count=total.call_count,
        unreported_call_count=total.unreported_call_count,
        unpriced_call_count=total.unpriced_call_count,
        last_call_us=max((group.last_us or 0 for group in model_report.groups), default=None),
        examined_call_count=sum(group.call_count for group in groups),
        spool_bytes=spool_bytes,
        source_summaries=_summarize_sources(analysis_context, groups),
        problems=sorted(problems, key=lambda problem: problem.severity != "problem"),
    )


def _summarize_sources(
    analysis_context: AnalysisContext, groups: list[RecentCallGroup]
) -> list[SourceSummary]:
    groups_by_source: dict[tuple[str, str], list[RecentCallGroup]] = defaultdict(list)
    for group in groups:
        groups_by_source[group.service, group.source].append(group)
    return [
        SourceSummary(
            service=service,
            source=source,
            call_count=sum(group.call_count for group in source_groups),
            unreported_call_count=sum(
                group.call_count for group in source_groups if not group.has_cache_counts
            ),
            unpriced_call_count=sum(
                group.call_count
                for group in source_groups
                if not price_checks.is_priced(analysis_context, group)
            ),
            fingerprinted_call_count=sum(
                group.call_count for group in source_groups if group.has_fingerprint
            ),
            last_call_us=max(group.last_us for group in source_groups),
        )
        for (service, source), source_groups in sorted(groups_by_source.items())
    ]
