"""`DedupIndex` skips most duplicate searches for live calls, without changing what is stored."""

import random
from contextlib import closing
from operator import attrgetter

import pytest
from msgspec.structs import replace

from cachewatch.call import SECOND_US, CallFlag, SourceLayer
from cachewatch_ingest.store import CallStore, call_store, dedup_index
from tests.support.calls import NOON_US, make_call
from tests.support.file_imports import read_stored_calls


def make_calls_with_duplicates(rng, call_count):
    """Return the records of `call_count` calls, in a randomly delayed arrival order.

    Some calls are resent, are completed later, have two or three sources, or share a trace.
    """
    arrivals = []
    for index in range(call_count):
        call = make_call(
            start_us=NOON_US + index * SECOND_US,
            duration_ms=900.0,
            uncached_tokens=index + 1,
            source="wire",
            distance=SourceLayer.WIRE.value,
            trace_key=rng.choice([None, rng.getrandbits(63), (index // 4) << 20]),
        )
        duplicates = [call]
        if rng.random() < 0.2:
            duplicates.append(replace(call, output_tokens=rng.choice([50, 99])))
        for source in (SourceLayer.SDK, SourceLayer.FRAMEWORK):
            if call.trace_key is not None and rng.random() < 0.3:
                source_fields = {
                    "source": source.name,
                    "distance": source.value,
                    "flags": CallFlag.LOCAL_ID,
                }
                duplicates.append(replace(call, id=f"{source.name}-{index}", **source_fields))
        arrivals += [(index + rng.expovariate(1 / 40), record) for record in duplicates]
    return [record for _, record in sorted(arrivals, key=lambda arrival: arrival[0])]


def read_calls_sorted_by_id(store):
    return sorted(read_stored_calls(store), key=attrgetter("id"))


@pytest.mark.parametrize(
    ("seed", "max_indexed_rows"), [(0, 10_000), (1, 10_000), (2, 150), (3, 40)]
)
def test_duplicates_merge_across_batches_backfills_restarts_and_index_eviction(
    tmp_path, monkeypatch, seed, max_indexed_rows
):
    monkeypatch.setattr(call_store, "_RECENT_WINDOW_ROW_COUNT", 10)
    monkeypatch.setattr(dedup_index, "_MAX_RUN_ROWS", 30)
    monkeypatch.setattr(dedup_index, "MAX_INDEXED_ROWS", max_indexed_rows)
    rng = random.Random(seed)
    records = make_calls_with_duplicates(rng, 800)
    batches = [records[offset : offset + 25] for offset in range(0, len(records), 25)]
    for batches_per_run in (batches[:20], batches[20:]):
        with closing(CallStore.open(tmp_path / "live")) as live_store:
            for batch in batches_per_run:
                live_store.add_calls(batch, is_backfill=rng.random() < 0.05)
            live_calls = read_calls_sorted_by_id(live_store)
    with closing(CallStore.open(tmp_path / "reference")) as reference_store:
        reference_store.add_calls(records, is_backfill=True)
        assert live_calls == read_calls_sorted_by_id(reference_store)
    assert len(live_calls) == 800 < len(records)
