"""Comparison of two versions, using the detector that fires `drop` alerts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from cachewatch.call import Call
from cachewatch.dimensions import ALERT_LABELS
from cachewatch_alerts.comparison.latest_calls import read_latest_calls
from cachewatch_alerts.detection.alert import Alert
from cachewatch_alerts.detection.baseline import MISS_THRESHOLD_FRACTION
from cachewatch_alerts.detection.costs import compute_calls_per_day
from cachewatch_alerts.detection.feature_detector import FeatureDetector
from cachewatch_alerts.detection.hypothesis_testing import MIN_MISS_COUNT
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.totals import UsageGroup, query_usage_report

type ComparisonVerdict = Literal["drop", "ok", "too_little_data"]
type _OldAndNewCalls = tuple[list[Call], list[Call]]

_MIN_CALL_COUNT: Final = 5
_LARGE_SAMPLE_CALL_COUNT: Final = 200
_HIT_RATIO_TOLERANCE: Final = 0.01
_CALL_BUDGET_PER_VERSION: Final = 30_000  # Divided among the features whose calls are replayed.
_MIN_CALLS_PER_FEATURE: Final = 100
_MAX_CALLS_PER_FEATURE: Final = 1500
_FEATURES_PER_BATCH: Final = 50
_RANK_BY_VERDICT: Final = {"drop": 0, "too_little_data": 1, "ok": 2}


class FeatureComparison(Struct, frozen=True, kw_only=True):
    service: str
    feature: str
    environment: str | None
    verdict: ComparisonVerdict
    old_call_count: int
    new_call_count: int
    ratio_before: float | None
    ratio_after: float | None
    lost_usd_per_day: float | None = None  # Set only for a `drop` verdict on a priced model.
    is_suspect: bool = False  # There is too little data, but it suggests a regression.


class ReleaseComparison(Struct, frozen=True):
    old_version: str
    new_version: str
    verdict: ComparisonVerdict
    features: list[FeatureComparison]  # Those with calls of `new_version`, worst first.


def compare_releases(
    analysis_context: AnalysisContext, old_version: str, new_version: str, call_filter: CallFilter
) -> ReleaseComparison:
    """Compare each feature of `new_version` with `old_version`, ignoring a version filter."""
    version_filter = call_filter.with_labels(version=(old_version, new_version))
    groups = query_usage_report(analysis_context, version_filter, ALERT_LABELS).groups
    group_pairs = _pair_groups(groups, old_version, new_version)
    rows = [_compare_totals(*pair) for pair in group_pairs]
    suspects = [
        (index, old_group, new_group)
        for index, (old_group, new_group) in enumerate(group_pairs)
        if old_group and rows[index].is_suspect
    ]
    budget_per_feature = _CALL_BUDGET_PER_VERSION // max(len(suspects), 1)
    limit = min(max(budget_per_feature, _MIN_CALLS_PER_FEATURE), _MAX_CALLS_PER_FEATURE)
    for batch in batched(suspects, _FEATURES_PER_BATCH, strict=False):
        _, old_groups, new_groups = zip(*batch, strict=True)
        samples = _read_samples(analysis_context, call_filter, old_groups, new_groups, limit)
        for (index, old_group, new_group), sample in zip(batch, samples, strict=True):
            rows[index] = _compare_calls(
                analysis_context, old_group, new_group, sample, rows[index], limit
            )
    rows.sort(
        key=lambda row: (
            _RANK_BY_VERDICT[row.verdict],
            -(row.lost_usd_per_day or 0),
            -row.new_call_count,
        )
    )
    return ReleaseComparison(old_version, new_version, _combine_verdicts(rows), rows)


def _combine_verdicts(rows: Sequence[FeatureComparison]) -> ComparisonVerdict:
    """Return the overall verdict. A rarely used feature prevents `ok` only if it is suspect."""
    if any(row.verdict == "drop" for row in rows):
        return "drop"
    ok_call_count = sum(row.new_call_count for row in rows if row.verdict == "ok")
    comparable_call_count = sum(row.new_call_count for row in rows if row.ratio_before is not None)
    if 2 * ok_call_count <= comparable_call_count or any(row.is_suspect for row in rows):
        return "too_little_data"
    return "ok"


def _pair_groups(
    groups: Sequence[UsageGroup], old_version: str, new_version: str
) -> list[tuple[UsageGroup | None, UsageGroup]]:
    """Return (old group, new group) for each group of `new_version`.

    The old group is that of the same environment, or else of the feature's busiest one, so that a
    version that runs only in staging is compared with production.
    """
    old_groups_by_feature = defaultdict(list)
    for group in groups:
        labels = group.group_key
        if labels["version"] == old_version:
            old_groups_by_feature[labels["service"], labels["feature"]].append(group)

    def find_old_group(new_group: UsageGroup) -> UsageGroup | None:
        labels = new_group.group_key
        return max(
            old_groups_by_feature[labels["service"], labels["feature"]],
            key=lambda group: (
                group.group_key["environment"] == labels["environment"],
                group.totals.call_count,
            ),
            default=None,
        )

    return [
        (find_old_group(group), group)
        for group in groups
        if group.group_key["version"] == new_version
    ]


def _compare_totals(old_group: UsageGroup | None, new_group: UsageGroup) -> FeatureComparison:
    """Compare the hit ratios. A result with `is_suspect` needs `_compare_calls`."""
    row = FeatureComparison(
        service=new_group.group_key["service"],
        feature=new_group.group_key["feature"],
        environment=new_group.group_key["environment"],
        verdict="too_little_data",
        old_call_count=old_group.totals.call_count if old_group else 0,
        new_call_count=new_group.totals.call_count,
        ratio_before=old_group.totals.hit_ratio if old_group else None,
        ratio_after=new_group.totals.hit_ratio,
    )
    if old_group is None or row.ratio_before is None or row.ratio_after is None:
        return row
    sample_size = min(old_group.totals.reported_call_count, new_group.totals.reported_call_count)
    if sample_size < _MIN_CALL_COUNT:
        return row
    is_ratio_maintained = (
        sample_size >= _LARGE_SAMPLE_CALL_COUNT
        and row.ratio_after > row.ratio_before - _HIT_RATIO_TOLERANCE
    )
    is_old_uncached = row.ratio_before < MISS_THRESHOLD_FRACTION and sample_size > MIN_MISS_COUNT
    if is_ratio_maintained or is_old_uncached:
        return replace(row, verdict="ok")
    return replace(row, is_suspect=True)


def _read_samples(
    analysis_context: AnalysisContext,
    call_filter: CallFilter,
    old_groups: Sequence[UsageGroup],
    new_groups: Sequence[UsageGroup],
    limit: int,
) -> Iterator[_OldAndNewCalls]:
    """Read up to `limit` calls of each group, up to the last call of the pair's new group.

    An old group with too few calls by then was deployed later, and is read up to its own last call.
    """
    read_calls = partial(read_latest_calls, analysis_context.store, call_filter, limit=limit)
    until_times_us = [group.last_us or 0 for group in new_groups]
    old_samples = read_calls(zip(old_groups, until_times_us, strict=True))
    retry_indexes = [
        index for index, sample in enumerate(old_samples) if len(sample) < _MIN_CALL_COUNT
    ]
    retry_groups = (old_groups[index] for index in retry_indexes)
    retry_samples = read_calls((group, group.last_us or 0) for group in retry_groups)
    for index, sample in zip(retry_indexes, retry_samples, strict=True):
        old_samples[index] = sample
    new_samples = read_calls(zip(new_groups, until_times_us, strict=True))
    return zip(old_samples, new_samples, strict=True)


def _compare_calls(
    analysis_context: AnalysisContext,
    old_group: UsageGroup,
    new_group: UsageGroup,
    sample: _OldAndNewCalls,
    row: FeatureComparison,
    limit: int,
) -> FeatureComparison:
    """Replay `sample` through a detector, and return `row` with the resulting verdict."""
    old_calls, new_calls = sample
    if not new_calls:
        return row
    first_us, last_us = new_calls[0].start_us, new_group.last_us or 0
    earlier_calls = [call for call in old_calls if call.start_us < first_us]
    overlapping_calls = [call for call in old_calls if first_us <= call.start_us <= last_us]

    detector = FeatureDetector()
    baseline_calls = earlier_calls if 2 * len(earlier_calls) > len(old_calls) else old_calls
    _observe_calls(analysis_context, detector, baseline_calls)
    # If the old version ended in a regression, its regressed calls are the baseline.
    if detector.drop.incident is not None:
        began_us = detector.drop.incident.alert.began_us
        detector = FeatureDetector()
        baseline_calls = [call for call in old_calls if call.start_us >= began_us]
        _observe_calls(analysis_context, detector, baseline_calls)
    is_baseline_uncached = (detector.drop.baseline.ratio or 0) < MISS_THRESHOLD_FRACTION
    version = new_group.group_key["version"]
    rollout_calls = sorted([*new_calls, *overlapping_calls], key=lambda call: call.end_us)
    sustained_alerts = [
        alert
        for alert in _observe_calls(analysis_context, detector, rollout_calls)
        if 2 * alert.affected_call_count >= len(new_calls)
    ]
    for alert in (*detector.get_open_alerts(), *sustained_alerts):
        if alert.kind == "drop" and alert.version == version:
            usd_per_day = _estimate_extra_usd_per_day(
                alert, old_group, new_group, new_calls, overlapping_calls
            )
            return replace(row, verdict="drop", lost_usd_per_day=usd_per_day, is_suspect=False)
    expected_hit_count = detector.releases.by_version[version].expected_hits
    is_large_sample = len(new_calls) >= min(_LARGE_SAMPLE_CALL_COUNT, limit)
    is_suspect = detector.drop.is_version_suspect(version) and not is_large_sample
    informative_call_count = len(new_calls) if is_baseline_uncached else expected_hit_count
    is_ok = (is_large_sample or informative_call_count >= MIN_MISS_COUNT) and not is_suspect
    return replace(row, verdict="ok" if is_ok else row.verdict, is_suspect=is_suspect)


def _observe_calls(
    analysis_context: AnalysisContext, detector: FeatureDetector, calls: Sequence[Call]
) -> list[Alert]:
    """Pass `calls` to `detector`, and return the alerts that resolved."""
    return [
        event.alert
        for call in calls
        for event in detector.observe_call(
            call,
            analysis_context.prices.get_rates(call),
            analysis_context.get_cache_rule(call.provider, call.model),
        )
        if event.transition == "resolved"
    ]


def _estimate_extra_usd_per_day(
    alert: Alert,
    old_group: UsageGroup,
    new_group: UsageGroup,
    new_calls: Sequence[Call],
    overlapping_calls: Sequence[Call],
) -> float | None:
    """Multiply the extra cost per affected call by the new version's calls per day."""
    if alert.lost_usd is None:
        return None
    since_us = overlapping_calls[0].start_us if overlapping_calls else 0
    new_call_count = sum(call.start_us >= since_us for call in new_calls)
    traffic_fraction = new_call_count / (new_call_count + len(overlapping_calls))
    (start_us, end_us), (later_start_us, later_end_us) = sorted(
        (group.first_us or 0, group.last_us or 0) for group in (old_group, new_group)
    )
    duration_us = max(end_us, later_end_us) - start_us - max(later_start_us - end_us, 0)
    call_count = old_group.totals.call_count + new_group.totals.call_count
    calls_per_day = compute_calls_per_day(call_count, duration_us)
    return alert.lost_usd / alert.affected_call_count * traffic_fraction * calls_per_day
