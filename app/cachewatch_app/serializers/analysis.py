"""The JSON of `report`, `why`, `compare`, `whatif`, `diff` and `doctor`."""

from collections.abc import Sequence

from cachewatch_app.serializers import JsonObject
from cachewatch_ingest.timestamps import format_time

# Only annotations use the lazy names, so a command loads no other command's analysis.
lazy from cachewatch.prompt_diff import PromptDiff
lazy from cachewatch_alerts.comparison.release_comparison import (
    FeatureComparison,
    ReleaseComparison,
)
lazy from cachewatch_analysis.doctor import DiagnosticProblem, DiagnosticReport, SourceSummary
lazy from cachewatch_analysis.misses import MissFinding
lazy from cachewatch_analysis.totals import UsageGroup, UsageReport, UsageTotals
lazy from cachewatch_analysis.whatif import ReplayFidelity, WhatIfResult, WhatIfScenario
lazy from cachewatch_analysis.whatif.research_traces import TraceReplayResult


def serialize_report(report: UsageReport) -> JsonObject:
    return {
        "total": _serialize_totals(report.total),
        "rows": [
            {**format_group_keys(row), **_serialize_totals(row.totals)} for row in report.groups
        ],
    }


def format_group_keys(group: UsageGroup) -> dict[str, str | None]:
    """Map each `--by` name to its value, with `hour` and `day` in ISO 8601."""
    return {
        name: format_time(value) if isinstance(value, int) else value
        for name, value in group.group_key.items()
    }


def _serialize_totals(totals: UsageTotals) -> JsonObject:
    return {
        "calls": totals.call_count,
        "unreported_calls": totals.unreported_call_count,
        "unpriced_calls": totals.unpriced_call_count,
        "uncached_tokens": totals.uncached_tokens,
        "cache_read_tokens": totals.cache_read_tokens,
        "cache_write_tokens": totals.cache_write_tokens,
        "output_tokens": totals.output_tokens,
        "unreported_input_tokens": totals.unreported_input_tokens,
        "hit_ratio": totals.hit_ratio,
        "input_cost_usd": totals.input_cost_usd,
        "input_cost_without_cache_usd": totals.input_cost_without_cache_usd,
        "saved_usd": totals.saved_usd,
    }


def serialize_findings(findings: Sequence[MissFinding]) -> JsonObject:
    return {"findings": [_serialize_finding(finding) for finding in findings]}


def _serialize_finding(finding: MissFinding) -> JsonObject:
    character_range = finding.example.character_range
    return {
        "service": finding.service,
        "feature": finding.feature,
        "cause": finding.cause,
        "where": finding.part,
        "change": finding.change,
        "calls": finding.call_count,
        "missed_tokens": finding.missed_tokens,
        "lost_usd": finding.lost_usd,
        "fix": finding.fix,
        "sentence": finding.description,
        "place": finding.location,
        "lost_usd_per_day": finding.lost_usd_per_day,
        "gain_usd": finding.gain_usd,
        "never_cached": finding.is_never_cached,
        "unpriced_calls": finding.unpriced_call_count,
        "provider_reason": finding.provider_reason,
        "characters": None if character_range is None else [*character_range],
        "first_at": format_time(finding.first_us),
        "last_at": format_time(finding.last_us),
    }


def serialize_comparison(comparison: ReleaseComparison) -> JsonObject:
    return {
        "old": comparison.old_version,
        "new": comparison.new_version,
        "verdict": comparison.verdict,
        "features": [_serialize_feature_comparison(row) for row in comparison.features],
    }


def _serialize_feature_comparison(comparison: FeatureComparison) -> JsonObject:
    return {
        "service": comparison.service,
        "feature": comparison.feature,
        "environment": comparison.environment,
        "verdict": comparison.verdict,
        "old_calls": comparison.old_call_count,
        "new_calls": comparison.new_call_count,
        "ratio_before": comparison.ratio_before,
        "ratio_after": comparison.ratio_after,
        "lost_usd_per_day": comparison.lost_usd_per_day,
        "suspect": comparison.is_suspect,
    }


def serialize_whatif_results(results: Sequence[WhatIfResult]) -> JsonObject:
    return {"features": [_serialize_whatif_result(result) for result in results]}


