"""Evaluation with late, duplicate, bulk and clock-skewed calls, and across restarts."""

import random

import msgspec
import pytest
import xxhash
from msgspec.structs import replace

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US, SourceLayer, get_now_us
from cachewatch_alerts.detection import AlertDetector
from cachewatch_alerts.detection.feature_detector import FeatureDetector
from cachewatch_alerts.evaluation import alert_evaluator, call_cursor
from cachewatch_alerts.evaluation.replay import replay_calls
from cachewatch_alerts.evaluation.series_detectors import STATE_FORMAT, SeriesDetectors, SeriesState
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.prices import PriceResolver
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.errors import StoreError
from tests.alerts.harness import (
    CALL_INTERVAL_US,
    HEALTHY_USAGE,
    REGRESSED_USAGE,
    make_periodic_calls,
    make_regression_calls,
)


def make_recovered_regression_calls(end_us, **fields):
    """Return a regression in v2, then 60 healthy calls of v3, the last at `end_us`."""
    recovery_us = end_us - 60 * CALL_INTERVAL_US
    return [
        *make_regression_calls(recovery_us, **fields),
        *make_periodic_calls(recovery_us + CALL_INTERVAL_US, 60, "v3", HEALTHY_USAGE, **fields),
    ]


def test_imported_history_is_listed_without_notifications(alert_harness):
    alert_harness.store_calls(make_recovered_regression_calls(alert_harness.clock_us - DAY_US))
    alert_harness.store_calls(
        make_regression_calls(alert_harness.clock_us - HOUR_US, features=["search"])
    )
    assert alert_harness.collect_message_types() == []
    statuses = [(view.alert.feature, view.status) for view in alert_harness.list_alerts()]
    assert statuses == [("reply", "resolved"), ("search", "open")]


