"""The data of the cache miss charts: cost over time, reuse intervals and prompt blocks."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from cachewatch_analysis import misses
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import PromptBreakdown, ReuseIntervals
from cachewatch_analysis.page_queries.time_series import TimeSteps
from cachewatch_analysis.query_context import AnalysisContext

#: A page classifies at most about this many pending calls. A background task classifies the rest.
PAGE_MAX_CLASSIFIED_CALLS: Final = 20_000
_LOCK_TIMEOUT_S: Final = 1.5
_INTERVAL_BOUNDS_S: Final = (10, 30, 60, 120, 300, 600, 1800, 3600, 10_800, 43_200)
# Adjacent blocks below this fraction of the prompt are too narrow to render, so they are merged.
_MIN_BLOCK_FRACTION: Final = 0.012


class MissCostSeries(Struct, frozen=True):
    """The extra cost of each avoidable cause per step, or missed tokens if not `is_priced`."""

    is_priced: bool
    series_by_cause: dict[str, list[float | None]]  # By descending total.
    total_by_cause: dict[str, float]


class ReuseIntervalBin(Struct, frozen=True):
    upper_bound_s: int | None  # None for the last bin, which is unbounded.
    hit_count: int
    miss_count: int


class PromptBlockGroup(Struct):
    """One block of a prompt, or several adjacent small blocks."""

    first_label: str
    last_label: str
    part: str
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    uncached_tokens: int = 0
    has_trailing_breakpoint: bool = False

    @property
    def input_tokens(self) -> int:
        return self.cache_read_tokens + self.cache_write_tokens + self.uncached_tokens


def try_refresh_classifications(analysis_context: AnalysisContext) -> bool:
    """Return false if calls are still pending, or if the lock is busy for `_LOCK_TIMEOUT_S`."""
    misses_lock = analysis_context.locks["misses"]
    if not misses_lock.acquire(timeout=_LOCK_TIMEOUT_S):
        return False
    try:
        return misses.refresh_classifications(analysis_context, PAGE_MAX_CLASSIFIED_CALLS)
    finally:
        misses_lock.release()


def query_miss_cost_series(
    analysis_context: AnalysisContext, call_filter: CallFilter, steps: TimeSteps
) -> MissCostSeries:
    buckets = misses.query_cause_buckets(
        analysis_context, call_filter, steps.common_step_us, PAGE_MAX_CLASSIFIED_CALLS
    )
    avoidable_buckets = [bucket for bucket in buckets if bucket.cause != "first_use"]
    is_priced = any(bucket.lost_usd for bucket in avoidable_buckets)
    series_by_cause: dict[str, list[float | None]] = {}
    for bucket in avoidable_buckets:
        amount = bucket.lost_usd if is_priced else bucket.missed_tokens
        if amount and (index := steps.find_step_index(bucket.time_us)) is not None:
            amounts = series_by_cause.setdefault(bucket.cause, [None] * steps.step_count)
            amounts[index] = (amounts[index] or 0) + amount
    total_by_cause = {
        cause: sum(filter(None, amounts)) for cause, amounts in series_by_cause.items()
    }
    ranked_causes = sorted(total_by_cause, key=total_by_cause.__getitem__, reverse=True)
    return MissCostSeries(
        is_priced, {cause: series_by_cause[cause] for cause in ranked_causes}, total_by_cause
    )


def build_reuse_histogram(intervals: ReuseIntervals) -> list[ReuseIntervalBin]:
    """Count `intervals` in bins. The TTL is always a bin boundary, so that no bin spans it."""
    bounds_s = sorted({*_INTERVAL_BOUNDS_S, *([intervals.ttl_s] if intervals.ttl_s else [])})

    def count_by_bin(intervals_s: Sequence[float]) -> Counter[int]:
        return Counter(bisect_left(bounds_s, interval_s) for interval_s in intervals_s)

    hit_counts, miss_counts = (
        count_by_bin(intervals.hit_intervals_s),
        count_by_bin(intervals.miss_intervals_s),
    )
    return [
        ReuseIntervalBin(bound_s, hit_counts[index], miss_counts[index])
        for index, bound_s in enumerate([*bounds_s, None])
    ]


def group_prompt_blocks(breakdown: PromptBreakdown) -> list[PromptBlockGroup]:
    groups: list[PromptBlockGroup] = []
    min_tokens = breakdown.input_tokens * _MIN_BLOCK_FRACTION
    unassigned_write_tokens = breakdown.cache_write_tokens  # They follow the cache reads.
    for block in breakdown.blocks:
        group = groups[-1] if groups else None
        can_merge = group and group.part == block.part and not group.has_trailing_breakpoint
        if not (group and can_merge and max(group.input_tokens, block.input_tokens) < min_tokens):
            groups.append(group := PromptBlockGroup(block.label, block.label, block.part))
        write_tokens = min(unassigned_write_tokens, block.input_tokens - block.cache_read_tokens)
        unassigned_write_tokens -= write_tokens
        group.last_label, group.has_trailing_breakpoint = block.label, block.is_breakpoint
        group.cache_read_tokens += block.cache_read_tokens
        group.cache_write_tokens += write_tokens
        group.uncached_tokens += block.input_tokens - block.cache_read_tokens - write_tokens
    return groups
