"""Simple threshold rules to compare the detector with.

Each rule's `find_alarms` yields a feature and the times at which one of its versions is in alarm.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

_MIN_HISTORY_CALL_COUNT = 20


class CumulativeTokenSeries:
    """Prefix sums of the cache read tokens and input tokens of `calls`."""

    def __init__(self, calls):
        self._read_tokens = np.cumsum([0.0, *(call.cache_read_tokens for call in calls)])
        self._input_tokens = np.cumsum([0.0, *(call.input_tokens for call in calls)])

    def compute_hit_ratios(self, start_indexes, end_indexes):
        """Return the hit ratio of each half-open range of calls, or 0 if the range is empty."""
        read_tokens = self._read_tokens[end_indexes] - self._read_tokens[start_indexes]
        input_tokens = self._input_tokens[end_indexes] - self._input_tokens[start_indexes]
        return read_tokens / np.maximum(input_tokens, 1)


@dataclass(frozen=True)
class VersionSeries:
    """The calls of one version of a feature."""

    feature: str
    call_indexes: np.ndarray  # Indexes into the calls of the whole feature.
    end_times_us: np.ndarray
    version_tokens: CumulativeTokenSeries
    feature_tokens: CumulativeTokenSeries

    def compute_windows(self, window_call_count):
        """Return the first call's index, the end time and the hit ratio of each sliding window."""
        starts = np.arange(len(self.call_indexes) - window_call_count + 1)
        ends = starts + window_call_count
        hit_ratios = self.version_tokens.compute_hit_ratios(starts, ends)
        return self.call_indexes[starts], self.end_times_us[ends - 1], hit_ratios


def build_version_series(calls) -> list[VersionSeries]:
    version_series = []
    for feature in {call.feature for call in calls}:
        feature_calls = [call for call in calls if call.feature == feature]
        feature_tokens = CumulativeTokenSeries(feature_calls)
        versions = np.array([call.version or "" for call in feature_calls])
        for version in np.unique(versions):
            call_indexes = np.flatnonzero(versions == version)
            version_calls = [feature_calls[index] for index in call_indexes]
            end_times_us = np.array([call.end_us for call in version_calls])
            version_tokens = CumulativeTokenSeries(version_calls)
            version_series.append(
                VersionSeries(feature, call_indexes, end_times_us, version_tokens, feature_tokens)
            )
    return version_series


@dataclass(frozen=True)
class FixedThresholdRule:
    window_call_count: int = 20
    min_hit_ratio: float = 0.5

    def __str__(self):
        return f"last {self.window_call_count} calls below {self.min_hit_ratio}"

    def find_alarms(self, version_series):
        for series in version_series:
            _, end_times_us, hit_ratios = series.compute_windows(self.window_call_count)
            yield series.feature, end_times_us[hit_ratios < self.min_hit_ratio]


@dataclass(frozen=True)
class WindowedRule:
    """Compares the hit ratio of a version's latest calls with the feature's preceding calls."""

    window_call_count: int
    history_call_count: int
    min_drop: float
    is_relative: bool

    def __str__(self):
        drop = f"{self.min_drop:.0%}" if self.is_relative else self.min_drop
        return (
            f"last {self.window_call_count} calls {drop} below the {self.history_call_count} before"
        )

    def find_alarms(self, version_series):
        for series in version_series:
            history_ends, end_times_us, hit_ratios = series.compute_windows(self.window_call_count)
            history_starts = np.maximum(history_ends - self.history_call_count, 0)
            baselines = series.feature_tokens.compute_hit_ratios(history_starts, history_ends)
            thresholds = (
                baselines * (1 - self.min_drop) if self.is_relative else baselines - self.min_drop
            )
            is_in_alarm = (hit_ratios < thresholds) & (history_ends >= _MIN_HISTORY_CALL_COUNT)
            yield series.feature, end_times_us[is_in_alarm]


WINDOWED_RULES = [
    WindowedRule(*parameters)
    for parameters in product(
        (8, 12, 20, 30, 50, 80), (200, 1000), (0.2, 0.3, 0.4, 0.5, 0.65, 0.8), (False, True)
    )
]
