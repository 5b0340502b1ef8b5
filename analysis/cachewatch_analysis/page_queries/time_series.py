"""Usage time series, with a step that fits the data and is aligned to the viewer's time zone."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Final

from msgspec import Struct

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US, SECOND_US
from cachewatch_analysis import totals
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.page_queries.time_ranges import CallTimeRange
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.totals import compute_fraction

_STEPS_US: Final = (
    *(SECOND_US // divisor for divisor in (20, 10, 5, 2)),
    *(SECOND_US * multiple for multiple in (1, 2, 5, 10, 30)),
    *(MINUTE_US * multiple for multiple in (1, 2, 5, 15, 30)),
    *(HOUR_US * multiple for multiple in (1, 3, 6, 12)),
    *(DAY_US * multiple for multiple in (1, 7, 28, 364)),
)
_MIN_STEP_LIMIT: Final = 20
_MAX_STEP_LIMIT: Final = 100
# Above this many calls, steps are aligned to UTC hours so that the rollup can serve the query,
# even where local midnight is not on a UTC hour.
_MAX_SCANNED_CALLS: Final = 200_000
_FIRST_MONDAY: Final = datetime(1970, 1, 5, tzinfo=UTC)


class TimeSteps(Struct, frozen=True):
    """Step `n` is [`boundaries_us[n]`, `boundaries_us[n + 1]`). A day may last 23 or 25 hours."""

    boundaries_us: tuple[int, ...]
    step_us: int
    is_zoomed: bool  # The steps cover only the calls, which span little of the time range.

    @property
    def step_count(self) -> int:
        return len(self.boundaries_us) - 1

    @property
    def common_step_us(self) -> int:
        """The longest epoch-aligned step that never spans a boundary."""
        return math.gcd(*self.boundaries_us)

    def find_step_index(self, time_us: int) -> int | None:
        index = bisect_right(self.boundaries_us, time_us) - 1
        return index if 0 <= index < self.step_count else None


class UsagePoint(Struct):
    """The sums of one step, over the calls that have cache token counts."""

    call_count: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    uncached_tokens: int = 0
    saved_usd: float | None = None

    @property
    def hit_ratio(self) -> float | None:
        return compute_fraction(
            self.cache_read_tokens,
            self.cache_read_tokens + self.cache_write_tokens + self.uncached_tokens,
        )


# A step without reported calls is None, so that charts show a gap instead of zero.
type UsageSeries = list[UsagePoint | None]


def choose_time_steps(
    call_filter: CallFilter, call_range: CallTimeRange, zone: tzinfo, now_us: int
) -> TimeSteps:
    start_us, end_us = call_range.first_us, call_range.last_us + 1
    since_us = call_filter.since_us or start_us
    until_us = max(end_us, min(call_filter.until_us or end_us, now_us))
    is_zoomed = (end_us - start_us) * 4 < until_us - since_us
    if not is_zoomed:
        start_us, end_us = since_us, until_us
    elif call_range.first_us == call_range.last_us:
        start_us, end_us = start_us - 15 * MINUTE_US, end_us + 15 * MINUTE_US
    step_limit = min(max(call_range.call_count // 3, _MIN_STEP_LIMIT), _MAX_STEP_LIMIT)
    step_us = next(
        (value_us for value_us in _STEPS_US if value_us * step_limit >= end_us - start_us),
        _STEPS_US[-1],
    )
    if call_range.call_count > _MAX_SCANNED_CALLS and end_us - start_us > 12 * HOUR_US:
        step_us = max(step_us, HOUR_US)
    if step_us <= HOUR_US:
        boundaries_us = list(range(start_us - start_us % step_us, end_us + step_us, step_us))
    else:
        boundaries_us = _compute_local_boundaries_us(start_us, end_us, step_us, zone)
        if call_range.call_count > _MAX_SCANNED_CALLS:
            boundaries_us = [value_us - value_us % HOUR_US for value_us in boundaries_us[:-1]] + [
                _ceil_to_hour_us(boundaries_us[-1])
            ]
    return TimeSteps(tuple(boundaries_us), step_us, is_zoomed)


def query_usage_series(
    analysis_context: AnalysisContext, call_filter: CallFilter, steps: TimeSteps
) -> UsageSeries:
    return query_grouped_usage_series(analysis_context, call_filter, steps, ()).get(
        (), [None] * steps.step_count
    )


def query_grouped_usage_series(
    analysis_context: AnalysisContext,
    call_filter: CallFilter,
    steps: TimeSteps,
    group_by: Sequence[str],
) -> dict[tuple[str, ...], UsageSeries]:
    series_by_key: dict[tuple[str, ...], UsageSeries] = defaultdict(
        lambda: [None] * steps.step_count
    )
    for group in totals.query_usage_by_step(
        analysis_context, call_filter, steps.common_step_us, group_by
    ):
        index, usage = steps.find_step_index(group.group_key["time_us"]), group.totals
        if index is None or not usage.reported_call_count:
            continue
        points = series_by_key[tuple(group.group_key[name] for name in group_by)]
        point = points[index] = points[index] or UsagePoint()
        point.call_count += usage.reported_call_count
        point.cache_read_tokens += usage.cache_read_tokens
        point.cache_write_tokens += usage.cache_write_tokens
        point.uncached_tokens += usage.uncached_tokens
        if usage.saved_usd is not None:
            point.saved_usd = (point.saved_usd or 0) + usage.saved_usd
    return dict(series_by_key)


def _compute_local_boundaries_us(
    start_us: int, end_us: int, step_us: int, zone: tzinfo
) -> list[int]:
    # Datetimes in the same zone use wall-clock arithmetic, so boundaries stay at local midnight.
    step, origin = timedelta(microseconds=step_us), _FIRST_MONDAY.replace(tzinfo=zone)
    boundary = (
        origin + (datetime.fromtimestamp(start_us // SECOND_US, zone) - origin) // step * step
    )
    boundaries_us: list[int] = []
    while not boundaries_us or boundaries_us[-1] < end_us:
        boundary_us = int(boundary.timestamp()) * SECOND_US
        if not boundaries_us or boundary_us > boundaries_us[-1]:
            boundaries_us.append(
                boundary_us if boundaries_us else min(boundary_us, start_us - start_us % MINUTE_US)
            )
        boundary += step
    return boundaries_us


def _ceil_to_hour_us(time_us: int) -> int:
    return time_us + -time_us % HOUR_US
