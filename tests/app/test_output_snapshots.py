"""Every machine-readable output keeps its keys, key order and values. See `snapshot.py`."""

import json
import re
from contextlib import closing

import pytest
from pyarrow import parquet

from cachewatch.call import DroppedCalls
from cachewatch.spool_format import encode_record
from tests.app import snapshot_inputs as inputs
from tests.app.snapshot import CACHEWATCH_PYTHON, assert_json_snapshot, assert_text_snapshot
from tests.support.destinations import SlackMock, WebhookMock
from tests.support.processes import CliRunner, wait_until

ALL_GROUPINGS = "service,feature,version,environment,provider,model,prompt_hash,hour,day"
# These depend on the clock when the calls are recent. An alert's id is a hash of its start time.
CLOCK_KEYS = {"id", "alert_id", "timestamp", "until", "muted_until"} | {
    f"{event}_at" for event in ("began", "created", "fired")
}


def create_cli_runner(directory):
    cli_runner = CliRunner(directory, CACHEWATCH_PYTHON)
    cli_runner.env["CACHEWATCH_HASH_KEY"] = "a fixed key, for reproducible fingerprints"
    (directory / "cachewatch.toml").write_text(inputs.SETTINGS_TOML)
    return cli_runner


def run_json_command(cli_runner, *arguments, exit_status=0):
    result = cli_runner.run(*arguments, "--json")
    assert result.returncode == exit_status, result.stderr
    return json.loads(result.stdout)


def describe_response(response):
    return {
        "status": response.status_code,
        "content_type": response.headers["content-type"],
        "body": response.json(),
    }


@pytest.fixture
def empty_cli_runner(tmp_path):
    with closing(create_cli_runner(tmp_path)) as cli_runner:
        yield cli_runner


@pytest.fixture(scope="module")
def history_cli_runner(tmp_path_factory):
    with closing(create_cli_runner(tmp_path_factory.mktemp("history"))) as cli_runner:
        yield cli_runner


@pytest.fixture(scope="module")
def import_summary(history_cli_runner):
    log_directory = history_cli_runner.working_directory / "logs"
    log_directory.mkdir()
    (log_directory / "calls.jsonl").write_text(
        inputs.encode_jsonl(inputs.make_history_lines()) + "{}\n"
    )
    (log_directory / "readme.txt").write_text("Not a log.\n")
    return run_json_command(history_cli_runner, "import", "logs", exit_status=2)


@pytest.fixture(scope="module")
def history_server(history_cli_runner, import_summary):
    server = history_cli_runner.start_server()
    # `alerts list` waits only briefly for the detector, so wait here until it has finished.
    expected = history_cli_runner.run_json("alerts", "replay")["alerts"]

    def has_all_causes():
        alerts = server.http.get("/api/alerts").json()["alerts"]
        return [alert["cause"] for alert in alerts] == [alert["cause"] for alert in expected]

    wait_until(has_all_causes)
    return server


def test_import_summary_matches_snapshot(import_summary):
    notes = {
        f"<text {index}>": count for index, count in enumerate(import_summary["notes"].values())
    }
    assert_json_snapshot("import", import_summary | {"notes": notes}, {"cause"})


@pytest.mark.parametrize(
    ("name", "arguments", "exit_status"),
    [
        ("report", ["report"], 0),
        ("why", ["why"], 0),
        ("compare", ["compare", "v1", "v2"], 1),
        ("whatif", ["whatif"], 0),
        ("doctor", ["doctor"], 0),
        ("doctor_no_calls", ["doctor", "--service", "absent"], 0),
        ("alerts_list", ["alerts", "list"], 0),
        ("alerts_replay", ["alerts", "replay"], 0),
    ],
)
def test_command_output_matches_snapshot(
    history_cli_runner, history_server, name, arguments, exit_status
):
    output = run_json_command(history_cli_runner, *arguments, exit_status=exit_status)
    assert_json_snapshot(name, output)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("report", "/api/report"),
        ("report_all_groupings", f"/api/report?by={ALL_GROUPINGS}&service=back-office"),
        ("report_no_calls", "/api/report?service=absent"),
        ("why", "/api/why"),
        ("alerts_list", "/api/alerts"),
        ("healthz", "/healthz"),
    ],
)
def test_http_response_matches_snapshot(history_server, name, path):
    response = history_server.http.get(path).raise_for_status()
    assert response.headers["content-type"] == "application/json"
    assert_json_snapshot(name, response.json())


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_exported_file_matches_snapshot(history_cli_runner, history_server, suffix):
    path = history_cli_runner.working_directory / f"calls.{suffix}"
    summary = history_cli_runner.run_json("export", path.name, "--service", "back-office")
    assert list(summary.items()) == [("file", path.name), ("format", suffix), ("calls", 2)]
    if suffix == "parquet":
        table = parquet.read_table(path)
        columns = (f"{column.name}: {column.type}" for column in table.schema)
        rows = (json.dumps(row, default=str) for row in table.to_pylist())
        assert_text_snapshot("export.parquet.txt", "\n".join([*columns, *rows, ""]))
    else:
        assert_text_snapshot(f"export.{suffix}", path.read_text("utf-8"))


