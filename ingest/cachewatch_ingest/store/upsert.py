"""Upsert planning: which rows a batch inserts, and which stored duplicates they replace."""

from itertools import pairwise
from typing import Final, NamedTuple

import msgspec
import pyarrow as pa
from msgspec.structs import astuple
from sqlalchemy import ColumnElement, column, select, table, true, union_all

from cachewatch.call import MINUTE_US, SECOND_US, Call
from cachewatch_ingest.deduplication import group_duplicates, merge_duplicates
from cachewatch_ingest.store.arrow_rows import (
    add_initial_storage_columns,
    add_storage_columns,
    compute_call_key,
    to_calls,
    to_record_batch,
)
from cachewatch_ingest.store.database import Database
from cachewatch_ingest.store.dedup_index import DedupIndex, DedupWindow
from cachewatch_ingest.store.schema import CALL_COLUMNS, calls

# Live duplicates of a call overlap in time, within a tolerance, and start at most an hour apart.
_OVERLAP_TOLERANCE_US: Final = 5 * SECOND_US
_MAX_START_DIFFERENCE_US: Final = 60 * MINUTE_US
# With more clusters of start times, one scan of the whole range is cheaper than one per cluster.
_MAX_TIME_CLUSTERS: Final = 4
# Real calls have up to eight. The limit bounds the row of an id that is repeated indefinitely.
_MAX_DUPLICATES_PER_CALL: Final = 32

_PROBE_TABLE: Final = table("probe", column("key"), column("trace_key"))
_decode_duplicates: Final = msgspec.msgpack.Decoder(list[Call]).decode


class StoredCall(NamedTuple):
    call: Call
    key: int
    first_seq: int
    copies: bytes | None  # The column of that name: the encoded duplicates of a merged call.


class UpsertPlan(NamedTuple):
    inserts: pa.RecordBatch
    replaced_rows: list[StoredCall]
    new_call_count: int


def plan_live_upsert(
    db: Database, rows: pa.RecordBatch, seq: int, recent_seq: int, dedup_index: DedupIndex
) -> UpsertPlan:
    """Plan like `plan_upsert`, but query `db` only for the candidates from `dedup_index`."""
    min_start_us = int(rows["start_us"].to_numpy().min())
    window = DedupWindow(recent_seq, min_start_us - _OVERLAP_TOLERANCE_US)
    is_candidate = dedup_index.find_duplicate_candidates(rows, window)
    if not is_candidate.any():
        return UpsertPlan(add_initial_storage_columns(rows, seq), [], len(rows))
    candidate_plan = plan_upsert(db, rows.filter(is_candidate), seq, recent_seq)
    unique_rows = add_initial_storage_columns(rows.filter(~is_candidate), seq)
    inserts = pa.concat_batches([unique_rows, candidate_plan.inserts])
    new_call_count = candidate_plan.new_call_count + len(unique_rows)
    return UpsertPlan(inserts, candidate_plan.replaced_rows, new_call_count)


def plan_upsert(db: Database, rows: pa.RecordBatch, seq: int, recent_seq: int | None) -> UpsertPlan:
    """Plan the write of `rows` with sequence number `seq`, merged with their stored duplicates.

    The search covers rows that overlap in time or have a `seq` of at least `recent_seq`. If
    `recent_seq` is None, it covers all rows.
    """
    related_rows = _find_related_rows(db, rows, recent_seq)
    traced_sources = rows["source"].filter(rows["trace_key"].is_valid()).unique()
    if not related_rows and len(rows["key"].unique()) == len(rows) and len(traced_sources) < 2:
        return UpsertPlan(add_initial_storage_columns(rows, seq), [], len(rows))

    batch = to_calls(rows)
    stored_records = [
        (record, row)
        for row in related_rows.values()
        for record in (_decode_duplicates(row.copies) if row.copies else [row.call])
    ]
    # Most records of a resent batch or a reimported file are already stored unchanged.
    stored_tuples = {astuple(record) for record, _ in stored_records}
    new_rows = rows
    if stored_tuples:
        new_rows = rows.filter([astuple(call) not in stored_tuples for call in batch])
    if not len(new_rows):
        return UpsertPlan(add_initial_storage_columns(new_rows, seq), [], 0)
    if len(new_rows) < len(rows):
        return plan_upsert(db, new_rows, seq, recent_seq)
    first_seq_by_object_id = {id(record): row.first_seq for record, row in stored_records}
    changed_rows: list[StoredCall] = []
    for group in group_duplicates([*(record for record, _ in stored_records), *batch]):
        first_seq = min(first_seq_by_object_id.get(id(record), seq) for record in group)
        duplicates = group[:_MAX_DUPLICATES_PER_CALL]
        call = merge_duplicates(duplicates)
        encoded_duplicates = msgspec.msgpack.encode(duplicates) if len(duplicates) > 1 else None
        row = StoredCall(call, compute_call_key(call), first_seq, encoded_duplicates)
        if related_rows.get((row.key, call.start_us)) == row:
            del related_rows[row.key, call.start_us]
        else:
            changed_rows.append(row)
    inserts = add_storage_columns(
        to_record_batch([row.call for row in changed_rows]),
        seq,
        [row.first_seq for row in changed_rows],
        [row.copies for row in changed_rows],
    )
    new_call_count = sum(row.first_seq == seq for row in changed_rows)
    return UpsertPlan(inserts, list(related_rows.values()), new_call_count)


