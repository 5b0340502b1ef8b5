"""The detector's accuracy on each simulated scenario and on real traces."""

from dataclasses import replace

import pytest

from tests.support.detection_simulation import traces
from tests.support.detection_simulation.scenarios import BENIGN_SCENARIOS, REGRESSION_SCENARIOS
from tests.support.detection_simulation.services import simulate_service
from tests.support.detection_simulation.workloads import HOUR_S
from tests.support.detector_traffic import PRICE_RESOLVER, detect_events
from tests.support.environment import require_shared_data


def detect_drop_alerts(calls):
    alerts = (event.alert for event in detect_events(calls) if event.transition == "fired")
    return [alert for alert in alerts if alert.kind == "drop"]


@pytest.mark.parametrize("scenario", REGRESSION_SCENARIOS, ids=lambda scenario: scenario.__name__)
@pytest.mark.parametrize("seed", [1, 3])
def test_regression_scenario_fires_one_alert(scenario, seed):
    service = simulate_service(seed, scenario)
    assert service.hit_ratio_drop > 0.2
    (alert,) = detect_drop_alerts(service.calls)
    assert alert.feature == "main"
    assert alert.fired_us > service.affected_calls[0].end_us


@pytest.mark.parametrize("scenario", BENIGN_SCENARIOS, ids=lambda scenario: scenario.__name__)
@pytest.mark.parametrize("seed", [1, 3])
def test_benign_scenario_fires_no_alert(scenario, seed):
    assert detect_events(simulate_service(seed, scenario).calls) == []


def make_two_hour_regression_scenario(fixed_version):
    def scenario(plan):
        regressed_build = replace(plan.build, version="v2", stable_fraction=0)
        fixed_build = replace(plan.build, version=fixed_version)

        def select_build(request):
            if request.time_s < plan.change_time_s:
                return plan.build
            return regressed_build if plan.is_affected(request) else fixed_build

        plan.is_affected = lambda request: 0 <= request.time_s - plan.change_time_s < 2 * HOUR_S
        plan.select_build = select_build

    return scenario


@pytest.mark.parametrize("fixed_version", ["v1", "v2", "v3"])
@pytest.mark.parametrize("seed", [1, 3])
def test_resolved_alert_reports_actual_extra_cost(seed, fixed_version):
    service = simulate_service(seed, make_two_hour_regression_scenario(fixed_version))
    actual_usd, counterfactual_usd = (
        sum(PRICE_RESOLVER.get_rates(call).compute_input_cost_usd(call) for call in calls)
        for calls in (service.affected_calls, service.counterfactual_calls)
    )
    _, resolved = detect_events(service.calls)
    assert resolved.alert.resolved_us > service.affected_end_times_us[-1]
    assert resolved.alert.lost_usd == pytest.approx(actual_usd - counterfactual_usd, rel=0.15)


@pytest.mark.parametrize("trace_name", traces.TRACE_NAMES)
def test_real_trace_fires_alert_only_with_injected_regression(trace_name):
    trace_directory = require_shared_data("traces")
    calls = traces.load_trace(trace_directory, trace_name, weka_conversation_count=60)[:4000]
    deploy_index = len(calls) // 2
    for variant in (calls, traces.remove_labels(calls)):
        versioned_calls = traces.inject_deploy(variant, deploy_index)
        assert detect_events(versioned_calls) == []
        (alert,) = detect_drop_alerts(traces.inject_regression(versioned_calls, deploy_index))
        assert alert.version == "v2"
