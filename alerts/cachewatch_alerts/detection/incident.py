"""An open regression: its extra cost, and the test for its recovery."""

from math import log
from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from cachewatch_alerts.detection.alert import Alert
from cachewatch_alerts.detection.baseline import DecayingRate
from cachewatch_alerts.detection.costs import LossTotals
from cachewatch_alerts.detection.lru import put_lru_entry
from cachewatch_alerts.detection.observations import (
    FIRST_TURN,
    LATER_TURN,
    ROUNDING_TOKENS,
    SHORTEST_LIFETIME_US,
    Observation,
)
from cachewatch_alerts.detection.releases import MAX_RELEASES, ReleaseTracker

# A broken version has a chance to look mended at every call; its successor has only one.
_MENDED: Final = 16.0
_MENDED_HITS: Final = 8
_SUCCEEDED: Final = 5.0
_SUCCEEDED_HITS: Final = 3
_MANY_THREADS: Final = 10
_MANY_THREADS_IN_DOUBT: Final = 30
_NEARLY_ALL: Final = 0.85
_TURNS_KEPT: Final = 12
_LEAST_WEIGHT: Final = 0.02
_MAX_PENDING: Final = 1000
_RATE_MEMORY_CALLS: Final = 400


class _RecoveryState(Struct, array_like=True):
    """The log-likelihood ratio of a recovery, and the calls that count as affected without one."""

    needed: float = _MENDED
    score: float = 0.0  # Capped, so that a few misses end the hope.
    weighted: float = 0.0
    hits: int = 0
    mended_a_thread: bool = False
    pending: list[Observation] = field(default_factory=list)

    def add(self, evidence: float, seen: Observation, weight: float = 1.0) -> None:
        self.score = min(max(self.score + evidence, 0.0), 2 * _SUCCEEDED)
        self.weighted = self.weighted + weight * evidence if self.score else 0.0
        self.hits = self.hits + (not seen.missed) if self.score else 0
        self.mended_a_thread = self.mended_a_thread and self.score > 0


def _continues(seen: Observation, earlier: Observation) -> bool:
    """Whether it read about what the earlier call had left in the cache."""
    is_alive = 0 < seen.start_us - earlier.start_us <= SHORTEST_LIFETIME_US
    return is_alive and -ROUNDING_TOKENS <= seen.read - earlier.size <= earlier.output


