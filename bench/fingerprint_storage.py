"""Disk usage and command times for fingerprinted calls with 20 tools and 40 messages."""

import random
from contextlib import closing
from itertools import islice
from pathlib import Path

import duckdb

from bench.why_speed import generate_conversation_calls
from cachewatch.fingerprint import fill_fingerprint
from cachewatch.spool_format import encode_record
from cachewatch_ingest.store.call_store import DATABASE_FILE
from tests.support.measurement import (
    measure_directory_bytes,
    measure_memory_mb,
    measure_wall_time_s,
)
from tests.support.processes import CliRunner

CALL_COUNT = 2_000_000
CALLS_PER_STAGE = 500_000
COMMANDS = ("report", "why", "doctor", "compare v1 v2", "alerts replay", "export calls.parquet")


def generate_spool_records():
    rng = random.Random(0)
    for index, (call, request) in enumerate(generate_conversation_calls(CALL_COUNT, 400)):
        call.id, call.trace_key = f"msg_{rng.randbytes(12).hex()}", rng.getrandbits(63)
        call.duration_ms, call.ttft_ms = round(rng.uniform(900, 9000), 3), rng.uniform(9, 900)
        call.output_tokens, call.version = rng.randrange(700), f"v{1 + 2 * index // CALL_COUNT}"
        fill_fingerprint(call, request)
        yield encode_record(call)


def time_command_s(cli_runner: CliRunner, command: str) -> float:
    return measure_wall_time_s(
        lambda: cli_runner.run(*command.split(), "--since=2020-01-01").check_returncode()
    )


def benchmark_storage(directory: Path) -> tuple[float, float]:
    """Print each stage's results. Return bytes per call of the data directory and `calls` table."""
    with closing(CliRunner(directory)) as cli_runner:
        records = generate_spool_records()
        for stored_count in range(CALLS_PER_STAGE, CALL_COUNT + 1, CALLS_PER_STAGE):
            server, stage_records = cli_runner.start_server(), islice(records, CALLS_PER_STAGE)
            while body := b"".join(islice(stage_records, 1000)):
                server.http.post("/v1/spool", content=body).raise_for_status()
            for path in ("/api/report", "/api/why", "/api/alerts"):
                server.http.get(path, timeout=600).raise_for_status()
            if stored_count == CALL_COUNT:
                for command in COMMANDS:
                    elapsed_s = time_command_s(cli_runner, command)
                    print(f"{command}, {stored_count:,} calls: {elapsed_s:.1f} s")
            peak_mb = measure_memory_mb(server.process.pid, "VmHWM")
            server.stop()
            directory_bytes = measure_directory_bytes(cli_runner.data_directory)
            print(
                f"{stored_count:,} calls with fingerprints: "
                f"{directory_bytes / stored_count:.0f} bytes per call, peak {peak_mb:,.0f} MB"
            )
    table_copy_path = directory / "calls.duckdb"
    with duckdb.connect(table_copy_path) as db:
        db.execute(f"ATTACH '{cli_runner.data_directory / DATABASE_FILE}' AS stored (READ_ONLY)")
        db.execute("COPY FROM DATABASE stored TO calls (SCHEMA)")
        db.execute("INSERT INTO calls.main.calls FROM stored.calls")
    return directory_bytes / CALL_COUNT, table_copy_path.stat().st_size / CALL_COUNT
