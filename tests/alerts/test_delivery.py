"""Deliveries to destinations that are slow, unreachable or respond with errors."""

import logging
import time
from email.utils import formatdate

import pytest
from pydantic import ValidationError

from cachewatch.call import DAY_US, HOUR_US, SECOND_US, get_now_us
from cachewatch_alerts.notification import outbox
from cachewatch_alerts.notification.config import AlertsConfig
from tests.alerts.harness import HEALTHY_USAGE, REGRESSED_USAGE
from tests.support.destinations import SlackMock, WebhookMock
from tests.support.processes import wait_until


def get_last_delivery(alert_harness, destination="webhook"):
    deliveries = alert_harness.list_alerts()[0].deliveries
    return [delivery for delivery in deliveries if delivery.destination == destination][-1]


def wait_for_attempt(alert_harness, previous_attempt_count=0):
    """Return the last webhook delivery once it has more than `previous_attempt_count` attempts."""
    wait_until(lambda: get_last_delivery(alert_harness).attempt_count > previous_attempt_count)
    return get_last_delivery(alert_harness)


def send_test_notifications(alert_harness):
    """Send a test notification to each destination, and return the statuses."""
    return [delivery.status for delivery in alert_harness.service.send_test_notifications()]


def test_retry_keeps_id_and_body_across_restart(alert_harness, webhook):
    webhook.queue_response(503)
    alert_harness.inject_regression()
    alert_harness.dispatch_due_notifications()
    wait_for_attempt(alert_harness)
    alert_harness.restart_service()
    assert alert_harness.collect_message_types() == ["fired"]
    first, second = webhook.requests
    assert (first.headers["webhook-id"], first.body) == (second.headers["webhook-id"], second.body)
    assert "." not in first.headers["webhook-id"]
    delivery = get_last_delivery(alert_harness)
    assert (delivery.status, delivery.attempt_count) == ("delivered", 2)
    assert alert_harness.service.get_delivery_counts()["webhook"].failed_attempt_count == 1


def test_delivery_fails_after_three_days_of_retries(alert_harness, webhook, monkeypatch):
    webhook.queue_response(503, repeat_count=1000)
    alert_harness.inject_regression()
    alert_harness.dispatch_due_notifications()
    for age_us, expected_status in ((3 * DAY_US - HOUR_US, "pending"), (3 * DAY_US, "failed")):
        alert_harness.service.close()
        attempt_count = get_last_delivery(alert_harness).attempt_count
        monkeypatch.setattr(outbox, "get_now_us", lambda age_us=age_us: get_now_us() + age_us)
        alert_harness.restart_service()
        alert_harness.run_evaluation()
        delivery = wait_for_attempt(alert_harness, attempt_count)
        assert (delivery.status, delivery.error) == (expected_status, "HTTP 503")
    assert alert_harness.service.get_delivery_counts()["webhook"].failed_count == 1


@pytest.mark.parametrize(
    ("attempt_count", "min_s", "max_s"),
    [(1, 1, 2), (2, 2, 3), (3, 4, 5), (9, 256, 257), (10, 300, 300), (5000, 300, 300)],
)
def test_backoff_doubles_from_one_second_to_five_minutes(attempt_count, min_s, max_s):
    assert min_s <= outbox.compute_backoff_s(attempt_count) <= max_s


@pytest.mark.parametrize("is_http_date", [False, True])
@pytest.mark.duckdb_only
def test_retry_after_header_sets_next_attempt_time(alert_harness, webhook, is_http_date):
    header = formatdate(time.time() + 3600, usegmt=True) if is_http_date else "3600"
    webhook.queue_response(429, headers={"Retry-After": header})
    alert_harness.inject_regression()
    alert_harness.dispatch_due_notifications()
    delivery = wait_for_attempt(alert_harness)
    assert (delivery.status, delivery.error) == ("pending", "HTTP 429")
    assert 3400 < (delivery.next_attempt_us - get_now_us()) / SECOND_US <= 3600


@pytest.mark.parametrize("header", ["soon", "-5", "nan", "Mon, 99 Foo 99999 99:99:99 GMT"])
@pytest.mark.duckdb_only
def test_invalid_retry_after_header_falls_back_to_backoff(alert_harness, webhook, header):
    webhook.queue_response(503, headers={"Retry-After": header}, repeat_count=5)
    alert_harness.inject_regression()
    alert_harness.dispatch_due_notifications()
    delivery = wait_for_attempt(alert_harness)
    assert delivery.error == "HTTP 503"
    assert delivery.next_attempt_us < get_now_us() + 60 * SECOND_US


@pytest.mark.duckdb_only
def test_hanging_destination_blocks_no_other_and_keeps_delivery_order(
    alert_harness, webhook, slack
):
    alert_harness.restart_service(slack_webhook_url=slack.url)
    slack.response_enabled.clear()
    alert_harness.inject_regression()
    alert_harness.dispatch_due_notifications()
    alert_harness.generate_calls(60, "v3", HEALTHY_USAGE)
    alert_harness.dispatch_due_notifications()
    webhook.wait_for_messages(2)
    assert alert_harness.service.get_delivery_counts()["slack"].pending_count == 2
    slack.response_enabled.set()
    texts = [message.json["text"] for message in slack.wait_for_messages(2)]
    assert texts[0].startswith("Release v2 broke") and texts[-1].startswith("Recovered")


