"""Acknowledged calls survive backups, killed processes and disk errors."""

import json
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachewatch.call import DAY_US, get_now_us
from cachewatch.spool_format import encode_record
from cachewatch_app.data_directory_lock import DataDirectoryLock
from cachewatch_ingest.timestamps import format_time
from tests.support.calls import make_call, make_log_line
from tests.support.processes import wait_until


def post_calls(server, call_count, **fields):
    body = b"".join(encode_record(make_call(**fields)) for _ in range(call_count))
    return server.http.post("/v1/spool", content=body)


def test_backup_under_load_opens_as_data_directory(cli_runner):
    server = cli_runner.start_server()
    post_calls(server, 100)
    stop_event = threading.Event()

    def post_until_stopped():
        for _ in range(2000):
            assert post_calls(server, 100).is_success
            if stop_event.wait(0.02):
                return

    with ThreadPoolExecutor() as pool:
        load_future = pool.submit(post_until_stopped)
        result = cli_runner.run("backup", "copy")
        stop_event.set()
        load_future.result()
    assert result.returncode == 0, result.stderr
    backup_directory = cli_runner.working_directory / "copy"
    total = cli_runner.run_json("report", CACHEWATCH_DATA=str(backup_directory))["total"]
    assert total["calls"] >= 100
    assert (total["calls"] % 100, total["hit_ratio"]) == (0, 0.8)
    assert (backup_directory / "hash.key").read_text() == (
        cli_runner.data_directory / "hash.key"
    ).read_text()
    assert "not empty" in cli_runner.run("backup", "copy").stderr


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_server_returns_503_on_full_disk_and_recovers(cli_runner):
    server = cli_runner.start_server()
    assert post_calls(server, 10).is_success
    unlimited = (resource.RLIM_INFINITY, resource.RLIM_INFINITY)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1_000_000, unlimited[1]))
    acknowledged_count = 10
    for _ in range(100):
        if not (response := post_calls(server, 1000)).is_success:
            break
        acknowledged_count += 1000
    assert (response.status_code, "retry-after" in response.headers) == (503, True)
    assert server.http.get("/healthz").status_code == 503
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
    wait_until(lambda: post_calls(server, 10).is_success)
    wait_until(lambda: server.http.get("/healthz").is_success)
    server.process.kill()
    server.process.wait()
    assert cli_runner.run_json("report")["total"]["calls"] == acknowledged_count + 10


def test_calls_are_deleted_only_when_retention_is_set(cli_runner):
    ages_days = (400, 20, -200)  # The last is from an app whose clock runs far ahead.
    lines = [make_log_line(time=format_time(get_now_us() - days * DAY_US)) for days in ages_days]
    server = cli_runner.start_server()
    server.http.post("/v1/calls", content="\n".join(map(json.dumps, lines)))
    assert server.get_report()["total"]["calls"] == 3
    server.stop()
    (cli_runner.working_directory / "cachewatch.toml").write_text("retention_days = 30")
    server = cli_runner.start_server()
    wait_until(lambda: server.get_report()["total"]["calls"] == 2)
    assert server.get_report(since="30d")["total"]["calls"] == 2


def test_server_and_commands_wait_for_data_directory_lock(cli_runner):
    directory_lock = DataDirectoryLock(cli_runner.data_directory)
    assert directory_lock.try_acquire()
    server = cli_runner.spawn_server()
    with ThreadPoolExecutor() as pool:
        reports = [pool.submit(cli_runner.run_json, "report") for _ in range(3)]
        wait_until(lambda: "Waiting for another" in server.log_path.read_text())
        time.sleep(0.2)
        assert not any(report.done() for report in reports)
        directory_lock.close()
        assert [report.result()["total"]["calls"] for report in reports] == [0, 0, 0]
    assert server.wait_until_ready().get_report()["total"]["calls"] == 0


def test_corrupt_database_is_reported_and_not_modified(cli_runner):
    cli_runner.data_directory.mkdir()
    database_path = cli_runner.data_directory / "cachewatch.duckdb"
    database_path.write_bytes(b"not a database" * 1000)
    result = cli_runner.run("report")
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert str(database_path) in result.stderr
    assert database_path.read_bytes() == b"not a database" * 1000
