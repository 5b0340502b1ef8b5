"""`cachewatch serve`: start-up, ingest routes, the JSON API and metrics."""

import gzip
import json
import socket
import stat
from contextlib import closing

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from cachewatch.limits import MAX_BODY_BYTES
from cachewatch.spool_format import encode_record
from cachewatch_app.errors import UserError
from cachewatch_app.operations import operation
from cachewatch_app.rpc_client import RpcClient
from cachewatch_ingest.files import parse_call_log_body
from cachewatch_ingest.files.parsed_batch import IMPORT_BATCH_CALL_COUNT
from tests.support.calls import make_call, make_log_line
from tests.support.processes import CliRunner


def encode_call_log(*lines):
    return "\n".join(map(json.dumps, lines)).encode()


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    cli_runner = CliRunner(tmp_path_factory.mktemp("serve"))
    yield cli_runner, cli_runner.start_server()
    cli_runner.close()


def test_report_command_matches_api_with_and_without_server(cli_runner):
    server = cli_runner.start_server()
    body = encode_call_log(make_log_line(), make_log_line(feature="search"))
    assert server.http.post("/v1/calls", content=body).json()["accepted"] == 2
    api_report = server.get_report(by="feature,day")
    assert api_report["total"]["saved_usd"] == 2 * 0.02085
    assert api_report["rows"][0]["day"] == "2026-12-07T00:00:00+00:00"
    assert cli_runner.run_json("report", "--by", "feature,day") == api_report
    assert server.stop() == 0
    assert cli_runner.run_json("report", "--by", "feature,day") == api_report
    assert "$0.0417" in cli_runner.run("report").stdout


def test_second_server_on_same_data_directory_exits_2(shared_server):
    cli_runner, server = shared_server
    result = cli_runner.run("serve", "--port", "0")
    assert result.returncode == 2
    assert result.stderr.startswith(f"Another cachewatch server, at {server.url}")


def test_unknown_operation_error_suggests_restart(shared_server):
    @operation
    def run_future_operation(app_context: object, request: None) -> None: ...

    _, server = shared_server
    with closing(RpcClient(server.url, {})) as client, pytest.raises(UserError, match="restart"):
        client.execute_operation(run_future_operation, None)


def test_port_in_use_error_names_port_option(cli_runner):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        result = cli_runner.run("serve", "--port", occupied_socket.getsockname()[1])
    assert result.returncode == 2
    assert "--port" in result.stderr


def test_ingest_rejects_invalid_records_and_stores_valid_ones(shared_server):
    _, server = shared_server
    valid_line = make_log_line(service="mixed")
    body = encode_call_log(
        valid_line,
        make_log_line(service="mixed", usage={"input_tokens": -1}),
        make_log_line(service="mixed", time="2199-01-01T00:00:00Z"),
        make_log_line(service="mixed", feature="x" * 2000),
    )
    response = server.http.post("/v1/calls", content=body).json()
    assert [error["line"] for error in response["errors"]] == [2, 3, 4]
    assert server.get_report(service="mixed")["total"]["calls"] == 1
    assert server.http.post("/v1/calls", content=b"nonsense").status_code == 400


def test_long_call_log_is_stored_in_batches_with_one_response(shared_server):
    _, server = shared_server
    valid_line, invalid_line = (
        encode_call_log(make_log_line(id=None, service=name)) for name in ("long", "x" * 2000)
    )
    body = b"\n".join([b"?", *[valid_line] * (IMPORT_BATCH_CALL_COUNT + 5000), invalid_line])
    assert len(list(parse_call_log_body(body))) == 2
    response = server.http.post("/v1/calls", content=body).json()
    assert [error["line"] for error in response["errors"]] == [1, IMPORT_BATCH_CALL_COUNT + 5002]
    stored_count = server.get_report(service="long")["total"]["calls"]
    assert response["accepted"] == stored_count == IMPORT_BATCH_CALL_COUNT + 5000


@pytest.mark.parametrize("path", ["/v1/calls", "/v1/traces", "/v1/spool"])
def test_ingest_rejects_oversized_or_invalid_compressed_body(shared_server, path):
    _, server = shared_server
    headers = {"content-encoding": "gzip", "content-type": "application/json"}
    oversized_body = gzip.compress(b" " * (1 << 20)) * ((MAX_BODY_BYTES >> 20) + 1)
    assert server.http.post(path, content=oversized_body, headers=headers).status_code == 413
    assert server.http.post(path, content=oversized_body[:500], headers=headers).status_code == 400
    assert server.http.post(path, content=b"plain", headers=headers).status_code == 400
    assert server.http.post(path, headers={"content-encoding": "br"}).status_code == 415


def test_metrics_count_tokens_and_dropped_calls(shared_server):
    _, server = shared_server
    calls = [make_call(service="metered"), make_call(service="metered", start_us=5)]
    body = gzip.compress(b"".join(map(encode_record, calls)))
    for _ in range(2):
        server.http.post("/v1/spool", content=body, headers={"content-encoding": "gzip"})
    samples = {
        (sample.name, sample.labels.get("class")): sample.value
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        for sample in family.samples
        if sample.labels.get("service") == "metered"
    }
    assert samples["cachewatch_tokens_total", "cache_read"] == 8000
    assert samples["cachewatch_dropped_calls_total", None] == 1
    assert server.http.get("/healthz").json()["status"] == "ok"


@pytest.mark.parametrize("query", ["by=colour", "since=soon", "featur=reply"])
def test_api_error_names_invalid_query_parameter(shared_server, query):
    response = shared_server[1].http.get(f"/api/report?{query}")
    assert response.status_code == 400
    assert query.partition("=")[0] in response.text


def test_data_directory_is_accessible_only_to_owner(shared_server):
    cli_runner, _ = shared_server
    for path in (cli_runner.data_directory, *cli_runner.data_directory.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_operation_of_another_protocol_version_is_rejected(cli_runner):
    server = cli_runner.start_server()
    request = msgspec.msgpack.encode({})
    current_response = server.http.post("/api/operations/v2.alerts.list_alerts", content=request)
    unversioned_response = server.http.post("/api/operations/alerts.list_alerts", content=request)
    assert (current_response.status_code, unversioned_response.status_code) == (200, 404)
    assert "restart `cachewatch serve`" in unversioned_response.text
