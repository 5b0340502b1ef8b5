"""Delivery from app subprocesses when the server or the disk fails."""

import socket
import stat

import pytest

from cachewatch.spool_format import decode_records
from tests.collector.hook.fake_server import ACCEPTED_RESPONSE, NO_RESPONSE, FakeSpoolServer
from tests.collector.hook.instrumented_app import read_spool_bytes, wait_for_success
from tests.support.processes import wait_until


@pytest.fixture
def server():
    with FakeSpoolServer() as spool_server:
        yield spool_server


@pytest.fixture
def closed_url():
    with socket.socket() as reserved_socket:  # Bound but not listening, so connections are refused.
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"


def test_app_without_endpoint_writes_calls_to_private_spool(app):
    assert app.run_script("cachewatch.instrument(); record_calls(3)") == ("", "")
    assert [call.service for call in app.read_calls()] == ["shop"] * 3
    for path in [app.data_directory, *app.data_directory.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_export_to_loopback_bypasses_proxy_and_logs_nothing(app, server, closed_url):
    code = f"""
        import logging
        logging.basicConfig(level=logging.INFO)
        cachewatch.instrument(endpoint="{server.url}/", token="t0ken")
        cachewatch.instrument()
        record_calls(3)
        print(cachewatch.flush(60), flush=True)
        os.kill(os.getpid(), 9)
    """
    process = app.start_script(
        code, http_proxy=closed_url, HTTP_PROXY=closed_url, no_proxy="", NO_PROXY=""
    )
    assert process.communicate() == ("True\n", "")
    assert len(server.get_calls()) == 3
    assert server.authorization_headers == {"Bearer t0ken"}


@pytest.mark.parametrize(
    ("response", "expected_warning"),
    [
        ((401, {}, b""), "CACHEWATCH_TOKEN"),
        ((200, {}, b"<html>Please sign in</html>"), "CACHEWATCH_ENDPOINT"),
        ((503, {"Retry-After": "30"}, b""), "busy"),
    ],
)
def test_rejected_export_warns_once_and_next_process_sends_the_calls(
    app, server, response, expected_warning
):
    server.default_response = response
    code = "record_calls(); print(cachewatch.flush(20)); record_calls(2)"
    stdout, stderr = app.run_script(code, CACHEWATCH_ENDPOINT=server.url)
    assert (stdout, stderr.count(expected_warning), stderr.count("\n")) == ("False\n", 1, 1)

    server.default_response = ACCEPTED_RESPONSE
    app.run_script("cachewatch.instrument(); cachewatch.flush(60)", CACHEWATCH_ENDPOINT=server.url)
    assert len(server.get_calls()) == 3
    assert read_spool_bytes(app.data_directory) == b""


def test_calls_spooled_for_unreachable_endpoint_are_sent_to_new_endpoint(app, server, closed_url):
    app.run_script("record_calls(2)", CACHEWATCH_ENDPOINT=closed_url)
    app.start_script("cachewatch.instrument(); time.sleep(90)", CACHEWATCH_ENDPOINT=server.url)
    wait_until(lambda: len(server.get_calls()) == 2)


def test_flush_retries_response_with_retry_after_header(app, server):
    server.queued_responses = [(429, {"Retry-After": "1"}, b"")] * 2
    stdout, _ = app.run_script(
        "record_calls(); print(cachewatch.flush(60))", CACHEWATCH_ENDPOINT=server.url
    )
    assert (stdout, len(server.get_calls())) == ("True\n", 1)


def test_unresponsive_server_blocks_neither_exit_nor_spooling(app, server):
    server.default_response = NO_RESPONSE
    killed_process = app.start_script(
        "record_calls(2); time.sleep(90)", CACHEWATCH_ENDPOINT=server.url
    )
    wait_until(lambda: len(app.read_calls()) == 2)
    killed_process.kill()
    code = """
        import atexit
        atexit.register(lambda: print(time.monotonic() - script_end_s))
        record_calls(3)
        script_end_s = time.monotonic()
    """
    exit_delay_s, _ = app.run_script(code, CACHEWATCH_ENDPOINT=server.url)
    assert float(exit_delay_s) < 10  # The HTTP request times out after 15 s.
    assert len(app.read_calls()) == 5


def test_calls_are_buffered_in_memory_when_spool_is_not_writable(app, server):
    app.data_directory.write_text("a file instead of a directory")
    server.default_response = (500, {}, b"")
    process = app.start_script("record_calls(3); time.sleep(90)", CACHEWATCH_ENDPOINT=server.url)
    wait_until(lambda: "cannot write" in process.stderr.readline())
    server.default_response = ACCEPTED_RESPONSE
    wait_until(lambda: len(server.get_calls()) == 3)


def count_spooled_and_dropped_calls(app):
    records = decode_records(read_spool_bytes(app.data_directory))
    return len(records.calls), sum(dropped.call_count for dropped in records.dropped_calls)


def test_full_disk_drops_and_counts_calls_over_the_buffer_limit(app):
    code = """
        import resource
        from cachewatch.recorder import export_buffer
        export_buffer.MAX_BUFFERED_BYTES = 50_000
        _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard_limit))
        for _ in range(10):
            record_calls(100)
            assert not cachewatch.flush(60)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard_limit, hard_limit))
    """
    app.run_script(code)
    spooled_count, dropped_count = count_spooled_and_dropped_calls(app)
    assert spooled_count + dropped_count == 1000 and spooled_count and dropped_count
    assert {dropped.reason for dropped in app.read_dropped_calls()} == {"spool not writable"}


def test_spool_enforces_size_limit_and_counts_dropped_calls(app):
    code = """
        with cachewatch.feature("x" * 1000):
            record_calls(3000)
        cachewatch.flush(60)
    """
    app.run_script(code, CACHEWATCH_SPOOL_MB=2)
    spooled_count, dropped_count = count_spooled_and_dropped_calls(app)
    assert spooled_count + dropped_count == 3000 and spooled_count and dropped_count
    assert len(read_spool_bytes(app.data_directory)) <= 2.25 * 2**20


def test_full_queue_drops_request_bodies_before_calls(app):
    code = """
        from cachewatch.recorder.fork_safety import fork_guard
        request = b'{"messages": [{"role": "user", "content": "%b"}]}' % (b"x" * 2**23)
        with fork_guard.lock:  # Blocks the encoder thread.
            record_calls(8, request)
            for _ in range(8):
                cachewatch.record(request)
        cachewatch.flush(60)
    """
    app.run_script(code)
    calls = app.read_calls()
    assert [bool(call.fingerprint) for call in calls[:8]] == [True] * 5 + [False] * 3
    assert [(dropped.reason, dropped.call_count) for dropped in app.read_dropped_calls()] == [
        ("queue full", 16 - len(calls))
    ]


def test_container_without_endpoint_warns_once(app, server):
    code = "cachewatch.instrument(); cachewatch.instrument(); record_calls(2)"
    _, stderr = app.run_script(code, KUBERNETES_SERVICE_HOST="set")
    assert stderr.count("CACHEWATCH_ENDPOINT") == 1
    assert (
        app.run_script(code, KUBERNETES_SERVICE_HOST="set", CACHEWATCH_ENDPOINT=server.url)[1] == ""
    )


def test_apps_with_and_without_an_endpoint_reach_the_real_server(app, cli_runner):
    server = cli_runner.start_server()
    processes = [
        app.start_script("record_calls(200)"),
        app.start_script(
            "record_calls(200)",
            CACHEWATCH_ENDPOINT=server.url,
            CACHEWATCH_DATA=app.working_directory / "separate-data",
        ),
    ]
    for process in processes:
        assert wait_for_success(process) == ("", "")
    wait_until(lambda: server.get_report()["total"]["calls"] == 400)
