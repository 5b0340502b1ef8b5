"""`CallStore` on each engine: deduplication, validation, limits, retention and migrations."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, permutations

import pytest
from msgspec.structs import replace
from sqlalchemy import column, select, text

from cachewatch.call import DAY_US, HOUR_US, Call, CallFlag, DroppedCalls, SourceLayer
from cachewatch.dimensions import MAX_CARDINALITY_BY_LABEL
from cachewatch_ingest.group_commit import GroupCommitter
from cachewatch_ingest.store import CallStore, StoreError, schema
from cachewatch_ingest.store.arrow_rows import to_record_batch
from cachewatch_ingest.store.migrations import STORE_MIGRATIONS, apply_migrations
from cachewatch_ingest.store.schema import calls
from cachewatch_ingest.store.validation import ValidatedBatch
from tests.support.calls import NOON_US, make_call
from tests.support.file_imports import read_stored_calls


def test_migrations_build_current_schema(store, engine):
    schema_name = "main" if engine == "duckdb" else store.db.connection.ddl.database
    statement = (
        select(column("table_name"), column("column_name"), column("data_type"))
        .where(column("table_schema") == schema_name)
        .select_from(text("information_schema.columns"))
    )
    migrated_columns = set(store.db.fetch_rows(statement))
    for table in schema.calls.metadata.tables.values():
        store.db.drop_table(table)
        store.db.create_table(table)
    assert {"calls", "losses"} <= {table_name for table_name, *_ in migrated_columns}
    assert migrated_columns == set(store.db.fetch_rows(statement))


def test_calls_round_trip_including_null_fields(store):
    batch = [make_call(feature="naïve '; --", ttft_ms=0.5), Call("bare", NOON_US + 1)]
    assert store.add_calls(batch).new_call_count == 2
    assert read_stored_calls(store) == batch


def test_add_calls_is_idempotent(store):
    batch = [make_call(start_us=NOON_US + day * DAY_US) for day in range(-12, 0)]
    store.add_calls(batch)
    seq = store.seq
    for resent_batch in (batch, batch[:3], batch[::5]):
        assert store.add_calls(resent_batch).new_call_count == 0
    assert (store.seq, read_stored_calls(store)) == (seq, batch)


def test_backfill_deduplicates_call_with_different_start_time(store):
    call = make_call()
    store.add_calls([call], is_backfill=True)
    store.add_calls([replace(call, start_us=NOON_US + 9 * DAY_US)], is_backfill=True)
    assert read_stored_calls(store) == [call]


@pytest.mark.duckdb_only
def test_live_duplicates_merge_if_overlapping_or_recently_written(store):
    long_call = make_call(id="long", duration_ms=600_000.0)
    store.add_calls([long_call, make_call(id="skewed")])
    skewed_duplicate = make_call(id="skewed", start_us=NOON_US + HOUR_US // 2)
    assert store.add_calls([skewed_duplicate]).new_call_count == 0
    for _ in range(2):
        store.add_calls([make_call() for _ in range(20_000)])
    assert store.add_calls([make_call(id="long", start_us=long_call.end_us)]).new_call_count == 0


def test_same_id_in_two_services_is_not_merged(store):
    store.add_calls([make_call(id="same"), make_call(id="same", service="other")])
    assert len(read_stored_calls(store)) == 2


@pytest.mark.parametrize(
    "span_fields", [{"id": "msg_1"}, {"id": "span", "flags": CallFlag.LOCAL_ID}]
)
@pytest.mark.parametrize("step", [1, -1])
def test_hook_call_merges_with_span_from_another_service(store, span_fields, step):
    common_fields = {"trace_key": 7, "duration_ms": 900.0}
    hook_call = make_call(id="msg_1", source="hook", distance=SourceLayer.WIRE, **common_fields)
    span_call = make_call(
        service="unknown", source="sdk", distance=SourceLayer.SDK, **common_fields, **span_fields
    )
    for duplicate in [hook_call, span_call][::step] * 2:
        store.add_calls([duplicate])
    assert read_stored_calls(store) == [hook_call]


def test_distinct_wire_calls_with_same_id_are_not_merged(store):
    batch = [
        make_call(id="msg_1", start_us=NOON_US + index, distance=SourceLayer.WIRE)
        for index in range(3)
    ]
    for call in [*batch, *batch]:
        store.add_calls([call])
    assert read_stored_calls(store) == batch


def test_merge_result_is_independent_of_arrival_order(store):
    duplicates = [
        make_call(id="m", output_tokens=4, version="first"),
        make_call(id="m", output_tokens=220),
        make_call(id="m", output_tokens=90, version="second", conversation="c7"),
    ]
    for number, order in enumerate(permutations(duplicates)):
        for duplicate in order:
            store.add_calls([replace(duplicate, service=str(number))])
    merged_fields = [
        (call.output_tokens, call.version, call.conversation) for call in read_stored_calls(store)
    ]
    assert merged_fields == [(220, "second", "c7")] * 6


def test_merge_advances_seq_and_keeps_first_seq(store):
    store.add_calls([make_call(id="m", output_tokens=4)])
    first_seq = store.seq
    store.add_calls([make_call(id="m", output_tokens=220)])
    assert store.db.fetch_rows(select(calls.c.first_seq, calls.c.seq)) == [(first_seq, store.seq)]
    changes = store.get_changes(first_seq, store.seq)
    assert changes.added_hours_us == changes.removed_hours_us == [NOON_US]


@pytest.mark.parametrize(
    ("fields", "expected_reason"),
    [
        ({"cache_read_tokens": -1}, "cache_read_tokens"),
        ({"output_tokens": 10**12}, "output_tokens"),
        ({"uncached_tokens": 10**30}, "too large"),
        ({"uncached_tokens": "many"}, "uncached_tokens"),
        ({"duration_ms": float("nan")}, "duration_ms"),
        ({"cache_write_1h_tokens": 1001}, "exceed"),
        ({"start_us": 0}, "before the year 2000"),
        ({"start_us": 2**62}, "future"),
        ({"feature": "\ud800"}, "Unicode"),
        ({"service": "s" * 1025}, "service"),
        ({"fingerprint": b"garbage"}, "fingerprint"),
    ],
)
@pytest.mark.duckdb_only
def test_invalid_call_is_rejected_individually_and_counted_once(store, fields, expected_reason):
    batch = [make_call(), make_call(**fields)]
    for _ in range(2):
        (rejection,) = store.add_calls(batch).rejections
    assert rejection.index == 1
    assert expected_reason in rejection.reason
    assert read_stored_calls(store) == batch[:1]
    assert [call_count for _, _, call_count in store.count_dropped_calls()] == [1]


def test_cardinality_limit_applies_per_service(store):
    limit = MAX_CARDINALITY_BY_LABEL["feature"]
    store.add_calls([make_call(feature=str(number)) for number in range(limit)])
    invalid_call = make_call(start_us=0)
    new_feature_call, existing_feature_call = make_call(feature="new"), make_call(feature="7")
    batch = [
        invalid_call,
        existing_feature_call,
        new_feature_call,
        invalid_call,
        make_call(service="other"),
    ]
    result = store.add_calls(batch)
    assert result.new_call_count == 2
    assert [rejection.index for rejection in result.rejections] == [0, 2, 3]
    assert "distinct values of `feature`" in result.rejections[1].reason
    assert sum(call_count for _, _, call_count in store.count_dropped_calls()) == 3


def test_rejection_indexes_are_correct_across_validation_slices(store):
    invalid_indexes = [3, 999, 1000, 2499]
    batch = [
        make_call(start_us=0 if index in invalid_indexes else NOON_US) for index in range(2500)
    ]
    result = store.add_calls(batch)
    assert [rejection.index for rejection in result.rejections] == invalid_indexes
    assert result.new_call_count == 2496


def test_concurrent_batches_each_receive_their_own_rejections(store):
    committer = GroupCommitter(store)

    def commit_calls(valid_count):
        batch = store.validator([make_call() for _ in range(valid_count)] + [make_call(start_us=0)])
        committer.commit_batch(batch)
        return [rejection.index for rejection in batch.rejections]

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(commit_calls, range(24))) == [[index] for index in range(24)]
    assert len(read_stored_calls(store)) == sum(range(24))


@pytest.mark.duckdb_only
def test_scan_larger_than_memory_limit_is_ordered_and_reads_a_snapshot(store):
    def make_large_call(number):
        return make_call(
            id=str(number), start_us=NOON_US + number, fingerprint=b"%8d" % number * 500
        )

    numbers = random.Random(0).sample(range(130_000), 130_000)
    for offset in range(0, len(numbers), 10_000):
        rows = to_record_batch(
            [make_large_call(number) for number in numbers[offset : offset + 10_000]]
        )
        store.add_validated_batches([ValidatedBatch(rows, [], [], [])])
    batches = store.scan_calls()
    first_batch = next(batches)
    store.delete_expired_calls(NOON_US + 100_000)
    indexed_calls = enumerate(chain(first_batch, chain.from_iterable(batches)))
    assert sum(call == make_large_call(number) for number, call in indexed_calls) == len(numbers)


def test_retention_deletes_only_rows_before_cutoff(store):
    old_call, new_call = make_call(start_us=NOON_US - HOUR_US), make_call()
    store.add_calls([old_call, new_call])
    store.add_dropped_calls([DroppedCalls("old", old_call.start_us, "shop", "queue full", 3)])
    store.delete_expired_calls(NOON_US)
    assert (read_stored_calls(store), store.count_dropped_calls()) == ([new_call], [])


def test_seq_and_state_persist_after_reopening(tmp_path):
    with closing(CallStore.open(tmp_path)) as store:
        store.add_calls([make_call()])
        store.put_state("name", b"one")
        store.put_state("name", b"two")
        seq = store.seq
    with closing(CallStore.open(tmp_path)) as store:
        assert (store.seq, store.get_state("name"), store.get_state("other")) == (seq, b"two", None)


def test_store_rejects_database_from_newer_version(store):
    apply_migrations(store.db, "store", [*STORE_MIGRATIONS, lambda db: None])
    with pytest.raises(StoreError, match="newer cachewatch version"):
        CallStore(store.db, "key")
