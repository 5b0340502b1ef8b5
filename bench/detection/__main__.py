"""Prints the detector's accuracy tables.

Usage: python -m bench.detection [SERVICE_COUNT [FIRST_SEED]]

The detector's margins and the windowed rule are tuned on seeds below 10,000.
"""

import sys
import time
from collections import defaultdict

import numpy as np

from bench.detection.baseline_rules import WINDOWED_RULES, FixedThresholdRule, build_version_series
from bench.detection.scores import DetectionScore
from tests.support.detection_simulation import traces
from tests.support.detection_simulation.services import simulate_service
from tests.support.detector_traffic import detect_events
from tests.support.environment import SHARED_DIRECTORY

_TUNING_SEEDS = range(162)
_SCORE_COLUMNS = "Detected | False alarms | Calls to fire: median / 90th percentile"
# The part of a trace that is replayed around each injected deploy.
_CALLS_BEFORE_DEPLOY = 3000
_CALLS_AFTER_DEPLOY = 1500


def detect_fired_alerts(calls):
    return [event.alert for event in detect_events(calls) if event.transition == "fired"]


def select_best_windowed_rule():
    """Return the rule with the fewest errors on the tuning seeds, then the shortest window."""
    scores = {rule: DetectionScore() for rule in WINDOWED_RULES}
    for service in map(simulate_service, _TUNING_SEEDS):
        version_series = build_version_series(service.calls)
        for rule, score in scores.items():
            score.add_service(service, rule.find_alarms(version_series))
    return min(scores, key=lambda rule: (scores[rule].error_count, rule.window_call_count))


def print_score_table(title, score_by_name):
    print(f"| {title} | {_SCORE_COLUMNS} |\n|---|---|---|---|")
    for name, score in score_by_name.items():
        print(score.format_row(name))
    print()


def print_simulation_results(seeds):
    score_by_rule = {
        rule: DetectionScore() for rule in (select_best_windowed_rule(), FixedThresholdRule())
    }
    total_score = DetectionScore()
    score_by_input_kind = defaultdict(DetectionScore)
    score_by_scenario = defaultdict(DetectionScore)
    cpu_s = call_count = repeated_drop_count = other_alert_count = 0
    for service in map(simulate_service, seeds):
        start_s = time.process_time()
        alerts = detect_fired_alerts(service.calls)
        cpu_s += time.process_time() - start_s
        call_count += len(service.calls)
        alarms = [
            (alert.feature, np.array([alert.fired_us])) for alert in alerts if alert.kind == "drop"
        ]
        repeated_drop_count += len(alarms) > 1
        other_alert_count += len(alerts) > len(alarms)
        input_kind = (
            "cachewatch, with prompt hashes or conversations"
            if service.has_hashes_or_conversations
            else "cachewatch, usage only"
        )
        total_score.add_service(service, alarms)
        score_by_input_kind[input_kind].add_service(service, alarms)
        score_by_scenario[service.scenario_name].add_service(service, alarms)
        version_series = build_version_series(service.calls)
        for rule, score in score_by_rule.items():
            score.add_service(service, rule.find_alarms(version_series))
    print_score_table("Rule", {"cachewatch": total_score, **score_by_input_kind, **score_by_rule})
    print_score_table("Scenario", score_by_scenario)
    print(
        f"Services with more than one drop alert: {repeated_drop_count}; "
        f"with an alert of another kind: {other_alert_count}.\n"
        f"Detector CPU time: {cpu_s / call_count * 1e6:.1f} µs per call, {call_count:,} calls.\n"
    )


def print_trace_results(directory):
    print(
        "| Trace | Calls | Alerts, unmodified | Alerts, benign deploy | Regressions detected "
        "| Calls to fire |\n|---|---|---|---|---|---|"
    )
    for name in traces.TRACE_NAMES:
        calls = traces.load_trace(directory, name)
        deploy_indexes = [len(calls) * quartile // 4 for quartile in (1, 2, 3)]
        benign_alert_count, detection_delays = 0, []
        for deploy_index in deploy_indexes:
            first_index = max(deploy_index - _CALLS_BEFORE_DEPLOY, 0)
            end_index = deploy_index + _CALLS_AFTER_DEPLOY
            benign_calls = traces.inject_deploy(calls, deploy_index)[first_index:end_index]
            regressed_calls = traces.inject_regression(benign_calls, deploy_index - first_index)
            onset_us = calls[deploy_index].end_us
            benign_alert_count += len(detect_fired_alerts(benign_calls))
            detection_delays += [
                sum(onset_us <= call.end_us <= alert.fired_us for call in benign_calls)
                for alert in detect_fired_alerts(regressed_calls)[:1]
                if alert.kind == "drop" and alert.fired_us >= onset_us
            ]
        print(
            f"| {name} | {len(calls):,} | {len(detect_fired_alerts(calls))} | {benign_alert_count} "
            f"| {len(detection_delays)} of {len(deploy_indexes)} "
            f"| {', '.join(map(str, detection_delays))} |"
        )


def main(service_count=540, first_seed=100_000):
    print_simulation_results(range(first_seed, first_seed + service_count))
    traces_directory = SHARED_DIRECTORY / "data/traces"
    if traces_directory.exists():
        print_trace_results(traces_directory)
    else:
        print("Skipped the real traces: ../shared/data/traces is missing.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]))
