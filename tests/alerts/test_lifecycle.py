"""Which destinations are notified and when, from the start of a regression to its recovery."""

import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from cachewatch.call import DAY_US, HOUR_US, MINUTE_US, get_now_us
from cachewatch_alerts.storage.models import AlertError
from cachewatch_ingest.timestamps import parse_time_us
from tests.alerts.harness import (
    HEALTHY_USAGE,
    REGRESSED_USAGE,
    UNREPORTED_USAGE,
    make_regression_calls,
)
from tests.support.destinations import WebhookMock

TEN_FEATURES = [f"feature-{index}" for index in range(10)]
EXTRA_USD_PER_MISS = 9000 * (3.75 - 0.30) / 1e6


def list_features(message_data):
    return [alert["feature"] for alert in message_data["alerts"]]


def test_regression_and_rollback_each_send_one_notification(alert_harness, slack):
    alert_harness.restart_service(slack_webhook_url=slack.url)
    alert_harness.inject_regression(environment="prod")
    assert alert_harness.collect_message_types() == ["fired"]
    [alert] = alert_harness.get_message_data()["alerts"]
    assert (alert["kind"], alert["service"], alert["feature"]) == ("drop", "shop", "reply")
    assert (alert["previous_version"], alert["version"]) == ("v1", "v2")
    assert (alert["ratio_before"], alert["ratio_after"]) == pytest.approx((0.9, 0), abs=0.01)
    assert alert["lost_usd_per_day"] > 0
    [message] = slack.messages
    for expected_text in (
        "Release v2 broke the prompt cache of reply",
        "v1 → v2",
        "90% → 0%",
        " per day",
    ):
        assert expected_text in message.json["text"]

    url = urlsplit(alert["url"])
    query = {name: value for name, [value] in parse_qs(url.query).items()}
    assert parse_time_us(query.pop("since")) < parse_time_us(alert["began_at"])
    assert url.path == "/feature"
    assert query == {"service": "shop", "environment": "prod", "feature": "reply"}

    alert_harness.generate_calls(60, "v1", HEALTHY_USAGE, environment="prod")
    assert alert_harness.collect_message_types() == ["fired", "resolved"]
    expected_cost_usd = pytest.approx(30 * EXTRA_USD_PER_MISS, rel=0.05)
    assert alert_harness.get_message_data()["lost_usd"] == expected_cost_usd
    assert "Recovered" in slack.messages[1].text and "Total extra cost" in slack.messages[1].text


def test_ten_features_of_one_deploy_share_fired_and_resolved_notifications(alert_harness):
    alert_harness.inject_regression(features=TEN_FEATURES)
    assert alert_harness.collect_message_types() == ["fired"]
    assert sorted(list_features(alert_harness.get_message_data())) == TEN_FEATURES
    alert_harness.generate_calls(40, "v3", HEALTHY_USAGE, features=TEN_FEATURES[:5])
    assert alert_harness.collect_message_types() == ["fired"]
    alert_harness.generate_calls(40, "v3", HEALTHY_USAGE, features=TEN_FEATURES)
    assert alert_harness.collect_message_types() == ["fired", "resolved"]
    assert alert_harness.get_message_data()["alert_count"] == 10


def test_later_alerts_of_deploy_share_one_update_after_an_hour(alert_harness):
    alert_harness.generate_calls(100, "v1", HEALTHY_USAGE, features=TEN_FEATURES[:3])
    for feature_count in (1, 2, 3):
        alert_harness.generate_calls(
            20, "v2", REGRESSED_USAGE, features=TEN_FEATURES[:feature_count]
        )
        assert alert_harness.collect_message_types() == ["fired"]
    assert len(alert_harness.list_alerts()) == 3
    alert_harness.generate_calls(360, "v2", REGRESSED_USAGE, features=TEN_FEATURES[:3])
    assert alert_harness.collect_message_types() == ["fired", "updated"]
    assert alert_harness.get_message_data()["alert_count"] == 3


def test_recovery_is_sent_after_timeout_while_rest_of_group_is_open(alert_harness):
    alert_harness.inject_regression(features=TEN_FEATURES[:2])
    assert alert_harness.collect_message_types() == ["fired"]
    alert_harness.generate_calls(40, "v3", HEALTHY_USAGE, features=TEN_FEATURES[:1])
    alert_harness.run_evaluation()
    alert_harness.run_evaluation(16 * MINUTE_US)
    assert alert_harness.collect_message_types() == ["fired", "resolved"]
    assert list_features(alert_harness.get_message_data()) == TEN_FEATURES[:1]


