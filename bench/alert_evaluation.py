"""CPU time of live alert evaluation, and of a replay compared with a scan of the same calls."""

import random
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from cachewatch.call import DAY_US, MINUTE_US, SECOND_US, Call, get_now_us
from cachewatch_alerts.evaluation.replay import replay_calls
from cachewatch_alerts.notification.config import AlertsConfig
from cachewatch_alerts.service import AlertService
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store import CallStore
from tests.support.measurement import measure_cpu_time_s

CALLS_PER_CYCLE = 10_000
CYCLE_COUNT = 35
LIVE_FEATURE_COUNTS = (10, 1000)
REPLAY_CALL_COUNTS = (50_000, 500_000)


def generate_calls(
    first_id: int, call_count: int, start_us: int, duration_us: int, feature_count: int
) -> list[Call]:
    """Return healthy calls, evenly spaced over `duration_us`, of which 3% are cache misses."""
    rng = random.Random(first_id)
    calls = []
    for index in range(call_count):
        read_tokens = 0 if rng.random() < 0.03 else 9000
        calls.append(
            Call(
                id=str(first_id + index),
                start_us=start_us + duration_us * index // call_count,
                service="shop",
                feature=f"feature-{rng.randrange(feature_count)}",
                version="v1",
                conversation=str((first_id + index) // (5 * feature_count)),
                provider="anthropic",
                model="claude-sonnet-4-5",
                duration_ms=rng.uniform(200, 900),
                uncached_tokens=rng.randrange(100, 1000),
                cache_read_tokens=read_tokens,
                cache_write_tokens=9000 - read_tokens,
                output_tokens=100,
                prompt_hash="steady",
            )
        )
    return calls


def benchmark_live_evaluation(analysis_context: AnalysisContext, feature_count: int) -> None:
    now_us = get_now_us() - 2 * MINUTE_US
    cycle_times_s = []
    with closing(AlertService(analysis_context, AlertsConfig(), "")) as service:
        for cycle_index in range(CYCLE_COUNT):
            first_id = cycle_index * CALLS_PER_CYCLE
            calls = generate_calls(first_id, CALLS_PER_CYCLE, now_us, SECOND_US, feature_count)
            analysis_context.store.add_calls(calls)
            now_us += SECOND_US
            cycle_times_s.append(measure_cpu_time_s(partial(service.run_cycle, now_us)))
        idle_cycle_s = measure_cpu_time_s(partial(service.run_cycle, now_us))
    calls_per_cpu_s = CYCLE_COUNT * CALLS_PER_CYCLE / sum(cycle_times_s)
    print(
        f"Live, {feature_count:,} features: {calls_per_cpu_s:,.0f} calls per CPU second; "
        f"slowest cycle {max(cycle_times_s):.2f} s; idle cycle {idle_cycle_s * 1000:.1f} ms"
    )


def benchmark_history_replay(analysis_context: AnalysisContext, call_count: int) -> None:
    store = analysis_context.store
    store.add_calls(generate_calls(0, call_count, get_now_us() - 8 * DAY_US, 7 * DAY_US, 20))
    scan_s = measure_cpu_time_s(lambda: sum(map(len, store.scan_calls())))
    replay_s = measure_cpu_time_s(lambda: replay_calls(analysis_context, CallFilter()))
    with closing(AlertService(analysis_context, AlertsConfig(), "")) as service:
        backlog_s = measure_cpu_time_s(service.wait_until_evaluated)
    print(
        f"{call_count:,} calls: replay {replay_s:.1f} CPU s ({replay_s / scan_s:.1f} times a "
        f"scan); evaluation as history {backlog_s:.1f} CPU s"
    )


def main() -> None:
    for run_benchmark, sizes in (
        (benchmark_live_evaluation, LIVE_FEATURE_COUNTS),
        (benchmark_history_replay, REPLAY_CALL_COUNTS),
    ):
        for size in sizes:
            with (
                tempfile.TemporaryDirectory() as directory,
                closing(CallStore.open(Path(directory))) as store,
            ):
                run_benchmark(AnalysisContext(store), size)


if __name__ == "__main__":
    main()
