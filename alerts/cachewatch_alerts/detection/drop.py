"""Detection of a regression in one feature's cache reads, for `drop` alerts."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from cachewatch.call import MINUTE_US, Call
from cachewatch_alerts.detection.alert import create_alert
from cachewatch_alerts.detection.baseline import CacheReadBaseline
from cachewatch_alerts.detection.costs import LossTotals, unread_cost_usd
from cachewatch_alerts.detection.cusum import CusumState
from cachewatch_alerts.detection.hypothesis_testing import (
    DropDecision,
    FalseAlarmOpportunities,
    weigh,
)
from cachewatch_alerts.detection.incident import DropIncident
from cachewatch_alerts.detection.lru import put_lru_entry
from cachewatch_alerts.detection.observations import Observation
from cachewatch_alerts.detection.releases import MAX_RELEASES, ReleaseState, ReleaseTracker
from cachewatch_alerts.detection.traffic_profile import TrafficProfile
lazy from cachewatch_analysis.prices import TokenRates

_MAX_HELD: Final = 400
_LEAST_HOLD_US: Final = 10 * MINUTE_US
_LEAST_HISTORY_CALLS: Final = 3


class DropDetector(Struct, array_like=True):
    """Excludes suspect calls from the baseline, so that a regression never becomes part of it.

    It keeps one CUSUM per version, for canaries, and one over all versions, for frequent deploys.
    """

    baseline: CacheReadBaseline = field(default_factory=CacheReadBaseline)
    held: list[Observation] = field(default_factory=list)
    by_version: dict[str, CusumState] = field(default_factory=dict)
    overall: CusumState | None = None
    incident: DropIncident | None = None
    relapses: dict[str, int] = field(default_factory=dict)  # Past incidents of each version.

    def learn_if_plain(self, seen: Observation, release: ReleaseState) -> bool:
        """The usual case: nothing is wrong and nothing is suspected."""
        if self.incident or self.overall or seen.version in self.by_version:
            return False
        if (seen.missed or release.calls == 1) and self.baseline.calls >= _LEAST_HISTORY_CALLS:
            return False
        self.baseline.learn(seen)
        return True

    def price(self, call: Call, seen: Observation, rates: TokenRates | None) -> None:
        seen.tally = LossTotals(1, seen.size, seen.read)
        seen.usual_read = self.baseline.usual_read(seen)
        if rates is not None:
            unread = seen.usual_read - seen.read
            seen.tally.priced_calls, seen.tally.usd = 1, unread_cost_usd(call, rates, unread)

    def suspect(
        self, call: Call, seen: Observation, releases: ReleaseTracker, lifetime_us: int
    ) -> None:
        if seen.concurrent and self.held and self.held[-1].absorb(seen):
            return
        self.held.append(seen)
        self._update_suspicions(seen)
        if len(self.held) > _MAX_HELD:
            self._make_room()
        if seen.missed:
            self._weigh(call, seen.version, releases, lifetime_us)

    def _weigh(self, call: Call, version: str, releases: ReleaseTracker, lifetime_us: int) -> None:
        own = self.by_version.get(version)
        due = [s for s in (own, self.overall) if s is not None and s.is_due()]
        if not due:
            return
        habits = TrafficProfile(self.baseline, self.held, lifetime_us)
        run: list[Observation] = []
        verdict = None
        for suspicion in due:
            calls = [s for s in self.held if s.number >= suspicion.since and s.judged]
            if suspicion is own:
                calls = [seen for seen in calls if seen.version == version]
            suspicion.note_weighed(len(calls))
            if len(calls) != len(run):
                run = calls
                verdict = weigh(
                    run, habits, FalseAlarmOpportunities(releases.calls, releases.seen - 1)
                )
            if verdict is None:
                continue
            if verdict.outcome == "break":
                self._declare(call, run, verdict, releases)
                return
            if verdict.outcome == "shorter_prompt":
                self._relearn(run)
                return
            suspicion.since = verdict.onset.number
            suspicion.misses = sum(s.missed for s in run if s.number >= suspicion.since)
            suspicion.weigh_at_calls = 0
            self._release_unsuspected()

    def is_version_suspect(self, version: str) -> bool:
        suspicion = self.by_version.get(version)
        return suspicion is not None and suspicion.looks_broken

    def _update_suspicions(self, seen: Observation) -> None:
        own = self.by_version.get(seen.version)
        if own is None and (seen.missed or not seen.age):
            own = self.by_version[seen.version] = CusumState(seen.number)
        if self.overall is None and seen.missed:
            self.overall = CusumState(seen.number)
        lifted = own is None and self.overall is None
        if own is not None and not own.add(seen):
            del self.by_version[seen.version]
            lifted = True
        if self.overall is not None and not self.overall.add(seen):
            self.overall, lifted = None, True
        if len(self.by_version) > MAX_RELEASES:
            del self.by_version[next(iter(self.by_version))]
            lifted = True
        if lifted:
            self._release_unsuspected()

    def _release_unsuspected(self) -> None:
        held, self.held = self.held, []
        overall, by_version = self.overall, self.by_version
        for seen in held:
            own = by_version.get(seen.version)
            if (overall and seen.number >= overall.since) or (own and seen.number >= own.since):
                self.held.append(seen)
            else:
                self._clear(seen)

    def _make_room(self) -> None:
        held, middle = self.held, _MAX_HELD // 2
        if abs(held[-1].start_us - held[0].start_us) < _LEAST_HOLD_US:
            # A busy feature fills the room before a one-off can be ruled out: keep both ends.
            seen = held.pop(middle)
            for earlier in reversed(held[:middle]):
                if earlier.absorb(seen):
                    break
        else:
            self._clear(held.pop(0))

    def _clear(self, seen: Observation) -> None:
        if self.incident is None:
            self.baseline.learn(seen)

    def _relearn(self, run: Sequence[Observation]) -> None:
        self.baseline.profiles.clear()
        self.baseline.ratios.clear()
        for seen in run:
            seen.missed = seen.missed and not seen.read
            self.baseline.learn(seen)
        self.held, self.by_version, self.overall = [], {}, None

    def _declare(
        self,
        call: Call,
        run: Sequence[Observation],
        verdict: DropDecision,
        releases: ReleaseTracker,
    ) -> None:
        onset = verdict.onset
        versions = _worst_versions([seen for seen in run if seen.number >= onset.number])
        affected = [
            seen
            for seen in self.held
            if seen.version in versions
            and (seen.number >= onset.number or (verdict.at_release and onset.age <= 3))
        ]
        first = affected[0]
        if self.incident is None:
            release = releases.by_version.get(first.version)
            with_release = release is not None and (verdict.at_release or first.age < 50)
            alert = create_alert(
                "drop",
                call,
                began_us=first.start_us,
                version=first.version or None,
                previous_version=release.previous_version if release and with_release else None,
            )
            alert = replace(alert, ratio_before=self.baseline.ratio)
            self.incident = DropIncident(alert, counted_to=first.number - 1)
        for version in versions:
            relapses = self.relapses.get(version, 0)
            put_lru_entry(self.relapses, version, relapses + 1, MAX_RELEASES)
            self.incident.join(version, relapses)
            self.by_version.pop(version, None)
        for seen in affected:
            self.incident.charge(seen)
        self.overall = None
        self._release_unsuspected()


def _worst_versions(run: Sequence[Observation]) -> list[str]:
    """Those that miss more than usual by at least half as much as the worst one does."""
    calls = Counter(seen.version for seen in run)
    surplus = dict.fromkeys(calls, 0.0)
    for seen in run:
        surplus[seen.version] += (seen.missed - seen.miss_chance) / (calls[seen.version] + 2)
    worst = max(surplus.values())
    return [version for version, share in surplus.items() if share >= min(worst / 2, worst)]
