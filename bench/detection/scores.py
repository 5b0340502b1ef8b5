"""Counts a rule's detected regressions, false alarms and detection delays."""

from dataclasses import dataclass, field
from statistics import median

import numpy as np

from tests.support.detection_simulation.services import MIN_REGRESSION_DROP, SimulatedService


@dataclass
class DetectionScore:
    service_count: int = 0
    regression_count: int = 0
    false_alarm_count: int = 0  # Services with at least one false alarm.
    # For each detected regression, the number of affected calls up to the alarm.
    detection_delays: list[int] = field(default_factory=list)

    def add_service(self, service: SimulatedService, alarms) -> None:
        """Score `alarms`: pairs of a feature and an ascending array of its alarm times."""
        affected_times_us = service.affected_end_times_us
        onset_us = affected_times_us[0] if len(affected_times_us) else np.inf
        true_alarm_times_us, has_false_alarm = [], False
        for feature, times_us in alarms:
            is_true_alarm = (times_us >= onset_us) & (feature == "main")
            true_alarm_times_us += list(times_us[is_true_alarm][:1])
            has_false_alarm |= not is_true_alarm.all()
        self.service_count += 1
        self.false_alarm_count += has_false_alarm
        # An alarm for a smaller drop is optional: it is neither a detection nor a false alarm.
        if len(affected_times_us) and service.hit_ratio_drop >= MIN_REGRESSION_DROP:
            self.regression_count += 1
            if true_alarm_times_us:
                delay = np.searchsorted(affected_times_us, min(true_alarm_times_us), side="right")
                self.detection_delays.append(int(delay))

    @property
    def error_count(self) -> int:
        return self.regression_count - len(self.detection_delays) + self.false_alarm_count

    def format_row(self, name: object) -> str:
        delays = self.detection_delays
        detections = _format_fraction(len(delays), self.regression_count)
        false_alarms = _format_fraction(self.false_alarm_count, self.service_count)
        percentiles = f"{median(delays):g} / {np.percentile(delays, 90):.0f}" if delays else "-"
        return f"| {name} | {detections} | {false_alarms} | {percentiles} |"


def _format_fraction(count: int, total_count: int) -> str:
    return f"{count} of {total_count} ({count / total_count:.1%})" if total_count else "-"
