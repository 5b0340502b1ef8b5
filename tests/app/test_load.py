"""Under load the server decodes in worker processes, drops no calls and still notifies."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import pytest

from cachewatch.call import get_now_us
from cachewatch_app.server import periodic_tasks
from cachewatch_ingest import otlp
from tests.support import otlp_load
from tests.support.calls import make_regression_log
from tests.support.destinations import WebhookMock
from tests.support.measurement import list_child_pids
from tests.support.processes import wait_until

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.cpu_count() == 1, reason="needs /proc and two cores"
)


@contextmanager
def apply_load(server):
    """Send OTLP requests in a thread, and yield a future of the acknowledged span count."""
    stop_event = threading.Event()
    bodies = takewhile(
        lambda _: not stop_event.is_set(), otlp_load.generate_requests(10_000, max_duration_s=90)
    )
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(otlp_load.send_requests, server.url, bodies)
        finally:
            stop_event.set()


def list_active_decoder_pids(server):
    """Return the child processes that have decoded requests."""
    return [
        pid for pid in list_child_pids(server.process.pid) if read_written_bytes(pid) > 1_000_000
    ]


def read_written_bytes(pid):
    return int(Path(f"/proc/{pid}/io").read_text().partition("wchar:")[2].split()[0])


def is_running(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError:
        return False


def test_killed_decoder_drops_no_calls_and_killed_server_leaves_no_decoders(cli_runner):
    server = cli_runner.start_server()
    assert list_child_pids(server.process.pid) == []
    with apply_load(server) as span_count_future:
        wait_until(lambda: len(list_active_decoder_pids(server)) == 2)
        headers = {"content-type": otlp.PROTOBUF_MEDIA_TYPE}
        invalid_response = server.http.post(
            "/v1/traces", content=b"\xff" * 100_000, headers=headers
        )
        os.kill(list_active_decoder_pids(server)[0], signal.SIGKILL)
        time.sleep(0.5)
    assert invalid_response.status_code == 400
    assert server.get_report()["total"]["calls"] == span_count_future.result()
    child_pids = list_child_pids(server.process.pid)
    server.process.kill()
    assert child_pids
    wait_until(lambda: not any(map(is_running, child_pids)), 10)


def test_starting_decoders_ignore_sigint(cli_runner):
    server = cli_runner.start_server()
    with apply_load(server):
        for pid in wait_until(
            lambda: len(pids := list_child_pids(server.process.pid)) > 1 and pids
        ):
            os.kill(pid, signal.SIGINT)
        wait_until(lambda: list_active_decoder_pids(server))
    assert "KeyboardInterrupt" not in server.log_path.read_text()


def test_notification_is_sent_while_server_is_saturated(cli_runner):
    with WebhookMock() as webhook:
        server = cli_runner.start_server(
            CACHEWATCH_WEBHOOK_URL=webhook.url, CACHEWATCH_WEBHOOK_SECRET=webhook.secret
        )
        with apply_load(server) as span_count_future:
            wait_until(lambda: list_active_decoder_pids(server))
            server.http.post(
                "/v1/calls", content=make_regression_log(get_now_us())
            ).raise_for_status()
            wait_until(lambda: any(b'"reply"' in request.body for request in webhook.requests))
            assert not span_count_future.done()


def test_periodic_task_runs_after_max_deferral(monkeypatch):
    monkeypatch.setattr(periodic_tasks, "_MAX_DEFERRAL_S", 0.5)
    run_times_s = []
    task = periodic_tasks.PeriodicTask(
        "record-time", 0.01, lambda: run_times_s.append(time.monotonic()), lambda: True
    )
    task.start()
    wait_until(lambda: len(run_times_s) >= 2)
    task.stop()
    assert run_times_s[1] - run_times_s[0] >= 0.5
