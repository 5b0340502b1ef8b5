"""One detector for each series (service and feature), so that a series can be rebuilt alone.

Live evaluation, rebuilds and replays all pass their calls through `SeriesDetectors`.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Final

from msgspec import DecodeError, Struct
from msgspec.structs import replace

from cachewatch.call import MINUTE_US, Call
from cachewatch.dimensions import ALERT_LABELS
from cachewatch_alerts.detection import Alert, AlertDetector, AlertEvent
from cachewatch_alerts.detection.feature_detector import INACTIVITY_TIMEOUT_US
from cachewatch_analysis.query_context import AnalysisContext

type SeriesKey = tuple[str, str]  # Service and feature.

# Increment this when `SeriesState` or a detector's state changes in schema or meaning.
STATE_FORMAT: Final = 1

# A detector's time advances in fixed steps, so that live and replayed alerts resolve identically.
_TIME_STEP_US: Final = 10 * MINUTE_US
# Workers and exporters deliver calls slightly out of order. A call later than this needs a rebuild.
OUT_OF_ORDER_TOLERANCE_US: Final = 2 * MINUTE_US


class ClampedCall(Call):
    """A call whose future timestamp was clamped to its arrival. It does not move the watermark."""


class AlertSnapshot(
    Struct,
    frozen=True,
    rename={"last_active_us": "active_us", "is_closed_by_inactivity": "went_idle"},
):
    alert: Alert
    last_active_us: int  # The approximate end of the latest affected call.
    is_closed_by_inactivity: bool = False  # Resolved because the feature's calls stopped.


class SeriesState(
    Struct,
    rename={
        "first_start_us": "first_us",
        "latest_end_us": "latest_us",
        "watermark_us": "settled_us",
        "call_count": "calls",
        "late_call_count": "late_calls",
        "open_snapshot_by_id": "open",
    },
):
    detector_state: bytes | None = None
    first_start_us: int = 0
    latest_end_us: int = 0
    watermark_us: int = 0  # The series is evaluated up to this time.
    next_step_us: int = 0
    call_count: int = 0
    late_call_count: int = 0  # Calls that were not evaluated in order. They require a rebuild.
    open_snapshot_by_id: dict[str, AlertSnapshot] = {}


get_series_key: Final[Callable[[Alert | Call], SeriesKey]] = attrgetter("service", "feature")


def is_same_incident(first: Alert, second: Alert) -> bool:
    """Return whether alerts from two detector runs have equal kind and labels, and overlap."""
    return (
        all(getattr(first, name) == getattr(second, name) for name in ("kind", *ALERT_LABELS))
        and (first.resolved_us is None or second.began_us <= first.resolved_us)
        and (second.resolved_us is None or first.began_us <= second.resolved_us)
    )


class SeriesDetectors:
    def __init__(
        self,
        analysis_context: AnalysisContext,
        state_by_series: Mapping[SeriesKey, SeriesState] | None = None,
        accepted_alerts: Iterable[Alert] = (),
    ) -> None:
        """Each of `accepted_alerts` is accepted again when the calls reach its `resolved_us`."""
        self._analysis_context = analysis_context
        self.state_by_series = dict(state_by_series or {})
        self.unsaved_series_keys: set[SeriesKey] = set()
        self._detector_by_series: dict[SeriesKey, AlertDetector] = {}
        self._new_snapshot_by_id: dict[str, AlertSnapshot] = {}
        self._alerts_to_accept_by_series: dict[SeriesKey, list[Alert]] = {}
        for alert in sorted(accepted_alerts, key=lambda alert: alert.resolved_us or 0):
            self._alerts_to_accept_by_series.setdefault(get_series_key(alert), []).append(alert)

    def observe_calls(self, calls: Iterable[Call], recent_since_us: int = 0) -> None:
        """Evaluate `calls`, which are ordered by end time.

        Late calls are counted, and skipped if they ended before `recent_since_us`.
        """
        calls_by_series: defaultdict[SeriesKey, list[Call]] = defaultdict(list)
        for call in calls:
            calls_by_series[call.service, call.feature].append(call)
        for series_key, series_calls in calls_by_series.items():
            recent_index = bisect_left(series_calls, recent_since_us, key=attrgetter("end_us"))
            old_calls, recent_calls = series_calls[:recent_index], series_calls[recent_index:]
            state = self.get_state_for_update(series_key)
            late_before_us = state.watermark_us - OUT_OF_ORDER_TOLERANCE_US
            if series_calls[0].end_us < late_before_us:
                state.late_call_count += sum(call.end_us < late_before_us for call in series_calls)
                old_calls = [call for call in old_calls if call.end_us >= late_before_us]
            # Separate batches, so that an alert is active only if a recent call was affected.
            for batch in filter(None, (old_calls, recent_calls)):
                self._observe_batch(series_key, state, batch)

    def get_state_for_update(self, series_key: SeriesKey) -> SeriesState:
        """Return the state of `series_key`, creating it if needed, and mark it as unsaved."""
        self.unsaved_series_keys.add(series_key)
        return self.state_by_series.setdefault(series_key, SeriesState())

    def advance_idle_series(self, clock_lag_us_by_series: Mapping[SeriesKey, int]) -> None:
        """Advance series with open alerts to the latest call of any series, not the wall clock."""
        latest_us = max((state.latest_end_us for state in self.state_by_series.values()), default=0)
        for series_key, state in self.state_by_series.items():
            series_time_us = latest_us - clock_lag_us_by_series.get(series_key, 0)
            if (
                state.open_snapshot_by_id
                and state.next_step_us <= series_time_us
                and not state.late_call_count
            ):
                self.unsaved_series_keys.add(series_key)
                self._advance_series(series_key, state, series_time_us)

    def accept_alert(self, alert: Alert, accepted_us: int) -> None:
        series_key = get_series_key(alert)
        state = self.get_state_for_update(series_key)
        for snapshot in list(state.open_snapshot_by_id.values()):
            if is_same_incident(snapshot.alert, alert):
                detector = self._get_detector(series_key)
                accepted_alert = detector.accept_alert(snapshot.alert.id) or snapshot.alert
                resolved_us = max(accepted_us, accepted_alert.fired_us)
                self._record_snapshot(state, replace(accepted_alert, resolved_us=resolved_us))

    def accept_remaining_alerts(self) -> None:
        """Accept those of `accepted_alerts` whose `resolved_us` no call has reached."""
        for alerts in self._alerts_to_accept_by_series.values():
            for alert in alerts:
                self.accept_alert(alert, alert.resolved_us or 0)
        self._alerts_to_accept_by_series.clear()

    def take_snapshots(self) -> list[AlertSnapshot]:
        """Return and clear the snapshots of the alerts that fired, changed or resolved."""
        snapshot_by_id, self._new_snapshot_by_id = self._new_snapshot_by_id, {}
        return list(snapshot_by_id.values())

    def adopt_rebuilt_series(
        self, rebuilt_detectors: SeriesDetectors, series_keys: Iterable[SeriesKey]
    ) -> None:
        for series_key in series_keys:
            self.state_by_series[series_key] = rebuilt_detectors.get_state_for_update(series_key)
            self._detector_by_series[series_key] = rebuilt_detectors._get_detector(series_key)
            self.unsaved_series_keys.add(series_key)

    def export_state(self, series_key: SeriesKey) -> SeriesState:
        """Return a copy of the state of `series_key` that includes its encoded detector."""
        detector_state = self._get_detector(series_key).encode_state()
        return replace(self.state_by_series[series_key], detector_state=detector_state)

    def _get_detector(self, series_key: SeriesKey) -> AlertDetector:
        """Return the detector of `series_key`, decoding its saved state on first use."""
        if series_key not in self._detector_by_series:
            state = self.state_by_series[series_key]
            encoded_state, state.detector_state = state.detector_state, None
            get_rates = self._analysis_context.prices.get_rates
            get_cache_rule = self._analysis_context.get_cache_rule
            try:
                detector = AlertDetector(get_rates, get_cache_rule, encoded_state)
            except DecodeError:  # The state is corrupt, so rebuild it from the calls.
                detector = AlertDetector(get_rates, get_cache_rule)
                state.late_call_count += state.call_count
            self._detector_by_series[series_key] = detector
        return self._detector_by_series[series_key]

    def _observe_batch(
        self, series_key: SeriesKey, state: SeriesState, calls: Sequence[Call]
    ) -> None:
        detector = self._get_detector(series_key)
        alerts_to_accept = self._alerts_to_accept_by_series.get(series_key)
        state.first_start_us = state.first_start_us or calls[0].start_us
        state.call_count += len(calls)
        for call in calls:
            end_us = call.end_us
            while (
                alerts_to_accept and (accepted_us := alerts_to_accept[0].resolved_us or 0) < end_us
            ):
                self.accept_alert(alerts_to_accept.pop(0), accepted_us)
            if end_us >= state.next_step_us:
                self._advance_series(series_key, state, end_us)
            if end_us > state.latest_end_us:
                state.latest_end_us = end_us
            for event in detector.observe_call(call):
                self._record_snapshot(state, event.alert)
        unclamped_end_times_us = (
            call.end_us for call in reversed(calls) if not isinstance(call, ClampedCall)
        )
        state.watermark_us = max(state.watermark_us, next(unclamped_end_times_us, 0))
        if state.open_snapshot_by_id:
            for alert in detector.get_open_alerts():
                self._record_snapshot(state, alert)

    def _advance_series(self, series_key: SeriesKey, state: SeriesState, time_us: int) -> None:
        detector = self._get_detector(series_key)
        last_step_us = time_us - time_us % _TIME_STEP_US
        while state.open_snapshot_by_id and (step_us := state.next_step_us) < last_step_us:
            self._record_resolutions(state, detector.advance_time(step_us), step_us)
            state.next_step_us += _TIME_STEP_US
        self._record_resolutions(state, detector.advance_time(last_step_us), last_step_us)
        state.next_step_us = last_step_us + _TIME_STEP_US

    def _record_resolutions(
        self, state: SeriesState, events: Sequence[AlertEvent], time_us: int
    ) -> None:
        for event in events:
            is_inactive = time_us - state.latest_end_us > INACTIVITY_TIMEOUT_US - _TIME_STEP_US
            self._record_snapshot(state, event.alert, is_closed_by_inactivity=is_inactive)
        if events:  # They assume that no call preceded `time_us`, so any such call is now late.
            state.watermark_us = max(state.watermark_us, time_us)

    def _record_snapshot(
        self, state: SeriesState, alert: Alert, *, is_closed_by_inactivity: bool = False
    ) -> None:
        previous = state.open_snapshot_by_id.pop(alert.id, None)
        last_active_us = state.latest_end_us
        if previous and previous.alert.affected_call_count == alert.affected_call_count:
            last_active_us = previous.last_active_us
        snapshot = AlertSnapshot(alert, last_active_us, is_closed_by_inactivity)
        self._new_snapshot_by_id[alert.id] = snapshot
        if alert.resolved_us is None:
            state.open_snapshot_by_id[alert.id] = snapshot
