"""Detection of calls that stopped reporting cache token counts, for `telemetry` alerts."""

from math import log
from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from cachewatch.call import Call, CallFlag
from cachewatch_alerts.detection.alert import Alert, create_alert
from cachewatch_alerts.detection.baseline import DecayingRate
from cachewatch_alerts.detection.lru import put_lru_entry
from cachewatch_alerts.detection.releases import MAX_RELEASES, ReleaseState, ReleaseTracker

_LEAST_REPORTED_CALLS: Final = 3
_LEAST_SILENT_SHARE: Final = 0.2
_MARGIN: Final = 16.0  # Ten calls in a row, in a feature whose calls usually report.
# A call with no usage at all may be a failure or a cut stream that nobody marked as one.
_WEIGHT_WITHOUT_USAGE: Final = 0.5
_RESUMED_CALLS: Final = 5


class _MissingUsageRun(Struct, array_like=True, gc=False):
    began_us: int
    at_release: bool
    calls: int = 0
    evidence: float = 0.0


class TelemetryDetector(Struct, array_like=True):
    usual: DecayingRate = field(default_factory=DecayingRate)  # Silent calls among all.
    silences: dict[str, _MissingUsageRun] = field(default_factory=dict)
    alert: Alert | None = None
    silent_versions: list[str] = field(default_factory=list)
    reported_in_a_row: int = 0

    def note_reported(self, version: str) -> None:
        silence = self.silences.pop(version, None)
        if self.alert is None:
            self.usual.add(silence.calls, silence.calls + 1) if silence else self.usual.add(0)
            return
        self.reported_in_a_row += 1
        if self.reported_in_a_row >= _RESUMED_CALLS and version in self.silent_versions:
            self.silent_versions.remove(version)

    def note_silent(self, call: Call, release: ReleaseState, ratio: float | None) -> None:
        version = call.version or ""
        if self.alert is not None and version in self.silent_versions:
            self.alert = replace(self.alert, affected_call_count=self.alert.affected_call_count + 1)
            self.reported_in_a_row = 0
            return
        silence = self.silences.get(version) or _MissingUsageRun(call.start_us, release.calls <= 3)
        put_lru_entry(self.silences, version, silence, MAX_RELEASES)
        usual = self.usual
        share = max((usual.part + 1) / (usual.whole + 2), _LEAST_SILENT_SHARE)
        has_usage = call.unreported_input_tokens or call.flags & CallFlag.STREAM_WITHOUT_USAGE
        came_with_release = silence.at_release and release.number > 1
        silence.calls += 1
        weight = 1 if has_usage or came_with_release else _WEIGHT_WITHOUT_USAGE
        silence.evidence -= log(share) * weight
        if silence.evidence < _MARGIN or usual.count < _LEAST_REPORTED_CALLS:
            return
        if self.alert is None:
            self.alert = create_alert(
                "telemetry",
                call,
                began_us=silence.began_us,
                version=call.version,
                previous_version=release.previous_version if silence.at_release else None,
            )
        affected = self.alert.affected_call_count + silence.calls
        self.alert = replace(self.alert, ratio_before=ratio, affected_call_count=affected)
        self.silent_versions = [*self.silent_versions[-MAX_RELEASES:], version]
        self.reported_in_a_row = 0
        del self.silences[version]

    def is_over(self, releases: ReleaseTracker, now_us: int) -> bool:
        return self.reported_in_a_row >= _RESUMED_CALLS and all(
            releases.is_withdrawn(version, now_us) for version in self.silent_versions
        )
