"""`cachewatch alerts`, and delivery from a server to Slack and webhook mocks."""

import json

import pytest

from cachewatch.call import DAY_US, get_now_us
from tests.support.calls import make_regression_log
from tests.support.destinations import SlackMock, WebhookMock
from tests.support.environment import PROJECT_DIRECTORY
from tests.support.processes import wait_until

LEADING_ALERT_KEYS = [
    "kind",
    "service",
    "feature",
    "version",
    "fired_at",
    "resolved_at",
    "ratio_before",
    "ratio_after",
    "lost_usd_per_day",
    "cause",
]


@pytest.fixture
def destinations(cli_runner):
    with SlackMock() as slack, WebhookMock() as webhook:
        cli_runner.env |= {
            "CACHEWATCH_SLACK_WEBHOOK_URL": slack.url,
            "CACHEWATCH_WEBHOOK_URL": webhook.url,
            "CACHEWATCH_WEBHOOK_SECRET": webhook.secret,
        }
        yield slack, webhook


def test_alert_commands_work_without_server(cli_runner, destinations):
    slack, webhook = destinations
    log_path = cli_runner.working_directory / "calls.jsonl"
    log_path.write_text(make_regression_log(get_now_us() - DAY_US, feature="reply\x1b[2J"))
    assert cli_runner.run("import", log_path).returncode == 0

    [replayed_alert] = cli_runner.run_json("alerts", "replay")["alerts"]
    [listed_alert] = cli_runner.run_json("alerts", "list")["alerts"]
    assert (
        list(replayed_alert)[:10] == LEADING_ALERT_KEYS
        and replayed_alert.items() <= listed_alert.items()
    )
    assert (listed_alert["kind"], listed_alert["version"], listed_alert["cause"]) == (
        "drop",
        "v2",
        "prefix_changed",
    )
    assert (listed_alert["where"], listed_alert["change"]) == ("system", "timestamp")

    mute = cli_runner.run_json("alerts", "mute", listed_alert["id"], "--for", "2h")
    text = cli_runner.run("alerts", "list").stdout
    assert "Release v2 broke the prompt cache of reply\\x1b[2J" in text and "\x1b" not in text
    assert "muted until" in text and mute["id"] in text and "Fix: " in text
    assert cli_runner.run("alerts", "unmute", mute["id"]).stdout == "Mutes ended: 1.\n"
    assert "Accepted" in cli_runner.run("alerts", "accept", listed_alert["id"]).stdout
    assert not slack.requests and not webhook.requests

    slack.queue_response(404, "channel_not_found")
    test_result = cli_runner.run("alerts", "test")
    assert test_result.returncode == 1
    assert test_result.stdout == "slack: failed (HTTP 404 channel_not_found)\nwebhook: delivered\n"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["test"], "Set CACHEWATCH_SLACK_WEBHOOK_URL or CACHEWATCH_WEBHOOK_URL where"),
        (["mute"], "Specify what to mute"),
        (
            ["mute", "--feature", "reply", "--for", "2027-01-01"],
            "--for: '2027-01-01' is not a duration",
        ),
    ],
)
def test_invalid_usage_exits_2_with_message(cli_runner, arguments, expected_message):
    result = cli_runner.run("alerts", *arguments)
    assert result.returncode == 2 and expected_message in result.stderr


def test_no_destination_hint_includes_every_registered_notifier(cli_runner):
    notifier_directory = PROJECT_DIRECTORY / "tests/alerts/third_notifier"
    result = cli_runner.run("alerts", "test", PYTHONPATH=str(notifier_directory))
    assert result.stderr.startswith("No destination is set")
    assert "CACHEWATCH_WEBHOOK_URL or CACHEWATCH_PAGER_URL where" in result.stderr


def test_unsigned_webhook_hint_names_secret_variable(cli_runner):
    with WebhookMock(secret=None) as webhook:
        result = cli_runner.run("alerts", "test", CACHEWATCH_WEBHOOK_URL=webhook.url)
    assert result.stdout == "webhook: delivered (unsigned: set CACHEWATCH_WEBHOOK_SECRET)\n"


def test_killed_server_delivers_each_notification_once_after_restart(cli_runner, destinations):
    slack, webhook = destinations
    webhook.queue_response(503, repeat_count=1000)
    server = cli_runner.start_server()
    server.http.post("/v1/calls", content=make_regression_log(get_now_us())).raise_for_status()

    def get_delivery_statuses():
        alerts = server.http.get("/api/alerts").raise_for_status().json()["alerts"]
        deliveries = [*alert["deliveries"] for alert in alerts]
        return {
            delivery["destination"]: delivery["status"]
            for delivery in deliveries
            if delivery["attempts"]
        }

    wait_until(lambda: get_delivery_statuses() == {"slack": "delivered", "webhook": "pending"})
    server.process.kill()
    server.process.wait()
    first_server_log = server.log_path.read_text()
    webhook.clear_queued_responses()
    server = cli_runner.start_server()
    wait_until(lambda: get_delivery_statuses() == {"slack": "delivered", "webhook": "delivered"})

    [message] = slack.messages
    assert len(webhook.messages) == 1
    assert len({request.headers["webhook-id"] for request in webhook.requests}) == 1
    assert "Release v2 broke the prompt cache of reply" in message.text
    assert (
        "SecretPath"
        not in first_server_log + server.log_path.read_text() + server.http.get("/metrics").text
    )
    listing = cli_runner.run_json("alerts", "list")
    assert listing == server.http.get("/api/alerts").json()
    output_lines = cli_runner.run("alerts", "list").stdout.splitlines()
    assert "  Notification (alert fired) to slack: delivered" in output_lines
    assert "  Notification (alert fired) to webhook: delivered" in output_lines

    export_paths = [cli_runner.working_directory / name for name in ("calls.csv", "calls.jsonl")]
    for path in export_paths:
        assert cli_runner.run("export", path).returncode == 0
    stored_paths = [path for path in cli_runner.data_directory.rglob("*") if path.is_file()]
    assert "SecretPath" in slack.url and "SecretPath" in webhook.url and stored_paths
    for content in (
        json.dumps(listing).encode(),
        *(path.read_bytes() for path in export_paths + stored_paths),
    ):
        assert b"SecretPath" not in content and webhook.secret.encode() not in content
