"""CPU time and disk usage of fingerprints, and the throughput of miss classification."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from cachewatch.call import SECOND_US, Call
from cachewatch.fingerprint import KeyedHasher, fill_fingerprint
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses import query_miss_findings
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store import CallStore
from tests.support.calls import NOON_US
from tests.support.measurement import measure_cpu_time_s, measure_directory_bytes
from tests.support.miss_simulation.generator import generate_text

_CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


def generate_conversation_calls(
    call_count: int, message_length: int, turn_count: int = 40
) -> Iterator[tuple[Call, bytes]]:
    """Yield calls and their request bodies, with 20 tools and `turn_count` messages on average.

    There are 50 concurrent conversations, or one if `turn_count` exceeds 40.
    """
    rng = random.Random(0)
    tools = [
        {"name": f"tool_{index}", "description": generate_text(message_length // 2, rng)}
        for index in range(20)
    ]
    system_prompt = generate_text(12 * message_length, rng)
    system = [{"type": "text", "text": system_prompt, **_CACHE_BREAKPOINT}]
    body_prefix = json.dumps({"model": "claude-sonnet-4-5", "tools": tools, "system": system})[:-1]
    histories: list[list[str]] = [[] for _ in range(50 if turn_count <= 40 else 1)]
    for index in range(call_count):
        history = rng.choice(histories)
        if len(history) >= 2 * turn_count:
            history.clear()
        read_tokens = (22 + max(len(history) - 1, 0)) * message_length // 4
        user_text = generate_text(message_length, rng)
        assistant_text = generate_text(message_length, rng)
        content = [{"type": "text", "text": user_text, **_CACHE_BREAKPOINT}]
        last_message = json.dumps({"role": "user", "content": content})
        body = f'{body_prefix}, "messages": [{", ".join([*history, last_message])}]}}'
        history.append(json.dumps({"role": "user", "content": user_text}))
        history.append(json.dumps({"role": "assistant", "content": assistant_text}))
        call = Call(
            id=str(index),
            start_us=NOON_US + index * SECOND_US // 2,
            provider="anthropic",
            model="claude-sonnet-4-5",
            ttft_ms=100,
            uncached_tokens=3,
            cache_read_tokens=read_tokens,
            cache_write_tokens=(21 + len(history)) * message_length // 4 - read_tokens,
        )
        yield call, body.encode()


def benchmark_fingerprinting(label: str, traffic: Iterator[tuple[Call, bytes]]) -> list[Call]:
    """Print the CPU time per fingerprint, and return the fingerprinted calls."""
    calls, fingerprint_ns, total_bytes = [], 0, 0
    for call, body in traffic:
        start_ns = time.thread_time_ns()
        fill_fingerprint(call, body)
        fingerprint_ns += time.thread_time_ns() - start_ns
        total_bytes += len(body)
        calls.append(call)
    hasher, copies = KeyedHasher(b"secret"), [replace(call) for call in calls]
    keyed_hash_s = measure_cpu_time_s(lambda: [hasher.apply_key(call) for call in copies])
    print(
        f"{label}, {total_bytes / len(calls) / 1000:,.0f} KB: "
        f"fingerprint {fingerprint_ns / len(calls) / 1000:,.0f} µs, "
        f"keyed hashing {keyed_hash_s / len(calls) * 1e6:.1f} µs"
    )
    return calls


def benchmark_classification(label: str, calls: list[Call]) -> None:
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        with closing(CallStore.open(directory)) as store:
            store.add_calls(calls)
        unclassified_bytes = measure_directory_bytes(directory)
        with closing(CallStore.open(directory)) as store:
            analysis_context = AnalysisContext(store)
            analysis_context.prices.get_rates(calls[0])  # Loads the prices before the timing.
            query_findings = partial(query_miss_findings, analysis_context, CallFilter())
            first_query_s = measure_cpu_time_s(query_findings)
            second_query_s = measure_cpu_time_s(query_findings)
        classified_bytes = measure_directory_bytes(directory)
    print(
        f"{label}: {len(calls) / first_query_s:,.0f} calls classified per second, "
        f"second query {second_query_s * 1000:.0f} ms; "
        f"{unclassified_bytes / len(calls):.0f} bytes per call on disk, "
        f"{classified_bytes / len(calls):.0f} with classifications"
    )


def main() -> None:
    benchmark_fingerprinting("20 tools, 40 messages", generate_conversation_calls(4000, 1600))
    benchmark_fingerprinting("1,000 turns", generate_conversation_calls(1000, 200, turn_count=1000))
    calls = benchmark_fingerprinting(
        "20 tools, 40 short messages", generate_conversation_calls(40_000, 300)
    )
    benchmark_classification("With fingerprints", calls)
    usage_only_calls = [
        replace(
            call,
            id=f"{copy_index}/{call.id}",
            start_us=call.start_us + copy_index * 10**11,
            fingerprint=None,
        )
        for copy_index in range(4)
        for call in calls
    ]
    benchmark_classification("Usage only", usage_only_calls)
    unique_hash_calls = [
        replace(call, prompt_hash=call.id, cache_read_tokens=0, cache_write_tokens=2000)
        for call in usage_only_calls
    ]
    benchmark_classification("Unique prompt hash per call", unique_hash_calls)


if __name__ == "__main__":
    main()