@pytest.mark.duckdb_only
def test_http_500_blocks_only_later_deliveries_of_same_alert(alert_harness, webhook):
    respond_normally = webhook._handle_request
    webhook._handle_request = lambda request: (
        (500, "", {}) if "poison" in request.text else respond_normally(request)
    )
    alert_harness.inject_regression(service="poison")
    alert_harness.dispatch_due_notifications()
    alert_harness.generate_calls(60, "v3", HEALTHY_USAGE, service="poison")
    alert_harness.inject_regression()
    alert_harness.dispatch_due_notifications()
    assert "service shop" in webhook.wait_for_messages(1)[0].text
    fired, resolved = alert_harness.list_alerts(service=("poison",))[0].deliveries
    assert (fired.status, fired.error, resolved.attempt_count) == ("pending", "HTTP 500", 0)


@pytest.mark.duckdb_only
def test_recovery_is_skipped_if_destination_rejected_alert(alert_harness, slack):
    alert_harness.restart_service(slack_webhook_url=slack.url)
    slack.queue_response(404, "channel_not_found")
    alert_harness.inject_regression()
    assert alert_harness.collect_message_types() == ["fired"]
    assert get_last_delivery(alert_harness, "slack").error == "HTTP 404 channel_not_found"
    alert_harness.generate_calls(60, "v3", HEALTHY_USAGE)
    assert alert_harness.collect_message_types() == ["fired", "resolved"]
    assert len(slack.requests) == 1
    assert get_last_delivery(alert_harness, "slack").status == "skipped"
    assert alert_harness.service.get_delivery_counts()["slack"].failed_count == 1


@pytest.mark.duckdb_only
def test_redirect_is_not_followed(alert_harness, webhook):
    with WebhookMock() as redirect_target:
        webhook.queue_response(307, headers={"Location": redirect_target.url})
        alert_harness.inject_regression()
        assert alert_harness.collect_message_types() == [] and not redirect_target.requests
    delivery = get_last_delivery(alert_harness)
    assert delivery.status == "failed" and "redirects" in delivery.error


@pytest.mark.duckdb_only
def test_http_410_disables_destination_until_test_notification_succeeds(alert_harness, webhook):
    def trigger_reminder():
        alert_harness.run_evaluation(2 * DAY_US)
        alert_harness.generate_calls(20, "v2", REGRESSED_USAGE)
        return alert_harness.collect_message_types()

    webhook.queue_response(410)
    alert_harness.inject_regression()
    assert alert_harness.collect_message_types() == trigger_reminder() == []
    assert len(webhook.requests) == 1
    assert send_test_notifications(alert_harness) == ["delivered"]
    assert trigger_reminder() == ["test", "reminder"]


def test_pending_delivery_to_removed_destination_fails(alert_harness, webhook):
    webhook.queue_response(503, headers={"Retry-After": "600"})
    alert_harness.inject_regression()
    alert_harness.dispatch_due_notifications()
    alert_harness.restart_service(webhook_url=None)
    alert_harness.run_evaluation()
    delivery = get_last_delivery(alert_harness)
    assert delivery.status == "failed" and "no longer" in delivery.error


@pytest.mark.duckdb_only
def test_webhook_without_secret_is_unsigned(alert_harness):
    with WebhookMock(secret=None) as unsigned_webhook:
        alert_harness.restart_service(webhook_url=unsigned_webhook.url, webhook_secret=None)
        alert_harness.service.send_test_notifications()
        [message] = unsigned_webhook.messages
    assert "webhook-id" in message.headers and "webhook-signature" not in message.headers


@pytest.mark.duckdb_only
def test_loopback_destination_bypasses_proxy(alert_harness, monkeypatch):
    with WebhookMock() as proxy:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert send_test_notifications(alert_harness) == ["delivered"]
        assert len(alert_harness.webhook.messages) == 1 and not proxy.requests


@pytest.mark.duckdb_only
def test_urls_and_secrets_are_absent_from_logs_errors_and_database(
    alert_harness, webhook, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG)
    with SlackMock() as closed_slack:
        pass
    alert_harness.restart_service(slack_webhook_url=closed_slack.url)
    webhook.queue_response(
        404, f"Cannot POST {webhook.path}", {"Location": webhook.url}, repeat_count=2
    )
    alert_harness.inject_regression()
    alert_harness.dispatch_due_notifications()
    wait_for_attempt(alert_harness)
    wait_until(lambda: get_last_delivery(alert_harness, "slack").attempt_count)
    output = repr(
        [
            alert_harness.service.send_test_notifications(),
            alert_harness.list_alerts(),
            alert_harness.service.get_is_unsigned_by_destination(),
        ]
    )
    alert_harness.service.close()
    database_bytes = b"".join(path.read_bytes() for path in (tmp_path / "store").glob("*.duckdb*"))
    assert "could not connect" in output and "could not connect" in caplog.text
    assert b"could not connect" in database_bytes
    for secret in ("SecretPath", webhook.secret, f":{webhook.port}", f":{closed_slack.port}"):
        assert secret not in output + caplog.text and secret.encode() not in database_bytes


@pytest.mark.parametrize(
    "settings",
    [
        {"slack_webhook_url": "hooks.example/SECRET"},
        {"webhook_url": "ftp://hooks.example/SECRET"},
        {"webhook_secret": "whsec_SECRET!"},
        {"slack_url": "https://hooks.example/SECRET"},
        {"routes": [{"service": "shop", "url": "https://hooks.example/SECRET"}]},
    ],
)
def test_invalid_settings_are_rejected_without_quoting_values(settings):
    with pytest.raises(ValidationError) as error_info:
        AlertsConfig(**settings)
    assert "SECRET" not in f"{error_info.value} {error_info.value.errors()}"
