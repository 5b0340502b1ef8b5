"""CPU time of `whatif` by call count, feature count and conversation length."""

import tempfile
from contextlib import closing
from pathlib import Path

from cachewatch.call import SECOND_US, Call
from cachewatch.fingerprint import fill_fingerprint
from cachewatch_analysis import misses
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.whatif import PAGE_MAX_REPLAYED_CALLS, compare_scenarios
from cachewatch_ingest.store import CallStore
from tests.support.calls import NOON_US
from tests.support.measurement import measure_cpu_time_s

CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
SYSTEM_BLOCKS = [{"type": "text", "text": "rule" * 2000, **CACHE_BREAKPOINT}]


def make_chat_call(call_index: int, feature_count: int, turn_count: int) -> Call:
    conversation_index, turn_index = divmod(call_index, turn_count)
    call = Call(
        id=str(call_index),
        start_us=NOON_US + call_index * SECOND_US,
        feature=f"f{conversation_index % feature_count}",
        provider="anthropic",
        model="claude-sonnet-4-5",
        uncached_tokens=0,
        cache_read_tokens=2000 + 4 * turn_index,
        cache_write_tokens=4,
    )
    messages = [
        {"role": "user", "content": f"{conversation_index:08}{message_index:08}"}
        for message_index in range(turn_index + 1)
    ]
    fill_fingerprint(call, {"system": SYSTEM_BLOCKS, "messages": messages, **CACHE_BREAKPOINT})
    return call


def benchmark_whatif(call_count: int, feature_count: int, turn_count: int) -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(CallStore.open(Path(directory))) as store,
    ):
        store.add_calls(
            [make_chat_call(index, feature_count, turn_count) for index in range(call_count)]
        )
        analysis_context = AnalysisContext(store)
        misses.refresh_classifications(analysis_context)
        feature_filter = CallFilter().with_labels(feature=("f0",))
        compare_scenarios(analysis_context, feature_filter, 1)  # Warm-up.
        total_s = measure_cpu_time_s(lambda: compare_scenarios(analysis_context, CallFilter()))
        page_s = measure_cpu_time_s(
            lambda: compare_scenarios(analysis_context, feature_filter, PAGE_MAX_REPLAYED_CALLS)
        )
    print(
        f"{call_count:>7,} calls {feature_count:>5,} features {turn_count:>5,} turns: "
        f"{total_s / call_count * 1e6:4.0f} CPU µs per call; one feature's page {page_s:.2f} CPU s"
    )


def main() -> None:
    benchmark_whatif(call_count=5_000, feature_count=1, turn_count=10)
    benchmark_whatif(call_count=50_000, feature_count=1, turn_count=10)
    benchmark_whatif(call_count=50_000, feature_count=1000, turn_count=10)
    benchmark_whatif(call_count=3_000, feature_count=1, turn_count=1000)


if __name__ == "__main__":
    main()
