"""Commands and servers on chdb, which allows only one process at a time."""

import re
from importlib.util import find_spec

import httpx2
import pytest

from cachewatch.call import DAY_US, get_now_us
from tests.support.calls import make_regression_log
from tests.support.destinations import WebhookMock
from tests.support.environment import require_dependency
from tests.support.processes import remove_progress_lines, wait_until

QUERY_COMMANDS = (("report", "--by", "version"), ("why",), ("alerts", "replay"))


@pytest.fixture
def chdb_url(tmp_path):
    require_dependency(find_spec("chdb"), "chdb is not installed")
    return f"chdb://{tmp_path}/chdb"


def run_query_commands(cli_runner, **variables):
    return [cli_runner.run_json(*arguments, **variables) for arguments in QUERY_COMMANDS]


def test_moved_database_returns_same_results_and_accepts_new_calls(cli_runner, chdb_url):
    first_log = cli_runner.working_directory / "first.jsonl"
    second_log = cli_runner.working_directory / "second.jsonl"
    first_log.write_text(make_regression_log(get_now_us() - DAY_US))
    second_log.write_text(make_regression_log(get_now_us() - DAY_US, feature="search"))
    assert cli_runner.run("import", first_log).returncode == 0
    [alert] = cli_runner.run_json("alerts", "list")["alerts"]
    cli_runner.run_json("alerts", "mute", alert["id"], "--for", "2h")
    history = cli_runner.run_json("alerts", "list")

    move_result = cli_runner.run("move", CACHEWATCH_DATABASE_URL=chdb_url)
    assert (move_result.returncode, remove_progress_lines(move_result.stderr)) == (0, "")
    assert "80 calls" in move_result.stdout
    assert str(cli_runner.data_directory / "hash.key") in move_result.stdout
    assert cli_runner.run_json("alerts", "list", CACHEWATCH_DATABASE_URL=chdb_url) == history

    for variables in ({}, {"CACHEWATCH_DATABASE_URL": chdb_url}):
        assert cli_runner.run("import", first_log, second_log, **variables).returncode == 0
    report, why, replay = duckdb_outputs = run_query_commands(cli_runner)
    assert (report["total"]["calls"], len(replay["alerts"])) == (160, 2) and why["findings"]
    assert run_query_commands(cli_runner, CACHEWATCH_DATABASE_URL=chdb_url) == duckdb_outputs


def test_calls_queued_by_killed_receiver_cause_one_notification(cli_runner, chdb_url, tmp_path):
    cli_runner.env |= {"CACHEWATCH_DATABASE_URL": chdb_url}
    rejected_result = cli_runner.run("serve", "--receiver-only")
    assert rejected_result.returncode == 2 and "CACHEWATCH_HASH_KEY" in rejected_result.stderr
    cli_runner.env |= {"CACHEWATCH_HASH_KEY": "shared"}

    receiver = cli_runner.spawn_server("--receiver-only", CACHEWATCH_INGEST_TOKEN="apps")
    receiver_url = wait_until(lambda: re.search(r"is at (\S+)", receiver.log_path.read_text()))[1]
    log = make_regression_log(get_now_us())
    with httpx2.Client(base_url=receiver_url, trust_env=False, timeout=60) as http:
        assert http.post("/v1/calls", content=log).status_code == 401
        for _ in range(2):
            response = http.post("/v1/calls", content=log, headers={"authorization": "Bearer apps"})
            assert response.json()["accepted"] == 80
        assert http.get("/healthz").status_code == 200
    receiver.process.kill()
    receiver.process.wait()
    assert not cli_runner.data_directory.exists()

    with WebhookMock() as webhook:
        cli_runner.env |= {
            "CACHEWATCH_WEBHOOK_URL": webhook.url,
            "CACHEWATCH_WEBHOOK_SECRET": webhook.secret,
        }
        server = cli_runner.start_server()
        wait_until(lambda: webhook.messages)
        assert server.get_report()["total"]["calls"] == 80
        assert "cachewatch_inbox_backlog_calls 0" in server.http.get("/metrics").text
        second_server = cli_runner.run(
            "serve", "--port", 0, CACHEWATCH_DATA=str(tmp_path / "other")
        )
        assert second_server.returncode == 2 and "one process at a time" in second_server.stderr
        assert server.stop() == 0
        [alert] = cli_runner.run_json("alerts", "list")["alerts"]
        assert (alert["cause"], len(webhook.messages)) == ("prefix_changed", 1)