class DropIncident(Struct, array_like=True):
    alert: Alert
    broken: dict[str, _RecoveryState] = field(default_factory=dict)
    successor: _RecoveryState = field(default_factory=_RecoveryState)
    tally: LossTotals = field(default_factory=LossTotals)
    misses: dict[int, DecayingRate] = field(default_factory=dict)
    all_misses: DecayingRate = field(default_factory=DecayingRate)
    # Dollars over the feature's calls, lately: the loss per affected call times their share.
    recent_usd: float = 0.0
    recent_calls: float = 0.0
    counted_to: int = 0
    threads: float = 0.0  # Those that began while it was broken.
    threads_since: float = 0.0
    missed_turns: list[Observation] = field(default_factory=list)  # Later turns of broken threads.

    def join(self, version: str, relapses: int) -> None:
        put_lru_entry(
            self.broken, version, _RecoveryState(_MENDED * (1 + min(relapses, 3))), MAX_RELEASES
        )
        self.successor = _RecoveryState()

    def charge(self, seen: Observation) -> None:
        if seen.tally is not None:
            self.tally.add(seen.tally)
            self.recent_usd += seen.tally.usd
            last = seen.number + seen.tally.calls - 1
            self.recent_calls += max(last - self.counted_to, 0)
            self.counted_to = max(last, self.counted_to)
        if self.recent_calls > _RATE_MEMORY_CALLS and self.tally.calls > _RATE_MEMORY_CALLS / 4:
            self.recent_usd *= 0.9
            self.recent_calls *= 0.9
        if seen.judged:
            self.misses.setdefault(seen.cell, DecayingRate()).add(seen.missed)
            self.all_misses.add(seen.missed)

    def follow_broken(self, seen: Observation, arrival: float, threads_a_call: float) -> None:
        recovery = self.broken[seen.version]
        recovery.pending.append(seen)
        self.threads_since += arrival
        if seen.judged:
            recovery.mended_a_thread |= self._mends_a_thread(seen, recovery)
            weight = self._weight(recovery, threads_a_call)
            goes_on = not (recovery.score or arrival) and seen.turn != FIRST_TURN
            recovery.add(self._evidence_of_health(seen), seen, weight)
            if seen.missed and goes_on and seen.miss_chance < 0.5:
                self.missed_turns = [*self.missed_turns[1 - _TURNS_KEPT :], seen]
        if not recovery.score or len(recovery.pending) >= _MAX_PENDING:
            for lost in recovery.pending:
                self.charge(lost)
            recovery.pending.clear()
            self.threads, self.threads_since = self.threads + self.threads_since, 0.0
            self.successor = _RecoveryState()

    def follow_other(self, seen: Observation) -> None:
        if seen.judged:
            self.successor.add(self._evidence_of_health(seen), seen)

    def is_over(self, releases: ReleaseTracker, now_us: int, *, others_suspect: bool) -> bool:
        successor = self.successor
        succeeded = successor.score >= _SUCCEEDED and successor.hits >= _SUCCEEDED_HITS
        mended = [
            version
            for version, recovery in self.broken.items()
            if recovery.weighted >= recovery.needed and recovery.hits >= _MENDED_HITS
        ]
        if not mended and (others_suspect or not succeeded):
            return False
        return all(
            version in mended or releases.is_withdrawn(version, now_us) for version in self.broken
        )

    def figures(self, calls_a_day: float) -> Alert:
        per_day = max(self.recent_usd, 0.0) / max(self.recent_calls, 1) * calls_a_day
        return replace(
            self.alert,
            ratio_after=self.tally.ratio,
            affected_call_count=self.tally.calls,
            lost_usd=self.tally.lost_usd,
            lost_usd_per_day=per_day if self.tally.priced_calls else None,
        )

    def _mends_a_thread(self, seen: Observation, recovery: _RecoveryState) -> bool:
        """Whether it hit, in a conversation that had been missing."""
        if seen.missed or seen.turn == FIRST_TURN:
            return False
        if seen.turn == LATER_TURN:
            return any(turn.start_us == seen.previous_turn_us for turn in self.missed_turns)
        # Without tags sizes can agree by chance, so no healthy call may fit as well.
        return any(_continues(seen, turn) for turn in self.missed_turns) and not any(
            other.read <= seen.read <= other.size + other.output
            for other in recovery.pending[-_TURNS_KEPT:-1]
        )

    def _weight(self, recovery: _RecoveryState, threads_a_call: float) -> float:
        """If only some conversations may be broken, a healthy one counts as one call at most."""
        nearly_all = self.all_misses.part >= _NEARLY_ALL * self.all_misses.whole
        # What a release broke is usually mended by another, and a relapse has misled once.
        in_doubt = self.alert.previous_version is not None or recovery.needed > _MENDED
        many = _MANY_THREADS_IN_DOUBT if in_doubt else _MANY_THREADS
        seen_enough = recovery.mended_a_thread or self.threads >= many
        if threads_a_call >= 1 or (nearly_all and seen_enough):
            return 1.0
        # A few broken conversations say little about how many others the break reaches.
        trust = min(log(self.threads + 2) / log(many), 1.0) / 2 if in_doubt else 1.0
        return max(threads_a_call * trust, _LEAST_WEIGHT)

    def _evidence_of_health(self, seen: Observation) -> float:
        healthy, pooled = seen.miss_chance, self.all_misses
        cell = self.misses.get(seen.cell) or DecayingRate()
        broken = (cell.part + 2 * pooled.part / (pooled.whole + 0.5)) / (cell.whole + 2)
        broken = max(min(broken, 0.97), healthy)
        return log(healthy / broken) if seen.missed else log((1 - healthy) / (1 - broken))
