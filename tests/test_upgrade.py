"""The server and the commands continue from data that an earlier cachewatch version stored.

In `tests/data/format-1-alerts`, each service is named after the state of its alert. All processes
run ten minutes after that data was written, whatever today's date is.
"""

import json
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path

import duckdb
import pytest
import time_machine

from tests.support.destinations import SlackMock, WebhookMock
from tests.support.environment import require_dependency
from tests.support.processes import wait_until
from tests.support.stored_data import assert_contains, extract_fixture, load_expected

SHUTDOWN_TIME = datetime(2026, 12, 14, 12, tzinfo=UTC)
CLOCK_STEP_S = 5
REGRESSED_SERVICES = ("notified", "pending", "waiting", "failed", "muted", "accepted")


@pytest.fixture
def clock(cli_runner):
    """The clock of this process, where the webhook mock checks timestamps, and of its children."""
    upgrade_time = SHUTDOWN_TIME + timedelta(minutes=10)
    cli_runner.env |= {
        "PYTHONPATH": str(Path(__file__).parent / "support" / "shifted_clock"),
        "TEST_CLOCK_OFFSET_S": str(upgrade_time.timestamp() - time.time()),
        "TEST_CLOCK_STEP_S": str(CLOCK_STEP_S),
    }
    with time_machine.travel(upgrade_time) as traveller:
        yield traveller


@pytest.fixture
def slack(cli_runner):
    with SlackMock() as mock:
        cli_runner.env["CACHEWATCH_SLACK_WEBHOOK_URL"] = mock.url
        yield mock


@pytest.fixture
def webhook(cli_runner):
    with WebhookMock() as mock:
        cli_runner.env |= {
            "CACHEWATCH_WEBHOOK_URL": mock.url,
            "CACHEWATCH_WEBHOOK_SECRET": mock.secret,
        }
        yield mock


def install_fixture(cli_runner, engine, database="cachewatch"):
    extract_fixture(engine, cli_runner.working_directory)
    if engine == "chdb":
        require_dependency(find_spec("chdb"), "chdb is not installed")
        cli_runner.env["CACHEWATCH_DATABASE_URL"] = (
            f"chdb://{cli_runner.working_directory}/chdb?database={database}"
        )


def post_calls(server, services, version, *, start_minute, call_count, is_hit):
    """Post one call every five seconds for each service, from `start_minute` after shutdown."""
    cache_key = "cache_read_input_tokens" if is_hit else "cache_creation_input_tokens"
    usage = {"input_tokens": 20, "cache_read_input_tokens": 0, cache_key: 6000}
    lines = [
        {
            "time": (SHUTDOWN_TIME + timedelta(seconds=60 * start_minute + 5 * index)).isoformat(),
            "service": service,
            "feature": "reply",
            "environment": "production",
            "version": version,
            "model": "claude-sonnet-4-5",
            "usage": usage,
        }
        for service in services
        for index in range(call_count)
    ]
    assert server.http.post("/v1/calls", json=lines).json()["accepted"] == len(lines)


def get_alerts(server):
    """Return the alerts, after the detector has processed every stored call."""
    return server.http.get("/api/alerts").raise_for_status().json()["alerts"]


def filter_regressions(alerts):
    return [alert for alert in alerts if alert["service"] in REGRESSED_SERVICES]


def get_field_by_service(alerts, key):
    """Return `key` of the only alert of each service in `REGRESSED_SERVICES`."""
    regressions = filter_regressions(alerts)
    assert sorted(alert["service"] for alert in regressions) == sorted(REGRESSED_SERVICES)
    return {alert["service"]: alert[key] for alert in regressions}


def list_deliveries(alerts, destination):
    return [
        (alert["service"], delivery["reason"], delivery["status"])
        for alert in alerts
        for delivery in alert["deliveries"]
        if delivery["destination"] == destination
    ]


def list_notifications(webhook):
    return [
        (request.json["type"], *(alert["service"] for alert in request.json["data"]["alerts"]))
        for request in webhook.requests
    ]


def assert_stored_data_is_complete(cli_runner, server, expected):
    assert_contains(server.get_report(by="service,version"), expected["report"])
    findings = server.http.get("/api/why", params={"service": "notified"}).json()["findings"]
    assert_contains(findings, expected["findings"])
    metrics = server.http.get("/metrics").text.splitlines()
    assert [line for line in metrics if line.startswith("cachewatch_dropped")] == expected["losses"]
    # One line merges with stored duplicates. The other must reproduce the stored fingerprint.
    server.http.post("/v1/calls", json=expected["call_log"]).raise_for_status()
    export = cli_runner.run("export", "-", "--service", "complete").stdout
    assert_contains([json.loads(line) for line in export.splitlines()], expected["export"])


def connect_duckdb(cli_runner, **options):
    return duckdb.connect(cli_runner.data_directory / "cachewatch.duckdb", **options)


def query_chdb(directory, sql):
    """Run `sql` in a child process, because a process can open only one chdb directory."""
    code = "import chdb, sys; print(chdb.query(sys.argv[1], 'JSONCompact', path=sys.argv[2]))"
    output = subprocess.check_output([sys.executable, "-c", code, sql, directory], timeout=90)
    return json.loads(output)["data"]


