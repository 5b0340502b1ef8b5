"""`drop` alerts: when they fire, their extra cost, and when they resolve."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cachewatch.call import DAY_US, HOUR_US, SECOND_US
from tests.support.calls import NOON_US
from tests.support.detector_traffic import (
    TrafficBuilder,
    detect_events,
    make_detector,
    summarize_events,
)

FIRED, RESOLVED = "drop fired", "drop resolved"
EXTRA_USD_PER_MISS = 1800 * (3.75 - 0.30) / 1e6


def test_regression_fires_and_resolves_once_with_versions_and_cost():
    traffic = (
        TrafficBuilder().add_healthy_version(600).add_misses(100).add_healthy_version(20, "v3")
    )
    fired, resolved = (event.alert for event in detect_events(traffic.calls))
    assert (fired.version, fired.previous_version) == ("v2", "v1")
    assert fired.began_us == traffic.calls[600].start_us
    assert fired.fired_us == traffic.calls[600 + fired.affected_call_count - 1].end_us
    assert fired.affected_call_count <= 12
    assert (fired.ratio_before, fired.ratio_after) == (pytest.approx(0.9, abs=0.01), 0)
    assert fired.lost_usd_per_day == pytest.approx(8640 * EXTRA_USD_PER_MISS, rel=0.02)
    assert (resolved.id, resolved.affected_call_count) == (fired.id, 100)
    assert resolved.lost_usd == pytest.approx(100 * EXTRA_USD_PER_MISS, rel=0.01)


@pytest.mark.parametrize("baseline_call_count", [5, 10, 30])
@pytest.mark.parametrize("has_prompt_hash", [False, True])
def test_regression_is_detected_within_seconds_on_unpriced_token_level_cache(
    baseline_call_count, has_prompt_hash
):
    traffic = TrafficBuilder(provider="openai", model="model.gguf")
    for version, call_count in (("1", baseline_call_count), ("2", 10), ("3", 6)):
        for index in range(call_count):
            read_tokens = 20 if version == "2" or not index else 1689
            prompt_hash = f"{version}/{index * (version == '2')}" if has_prompt_hash else None
            labels = {"version": version, "prompt_hash": prompt_hash}
            traffic.add_calls(1, read_tokens, None, 1710 - read_tokens, 0.2, **labels)
    fired, resolved = detect_events(traffic.calls)
    assert (fired.alert.version, resolved.transition) == ("2", "resolved")
    assert fired.alert.lost_usd_per_day is None
    assert resolved.alert.lost_usd is None


def test_short_burst_is_not_extrapolated_to_full_day():
    traffic = TrafficBuilder().add_healthy_version(20, interval_s=0.1)
    (event,) = detect_events(traffic.add_misses(10, interval_s=0.1).calls)
    assert 0 < event.alert.lost_usd_per_day < 30 * 1440 * EXTRA_USD_PER_MISS


def test_two_minutes_of_steady_calls_are_extrapolated_to_full_day():
    traffic = TrafficBuilder().add_healthy_version(110, interval_s=1).add_misses(12, interval_s=1)
    (event,) = detect_events(traffic.calls)
    assert event.alert.lost_usd_per_day == pytest.approx(86_400 * EXTRA_USD_PER_MISS, rel=0.03)


def test_canary_alert_stays_open_while_feature_has_no_calls():
    traffic, detector = TrafficBuilder().add_healthy_version(200), make_detector()
    for _ in range(15):
        traffic.add_misses(1).add_hits(9)
    assert summarize_events(traffic.calls, detector) == [FIRED]
    assert detector.advance_time(traffic.now_us + 2 * DAY_US) == []
    assert summarize_events(traffic.add_hits(80).calls[-80:], detector) == []
    (event,) = detector.advance_time(traffic.now_us + 7 * HOUR_US)
    assert event.transition == "resolved"


def add_conversation(traffic, index, version, missed_turns=(), *, has_labels):
    """Add 20 turns on a shared prefix. Those in `missed_turns` have no cache read."""
    read_tokens = prompt_tokens = 3000
    conversation = f"c{index}" if has_labels else None
    for turn in range(20):
        prompt_tokens += 500 + index % 7 * 90
        read_tokens *= turn not in missed_turns
        write_tokens = prompt_tokens - read_tokens
        traffic.add_calls(
            1, read_tokens, write_tokens, 3, version=version, conversation=conversation
        )
        read_tokens = prompt_tokens


@pytest.mark.parametrize("has_labels", [False, True])
def test_regression_in_some_conversations_stays_open_until_fixed_version(has_labels):
    traffic, detector = TrafficBuilder().add_misses(1, "v1"), make_detector()
    for index in range(15):
        add_conversation(traffic, index, "v1", has_labels=has_labels)
    for index, is_regressed in enumerate([1, 0, 0, 1, 1, 0, 0, 0, 1, 0, 1], start=15):
        add_conversation(traffic, index, "v2", range(20 * is_regressed), has_labels=has_labels)
    assert summarize_events(traffic.calls, detector) == [FIRED]
    for index in range(30, 33):
        add_conversation(traffic, index, "v3", has_labels=has_labels)
    assert summarize_events(traffic.calls[-60:], detector) == [RESOLVED]


@pytest.mark.parametrize("has_labels", [False, True])
def test_alert_resolves_without_deploy_when_regressed_conversation_hits_again(has_labels):
    traffic = TrafficBuilder().add_misses(1, "v1")
    for index in range(15):
        add_conversation(traffic, index, "v1", has_labels=has_labels)
    add_conversation(traffic, 15, "v2", range(20), has_labels=has_labels)
    add_conversation(traffic, 16, "v2", range(8), has_labels=has_labels)
    assert summarize_events(traffic.calls) == [FIRED, RESOLVED]


def test_canary_has_one_alert_scaled_by_traffic_fraction_until_withdrawn():
    traffic, random = TrafficBuilder().add_healthy_version(300), Random(1)
    detector = make_detector()
    for _ in range(3000):
        traffic.add_misses(1) if random.random() < 0.1 else traffic.add_hits(1)
    assert summarize_events(traffic.calls, detector) == [FIRED]
    (alert,) = detector.get_open_alerts()
    assert alert.lost_usd_per_day == pytest.approx(864 * EXTRA_USD_PER_MISS, rel=0.2)
    assert summarize_events(traffic.add_hits(400).calls[-400:], detector) == [RESOLVED]


@pytest.mark.parametrize(("is_regressed", "expected_events"), [(True, [FIRED]), (False, [])])
def test_canary_with_gaps_longer_than_ttl_fires_only_if_regressed(is_regressed, expected_events):
    traffic = TrafficBuilder().add_healthy_version(100, interval_s=120)
    for _ in range(15):
        traffic.add_hits(9, interval_s=120).add_misses(1, interval_s=120)
        if not is_regressed:
            traffic.add_hits(1, "v2")
    assert summarize_events(traffic.calls) == expected_events


def test_second_regressed_version_joins_open_alert():
    traffic = (
        TrafficBuilder()
        .add_healthy_version(100)
        .add_misses(30)
        .add_misses(30, "v3")
        .add_hits(20, "v1")
    )
    fired, resolved = detect_events(traffic.calls)
    assert (resolved.alert.id, resolved.alert.affected_call_count) == (fired.alert.id, 60)


def test_regression_fires_and_resolves_without_version_label():
    traffic = (
        TrafficBuilder().add_healthy_version(100, None).add_misses(30, None).add_hits(15, None)
    )
    fired, resolved = detect_events(traffic.calls)
    assert (fired.alert.version, fired.alert.previous_version) == (None, None)
    assert resolved.alert.affected_call_count == 30


def test_sustained_regression_becomes_baseline_only_when_accepted():
    traffic, detector = TrafficBuilder().add_healthy_version(100), make_detector()
    traffic.add_calls(5000, 900, 900, interval_s=200, version="v2")
    assert summarize_events(traffic.calls, detector) == [FIRED]
    (alert,) = detector.get_open_alerts()
    assert alert.ratio_before == pytest.approx(0.89, abs=0.01)
    assert detector.accept_alert("another") is None
    assert detector.accept_alert(alert.id) == alert
    traffic.add_calls(300, 900, 900, version="v2")
    assert summarize_events(traffic.calls[-300:], detector) == []
    (event,) = detect_events(traffic.add_misses(12, "v3").calls[-12:], detector)
    assert event.alert.ratio_before == pytest.approx(0.45)


def test_improvement_becomes_baseline_automatically():
    traffic = (
        TrafficBuilder()
        .add_calls(500, 0, 0, 2000, version="v0")
        .add_healthy_version(60)
        .add_misses(12)
    )
    (event,) = detect_events(traffic.calls)
    assert event.alert.ratio_before > 0.8


def test_advance_time_resolves_alert_of_inactive_feature():
    traffic, detector = TrafficBuilder().add_healthy_version(50).add_misses(20), make_detector()
    detect_events(traffic.calls, detector)
    assert detector.advance_time(traffic.now_us + 2 * DAY_US) == []
    (event,) = detector.advance_time(traffic.now_us + 5 * DAY_US)
    assert (event.transition, detector.get_open_alerts()) == ("resolved", [])


def test_breakpoints_removed_with_model_change_fire_alert():
    traffic = (
        TrafficBuilder()
        .add_healthy_version(100)
        .add_calls(12, 0, 0, 2000, version="v1", model="arn:aws:profile/x")
    )
    assert summarize_events(traffic.calls) == [FIRED]


def test_shorter_ttl_fires_alert_when_call_gaps_exceed_it():
    traffic = (
        TrafficBuilder()
        .add_misses(1, "v1", cache_write_1h_tokens=1800)
        .add_hits(40, interval_s=720)
    )
    assert summarize_events(traffic.add_misses(12, interval_s=720).calls) == [FIRED]


def test_misses_after_ttl_expiry_fire_no_alert():
    traffic = TrafficBuilder().add_healthy_version(300).add_misses(30, "v1", interval_s=720)
    assert summarize_events(traffic.calls) == []


def test_concurrent_misses_on_empty_cache_fire_no_alert():
    traffic = (
        TrafficBuilder()
        .add_healthy_version(100)
        .add_misses(30, interval_s=0.05, duration_ms=3000)
        .add_hits(30, "v2")
    )
    assert summarize_events(traffic.calls) == []


def test_shorter_prefix_fires_no_alert_and_masks_no_later_regression():
    traffic, random = TrafficBuilder(), Random(2)
    for version, prefix_tokens in (("v1", 6000), ("v2", 2500)):
        traffic.add_calls(1, 0, prefix_tokens, version=version)
        for _ in range(200):
            traffic.add_calls(1, prefix_tokens, 0, random.randint(200, 5000), version=version)
    assert summarize_events(traffic.calls) == []
    assert summarize_events(traffic.add_calls(12, 0, 2500, 2000, version="v3").calls) == [FIRED]


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize(
    ("conversation_count", "interval_s", "has_equal_sizes"),
    [(40, 1.5, False), (40, 6, False), (40, 6, True), (400, 0.15, False)],
)
def test_active_conversations_fire_alert_only_if_they_miss_repeatedly(
    has_labels, has_equal_sizes, conversation_count, interval_s
):
    def simulate_conversations(missed_turns):
        """Interleave conversations that grow by 400 tokens per turn. Turn 10 is at midnight."""
        ten_turns_us = round(10 * conversation_count * interval_s * SECOND_US)
        traffic = TrafficBuilder(NOON_US + 12 * HOUR_US - ten_turns_us)
        for turn in range(17):
            for index in range(conversation_count):
                history_tokens = 5000 + 400 * turn + 137 * index * (not has_equal_sizes)
                read_tokens = 0 if not turn or turn in missed_turns else history_tokens
                write_tokens = history_tokens + 400 - read_tokens
                conversation = f"c{index}" if has_labels else None
                traffic.add_calls(
                    1, read_tokens, write_tokens, 3, interval_s, conversation=conversation
                )
        return summarize_events(traffic.calls)

    assert simulate_conversations(missed_turns=[10]) == []
    assert simulate_conversations(missed_turns=range(10, 17)) == [FIRED]


@pytest.mark.parametrize("has_shared_prefix", [False, True])
@pytest.mark.parametrize("has_labels", [False, True])
def test_shorter_conversations_fire_no_alert(has_labels, has_shared_prefix):
    traffic, random = TrafficBuilder(), Random(3)
    for index, turn_count in enumerate([20] * 30 + [4] * 50 + [2] * 150):
        conversation = f"c{index}" if has_labels else None
        read_tokens, prompt_tokens = 2000 * (has_shared_prefix and index > 0), 2000
        for _ in range(turn_count):
            prompt_tokens += random.randint(300, 900)
            write_tokens = prompt_tokens - read_tokens
            traffic.add_calls(1, read_tokens, write_tokens, 3, conversation=conversation)
            read_tokens = prompt_tokens
    assert summarize_events(traffic.calls) == []


def test_staging_calls_do_not_affect_production_baseline():
    traffic = TrafficBuilder()
    for _ in range(100):
        traffic.add_hits(1, environment="prod")
        traffic.add_calls(3, 0, 0, 2000, version="v1", environment="staging")
    (event,) = detect_events(traffic.add_misses(12, environment="prod").calls)
    assert (event.alert.environment, event.alert.ratio_before) == ("prod", pytest.approx(0.9))


@pytest.mark.parametrize("skew_us", [400 * DAY_US, 3 * HOUR_US, -3 * HOUR_US, -3000 * DAY_US])
def test_host_with_clock_skew_does_not_delay_alert_or_distort_cost(skew_us):
    calls = TrafficBuilder().add_healthy_version(600).add_misses(200).calls
    calls[::10] = [replace(call, start_us=call.start_us + skew_us) for call in calls[::10]]
    (event,) = detect_events(calls)
    assert event.alert.affected_call_count <= 15
    assert 0.3 < event.alert.lost_usd_per_day / (8640 * EXTRA_USD_PER_MISS) < 1.1


def test_restart_after_every_call_produces_same_events():
    traffic, random = TrafficBuilder(), Random(4)
    for _ in range(150):
        traffic.add_misses(1, "v1") if random.random() < 0.15 else traffic.add_hits(1)
    traffic.add_misses(60).add_healthy_version(30, "v3")
    traffic.add_unreported_calls(20, "v4").add_healthy_version(20, "v5")
    detector, events = make_detector(), []
    for call in traffic.calls:
        events += detector.observe_call(call)
        detector = make_detector(detector.encode_state())
    assert len(events) == 4
    assert events == detect_events(traffic.calls)


@pytest.mark.parametrize("read_tokens", [0, 1800])
def test_state_size_is_bounded_with_unique_labels(read_tokens):
    traffic, detector = TrafficBuilder().add_healthy_version(50), make_detector()
    state_sizes_bytes = []
    detect_events(traffic.calls, detector)
    for batch_index in range(3):
        for index in range(2500):
            label = f"{batch_index}-{index:04}"
            labels = {"version": label[:5], "prompt_hash": label, "conversation": label}
            traffic.add_calls(1, read_tokens, 1800 - read_tokens, interval_s=1, **labels)
            detector.observe_call(traffic.calls[-1])
        state_sizes_bytes.append(len(detector.encode_state()))
    assert state_sizes_bytes[2] < 1.2 * state_sizes_bytes[0] < 200_000


CALL_BATCH_STRATEGY = st.fixed_dictionaries(
    {
        "call_count": st.sampled_from([1, 2, 9, 30, 120]),
        "read_tokens": st.sampled_from([None, 0, 0, 1, 900, 1800, 1800, 90_000]),
        "write_tokens": st.sampled_from([None, 0, 1800]),
        "uncached_tokens": st.sampled_from([0, 200, 5000]),
        "interval_s": st.sampled_from([0, 0.1, 10, 10, 400, 90_000, -5]),
        "duration_ms": st.sampled_from([None, 0, 2000]),
        "version": st.sampled_from([None, "", "v1", "v2", "v3"]),
        "model": st.sampled_from(["claude-sonnet-4-5", "gpt-5", "unpriced"]),
        "prompt_hash": st.sampled_from([None, "a", "b"]),
        "conversation": st.sampled_from([None, "a", "b"]),
        "fingerprint": st.sampled_from([None, b"corrupt"]),
    }
)


@given(st.lists(CALL_BATCH_STRATEGY, min_size=4, max_size=14), st.integers(0, 300))
def test_alerts_fire_before_they_resolve_for_any_calls_and_restart(batches, restart_index):
    traffic = TrafficBuilder().add_healthy_version(20)
    for batch in batches:
        traffic.add_calls(**batch)
    detector = make_detector()
    events = detect_events(traffic.calls[:restart_index], detector)
    detector = make_detector(detector.encode_state())
    events += detect_events(traffic.calls[restart_index:], detector)
    assert events == detect_events(traffic.calls)
    open_alert_ids = set()
    for event in events:
        assert (event.alert.id in open_alert_ids) == (event.transition == "resolved")
        assert (event.alert.lost_usd_per_day or 0) >= 0
        open_alert_ids ^= {event.alert.id}
    assert open_alert_ids == {alert.id for alert in detector.get_open_alerts()}
