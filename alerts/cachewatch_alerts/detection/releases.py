"""The versions that serve a feature, and the test for whether one was withdrawn."""

from math import lgamma, log
from typing import Final

from msgspec import Struct, field

from cachewatch.call import HOUR_US
from cachewatch_alerts.detection.lru import put_lru_entry

MAX_RELEASES: Final = 24
_SHARE_MEMORY: Final = 0.9
_ARRIVAL_MEMORY: Final = 100
_SOLO_CALLS: Final = 30  # After this many in a row, a rollout counts as complete.
_FEW_ARRIVALS: Final = 5  # A canary can get fewer in a row by chance.
_ESTABLISHED_CALLS: Final = 150
_ESTABLISHED_US: Final = 2 * HOUR_US
_WARM_UP_US: Final = HOUR_US // 2
_LONGEST_WAIT_US: Final = 6 * HOUR_US
# How unlikely an absence must be. A canary is absent between any two of its calls, so it has
# far more chances to look withdrawn.
_UNLIKELY_ALONE: Final = log(2e-3)
_UNLIKELY_CANARY: Final = log(1e-5)
_UNLIKELY_AFTER_A_WAIT: Final = log(0.01)  # Hours without any traffic show nothing by themselves.


class ReleaseState(Struct, array_like=True):
    """One version's traffic. Arrivals are independently routed calls, unlike later turns."""

    version: str | None
    previous_version: str | None
    number: int  # From 1, in the order in which the feature's versions appeared.
    first_us: int
    last_us: int
    last_call: int  # The feature's counts when this version was last seen.
    last_arrival: float
    calls: int = 0
    calls_in_a_row: int = 0
    own_arrivals: float = 0.0
    other_arrivals: float = 0.0
    longest_absence_us: int = 0
    recent_share: float = 0.0
    has_hit: bool = False
    expected_hits: float = 0.0  # How much of a chance it has had to show a break.

    @property
    def is_stranded(self) -> bool:
        """A canary that has had time to warm a prompt of its own, and has not hit once."""
        beside_another = not self.has_hit and self.share < 1
        return beside_another and self.last_us - self.first_us >= _WARM_UP_US

    @property
    def share(self) -> float:
        """The chance that a conversation's previous turn also went to this version."""
        alone = self.calls_in_a_row == self.calls or self.calls_in_a_row >= _SOLO_CALLS
        return 1.0 if alone else self.recent_share


class ReleaseTracker(Struct, array_like=True):
    by_version: dict[str, ReleaseState] = field(default_factory=dict)
    latest: str = ""
    seen: int = 0
    calls: int = 0
    arrivals: float = 0.0

    def note(self, version: str | None, at_us: int, arrival: float) -> ReleaseState:
        name = version or ""
        release = self.by_version.get(name)
        if release is None:
            self.seen += 1
            before = max(self.by_version.values(), key=_weight, default=None)
            previous = before.version if before else None
            release = ReleaseState(
                version, previous, self.seen, at_us, at_us, self.calls, self.arrivals
            )
            put_lru_entry(self.by_version, name, release, MAX_RELEASES)
        elif name != self.latest:
            release.calls_in_a_row = 0
            release.other_arrivals += self.arrivals - release.last_arrival
            release.longest_absence_us = max(release.longest_absence_us, at_us - release.last_us)
            release.recent_share *= _SHARE_MEMORY ** (self.calls - release.last_call)
            put_lru_entry(self.by_version, name, release, MAX_RELEASES)
        self.latest = name
        self.calls += 1
        self.arrivals += arrival
        release.calls += 1
        release.calls_in_a_row += 1
        release.own_arrivals += arrival
        release.recent_share += (1 - _SHARE_MEMORY) * (1 - release.recent_share)
        release.last_us, release.last_call, release.last_arrival = at_us, self.calls, self.arrivals
        if release.own_arrivals + release.other_arrivals > _ARRIVAL_MEMORY:
            release.own_arrivals /= 2
            release.other_arrivals /= 2
        return release

    def is_withdrawn(self, name: str, now_us: int) -> bool:
        """Whether other versions have served for longer than this one's share can explain."""
        release = self.by_version.get(name)
        if release is None:
            return True
        if name == self.latest:
            return False
        absent_us = now_us - release.last_us
        log_chance = _log_chance_of_absence(release, self.arrivals - release.last_arrival)
        waited_us = absent_us if log_chance < _UNLIKELY_AFTER_A_WAIT else 0
        if release.calls_in_a_row >= _ESTABLISHED_CALLS or waited_us >= 4 * _LONGEST_WAIT_US:
            return True
        if absent_us < 3 * release.longest_absence_us:
            return False
        alone = release.calls_in_a_row == release.calls
        superseded = self.by_version[self.latest].number > release.number
        if alone and (superseded or release.last_us - release.first_us >= _ESTABLISHED_US):
            return True
        unlikely = (
            _UNLIKELY_ALONE if alone and release.own_arrivals >= _FEW_ARRIVALS else _UNLIKELY_CANARY
        )
        return waited_us >= _LONGEST_WAIT_US or log_chance < unlikely


def _weight(release: ReleaseState) -> int:
    """The version that a new one replaces is the last one seen, unless that is a mere canary."""
    minor = release.other_arrivals > release.own_arrivals
    return release.last_call - minor * _SOLO_CALLS


def _log_chance_of_absence(release: ReleaseState, arrivals: float) -> float:
    own, others = release.own_arrivals + 1, release.other_arrivals + 1
    before = lgamma(others) - lgamma(own + others)
    return lgamma(others + arrivals) - lgamma(own + others + arrivals) - before