def _serialize_whatif_result(result: WhatIfResult) -> JsonObject:
    return {
        "service": result.service,
        "feature": result.feature,
        "calls": result.call_count,
        "selected_calls": result.selected_call_count,
        "unreported_calls": result.unreported_call_count,
        "unpriced_calls": result.unpriced_call_count,
        "basis": result.basis,
        "scenarios": [_serialize_scenario(scenario) for scenario in result.scenarios],
        "recommended": result.recommended_scenario_name,
        "recommendation": result.recommendation,
        "saving_usd_per_day": result.saving_usd_per_day,
        "fidelity": None if result.fidelity is None else _serialize_fidelity(result.fidelity),
        "notes": [*result.notes],
        "first_call_at": format_time(result.first_us),
        "last_call_at": format_time(result.last_us),
    }


def _serialize_scenario(scenario: WhatIfScenario) -> JsonObject:
    return {
        "name": scenario.name,
        "label": scenario.label,
        "cache_read_tokens": scenario.cache_read_tokens,
        "cache_write_tokens": scenario.cache_write_tokens,
        "hit_ratio": scenario.hit_ratio,
        "input_cost_usd": scenario.input_cost_usd,
        "saving_usd": scenario.saving_usd,
        "lifetime_s": scenario.ttl_s,
        "replayed_read_tokens": scenario.replayed_read_tokens,
        "reuse_share": scenario.reuse_fraction,
        "break_even_reuse_share": scenario.break_even_reuse_fraction,
        "break_even_reads_per_write": scenario.break_even_reads_per_write,
    }


def _serialize_fidelity(fidelity: ReplayFidelity) -> JsonObject:
    return {
        "observed_hit_ratio": fidelity.observed_hit_ratio,
        "replayed_hit_ratio": fidelity.replayed_hit_ratio,
        "matching_calls_share": fidelity.matching_call_fraction,
    }


def serialize_trace_replay(replay: TraceReplayResult) -> JsonObject:
    return {
        "requests": replay.request_count,
        "input_tokens": replay.input_tokens,
        "lifetimes": [
            {
                "lifetime_s": ttl_result.ttl_s,
                "hit_tokens": ttl_result.hit_tokens,
                "hit_ratio": ttl_result.hit_ratio,
            }
            for ttl_result in replay.ttl_results
        ],
    }


def serialize_diff(diff: PromptDiff, lost_usd_per_call: float | None) -> JsonObject:
    return {
        "where": diff.prompt_part,
        "place": diff.location,
        "change": diff.change,
        "edit": diff.edit,
        "character": diff.character_position,
        "text_a": diff.text_a,
        "text_b": diff.text_b,
        "settings": {name: [*values] for name, values in diff.changed_settings.items()},
        "intact_blocks": diff.intact_block_count,
        "shared_share": diff.shared_fraction,
        "readable_share": diff.readable_fraction,
        "lost_share": diff.lost_fraction,
        "prompt_tokens": diff.prompt_tokens,
        "lost_tokens": diff.lost_tokens,
        "notes": [*diff.notes],
        "lost_usd_per_call": lost_usd_per_call,
    }


def serialize_diagnostic_report(report: DiagnosticReport) -> JsonObject:
    return {
        "calls": report.call_count,
        "unreported_calls": report.unreported_call_count,
        "unpriced_calls": report.unpriced_call_count,
        "last_call_at": report.last_call_us and format_time(report.last_call_us),
        "examined_calls": report.examined_call_count,
        "spool_bytes": report.spool_bytes,
        "arrivals": [_serialize_source_summary(summary) for summary in report.source_summaries],
        "problems": [_serialize_problem(problem) for problem in report.problems],
    }


def _serialize_source_summary(summary: SourceSummary) -> JsonObject:
    return {
        "service": summary.service,
        "source": summary.source,
        "calls": summary.call_count,
        "unreported_calls": summary.unreported_call_count,
        "unpriced_calls": summary.unpriced_call_count,
        "fingerprinted_calls": summary.fingerprinted_call_count,
        "last_call_at": format_time(summary.last_call_us),
    }


def _serialize_problem(problem: DiagnosticProblem) -> JsonObject:
    return {
        "kind": problem.kind,
        "severity": problem.severity,
        "service": problem.service,
        "calls": problem.call_count,
        "last_seen_at": problem.last_seen_us and format_time(problem.last_seen_us),
        "summary": problem.summary,
        "fix": problem.fix,
        "snippet": problem.snippet,
    }
