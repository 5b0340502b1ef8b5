"""Conversion of calls to and from Arrow batches, which are used for IPC and for inserts."""

from collections.abc import Sequence
from typing import Final

import pyarrow as pa
import xxhash
from msgspec.structs import astuple

from cachewatch.call import CALL_FIELDS, Call
from cachewatch_ingest.store.database import build_row_type
from cachewatch_ingest.store.schema import CALL_COLUMNS, calls

_ROW_TYPE: Final = build_row_type((*CALL_COLUMNS, calls.c.key, calls.c.end_us))
_CALLS_TABLE_SCHEMA: Final = pa.schema(build_row_type(calls.columns))


def compute_call_key(call: Call) -> int:
    """Hash the service and id of `call` to 63 bits, which fit a signed 64-bit column."""
    return xxhash.xxh3_64_intdigest(f"{call.service}\0{call.id}".encode()) >> 1


def to_record_batch(batch: Sequence[Call]) -> pa.RecordBatch:
    """Return one row per call in `batch`, with the call's fields, `key` and `end_us`."""
    rows = [astuple(call) + (compute_call_key(call), call.end_us) for call in batch]  # noqa: RUF005
    return pa.RecordBatch.from_struct_array(pa.array(rows, _ROW_TYPE))


def to_calls(rows: pa.RecordBatch) -> list[Call]:
    columns = (rows[name].to_pylist() for name in CALL_FIELDS)
    return Call.from_rows(zip(*columns, strict=True))


def add_storage_columns(
    rows: pa.RecordBatch,
    seq: int,
    first_seqs: Sequence[int],
    encoded_duplicates: Sequence[bytes | None],
) -> pa.RecordBatch:
    """Add `seq`, `first_seq` and `copies` to `rows`, to match the schema of the `calls` table."""
    *leading_columns, end_us_column = rows.columns
    seq_columns = [pa.array(seqs, pa.int64()) for seqs in ([seq] * len(rows), first_seqs)]
    columns = [
        *leading_columns,
        *seq_columns,
        pa.array(encoded_duplicates, pa.large_binary()),
        end_us_column,
    ]
    return pa.RecordBatch.from_arrays(columns, schema=_CALLS_TABLE_SCHEMA)


def add_initial_storage_columns(rows: pa.RecordBatch, seq: int) -> pa.RecordBatch:
    """Add the storage columns to `rows` of new calls that have no duplicates."""
    return add_storage_columns(rows, seq, [seq] * len(rows), [None] * len(rows))