@pytest.mark.parametrize(
    ("engine", "has_outdated_detector_state"),
    [
        pytest.param("duckdb", False, id="duckdb"),
        pytest.param("duckdb", True, id="duckdb-outdated-detector-state"),
        pytest.param("chdb", False, id="clickhouse"),
    ],
)
def test_upgrade_repeats_no_notification_and_loses_none(
    cli_runner, clock, slack, webhook, engine, has_outdated_detector_state
):
    install_fixture(cli_runner, engine)
    expected = load_expected(engine)
    if has_outdated_detector_state:  # As after any upgrade that changes the detector's format.
        with connect_duckdb(cli_runner) as connection:
            connection.execute("UPDATE state SET value = '0' WHERE name = 'alerts.format'")
    server = cli_runner.start_server()

    # The pending delivery is sent as it was stored, then the alert that was in its group wait.
    slack_request, _ = slack.wait_for_messages(2)
    webhook_request, _ = webhook.wait_for_messages(2)
    assert slack_request.body.decode() == expected["pending"]["slack_body"]
    assert webhook_request.body.decode() == expected["pending"]["webhook_body"]
    assert webhook_request.headers["webhook-id"] == expected["pending"]["webhook_id"]

    alerts = get_alerts(server)
    for alert, stored_alert in zip(alerts, expected["alerts"], strict=True):
        if alert["service"] in ("pending", "waiting"):
            stored_alert = {key: stored_alert[key] for key in stored_alert.keys() - {"deliveries"}}
        assert_contains(alert, stored_alert, alert["service"])
    assert_stored_data_is_complete(cli_runner, server, expected)

    # The regressions continue. A late call then makes the detector rebuild its state.
    stored_ids = get_field_by_service(alerts, "id")
    stored_call_count = get_field_by_service(alerts, "affected_calls")["notified"]
    for start_minute, call_count, added_count in ((1, 20, 20), (-10, 1, 21), (3, 20, 41)):
        post_calls(
            server,
            REGRESSED_SERVICES,
            "v2",
            start_minute=start_minute,
            call_count=call_count,
            is_hit=False,
        )
        alerts = get_alerts(server)
        assert get_field_by_service(alerts, "id") == stored_ids
        assert (
            get_field_by_service(alerts, "affected_calls")["notified"]
            == stored_call_count + added_count
        )

    # Any repeated notification would be due no later than that of a new regression.
    post_calls(server, ["control"], "v1", start_minute=-2, call_count=60, is_hit=True)
    post_calls(server, ["control"], "v2", start_minute=3, call_count=20, is_hit=False)

    def advance_clock_until_notified():
        server.process.send_signal(signal.SIGUSR1)
        clock.shift(CLOCK_STEP_S)
        time.sleep(0.5)
        return len(webhook.requests) >= 3

    wait_until(advance_clock_until_notified, 45)
    fired_notifications = [
        ("alert.fired", service) for service in ("pending", "waiting", "control")
    ]
    assert list_notifications(webhook) == fired_notifications
    alerts = get_alerts(server)
    for key in ("status", "muted_until"):
        assert get_field_by_service(alerts, key) == get_field_by_service(expected["alerts"], key)

    # Only a destination that received the alert receives its recovery.
    recovered_services = ("notified", "failed", "muted", "accepted")
    post_calls(server, recovered_services, "v3", start_minute=5, call_count=60, is_hit=True)
    expected_deliveries = [
        ("notified", "fired", "delivered"),
        ("notified", "resolved", "delivered"),
        ("failed", "fired", "failed"),
        ("failed", "resolved", "skipped"),
        ("pending", "fired", "delivered"),
        ("waiting", "fired", "delivered"),
    ]
    for destination, mock in (("webhook", webhook), ("slack", slack)):
        mock.wait_for_messages(4)

        def get_completed_deliveries(destination=destination):
            deliveries = list_deliveries(filter_regressions(get_alerts(server)), destination)
            return all(status != "pending" for *_, status in deliveries) and deliveries

        assert wait_until(get_completed_deliveries) == expected_deliveries
    assert server.stop() == 0
    assert list_notifications(webhook) == [*fired_notifications, ("alert.resolved", "notified")]
    assert len(slack.requests) == 4
    assert server.log_path.read_text().count("\n") == 1, "the server logged a warning or an error"


def test_upgrade_updates_the_stored_state_rows(cli_runner, clock):
    """A renamed row would be orphaned, and its reader would restart from the first call."""
    install_fixture(cli_runner, "duckdb")

    def read_state():
        with connect_duckdb(cli_runner, read_only=True) as connection:
            return dict(connection.sql("SELECT name, value FROM state").fetchall())

    stored_state = read_state()
    # Its first two calls repeat those of ancestors that only `codex_parents` links it to.
    assert cli_runner.run_json("import", "grandchild.jsonl")["new_calls"] == 1
    server = cli_runner.start_server()
    for path in ("/api/alerts", "/api/report", "/api/why"):
        server.http.get(path).raise_for_status()
    assert server.stop() == 0

    state = read_state()
    assert state.keys() == stored_state.keys()
    for name in ("alerts.seq", "codex_parents", "derived/misses", "derived/rollup"):
        assert state[name] != stored_state[name], name


def test_upgrade_resumes_an_interrupted_move_to_clickhouse(cli_runner, clock):
    install_fixture(cli_runner, "chdb", database="interrupted")
    with connect_duckdb(cli_runner, read_only=True) as connection:
        [(call_count,)] = connection.sql("SELECT count(*) FROM calls").fetchall()

    result = cli_runner.run("move", CACHEWATCH_HASH_KEY="another key")

    assert result.returncode == 0, result.stderr
    assert "CACHEWATCH_HASH_KEY" in result.stderr, "the stored key check was not compared"
    [row] = query_chdb(
        cli_runner.working_directory / "chdb",
        "SELECT count(), (SELECT max(term) FROM interrupted.leases) FROM interrupted.calls",
    )
    # No call was copied twice, and the lease term follows the stored term 1.
    assert list(map(int, row)) == [call_count, 2]
