"""The state and the three detectors of one feature in one environment."""

from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from cachewatch.cache_rules import CacheRule
from cachewatch.call import DAY_US, HOUR_US, SECOND_US, Call
from cachewatch_alerts.detection.alert import Alert, AlertEvent
from cachewatch_alerts.detection.costs import HourlyCallCounts
from cachewatch_alerts.detection.drop import DropDetector
from cachewatch_alerts.detection.observations import (
    FIRST_RELEASE_AGE,
    SHORTEST_LIFETIME_US,
    RecencyTracker,
)
from cachewatch_alerts.detection.releases import ReleaseState, ReleaseTracker
from cachewatch_alerts.detection.telemetry import TelemetryDetector
from cachewatch_alerts.detection.waste import WasteDetector
lazy from cachewatch_analysis.prices import TokenRates

INACTIVITY_TIMEOUT_US: Final = 4 * DAY_US  # Longer than a long weekend.
_WRITES_TO_FORGET_A_LIFETIME: Final = 60


class FeatureDetector(Struct, array_like=True):
    traffic: HourlyCallCounts = field(default_factory=HourlyCallCounts)
    releases: ReleaseTracker = field(default_factory=ReleaseTracker)
    recency: RecencyTracker = field(default_factory=RecencyTracker)
    drop: DropDetector = field(default_factory=DropDetector)
    telemetry: TelemetryDetector = field(default_factory=TelemetryDetector)
    waste: WasteDetector = field(default_factory=WasteDetector)
    bought_lifetime_us: int = 0
    short_writes: int = 0

    def observe_call(
        self, call: Call, rates: TokenRates | None, rule: CacheRule
    ) -> list[AlertEvent]:
        drop, telemetry, waste = self.drop, self.telemetry, self.waste
        before = (drop.incident, telemetry.alert, waste.alert)
        read = call.cache_read_tokens
        size = call.input_tokens or 0
        independent = drop.baseline.has_fixed_prefix or not size
        arrival = 1.0 if independent else self.recency.note_arrival(call, size)
        self.traffic.note(call.start_us)
        routed_afresh = 1.0 if self.recency.conversations_move else arrival
        release = self.releases.note(call.version, call.start_us, routed_afresh)
        if read is None:
            telemetry.note_silent(call, release, drop.baseline.ratio)
        else:
            telemetry.note_reported(call.version or "")
            if size:
                self._judge(call, size, read, release, arrival, rates, rule)
        if drop.incident is None and telemetry.alert is None and waste.alert is None:
            return []
        events = [
            AlertEvent("fired", alert)
            for was, alert in zip(before, self._alerts(before), strict=True)
            if was is None and alert is not None
        ]
        return events + self.settle(self.traffic.now_us, call.end_us)

    def get_open_alerts(self) -> list[Alert]:
        return [alert for alert in self._alerts((None, None, None)) if alert is not None]

    def settle(self, now_us: int, resolved_us: int) -> list[AlertEvent]:
        """Resolve the alerts whose cause has ended."""
        drop, releases = self.drop, self.releases
        gone = (
            now_us - max(self.traffic.last_us, self.traffic.last_but_one_us) > INACTIVITY_TIMEOUT_US
        )
        over = []
        if drop.incident is not None:
            suspect = drop.is_version_suspect(releases.latest)
            if gone or drop.incident.is_over(releases, now_us, others_suspect=suspect):
                over.append(drop.incident.figures(self.traffic.calls_a_day()))
                self.drop = DropDetector(drop.baseline, relapses=drop.relapses)
        if self.telemetry.alert and (gone or self.telemetry.is_over(releases, now_us)):
            over.append(self.telemetry.alert)
            self.telemetry = TelemetryDetector(self.telemetry.usual)
        if self.waste.alert and (gone or self.waste.is_over):
            over.append(self.waste.figures(self.waste.alert, self.traffic.calls_a_day()))
            self.waste = WasteDetector(told_us=self.waste.told_us)
        return [
            AlertEvent("resolved", replace(alert, resolved_us=max(resolved_us, alert.fired_us)))
            for alert in over
        ]

    def accept(self, alert: Alert) -> None:
        if alert.kind == "drop":
            self.drop = DropDetector()
            self.waste.stay_silent(self.traffic.last_us)
        elif alert.kind == "telemetry":
            self.telemetry = TelemetryDetector()
        else:
            self.waste = WasteDetector(told_us=self.waste.told_us)

    def _alerts(self, skip: tuple[object, object, object]) -> tuple[Alert | None, ...]:
        """The open alert of each kind, with its figures, except where `skip` holds something."""
        incident, waste = self.drop.incident, self.waste
        return (
            incident.figures(self.traffic.calls_a_day()) if incident and not skip[0] else None,
            self.telemetry.alert,
            waste.figures(waste.alert, self.traffic.calls_a_day())
            if waste.alert and not skip[2]
            else None,
        )

    def _judge(
        self,
        call: Call,
        size: int,
        read: int,
        release: ReleaseState,
        arrival: float,
        rates: TokenRates | None,
        rule: CacheRule,
    ) -> None:
        drop = self.drop
        lifetime_us = self._lifetime_us(call, rule)
        seen = self.recency.sight(call, size, read, lifetime_us, release.is_stranded)
        drop.baseline.judge(seen, lifetime_us)
        if seen.novel and release.calls == 1:
            seen.judged = seen.missed = False  # Any edited prompt has to be written once.
        elif seen.missed and read and self.recency.continues_a_call(seen):
            seen.missed = False
        release.has_hit = release.has_hit or seen.is_hit
        if seen.judged:
            release.expected_hits += 1 - seen.miss_chance
        if not drop.learn_if_plain(seen, release):
            seen.number, seen.share = self.releases.calls, release.share
            seen.age = release.calls - 1 + (release.number == 1) * FIRST_RELEASE_AGE
            if seen.missed:
                self.recency.note_miss(call, size)
            drop.price(call, seen, rates)
            if drop.incident and seen.version in drop.incident.broken:
                recency = self.recency
                independent = drop.baseline.has_fixed_prefix or not recency.calls
                threads_a_call = 1.0 if independent else recency.threads / recency.calls
                drop.incident.follow_broken(seen, arrival, threads_a_call)
            else:
                if drop.incident:
                    drop.incident.follow_other(seen)
                drop.suspect(call, seen, self.releases, lifetime_us)
        if self.waste.alert or not (drop.incident or drop.is_version_suspect(seen.version)):
            self.waste.note(call, seen, rates, rule, lifetime_us)

    def _lifetime_us(self, call: Call, rule: CacheRule) -> int:
        """A longer lifetime that the feature used to buy still counts for a while."""
        if call.cache_write_tokens:
            if call.cache_write_1h_tokens or call.cache_write_12h_tokens:
                hours = 12 if call.cache_write_12h_tokens else 1
                self.bought_lifetime_us, self.short_writes = hours * HOUR_US, 0
            elif self.bought_lifetime_us and self.drop.incident is None:
                self.short_writes += 1
                if self.short_writes > _WRITES_TO_FORGET_A_LIFETIME:
                    self.bought_lifetime_us = 0
        default_us = rule.lifetimes_s[0] * SECOND_US if rule.lifetimes_s else SHORTEST_LIFETIME_US
        return max(default_us, self.bought_lifetime_us)