def _find_related_rows(
    db: Database, batch: pa.RecordBatch, recent_seq: int | None
) -> dict[tuple[int, int], StoredCall]:
    """Return stored rows with a key or trace key that is in `batch`, by `(key, start_us)`."""
    inputs = {"probe": pa.table(batch.select(["key", "trace_key"]))}
    # Select the keys first, so that the wide columns are read only for the few related rows.
    key_statement = select(calls.c.key, calls.c.start_us)
    is_related: ColumnElement[bool] = calls.c.key.in_(select(_PROBE_TABLE.c.key))
    if batch["trace_key"].null_count < len(batch):
        is_related |= calls.c.trace_key.in_(select(_PROBE_TABLE.c.trace_key))
    time_conditions = [true()] if recent_seq is None else _build_time_conditions(batch, recent_seq)
    key_statements = (key_statement.where(condition, is_related) for condition in time_conditions)
    key_rows = set(db.fetch_rows(union_all(*key_statements), inputs))
    if not key_rows:
        return {}
    keys, starts_us = zip(*key_rows, strict=True)
    row_statement = select(*CALL_COLUMNS, calls.c.key, calls.c.first_seq, calls.c.copies).where(
        calls.c.key.in_(select(_PROBE_TABLE.c.key)),
        calls.c.start_us.between(min(starts_us), max(starts_us)),
    )
    rows = db.fetch_rows(row_statement, {"probe": pa.table({"key": pa.array(keys, pa.int64())})})
    stored_calls = Call.from_rows(row[:-3] for row in rows)
    stored_rows = (
        StoredCall(call, *row[-3:]) for call, row in zip(stored_calls, rows, strict=True)
    )
    return {(row.key, row.call.start_us): row for row in stored_rows}


def _build_time_conditions(batch: pa.RecordBatch, recent_seq: int) -> list[ColumnElement[bool]]:
    """Build conditions per cluster of start times, so that a late call does not widen a range."""
    starts_us = sorted(batch["start_us"].to_pylist())
    max_duration_us = int((batch["end_us"].to_numpy() - batch["start_us"].to_numpy()).max())
    gaps = [pair for pair in pairwise(starts_us) if pair[1] - pair[0] > _MAX_START_DIFFERENCE_US]
    if len(gaps) >= _MAX_TIME_CLUSTERS:
        gaps = []
    cluster_bounds_us = [starts_us[0], *(*gap for gap in gaps), starts_us[-1]]
    return [
        calls.c.start_us.between(
            first_us - _MAX_START_DIFFERENCE_US,
            last_us + max_duration_us + _MAX_START_DIFFERENCE_US,
        )
        & is_recent_or_overlapping
        for first_us, last_us in zip(cluster_bounds_us[::2], cluster_bounds_us[1::2], strict=True)
        for is_recent_or_overlapping in (
            calls.c.seq >= recent_seq,
            (calls.c.seq < recent_seq)
            & (calls.c.end_us >= first_us - _OVERLAP_TOLERANCE_US)
            & (calls.c.start_us <= last_us + max_duration_us + _OVERLAP_TOLERANCE_US),
        )
    ]
