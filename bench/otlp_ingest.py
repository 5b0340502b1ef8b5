"""The server compared with Arize Phoenix: start-up, idle memory, OTLP throughput and disk usage.

Phoenix binds its gRPC port on every interface, so the benchmark runs itself again in a network
namespace that has only loopback.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2
from playwright.sync_api import sync_playwright

from bench import fingerprint_storage
from bench.peer_environments import prepare_peer_interpreter
from cachewatch.call import get_now_us
from tests.support import otlp_load
from tests.support.calls import make_regression_log
from tests.support.measurement import (
    measure_directory_bytes,
    measure_memory_mb,
    measure_wall_time_s,
)
from tests.support.processes import CliRunner, make_clean_environment, wait_until

PHOENIX_REQUIREMENT = "arize-phoenix==23.6.*"
PHOENIX_REQUEST_COUNT = 6
CACHEWATCH_REQUEST_COUNT = 1000
IDLE_S = 5


class IngestMeasurements(NamedTuple):
    startup_s: float
    idle_mb: float
    spans_per_s: float
    bytes_per_span: float


def send_spans(url: str, request_count: int) -> int:
    """Send `request_count` OTLP requests to `url`, and return the acknowledged span count."""
    return otlp_load.send_requests(url, otlp_load.generate_requests(request_count))


def measure_phoenix(python: str, directory: Path) -> IngestMeasurements:
    url = "http://127.0.0.1:6006"
    env = make_clean_environment(
        PHOENIX_TELEMETRY_ENABLED="false",
        PHOENIX_ALLOW_EXTERNAL_RESOURCES="false",
        PHOENIX_HOST="127.0.0.1",
        PHOENIX_WORKING_DIR=directory,
    )

    def is_ready() -> bool:
        try:
            return httpx2.get(f"{url}/healthz", trust_env=False).is_success
        except httpx2.TransportError:
            return False

    def poll_stored_span_count() -> int:
        time.sleep(0.2)
        with closing(sqlite3.connect(f"file:{directory}/phoenix.db?mode=ro", uri=True)) as db:
            return db.execute("SELECT count(*) FROM spans").fetchone()[0]

    @contextmanager
    def run_phoenix() -> Generator[tuple[int, float]]:
        """Yield the server's pid and its start-up time in seconds."""
        command = [python, "-m", "phoenix.server.main", "serve"]
        with subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            try:
                yield process.pid, measure_wall_time_s(lambda: wait_until(is_ready, 300))
            finally:
                process.terminate()

    with run_phoenix():  # The first start runs the database migrations, so it is not measured.
        pass
    empty_database_bytes = measure_directory_bytes(directory)
    with run_phoenix() as (pid, startup_s):
        time.sleep(IDLE_S)
        idle_mb = measure_memory_mb(pid)
        start_s = time.perf_counter()
        span_count = send_spans(url, PHOENIX_REQUEST_COUNT)
        wait_until(lambda: poll_stored_span_count() >= span_count, 600)
        spans_per_s = span_count / (time.perf_counter() - start_s)
    bytes_per_span = (measure_directory_bytes(directory) - empty_database_bytes) / span_count
    return IngestMeasurements(startup_s, idle_mb, spans_per_s, bytes_per_span)


def measure_cachewatch(directory: Path) -> IngestMeasurements:
    with closing(CliRunner(directory)) as cli_runner:
        cli_runner.start_server().stop()
        start_s = time.perf_counter()
        server = cli_runner.start_server()
        startup_s = time.perf_counter() - start_s
        time.sleep(IDLE_S)
        idle_mb = measure_memory_mb(server.process.pid)
        start_s = time.perf_counter()
        span_count = send_spans(server.url, CACHEWATCH_REQUEST_COUNT)
        assert server.get_report()["total"]["calls"] == span_count
        spans_per_s = span_count / (time.perf_counter() - start_s)
    bytes_per_span = measure_directory_bytes(cli_runner.data_directory) / span_count
    return IngestMeasurements(startup_s, idle_mb, spans_per_s, bytes_per_span)


def measure_end_to_end_throughput(directory: Path) -> float:
    """Return spans per second with a dashboard open, including alerts and miss classification."""
    with closing(CliRunner(directory)) as cli_runner, sync_playwright() as playwright:
        server = cli_runner.start_server()
        send_spans(server.url, 1)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.url)
        page.locator(".js-plotly-plot").first.wait_for(timeout=60_000)
        start_s = time.perf_counter()
        span_count = send_spans(server.url, CACHEWATCH_REQUEST_COUNT)
        # Calls are evaluated in arrival order, so this alert fires after all spans are evaluated.
        server.http.post("/v1/calls", content=make_regression_log(get_now_us())).raise_for_status()
        server.http.get("/api/why", timeout=600).raise_for_status()
        wait_until(lambda: server.http.get("/api/alerts?feature=reply").json()["alerts"], 600)
        return span_count / (time.perf_counter() - start_s)


def compare_servers(phoenix_python: str) -> None:
    with tempfile.TemporaryDirectory() as root_directory:

        def make_directory() -> Path:
            return Path(tempfile.mkdtemp(dir=root_directory))

        phoenix = measure_phoenix(phoenix_python, make_directory())
        cachewatch = measure_cachewatch(make_directory())
        end_to_end_spans_per_s = measure_end_to_end_throughput(make_directory())
        bytes_per_call, table_bytes_per_call = fingerprint_storage.benchmark_storage(
            make_directory()
        )
    rows = [
        *zip(IngestMeasurements._fields, phoenix, cachewatch, strict=True),
        ("spans_per_s, end to end", phoenix.spans_per_s, end_to_end_spans_per_s),
        ("bytes, with fingerprint", phoenix.bytes_per_span, bytes_per_call),
        ("... calls table only", phoenix.bytes_per_span, table_bytes_per_call),
    ]
    print(f"{'':26}{'Phoenix':>10}{'cachewatch':>12}{'ratio':>10}")
    for name, phoenix_value, cachewatch_value in rows:
        ratio = cachewatch_value / phoenix_value
        print(f"{name:26}{phoenix_value:10,.1f}{cachewatch_value:12,.1f}{ratio:10.3f}")


def main() -> None:
    if python := os.environ.get("BENCH_PHOENIX_PYTHON"):
        active_links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
        assert not any(active_links), "expected a new network namespace with no interface up"
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        compare_servers(python)
    else:
        python = prepare_peer_interpreter("phoenix", PHOENIX_REQUIREMENT)
        subprocess.run(
            ["unshare", "--map-root-user", "--net", sys.executable, "-m", "bench.otlp_ingest"],
            env=os.environ | {"BENCH_PHOENIX_PYTHON": str(python)},
            check=True,
        )


if __name__ == "__main__":
    main()