def test_daily_reminder_is_sent_only_while_calls_are_affected(alert_harness):
    alert_harness.inject_regression()
    assert alert_harness.collect_message_types() == ["fired"]
    alert_harness.run_evaluation(23 * HOUR_US)
    alert_harness.generate_calls(30, "v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    alert_harness.run_evaluation(2 * HOUR_US)
    assert alert_harness.collect_message_types() == ["fired"]
    alert_harness.generate_calls(30, "v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired", "reminder"]
    alert_harness.restart_service(remind_hours=0)
    alert_harness.run_evaluation(2 * DAY_US)
    alert_harness.generate_calls(30, "v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired", "reminder"]


def test_waste_alert_notifies_once(alert_harness):
    alert_harness.generate_calls(200, "v1", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    assert alert_harness.get_message_data()["alerts"][0]["kind"] == "waste"
    alert_harness.run_evaluation(2 * DAY_US)
    alert_harness.generate_calls(50, "v1", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    alert_harness.generate_calls(100, "v2", HEALTHY_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    assert [view.status for view in alert_harness.list_alerts()] == ["resolved"]


def test_telemetry_notification_has_no_cost(alert_harness):
    alert_harness.generate_calls(100, "v1", HEALTHY_USAGE)
    alert_harness.generate_calls(30, "v2", UNREPORTED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    data = alert_harness.get_message_data()
    assert data["summary"].startswith("Version v2 stopped reporting cache token counts for reply")
    assert data["lost_usd_per_day"] is None and "$" not in data["summary"]


def test_unpriced_model_has_unknown_extra_cost(alert_harness):
    alert_harness.inject_regression(model="our-own-model")
    assert alert_harness.collect_message_types() == ["fired"]
    assert "Extra cost: unknown" in alert_harness.get_message_data()["summary"]
    assert alert_harness.get_message_data()["lost_usd_per_day"] is None


def test_inactive_feature_is_resolved_without_claiming_recovery(alert_harness):
    alert_harness.inject_regression()
    assert alert_harness.collect_message_types() == ["fired"]
    alert_harness.run_evaluation(5 * DAY_US)
    alert_harness.generate_calls(1, "v2", HEALTHY_USAGE, features=["other"])
    assert alert_harness.collect_message_types() == ["fired", "resolved"]
    assert alert_harness.get_message_data()["summary"].startswith("Resolved without a fix")


def test_alert_resolved_during_group_wait_still_notifies(alert_harness):
    alert_harness.inject_regression()
    alert_harness.run_evaluation()
    recovered_calls = alert_harness.generate_calls(30, "v3", HEALTHY_USAGE)
    alert_harness.clock_us = recovered_calls[0].start_us
    alert_harness.dispatch_due_notifications()
    assert alert_harness.collect_message_types() == ["fired", "resolved"]


@pytest.mark.parametrize("error", [RuntimeError("analysis failed"), None])
def test_failing_or_blocked_cause_analysis_does_not_block_notification(
    alert_harness, monkeypatch, error
):
    unblock_event = threading.Event()

    def fail_or_block(*_):
        if error:
            raise error
        unblock_event.wait()

    monkeypatch.setattr("cachewatch_alerts.evaluation.cause_worker.find_cause", fail_or_block)
    alert_harness.inject_regression()
    try:
        assert alert_harness.collect_message_types() == ["fired"]
    finally:
        unblock_event.set()
    assert alert_harness.get_message_data()["alerts"][0]["cause"] is None


def test_mute_suppresses_matching_alerts_until_removed(alert_harness):
    mute = alert_harness.service.add_mute(HOUR_US, service="sh*", feature="reply")
    alert_harness.restart_service()
    alert_harness.inject_regression(features=["reply", "search"])
    assert alert_harness.collect_message_types() == ["fired"]
    assert list_features(alert_harness.get_message_data()) == ["search"]
    assert alert_harness.list_alerts(feature=("reply",))[0].muted_until_us == mute.until_us
    assert alert_harness.service.remove_mutes(mute.id) == [mute]
    alert_harness.generate_calls(400, "v2", REGRESSED_USAGE, features=["reply", "search"])
    assert alert_harness.collect_message_types() == ["fired", "updated"]


def test_notification_is_sent_after_mute_expires(alert_harness):
    alert_harness.service.add_mute(5 * MINUTE_US)
    alert_harness.clock_us = get_now_us()
    alert_harness.store_calls(make_regression_calls(alert_harness.clock_us))
    assert alert_harness.collect_message_types() == []
    alert_harness.run_evaluation(6 * MINUTE_US)
    assert alert_harness.collect_message_types() == ["fired"]


def test_no_recovery_is_sent_for_alert_muted_throughout(alert_harness):
    alert_harness.service.add_mute(HOUR_US)
    alert_harness.inject_regression()
    alert_harness.dispatch_due_notifications()
    alert_harness.generate_calls(60, "v3", HEALTHY_USAGE)
    alert_harness.dispatch_due_notifications()
    alert_harness.service.remove_mutes()
    assert alert_harness.collect_message_types() == []
    assert [view.status for view in alert_harness.list_alerts()] == ["resolved"]


def test_accepted_regression_becomes_baseline(alert_harness):
    alert_harness.inject_regression()
    assert alert_harness.collect_message_types() == ["fired"]
    [view] = alert_harness.list_alerts()
    assert alert_harness.service.accept_alert(view.id).status == "accepted"
    alert_harness.restart_service()
    alert_harness.run_evaluation(2 * DAY_US)
    alert_harness.generate_calls(200, "v2", REGRESSED_USAGE)
    assert alert_harness.collect_message_types() == ["fired"]
    assert [view.status for view in alert_harness.list_alerts()] == ["accepted"]
    with pytest.raises(AlertError, match="no alert 'nonexistent'"):
        alert_harness.service.accept_alert("nonexistent")


def test_alert_follows_first_matching_route(alert_harness):
    with WebhookMock() as team_webhook:
        alert_harness.restart_service(
            routes=[
                {"environment": "staging"},
                {"feature": ["pay-*"], "kind": "drop", "webhook_url": team_webhook.url},
                {"feature": "/chat/[id]", "webhook_url": team_webhook.url, "also_default": True},
            ]
        )
        alert_harness.store_calls(
            make_regression_calls(
                alert_harness.clock_us, features=["pay-card", "/chat/[id]", "reply"]
            )
        )
        alert_harness.store_calls(
            make_regression_calls(
                alert_harness.clock_us, features=["pay-card", "reply"], environment="staging"
            )
        )
        assert alert_harness.collect_message_types() == ["fired"]
        [message] = team_webhook.messages
    assert set(list_features(message.json["data"])) == {"pay-card", "/chat/[id]"}
    assert set(list_features(alert_harness.get_message_data())) == {"reply", "/chat/[id]"}
    assert len(alert_harness.list_alerts()) == 5
