"""`waste` and `telemetry` alerts: when they fire, their extra cost, and when they resolve."""

from random import Random

import pytest

from cachewatch.fingerprint import fill_fingerprint
from tests.support.detector_traffic import (
    TrafficBuilder,
    detect_events,
    make_detector,
    summarize_events,
)


def test_missing_cache_token_counts_fire_telemetry_alert_without_cost():
    traffic = TrafficBuilder().add_healthy_version(50).add_unreported_calls(200)
    fired, resolved = detect_events(traffic.add_healthy_version(10, "v3").calls)
    alert = fired.alert
    assert (alert.kind, alert.version, alert.previous_version) == ("telemetry", "v2", "v1")
    assert (alert.ratio_after, alert.lost_usd_per_day, alert.lost_usd) == (None, None, None)
    assert alert.affected_call_count <= 12
    assert (resolved.alert.id, resolved.alert.affected_call_count) == (alert.id, 200)


def test_version_without_usage_fires_within_twelve_calls():
    traffic = (
        TrafficBuilder()
        .add_healthy_version(30)
        .add_unreported_calls(12, unreported_input_tokens=None)
    )
    assert summarize_events(traffic.calls) == ["telemetry fired"]


def test_canary_with_unreported_calls_fires_one_alert():
    traffic, random = TrafficBuilder().add_healthy_version(50), Random(0)
    for _ in range(2000):
        traffic.add_unreported_calls(1) if random.random() < 0.1 else traffic.add_hits(1)
    assert summarize_events(traffic.calls) == ["telemetry fired"]


@pytest.mark.parametrize(
    ("call_count", "status"), [(500, "error"), (500, "aborted"), (10, "ok")], ids=str
)
def test_failed_calls_and_few_calls_without_usage_fire_no_alert(call_count, status):
    traffic = (
        TrafficBuilder()
        .add_healthy_version(90)
        .add_unreported_calls(call_count, "v1", status=status, unreported_input_tokens=None)
    )
    assert summarize_events(traffic.calls) == []


@pytest.mark.parametrize("unreported_fraction", [0.5, 0.9, 1])
def test_feature_with_frequent_unreported_calls_fires_no_alert(unreported_fraction):
    traffic, random = TrafficBuilder(), Random(1)
    for _ in range(3000):
        if random.random() < unreported_fraction:
            traffic.add_unreported_calls(1, "v1")
        else:
            traffic.add_hits(1)
    assert summarize_events(traffic.calls) == []


def test_cache_writes_without_reads_fire_one_waste_alert():
    traffic = TrafficBuilder().add_misses(600, "v1", interval_s=600)
    (event,) = detect_events(traffic.calls)
    assert (event.alert.kind, event.alert.waste_kind) == ("waste", "costs_more")
    assert event.alert.lost_usd_per_day == pytest.approx(144 * 1800 * 0.75e-6, rel=0.05)
    traffic.add_calls(30, 0, 0, 2000, version="v2").add_misses(300, "v3")
    assert summarize_events(traffic.calls) == ["waste fired", "waste resolved"]


def test_nightly_extra_cost_offset_by_daytime_savings_fires_no_alert():
    traffic = TrafficBuilder()
    for _ in range(10):
        traffic.add_healthy_version(200, interval_s=200).add_misses(70, "v1", interval_s=660)
    assert summarize_events(traffic.calls) == []


def test_regression_does_not_also_fire_waste_alert():
    traffic = TrafficBuilder().add_healthy_version(10).add_misses(500)
    assert summarize_events(traffic.calls) == ["drop fired"]


def make_uncached_traffic(system_tokens, min_message_tokens, *, has_fingerprints, interval_s=10):
    """Return 500 uncached calls with one system prompt and user messages of varying length."""
    traffic, random = TrafficBuilder(), Random(5)
    for index in range(500):
        message_tokens = min_message_tokens + random.randint(0, min_message_tokens)
        traffic.add_calls(1, 0, 0, system_tokens + message_tokens, interval_s, prompt_hash="p")
        if has_fingerprints:
            message = {"role": "user", "content": f"{index:03} " * message_tokens}
            request = {"system": "abc " * system_tokens, "messages": [message]}
            fill_fingerprint(traffic.calls[-1], request)
    return traffic


@pytest.mark.parametrize("has_fingerprints", [False, True])
def test_large_uncached_static_prefix_fires_waste_alert_until_cached(has_fingerprints):
    traffic = make_uncached_traffic(9000, 100, has_fingerprints=has_fingerprints)
    detector = make_detector()
    assert summarize_events(traffic.calls, detector) == ["waste fired"]
    (alert,) = detector.get_open_alerts()
    assert (alert.waste_kind, alert.lost_usd) == ("never_cached", pytest.approx(12, rel=0.05))
    cached_calls = traffic.add_calls(30, 9000, 0, prompt_hash="p").calls[-30:]
    assert summarize_events(cached_calls, detector) == ["waste resolved"]


def test_waste_alert_stays_open_until_reworded_prompt_is_cached():
    traffic, detector = make_uncached_traffic(9000, 100, has_fingerprints=False), make_detector()
    traffic.add_calls(500, 0, 0, 9050, prompt_hash="reworded")
    assert summarize_events(traffic.calls, detector) == ["waste fired"]
    assert detector.get_open_alerts()[0].lost_usd == pytest.approx(24, rel=0.05)
    cached_calls = traffic.add_calls(30, 9000, 0, prompt_hash="with-breakpoint").calls[-30:]
    assert summarize_events(cached_calls, detector) == ["waste resolved"]


def test_alert_for_one_uncached_prompt_stays_open_and_is_scaled_by_traffic_fraction():
    traffic, detector = TrafficBuilder(), make_detector()
    for _ in range(100):
        traffic.add_calls(1, 0, 0, 9000, version="v1", prompt_hash="p")
        traffic.add_hits(9, prompt_hash="healthy")
    assert summarize_events(traffic.calls, detector) == ["waste fired"]
    (alert,) = detector.get_open_alerts()
    assert alert.lost_usd_per_day == pytest.approx(864 * 9000 * 2.7e-6, rel=0.1)


@pytest.mark.parametrize("has_fingerprints", [False, True])
@pytest.mark.parametrize(
    ("system_tokens", "min_message_tokens", "interval_s"),
    [(100, 3000, 10), (600, 20, 10), (9000, 100, 7200)],
)
def test_traffic_that_cannot_benefit_from_caching_fires_no_alert(
    system_tokens, min_message_tokens, interval_s, has_fingerprints
):
    traffic = make_uncached_traffic(
        system_tokens, min_message_tokens, has_fingerprints=has_fingerprints, interval_s=interval_s
    )
    assert summarize_events(traffic.calls) == []
