"""The server's memory usage and alert delay under sustained maximum OTLP load.

Usage: python -m bench.soak [MINUTES]
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path

from cachewatch.call import get_now_us
from tests.support import otlp_load
from tests.support.calls import make_regression_log
from tests.support.destinations import WebhookMock
from tests.support.measurement import (
    measure_directory_bytes,
    measure_memory_mb,
    measure_wall_time_s,
)
from tests.support.processes import CliRunner, wait_until

MAX_REQUEST_COUNT = 100_000
SAMPLE_COUNT = 10


def measure_alert_delay_s(server, webhook, service: str) -> float:
    """Post a regression for `service`, and return the seconds until `webhook` is notified."""
    call_log = make_regression_log(get_now_us(), service=service)
    server.http.post("/v1/calls", content=call_log).raise_for_status()
    quoted_service = f'"{service}"'.encode()

    def is_notified() -> bool:
        return any(quoted_service in request.body for request in webhook.requests)

    return measure_wall_time_s(lambda: wait_until(is_notified, 900))


def main() -> None:
    duration_s = 60 * float(sys.argv[1] if sys.argv[1:] else 20)
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(CliRunner(Path(directory))) as cli_runner,
        WebhookMock() as webhook,
        ThreadPoolExecutor(1) as pool,
    ):
        server = cli_runner.start_server(
            CACHEWATCH_WEBHOOK_URL=webhook.url, CACHEWATCH_WEBHOOK_SECRET=webhook.secret
        )
        start_s = time.monotonic()
        load_future = pool.submit(
            otlp_load.send_requests,
            server.url,
            otlp_load.generate_requests(MAX_REQUEST_COUNT, duration_s),
        )
        print("minutes       calls  memory MB  peak MB  disk MB  alert delay s")
        for sample_number in range(1, SAMPLE_COUNT + 1):
            delay_s = measure_alert_delay_s(server, webhook, f"regressed-{sample_number}")
            sample_time_s = start_s + sample_number * duration_s / SAMPLE_COUNT
            wait([load_future], sample_time_s - time.monotonic())
            call_count = server.get_report()["total"]["calls"]
            elapsed_minutes = (time.monotonic() - start_s) / 60
            memory_mb = measure_memory_mb(server.process.pid)
            peak_mb = measure_memory_mb(server.process.pid, "VmHWM")
            disk_mb = measure_directory_bytes(cli_runner.data_directory) / 2**20
            print(
                f"{elapsed_minutes:7.1f}{call_count:12,}{memory_mb:11,.0f}{peak_mb:9,.0f}"
                f"{disk_mb:9,.0f}{delay_s:15.0f}",
                flush=True,
            )
        calls_per_regression = len(make_regression_log(get_now_us()).splitlines())
        expected_call_count = load_future.result() + SAMPLE_COUNT * calls_per_regression
        assert server.get_report()["total"]["calls"] == expected_call_count
        print(server.log_path.read_text().partition("\n")[2], end="")


if __name__ == "__main__":
    main()
