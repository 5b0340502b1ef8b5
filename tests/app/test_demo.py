"""`cachewatch demo`."""

import pytest

from cachewatch.spool_directory import SpoolDirectory
from cachewatch.spool_format import encode_record
from tests.support.calls import make_call
from tests.support.destinations import WebhookMock


@pytest.fixture
def webhook():
    with WebhookMock(secret=None) as mock:
        yield mock


def test_demo_serves_simulated_alerts_and_ignores_real_data_and_settings(cli_runner, webhook):
    spool = SpoolDirectory(cli_runner.data_directory / "spool")
    spool.append_records(encode_record(make_call(service="real")))
    original_paths = sorted(cli_runner.data_directory.rglob("*"))
    (cli_runner.working_directory / "cachewatch.toml").write_text("invalid TOML")
    server = cli_runner.start_server(
        "--no-browser",
        command="demo",
        CACHEWATCH_WEBHOOK_URL=webhook.url,
        CACHEWATCH_DATABASE_URL="nonsense://",
    )

    features = {row["feature"] for row in server.get_report()["rows"]}
    assert len(features) >= 4
    assert server.get_report(service="real")["total"]["calls"] == 0
    alerts = server.http.get("/api/alerts").json()["alerts"]
    regressions = [
        (alert["version"], alert["status"], alert["change"])
        for alert in alerts
        if alert["kind"] == "drop"
    ]
    assert [regression[:2] for regression in regressions] == [
        ("2.8.0", "resolved"),
        ("v42", "open"),
    ]
    assert regressions[1][2] == "timestamp"
    top_finding = server.http.get("/api/why").json()["findings"][0]
    assert (top_finding["feature"], top_finding["cause"]) == ("support-reply", "prefix_changed")
    # Exit status 2 means that the server loaded no destination from the environment.
    test_result = cli_runner.run(
        "alerts", "test", CACHEWATCH_CONFIG="/dev/null", CACHEWATCH_ENDPOINT=server.url
    )
    assert test_result.returncode == 2
    assert not webhook.requests

    assert server.stop() == 0
    assert sorted(cli_runner.data_directory.rglob("*")) == original_paths
    assert not server.data_directory.exists()
