"""Estimation of how far an application's clock lags the server's.

Calls from a slow clock arrive with a constant lag, which distinguishes them from imported history.
"""

from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from cachewatch.call import MINUTE_US, Call
from cachewatch_alerts.evaluation.series_detectors import (
    OUT_OF_ORDER_TOLERANCE_US,
    SeriesKey,
    get_series_key,
)

# Over twice `OUT_OF_ORDER_TOLERANCE_US`, so a lag is stable only if the timestamps also advance.
_MIN_STABLE_DURATION_US: Final = 5 * MINUTE_US
_MIN_STABLE_ARRIVAL_COUNT: Final = 3


class _LagEstimate(Struct):
    lag_us: int
    since_us: int
    arrival_count: int = 0


class ClockSkewEstimator:
    def __init__(self) -> None:
        self._estimate_by_series: dict[SeriesKey, _LagEstimate] = {}
        self.clock_lag_us_by_series: dict[SeriesKey, int] = {}

    def record_arrivals(self, calls: Sequence[Call], now_us: int) -> None:
        """Update the estimates with `calls`, which arrived at `now_us`, ordered by end time."""
        series_keys = list(map(get_series_key, calls))
        last_call_by_series = dict(zip(series_keys, calls, strict=True))
        first_call_by_series = dict(zip(reversed(series_keys), reversed(calls), strict=True))
        for series_key, last_call in last_call_by_series.items():
            # Check both calls: in a daily import of yesterday, each alone has a constant lag.
            first_lag_us = now_us - first_call_by_series[series_key].end_us
            last_lag_us = now_us - last_call.end_us
            estimate = self._estimate_by_series.get(series_key)
            if estimate is None or any(
                abs(lag_us - estimate.lag_us) > OUT_OF_ORDER_TOLERANCE_US
                for lag_us in (first_lag_us, last_lag_us)
            ):
                estimate = self._estimate_by_series[series_key] = _LagEstimate(last_lag_us, now_us)
                self.clock_lag_us_by_series.pop(series_key, None)
            estimate.arrival_count += 1
            is_stable = (
                estimate.arrival_count >= _MIN_STABLE_ARRIVAL_COUNT
                and now_us - estimate.since_us >= _MIN_STABLE_DURATION_US
            )
            if is_stable and estimate.lag_us > OUT_OF_ORDER_TOLERANCE_US:
                self.clock_lag_us_by_series[series_key] = estimate.lag_us
