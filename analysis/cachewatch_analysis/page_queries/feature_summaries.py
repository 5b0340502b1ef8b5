"""Queries for the usage totals and the recoverable cost, overall and per feature."""

from collections.abc import Sequence

from msgspec import Struct

from cachewatch_analysis import misses, totals
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import RecoverableCost
from cachewatch_analysis.page_queries import time_series
from cachewatch_analysis.page_queries.miss_charts import PAGE_MAX_CLASSIFIED_CALLS
from cachewatch_analysis.query_context import AnalysisContext

type ServiceFeatureKey = tuple[str, str]


class CostSummary(Struct, frozen=True):
    totals: totals.UsageTotals
    recoverable_usd: float | None


class FeatureSummary(CostSummary, frozen=True):
    service: str
    feature: str
    missed_tokens: int
    top_cause: str | None

    @property
    def key(self) -> ServiceFeatureKey:
        return self.service, self.feature


class FeatureRanking(Struct, frozen=True):
    overall: CostSummary
    features: list[FeatureSummary]  # By descending recoverable cost.


def query_feature_ranking(
    analysis_context: AnalysisContext, call_filter: CallFilter, *, should_include_causes: bool
) -> FeatureRanking:
    """Rank the features. If `should_include_causes` is false, every `recoverable_usd` is None."""
    report = totals.query_usage_report(analysis_context, call_filter, ("service", "feature"))
    recoverable_costs = (
        misses.query_recoverable_costs(analysis_context, call_filter, PAGE_MAX_CLASSIFIED_CALLS)
        if should_include_causes
        else []
    )
    cost_by_feature = {(cost.service, cost.feature): cost for cost in recoverable_costs}

    def sum_recoverable_usd(
        usage: totals.UsageTotals, costs: Sequence[RecoverableCost]
    ) -> float | None:
        is_known = should_include_causes and usage.input_cost_usd is not None
        return sum(cost.lost_usd or 0.0 for cost in costs) if is_known else None

    features = []
    for group in report.groups:
        key = group.group_key["service"], group.group_key["feature"]
        cost = cost_by_feature.get(key)
        amount_usd = sum_recoverable_usd(group.totals, [cost] if cost else [])
        miss_fields = (cost.missed_tokens, cost.top_cause) if cost else (0, None)
        features.append(FeatureSummary(group.totals, amount_usd, *key, *miss_fields))
    features.sort(key=_get_rank_key, reverse=True)
    return FeatureRanking(
        CostSummary(report.total, sum_recoverable_usd(report.total, recoverable_costs)), features
    )


def query_feature_trends(
    analysis_context: AnalysisContext,
    call_filter: CallFilter,
    steps: time_series.TimeSteps,
    keys: tuple[ServiceFeatureKey, ...],
) -> dict[ServiceFeatureKey, time_series.UsageSeries]:
    services, features = zip(*keys, strict=True)
    feature_filter = call_filter.with_labels(service=services, feature=features)
    series_by_key = time_series.query_grouped_usage_series(
        analysis_context, feature_filter, steps, ("service", "feature")
    )
    return {key: series_by_key.get(key, [None] * steps.step_count) for key in keys}


def _get_rank_key(summary: FeatureSummary) -> tuple[float, ...]:
    input_cost_usd = summary.totals.input_cost_usd or 0
    return (
        summary.recoverable_usd or 0,
        summary.missed_tokens,
        input_cost_usd,
        summary.totals.call_count,
    )