def test_whatif_trace_output_matches_snapshot(empty_cli_runner):
    lines = [
        {"timestamp": time_ms, "input_length": 900, "hash_ids": [1, 2 + index % 2]}
        for index, time_ms in enumerate((0, 1000, 600_000, 3_000_000, 90_000_000))
    ]
    (empty_cli_runner.working_directory / "trace.jsonl").write_text(inputs.encode_jsonl(lines))
    assert_json_snapshot(
        "whatif_trace", empty_cli_runner.run_json("whatif", "--trace", "trace.jsonl")
    )


def test_diff_output_matches_snapshot(empty_cli_runner):
    first = inputs.make_request(inputs.STATIC_PROMPT, "It is 2024-03-04T09:00:00Z. Hello.")
    second = inputs.make_request(inputs.STATIC_PROMPT, "It is 2024-03-04T09:00:41Z. Hello.")
    second["tool_choice"] = {"type": "any"}
    for request in (first, second):
        request["messages"] += [
            {"role": "assistant", "content": "Hello."},
            {"role": "user", "content": [first["system"][0]]},
        ]
    bodies = {"a.json": first, "b.json": second, "plain.json": {"input": "Hi", "model": "claude"}}
    for name, body in bodies.items():
        (empty_cli_runner.working_directory / name).write_text(json.dumps(body))
    assert_json_snapshot("diff", empty_cli_runner.run_json("diff", "a.json", "b.json"))
    assert_json_snapshot(
        "diff_identical", empty_cli_runner.run_json("diff", "plain.json", "plain.json")
    )


def test_ingest_responses_deliveries_and_metrics_match_snapshots(empty_cli_runner):
    with SlackMock() as slack, WebhookMock() as webhook:
        slack.queue_response(404, "channel_not_found", repeat_count=2)
        server = empty_cli_runner.start_server(
            CACHEWATCH_SLACK_WEBHOOK_URL=slack.url,
            CACHEWATCH_WEBHOOK_URL=webhook.url,
            CACHEWATCH_WEBHOOK_SECRET=webhook.secret,
        )
        assert_ingest_snapshots(server)
        assert_alert_snapshots(empty_cli_runner, server, webhook)
        metrics = server.http.get("/metrics").raise_for_status().text
        metrics = re.sub(r"(?m)^(# HELP \S+) .+", r"\1 <text>", metrics)
        assert_text_snapshot("metrics.txt", re.sub(r'(refused:) [^"]+', r"\1 <text>", metrics))


def assert_ingest_snapshots(server):
    call_log = inputs.encode_jsonl([*inputs.make_ongoing_regression_lines(), {}])
    dropped_calls = DroppedCalls(
        "dropped-1", int(inputs.HISTORY_START.timestamp()) * 10**6, "shop", "spool full", 3
    )
    invalid_span = {
        "attributes": [
            {"key": "gen_ai.operation.name", "value": {"stringValue": "chat"}},
            {"key": "gen_ai.usage.input_tokens", "value": {"intValue": "-1"}},
        ]
    }
    invalid_traces = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [invalid_span]}]}]})
    requests = {
        "calls": ("/v1/calls", call_log, {}),
        "calls_all_rejected": ("/v1/calls", "{}", {}),
        "calls_unknown_encoding": ("/v1/calls", "", {"content-encoding": "br"}),
        "spool": ("/v1/spool", encode_record(dropped_calls), {}),
        "traces": ("/v1/traces", '{"resourceSpans": []}', {}),
        "traces_rejected_span": ("/v1/traces", invalid_traces, {}),
        "traces_invalid_json": ("/v1/traces", "{", {}),
    }
    responses = {
        name: describe_response(
            server.http.post(
                path, content=body, headers={"content-type": "application/json"} | headers
            )
        )
        for name, (path, body, headers) in requests.items()
    }
    assert_json_snapshot("ingest_replies", responses, {"cause", "error", "errorMessage", "message"})


def assert_alert_snapshots(cli_runner, server, webhook):
    def get_alert_with_final_deliveries():
        for alert in server.http.get("/api/alerts").json()["alerts"]:
            if sorted(delivery["status"] for delivery in alert["deliveries"]) == [
                "delivered",
                "failed",
            ]:
                return alert
        return None

    alert_id = wait_until(get_alert_with_final_deliveries)["id"]
    arguments = [alert_id, "--service", "shop", "--feature", "re*"]
    assert_json_snapshot(
        "alerts_mute", cli_runner.run_json("alerts", "mute", *arguments), CLOCK_KEYS
    )
    assert_json_snapshot("alerts_list_delivered", cli_runner.run_json("alerts", "list"), CLOCK_KEYS)
    test_output = run_json_command(cli_runner, "alerts", "test", exit_status=1)
    assert_json_snapshot("alerts_test", test_output, CLOCK_KEYS)
    fired_notification, test_notification = webhook.messages
    assert_json_snapshot("webhook_fired", fired_notification.json, CLOCK_KEYS | {"url"})
    assert_json_snapshot("webhook_test", test_notification.json, CLOCK_KEYS | {"url"})