def test_imported_regression_notifies_only_if_live_calls_continue_it(alert_harness):
    alert_harness.store_calls(
        make_regression_calls(alert_harness.clock_us - HOUR_US, features=["reply", "search"])
    )
    alert_harness.run_evaluation()
    alert_harness.generate_calls(2, "v1", HEALTHY_USAGE, features=["search"])
    assert alert_harness.collect_message_types() == []
    alert_harness.generate_calls(3, "v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    assert [alert["feature"] for alert in alert_harness.get_message_data()["alerts"]] == ["reply"]


def test_history_imported_after_live_calls_becomes_their_baseline(alert_harness):
    began_us = alert_harness.clock_us
    alert_harness.generate_calls(30, "v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == []
    alert_harness.store_calls(
        make_recovered_regression_calls(began_us - DAY_US, features=["reply"], service="shop")[:100]
    )
    assert alert_harness.collect_message_types() == ["fired"]
    assert alert_harness.get_message_data()["alerts"][0]["previous_version"] == "v1"


def test_import_during_open_alert_neither_repeats_nor_resolves_it(alert_harness):
    historical_calls = [
        replace(call, version=f"old-{call.version}")
        for call in make_recovered_regression_calls(alert_harness.clock_us - DAY_US)
    ]
    alert_harness.inject_regression()
    assert alert_harness.collect_message_types() == ["fired"]
    [live_view] = alert_harness.list_alerts()
    alert_harness.store_calls(historical_calls)
    assert alert_harness.collect_message_types() == ["fired"]
    statuses = [(view.alert.version, view.status) for view in alert_harness.list_alerts()]
    assert statuses == [("old-v2", "resolved"), ("v2", "open")]
    assert alert_harness.list_alerts()[1].id == live_view.id
    alert_harness.generate_calls(60, "v3", HEALTHY_USAGE)
    assert alert_harness.collect_message_types() == ["fired", "resolved"]


def test_acceptance_persists_after_later_import(alert_harness):
    historical_calls = make_periodic_calls(
        alert_harness.clock_us - DAY_US, 100, "v0", HEALTHY_USAGE
    )
    alert_harness.inject_regression()
    assert alert_harness.collect_message_types() == ["fired"]
    alert_harness.service.accept_alert(alert_harness.list_alerts()[0].id)
    alert_harness.store_calls(historical_calls)
    alert_harness.generate_calls(30, "v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    assert [view.status for view in alert_harness.list_alerts()] == ["accepted"]


def test_spooled_calls_notify_only_if_regression_continues(alert_harness):
    alert_harness.store_calls(make_regression_calls(alert_harness.clock_us - 4 * MINUTE_US))
    alert_harness.store_calls(
        make_recovered_regression_calls(alert_harness.clock_us, service="recovered")
    )
    assert alert_harness.collect_message_types() == ["fired"]
    assert [alert["service"] for alert in alert_harness.get_message_data()["alerts"]] == ["shop"]


def test_regression_and_recovery_in_one_batch_both_notify(alert_harness):
    alert_harness.generate_calls(100, "v1", HEALTHY_USAGE)
    batch = [
        *make_periodic_calls(0, 20, "v2", REGRESSED_USAGE),
        *make_periodic_calls(0, 30, "v3", HEALTHY_USAGE),
    ]
    for call in batch:
        alert_harness.clock_us += CALL_INTERVAL_US // 5
        call.start_us = alert_harness.clock_us
    alert_harness.store_calls(batch)
    alert_harness.dispatch_due_notifications()
    assert alert_harness.collect_message_types() == ["fired", "resolved"]


def test_merged_duplicate_is_not_evaluated_again(alert_harness):
    alert_harness.generate_calls(100, "v1", HEALTHY_USAGE)
    regressed_calls = alert_harness.generate_calls(30, "v2", REGRESSED_USAGE)
    alert_harness.run_evaluation()
    seq = alert_harness.analysis_context.store.seq
    alert_harness.store_calls(
        [
            replace(call, output_tokens=99, distance=SourceLayer.WIRE.value)
            for call in regressed_calls[-5:]
        ]
    )
    assert alert_harness.analysis_context.store.seq > seq
    assert alert_harness.collect_message_types() == ["fired"]
    assert alert_harness.list_alerts()[0].alert.affected_call_count == 30


@pytest.mark.parametrize("skew_us", [300 * DAY_US, HOUR_US, -300 * DAY_US])
def test_replica_with_clock_skew_does_not_delay_alert(alert_harness, skew_us):
    alert_harness.clock_us = get_now_us()
    calls = make_regression_calls(alert_harness.clock_us)
    alert_harness.store_calls(calls[:100])
    alert_harness.store_calls(
        make_periodic_calls(
            alert_harness.clock_us + skew_us, 5, "v1", HEALTHY_USAGE, features=["reply", "other"]
        )
    )
    alert_harness.run_evaluation()
    alert_harness.store_calls(calls[100:])
    assert alert_harness.collect_message_types() == ["fired"]
    assert [view.status for view in alert_harness.list_alerts()] == ["open"]


def test_restart_at_any_point_neither_repeats_nor_loses_notifications(alert_harness):
    alert_harness.generate_calls(100, "v1", HEALTHY_USAGE)
    for version, usage in [("v2", REGRESSED_USAGE)] * 8 + [("v3", HEALTHY_USAGE)] * 8:
        alert_harness.generate_calls(4, version, usage)
        alert_harness.run_evaluation()
        alert_harness.restart_service()
    assert alert_harness.collect_message_types() == ["fired", "resolved"]
    assert alert_harness.list_alerts()[0].alert.affected_call_count == 32


def test_corrupt_detector_state_is_rebuilt_from_calls(alert_harness, monkeypatch):
    alert_harness.generate_calls(100, "v1", HEALTHY_USAGE)
    alert_harness.run_evaluation()
    with monkeypatch.context() as patch:
        patch.setattr(AlertDetector, "encode_state", lambda _: b"corrupt")
        alert_harness.restart_service()
    alert_harness.generate_calls(30, "v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]


def test_state_in_other_format_is_rebuilt_without_repeating_notifications(
    alert_harness, monkeypatch
):
    alert_harness.inject_regression()
    assert alert_harness.collect_message_types() == ["fired"]
    [original_view] = alert_harness.list_alerts()
    alert_harness.generate_calls(10, "v2", REGRESSED_USAGE)
    alert_harness.run_evaluation()
    with monkeypatch.context() as patch:
        patch.setattr(alert_evaluator, "STATE_FORMAT", STATE_FORMAT + 1)
        patch.setattr(SeriesDetectors, "export_state", lambda *_: {"calls": "of another type"})
        alert_harness.service.close()
    alert_harness.restart_service()
    alert_harness.generate_calls(10, "v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    [rebuilt_view] = alert_harness.list_alerts()
    assert (rebuilt_view.id, rebuilt_view.status) == (original_view.id, "open")
    assert rebuilt_view.alert.affected_call_count == 50
    alert_harness.generate_calls(60, "v3", HEALTHY_USAGE)
    assert alert_harness.collect_message_types() == ["fired", "resolved"]


def describe_schema(type_info):
    """Return the encoded field names and types of `type_info`, recursively and in order."""
    if isinstance(type_info, msgspec.inspect.StructType):
        return [(field.encode_name, describe_schema(field.type)) for field in type_info.fields]
    nested_types = [
        getattr(type_info, name, None) for name in ("key_type", "value_type", "item_type")
    ]
    nested_types += [*getattr(type_info, "types", ()), *getattr(type_info, "item_types", ())]
    return [type(type_info).__name__, *map(describe_schema, filter(None, nested_types))]


def test_state_format_is_incremented_when_schema_changes():
    schemas = [
        describe_schema(type_info)
        for type_info in msgspec.inspect.multi_type_info([SeriesState, FeatureDetector])
    ]
    digest = xxhash.xxh3_64_hexdigest(repr(schemas).encode())
    assert (STATE_FORMAT, digest) == (1, "fd96f5bc3dcd2345"), "increment STATE_FORMAT and pin both"


@pytest.mark.parametrize("lag_us", [HOUR_US, 10 * DAY_US])
def test_app_with_slow_clock_notifies_once_its_lag_is_stable(alert_harness, lag_us):
    def store_lagging_calls(version, usage):
        start_us = alert_harness.clock_us + CALL_INTERVAL_US - lag_us
        alert_harness.store_calls(make_periodic_calls(start_us, 10, version, usage))
        alert_harness.generate_calls(10, "v1", HEALTHY_USAGE, service="synchronized")
        alert_harness.run_evaluation()

    for _ in range(5):
        store_lagging_calls("v1", HEALTHY_USAGE)
    store_lagging_calls("v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    store_lagging_calls("v3", HEALTHY_USAGE)
    assert alert_harness.collect_message_types() == ["fired", "resolved"]


@pytest.mark.parametrize(
    ("import_interval_us", "gap_us"), [(DAY_US, HOUR_US), (2 * MINUTE_US, CALL_INTERVAL_US // 9)]
)
def test_periodic_import_is_not_mistaken_for_slow_clock(alert_harness, import_interval_us, gap_us):
    calls = make_regression_calls(alert_harness.clock_us - 9 * DAY_US)[50:]
    for index, call in enumerate(calls):
        call.start_us = calls[0].start_us + index * gap_us * 3 // 2
    calls[:0] = make_periodic_calls(
        calls[0].start_us - 100 * CALL_INTERVAL_US, 100, "v1", HEALTHY_USAGE
    )
    for call in calls[-30:]:  # With no cache write, these are misses at any interval.
        call.cache_write_tokens, call.uncached_tokens = 0, 10_000
    for start_index in range(4, len(calls), 16):
        alert_harness.store_calls(calls[start_index : start_index + 16])
        alert_harness.run_evaluation(import_interval_us)
    assert alert_harness.collect_message_types() == []
    assert [view.status for view in alert_harness.list_alerts()] == ["open"]


@pytest.mark.parametrize(
    ("model", "expected_alert_count"), [("claude-sonnet-4-5", 1), ("claude-haiku-4-5", 0)]
)
def test_model_alias_uses_cache_rules_of_its_target(analysis_context, model, expected_alert_count):
    usage = HEALTHY_USAGE | {"uncached_tokens": 2500, "cache_read_tokens": 0}
    analysis_context.store.add_calls(
        make_periodic_calls(get_now_us() - DAY_US, 60, "v1", usage, model="house")
    )
    aliased_context = AnalysisContext(
        analysis_context.store, PriceResolver(aliases={"house": model})
    )
    assert len(replay_calls(aliased_context, CallFilter())) == expected_alert_count


def test_notification_is_not_sent_until_saved(alert_harness, monkeypatch):
    def raise_disk_full(*_):
        raise StoreError("The disk is full.")

    alert_harness.inject_regression()
    alert_harness.run_evaluation()
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(alert_harness.analysis_context.store, "put_state", raise_disk_full)
        alert_harness.dispatch_due_notifications()
    assert alert_harness.service.get_delivery_counts()["webhook"].pending_count == 0
    assert not alert_harness.webhook.requests
    assert alert_harness.collect_message_types() == ["fired"]
    alert_harness.restart_service()
    assert alert_harness.collect_message_types() == ["fired"]


@pytest.mark.parametrize("max_calls_per_step", [50, call_cursor.MAX_CALLS_PER_STEP])
def test_any_arrival_order_produces_same_alerts_as_replay(
    alert_harness, monkeypatch, max_calls_per_step
):
    monkeypatch.setattr(call_cursor, "MAX_CALLS_PER_STEP", max_calls_per_step)
    calls = [
        *make_recovered_regression_calls(
            alert_harness.clock_us - 2 * DAY_US, features=["reply", "search"]
        ),
        *make_regression_calls(alert_harness.clock_us - 7 * DAY_US, service="retired"),
        *make_regression_calls(alert_harness.clock_us - DAY_US, service="other"),
    ]
    batches = [calls[start_index : start_index + 70] for start_index in range(0, len(calls), 70)]
    random.Random(max_calls_per_step).shuffle(batches)
    for batch in batches:
        alert_harness.store_calls(batch)
        alert_harness.service.run_cycle(alert_harness.clock_us)
    alert_harness.run_evaluation(HOUR_US)
    assert alert_harness.collect_message_types() == []
    replayed_alerts = [
        view.alert for view in replay_calls(alert_harness.analysis_context, CallFilter())
    ]
    assert len(replayed_alerts) == 4
    assert {view.alert for view in alert_harness.list_alerts()} == set(replayed_alerts)


def test_filtered_replay_keeps_baseline_and_ignores_later_calls(alert_harness):
    def replay_alerts(call_filter):
        return replay_calls(alert_harness.analysis_context, call_filter)

    calls = make_recovered_regression_calls(alert_harness.clock_us)
    alert_harness.store_calls(calls)
    [full_view] = replay_alerts(CallFilter())
    fired_us = full_view.alert.fired_us
    assert fired_us in [call.end_us for call in calls[100:112]]
    v2_filter = CallFilter(since_us=calls[100].start_us).with_labels(version=["v2"])
    assert replay_alerts(v2_filter) == [full_view]
    [early_view] = replay_alerts(CallFilter(until_us=fired_us + 1))
    assert (early_view.alert.fired_us, early_view.status) == (fired_us, "open")
    assert early_view.explanation == full_view.explanation
    assert replay_alerts(CallFilter(until_us=fired_us)) == []
    assert replay_alerts(CallFilter(since_us=alert_harness.clock_us)) == []
    assert not alert_harness.webhook.requests
