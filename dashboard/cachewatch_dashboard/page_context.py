"""The state of one page render, and the query cache that all renders share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from functools import cached_property, lru_cache
from typing import Any, Concatenate, Final

from cachewatch.call import DAY_US, MINUTE_US
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.page_queries import call_details, time_ranges, time_series
from cachewatch_analysis.page_queries.feature_summaries import FeatureRanking, query_feature_ranking
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_dashboard.context import DashboardContext

_EPOCH: Final = datetime.fromisoformat("1970-01-01T00:00Z")


@dataclass(frozen=True)
class PageContext:
    dashboard: DashboardContext
    call_filter: CallFilter
    time_zone: tzinfo
    now_us: int
    store_seq: int  # The store's `seq` at the start of the render.
    has_causes: bool  # False while the server classifies a backlog, such as a large import.

    def run_query[**P, T](
        self,
        query: Callable[Concatenate[AnalysisContext, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Return the result of `query`, cached across all sessions until `store_seq` changes."""
        run_typed_query: Callable[..., T] = run_cached_query
        return run_typed_query(
            query, self.dashboard.analysis_context, self.store_seq, *args, **kwargs
        )

    @property
    def current_minute_us(self) -> int:
        """`now_us` rounded down to a minute, so that queries that take it can be cached."""
        return self.now_us - self.now_us % MINUTE_US

    @cached_property
    def call_time_range(self) -> time_ranges.CallTimeRange | None:
        """The time range of the calls that match `call_filter`, or `None` if no call does."""
        return self.run_query(time_ranges.query_call_time_range, self.call_filter)

    @cached_property
    def time_steps(self) -> time_series.TimeSteps:
        assert self.call_time_range, "time_steps requires a call that matches call_filter"
        return time_series.choose_time_steps(
            self.call_filter, self.call_time_range, self.time_zone, self.current_minute_us
        )

    @property
    def feature_ranking(self) -> FeatureRanking:
        return self.query_feature_ranking(self.call_filter)

    def query_feature_ranking(self, call_filter: CallFilter) -> FeatureRanking:
        return self.run_query(
            query_feature_ranking, call_filter, should_include_causes=self.has_causes
        )

    @property
    def recent_calls_filter(self) -> CallFilter:
        return self.run_query(call_details.narrow_to_recent_calls, self.call_filter)

    def replace_labels(self, **labels: tuple[str, ...]) -> PageContext:
        return replace(self, call_filter=self.call_filter.with_labels(**labels))

    def to_local_time(self, time_us: int) -> datetime:
        return (_EPOCH + timedelta(microseconds=time_us)).astimezone(self.time_zone)

    def format_time_range(self, start_us: int, end_us: int) -> str:
        has_seconds = end_us - start_us < MINUTE_US
        start, end = (
            self.format_time(time_us, has_seconds=has_seconds) for time_us in (start_us, end_us)
        )
        start_date = start.partition(", ")[0]
        return start if start == end else f"{start} to {end.removeprefix(f'{start_date}, ')}"

    def format_time(self, time_us: int, *, has_seconds: bool = False) -> str:
        local_time = self.to_local_time(time_us)
        year = f" {local_time.year}" if abs(time_us - self.now_us) > 90 * DAY_US else ""
        time_of_day = f"{local_time:%H:%M:%S}" if has_seconds else f"{local_time:%H:%M}"
        return f"{local_time.day} {local_time:%b}{year}, {time_of_day}"


@lru_cache(maxsize=96)
def run_cached_query(
    query: Callable[..., Any],
    analysis_context: AnalysisContext,
    _store_seq: int,  # Only a part of the cache key.
    *args: Any,
    **kwargs: Any,
) -> Any:
    return query(analysis_context, *args, **kwargs)
