"""A cheap CUSUM test that decides when a run of misses needs the full hypothesis test."""

from typing import Final

from msgspec import Struct

from cachewatch_alerts.detection.hypothesis_testing import MIN_MISS_COUNT
from cachewatch_alerts.detection.likelihood import step
from cachewatch_alerts.detection.observations import Observation

_SMALLEST_BREAK: Final = 0.25
_STRONG: Final = 3.0
_MOST: Final = 12.0  # So that suspicion soon fades after a one-off.
_FADE: Final = 0.02  # For each call that cannot be judged, so that nothing is held for ever.
_SHORT_RUN_CALLS: Final = 24
_STREAKS_TO_WEIGH: Final = frozenset((7, 8, 10, 12, 15, 20, 30, 50))


class CusumState(Struct, array_like=True, gc=False):
    """A cumulative sum of log-likelihood ratios. It is discarded when it becomes negative."""

    since: int  # The number of its first call.
    score: float = 0.0
    calls: int = 0
    misses: int = 0
    streak: int = 0
    weigh_at_calls: int = 0

    @property
    def looks_broken(self) -> bool:
        return self.score >= _STRONG and self.misses > _SMALLEST_BREAK * self.calls

    def add(self, seen: Observation) -> bool:
        """Returns whether it lives on."""
        if seen.judged:
            self.score = min(self.score + step(seen, _SMALLEST_BREAK), _MOST)
            self.calls += 1
            self.misses += seen.missed
            self.streak = self.streak + 1 if seen.missed else 0
        elif not seen.concurrent and (seen.is_hit or seen.age >= MIN_MISS_COUNT):
            self.score -= _FADE
        return self.score >= 0

    def is_due(self) -> bool:
        if self.score < _STRONG or self.misses < MIN_MISS_COUNT:
            return False
        return self.calls >= self.weigh_at_calls or self.streak in _STREAKS_TO_WEIGH

    def note_weighed(self, calls: int) -> None:
        """A long run is weighed less often, so that the work per call stays bounded."""
        self.weigh_at_calls = self.calls + (calls - _SHORT_RUN_CALLS) // 4
