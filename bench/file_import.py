"""Time of the whole `cachewatch import` command, compared with a loop that only parses the file.

Usage: python -m bench.file_import [--lines 500000] [--only call-log,csv]
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cachewatch_ingest.timestamps import format_time
from tests.support.processes import make_clean_environment

START_US = 1_796_000_000_000_000
MODEL = "claude-sonnet-4-5"
CALL_INTERVAL_US = 1_234_000
SPANS_PER_DOCUMENT = 100
JSON_BASELINE_SCRIPT = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
CSV_BASELINE_SCRIPT = (
    "import csv, sys\nfor row in csv.DictReader(open(sys.argv[1], newline='')): pass"
)

type SampleLine = dict[str, Any]


class ProcessResourceUsage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def generate_call_log_lines(line_count: int) -> Iterator[SampleLine]:
    rng = random.Random(1)
    for index in range(line_count):
        read_tokens = rng.randrange(2_000, 90_000)
        yield {
            "time": format_time(START_US + index * CALL_INTERVAL_US),
            "id": f"msg_{rng.getrandbits(96):024x}",
            "service": "shop",
            "feature": f"feature-{rng.randrange(12)}",
            "version": f"v{index * 20 // line_count}",
            "environment": "prod",
            "conversation": f"c{index // 8}",
            "provider": "anthropic",
            "model": MODEL,
            "prompt_hash": f"{rng.randrange(40):04x}",
            "duration_ms": rng.randrange(400, 9_000),
            "ttft_ms": rng.randrange(100, 400),
            "usage": {
                "input_tokens": rng.randrange(900),
                "cache_creation_input_tokens": rng.randrange(2_000),
                "cache_read_input_tokens": read_tokens,
                "output_tokens": rng.randrange(1, 700),
            },
        }


def generate_lines_without_ids(line_count: int) -> Iterator[SampleLine]:
    for line in generate_call_log_lines(line_count):
        del line["id"]
        yield line


def generate_claude_code_lines(line_count: int) -> Iterator[SampleLine]:
    for index, line in enumerate(generate_call_log_lines(line_count // 3)):
        common_fields = {
            "timestamp": line["time"],
            "sessionId": "s",
            "cwd": "/src/shop",
            "version": "2.1",
        }
        content = [{"type": "text", "text": "word " * 100}]
        yield {"type": "user", "uuid": f"u{index}", "message": {"content": content}} | common_fields
        response = {"id": line["id"], "model": MODEL, "usage": line["usage"], "content": content}
        for _ in range(2):
            yield {
                "type": "assistant",
                "parentUuid": f"u{index}",
                "message": response,
            } | common_fields


def generate_codex_lines(line_count: int) -> Iterator[SampleLine]:
    yield {"type": "session_meta", "payload": {"id": "s", "cwd": "/src/shop"}}
    yield {"type": "turn_context", "payload": {"model": "gpt-5"}}
    last_usage = {"input_tokens": 9_000, "cached_input_tokens": 8_000, "output_tokens": 50}
    for index, line in enumerate(generate_call_log_lines(line_count // 3), 1):
        for kind in ("function_call", "function_call_output"):
            item = {"type": kind, "text": "word " * 100}
            yield {"type": "response_item", "timestamp": line["time"], "payload": item}
        total_usage = {name: tokens * index for name, tokens in last_usage.items()}
        info = {"last_token_usage": last_usage, "total_token_usage": total_usage}
        token_count_event = {"type": "token_count", "info": info}
        yield {"type": "event_msg", "timestamp": line["time"], "payload": token_count_event}


def generate_pi_lines(line_count: int) -> Iterator[SampleLine]:
    for index, line in enumerate(generate_call_log_lines(line_count // 2)):
        usage = {"input": 4, "output": 90, "cacheRead": 9_000, "cacheWrite": index % 900}
        response = {"role": "assistant", "model": MODEL, "usage": usage, "timestamp": line["time"]}
        for message in (response, {"role": "toolResult"}):
            message_with_content = message | {"content": [{"type": "text", "text": "word " * 100}]}
            yield {"type": "message", "timestamp": line["time"], "message": message_with_content}


def generate_otlp_lines(line_count: int) -> Iterator[SampleLine]:
    spans = []
    for index, line in enumerate(generate_call_log_lines(line_count // 5), 1):
        string_attributes = {
            "operation.name": "chat",
            "request.model": MODEL,
            "response.id": line["id"],
        }
        token_counts = {
            "input_tokens": 10_000,
            "cache_read.input_tokens": 8_000,
            "output_tokens": 50,
        }
        start_ns = (START_US + index * CALL_INTERVAL_US) * 1000
        attributes = [
            {"key": f"gen_ai.{name}", "value": {"stringValue": value}}
            for name, value in string_attributes.items()
        ]
        attributes += [
            {"key": f"gen_ai.usage.{name}", "value": {"intValue": str(tokens)}}
            for name, tokens in token_counts.items()
        ]
        spans.append(
            {"traceId": f"{index:032x}", "spanId": f"{index:016x}", "name": "chat", "kind": 3}
            | {"startTimeUnixNano": str(start_ns), "endTimeUnixNano": str(start_ns + 10**9)}
            | {"attributes": attributes}
        )
        if len(spans) == SPANS_PER_DOCUMENT:
            yield {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}
            spans = []


GENERATOR_BY_FORMAT: dict[str, Callable[[int], Iterator[SampleLine]]] = {
    "call-log": generate_call_log_lines,
    "call-log-without-ids": generate_lines_without_ids,
    "csv": generate_call_log_lines,
    "claude-code": generate_claude_code_lines,
    "codex": generate_codex_lines,
    "pi": generate_pi_lines,
    "otlp": generate_otlp_lines,
}


def write_sample(format_name: str, path: Path, line_count: int) -> None:
    with path.open("w", newline="") as file:
        if format_name != "csv":
            file.writelines(
                json.dumps(line) + "\n" for line in GENERATOR_BY_FORMAT[format_name](line_count)
            )
            return
        writer = csv.writer(file)
        for index, line in enumerate(generate_call_log_lines(line_count)):
            line |= line.pop("usage")
            writer.writerows([line, line.values()] if index == 0 else [line.values()])


def measure_process(*arguments: str, data_directory: Path) -> ProcessResourceUsage:
    start_s = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=make_clean_environment(CACHEWATCH_DATA=data_directory),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`python {' '.join(arguments)}` failed with wait status {status}")
    wall_s = time.perf_counter() - start_s
    return ProcessResourceUsage(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def benchmark_format(format_name: str, line_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        sample_path, data_directory = Path(directory, "sample"), Path(directory, "data")
        write_sample(format_name, sample_path, line_count)
        script = CSV_BASELINE_SCRIPT if format_name == "csv" else JSON_BASELINE_SCRIPT
        baseline = measure_process("-c", script, str(sample_path), data_directory=data_directory)
        for label in (format_name, "  second import"):
            measured = measure_process(
                "-m", "cachewatch_app", "import", str(sample_path), data_directory=data_directory
            )
            wall_ratio = measured.wall_s / baseline.wall_s
            cpu_ratio = measured.cpu_s / baseline.cpu_s
            print(
                f"{label:22}{baseline.wall_s:8.2f}{measured.wall_s:10.2f}{wall_ratio:7.1f}"
                f"{baseline.cpu_s:10.2f}{measured.cpu_s:12.2f}{cpu_ratio:7.1f}"
                f"{measured.peak_mb:9.0f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=500_000)
    parser.add_argument("--only", default=",".join(GENERATOR_BY_FORMAT))
    arguments = parser.parse_args()
    print("The OTLP sample has --lines / 5 spans. Target ratio for call-log at 500,000 lines: 3.0")
    for line_count in (arguments.lines // 10, arguments.lines):
        title = f"{line_count:,} lines"
        print(f"{title:22}  loop s  import s  ratio  loop CPU  import CPU  ratio  peak MB")
        for format_name in arguments.only.split(","):
            benchmark_format(format_name, line_count)


if __name__ == "__main__":
    main()
