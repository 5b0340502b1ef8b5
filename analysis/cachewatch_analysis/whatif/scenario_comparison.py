"""The entry point of `whatif`, which replays each feature and compares its scenarios."""

from collections import defaultdict
from typing import Final

from msgspec.structs import replace
from sqlalchemy import select

from cachewatch.call import HOUR_US
from cachewatch_analysis import totals
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import MissFinding, query_miss_findings
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.whatif import recommendations
from cachewatch_analysis.whatif.replay import FeatureReplay
from cachewatch_analysis.whatif.results import WhatIfResult
from cachewatch_analysis.whatif.scenarios import build_scenarios, select_top_findings
from cachewatch_ingest.store.schema import calls

#: A value of `max_calls` that makes one feature's comparison fast enough for a dashboard page.
PAGE_MAX_REPLAYED_CALLS: Final = 3_000

# For each service and feature, its totals by provider and model.
type _GroupsByFeature = dict[tuple[str, str], list[totals.UsageGroup]]


def compare_scenarios(
    analysis_context: AnalysisContext, call_filter: CallFilter, max_calls: int | None = None
) -> list[WhatIfResult]:
    """Return one result per feature, by descending savings.

    With `max_calls`, replay only that many of each feature's latest calls.
    """
    groups_by_feature: _GroupsByFeature = defaultdict(list)
    for group in totals.query_usage_report(
        analysis_context, call_filter, ("service", "feature", "provider", "model")
    ).groups:
        groups_by_feature[group.group_key["service"], group.group_key["feature"]].append(group)
    results, untruncated_features = [], {}
    for (service, feature), groups in groups_by_feature.items():
        if max_calls is None or _count_calls(groups) <= max_calls:
            untruncated_features[service, feature] = groups
        else:
            feature_filter = call_filter.with_labels(service=(service,), feature=(feature,))
            latest_filter = _narrow_to_latest_calls(analysis_context, feature_filter, max_calls)
            results += _replay_features(
                analysis_context, latest_filter, {(service, feature): groups}, max_calls
            )
    if untruncated_features:
        shared_filter = call_filter.with_labels(feature={name for _, name in untruncated_features})
        results += _replay_features(
            analysis_context, shared_filter, untruncated_features, max_calls
        )
    return sorted(
        results, key=lambda result: -max(scenario.saving_usd or 0 for scenario in result.scenarios)
    )


def _replay_features(
    analysis_context: AnalysisContext,
    call_filter: CallFilter,
    groups_by_feature: _GroupsByFeature,
    max_calls: int | None,
) -> list[WhatIfResult]:
    """Replay every feature of `groups_by_feature` in one scan of the calls."""
    # Exclude calls that arrive from now on, which would be in the replay but not in the findings.
    last_us = max(group.last_us or 0 for groups in groups_by_feature.values() for group in groups)
    call_filter = replace(call_filter, until_us=last_us + 1)
    findings = select_top_findings(query_miss_findings(analysis_context, call_filter, max_calls))
    replays = {
        key: FeatureReplay(
            analysis_context, _get_supported_ttls_s(analysis_context, groups), findings.get(key)
        )
        for key, groups in groups_by_feature.items()
    }
    for batch in analysis_context.store.scan_calls(call_filter.build_condition(calls)):
        for call in batch:
            if replay := replays.get((call.service, call.feature)):
                replay.add_call(call)
    return [
        _build_result(*key, replay, findings.get(key), _count_calls(groups_by_feature[key]))
        for key, replay in replays.items()
    ]


def _count_calls(groups: list[totals.UsageGroup]) -> int:
    return sum(group.totals.call_count for group in groups)


def _get_supported_ttls_s(
    analysis_context: AnalysisContext, groups: list[totals.UsageGroup]
) -> set[int]:
    rules = (
        analysis_context.get_cache_rule(group.group_key["provider"], group.group_key["model"])
        for group in groups
    )
    return {*rule.lifetimes_s for rule in rules}


def _build_result(
    service: str,
    feature: str,
    replay: FeatureReplay,
    finding: MissFinding | None,
    selected_call_count: int,
) -> WhatIfResult:
    scenarios = build_scenarios(replay, finding)
    best = recommendations.choose_best_scenario(scenarios)
    bases = list(replay.call_count_by_basis)
    return WhatIfResult(
        service=service,
        feature=feature,
        call_count=replay.call_count,
        selected_call_count=selected_call_count,
        unreported_call_count=replay.unreported_call_count,
        unpriced_call_count=replay.unpriced_call_count,
        first_us=replay.first_us,
        last_us=replay.last_us,
        basis="mixed" if bases[1:] else bases[0] if bases else "none",
        scenarios=scenarios,
        recommended_scenario_name=best.name if best else None,
        recommendation=recommendations.format_recommendation(best, replay, finding),
        saving_usd_per_day=recommendations.compute_daily_saving_usd(best, replay),
        fidelity=recommendations.compute_fidelity(replay),
        notes=list(recommendations.format_notes(replay, selected_call_count)),
    )


def _narrow_to_latest_calls(
    analysis_context: AnalysisContext, call_filter: CallFilter, max_calls: int
) -> CallFilter:
    """Return `call_filter` with `since_us` set to the start of its latest `max_calls` calls."""
    # The hourly rollup bounds the search, so that older calls are never read.
    call_count = 0
    for hour in reversed(totals.query_usage_by_step(analysis_context, call_filter, HOUR_US)):
        if (call_count := call_count + hour.totals.call_count) >= max_calls:
            break
    condition = replace(call_filter, since_us=hour.first_us).build_condition(calls)
    starts = select(calls.c.start_us).where(condition).order_by(calls.c.start_us.desc())
    (since_us,) = analysis_context.store.db.fetch_rows(starts.limit(max_calls))[-1]
    return replace(call_filter, since_us=since_us)
