"""A new type of destination needs only its module and an entry in `NOTIFIERS`."""

from pathlib import Path

import pytest

from cachewatch.call import get_now_us
from tests.support.calls import make_regression_log
from tests.support.destinations import WebhookMock


@pytest.fixture
def pager(cli_runner):
    with WebhookMock(secret=None) as mock:
        cli_runner.env["PYTHONPATH"] = str(Path(__file__).with_name("third_notifier"))
        cli_runner.env["CACHEWATCH_PAGER_TOKEN"] = "secret-token"
        (cli_runner.working_directory / "cachewatch.toml").write_text(
            f'[[alerts.routes]]\nname = "on-call"\npager_url = "{mock.url}"\npager_priority = 1'
        )
        yield mock


def test_third_notifier_delivers_alerts_with_its_body_headers_and_interval(cli_runner, pager):
    server = cli_runner.start_server()
    for service in ("shop", "search"):
        call_log = make_regression_log(get_now_us(), service=service, feature="reply")
        server.http.post("/v1/calls", content=call_log).raise_for_status()
    first, second = pager.wait_for_messages(2)
    assert first.json == {"title": "Release v2 broke the prompt cache of reply", "priority": 1}
    assert first.headers["authorization"] == "Token secret-token"
    assert "webhook-id" not in first.headers
    assert second.time_s - first.time_s >= 2


def test_third_notifier_names_its_destination_and_parses_its_errors(cli_runner, pager):
    pager.queue_response(403, headers={"x-error-code": "token_revoked"})
    result = cli_runner.run("alerts", "test")
    assert result.stdout == "pager (on-call): failed (HTTP 403 token_revoked)\n"


def test_invalid_setting_of_third_notifier_is_named_but_not_quoted(cli_runner, pager):
    result = cli_runner.run("alerts", "test", CACHEWATCH_PAGER_URL="hooks/secret-path")
    assert result.returncode == 2
    assert result.stderr.startswith("CACHEWATCH_PAGER_URL: must be a full URL")
    assert "secret-path" not in result.stderr
