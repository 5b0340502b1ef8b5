"""Crash recovery: the server is killed repeatedly while several apps send calls to it."""

import random
import subprocess
import sys
import time

from tests.support.processes import TIMEOUT_S

KILL_COUNT = 20
APP_COUNT = 8
APP_SCRIPT = """
import pathlib, sys, time
import cachewatch

cachewatch.instrument(service=sys.argv[1])
call_count = 0
while call_count < 50_000 and not pathlib.Path("stop").exists():
    for _ in range(10):
        call_count += 1
        usage = {"input_tokens": 1, "cache_read_input_tokens": 9, "output_tokens": call_count}
        response = {"id": f"msg_{call_count}", "model": "own", "usage": usage}
        cachewatch.record(response, provider="vllm")
    time.sleep(0.2)
print(call_count)
sys.exit(not cachewatch.flush(60))
"""


def test_server_kills_neither_drop_nor_duplicate_calls(cli_runner):
    server = cli_runner.start_server()
    port = server.port
    apps = {}
    for app_index in range(APP_COUNT):
        name = f"app-{app_index}"
        # Each app has its own data directory, so every call must reach the server over HTTP.
        app_env = {
            "CACHEWATCH_ENDPOINT": server.url,
            "CACHEWATCH_DATA": str(cli_runner.working_directory / name),
        }
        apps[name] = subprocess.Popen(
            [sys.executable, "-c", APP_SCRIPT, name],
            env=cli_runner.env | app_env,
            cwd=cli_runner.working_directory,
            stdout=subprocess.PIPE,
        )
    rng = random.Random(1)
    stored_call_counts = set()
    try:
        for kill_index in range(KILL_COUNT):
            if kill_index % 5:
                server.wait_until_ready()
            time.sleep(rng.uniform(0, 0.8))  # Every fifth kill interrupts the start-up.
            if kill_index % 10 == 9:
                stored_call_counts.add(server.get_report()["total"]["calls"])
            server.process.kill()
            server.process.wait()
            server = cli_runner.spawn_server(port=port)
        server.wait_until_ready()
    finally:
        (cli_runner.working_directory / "stop").touch()
        sent_counts = {
            name: int(app.communicate(timeout=TIMEOUT_S)[0]) for name, app in apps.items()
        }

    assert [app.returncode for app in apps.values()] == [0] * APP_COUNT
    assert len(stored_call_counts) > 1, "no calls were stored between the kills"
    rows = server.get_report(by="service")["rows"]
    # A call's `output_tokens` is its sequence number, so their sum acts as a checksum.
    assert {row["service"]: (row["calls"], row["output_tokens"]) for row in rows} == {
        name: (count, count * (count + 1) // 2) for name, count in sent_counts.items()
    }
    assert "cachewatch_dropped_calls_total{" not in server.http.get("/metrics").text
