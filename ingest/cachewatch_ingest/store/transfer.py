"""Resumable copy of one store into another. Each batch is committed with a checkpoint."""

from collections.abc import Iterator, Sequence
from typing import Final

import msgspec
from sqlalchemy import Table, func, select, true

from cachewatch.call import MINUTE_US
from cachewatch_ingest.errors import StoreError
from cachewatch_ingest.store.call_store import CallStore
from cachewatch_ingest.store.schema import calls, floor_time_us, losses, removals, state

_CHECKPOINT_STATE_NAME: Final = "move"
TRANSFER_BATCH_CALL_COUNT: Final = 100_000


class _TransferCheckpoint(msgspec.Struct):
    source_seq: int
    next_us: int = 0  # The calls that started before this time have been copied.
    is_done: bool = False


def is_transfer_incomplete(target: CallStore) -> bool:
    checkpoint = _load_checkpoint(target)
    return checkpoint is not None and not checkpoint.is_done


def count_calls(store: CallStore) -> int:
    call_count: int = store.db.fetch_rows(select(func.count()).select_from(calls))[0][0]
    return call_count


def transfer_store(
    source: CallStore,
    target: CallStore,
    tables: Sequence[Table],
    batch_call_count: int = TRANSFER_BATCH_CALL_COUNT,
) -> Iterator[int]:
    """Copy `source` to `target`, and yield the number of calls copied so far after each batch.

    `tables` are the tables of other packages to copy as well. Rows keep their sequence numbers, so
    a cursor on `source` remains valid on `target`.
    """
    checkpoint = _load_checkpoint(target)
    if checkpoint and checkpoint.is_done:
        if checkpoint.source_seq == source.seq:
            return
        raise StoreError(
            "A move into this database has already finished, and the local DuckDB database is a "
            "different one or has changed since. Copy its calls with `cachewatch export` and "
            "`cachewatch import`."
        )
    if checkpoint is None and count_calls(target):
        raise StoreError(
            "The database in CACHEWATCH_DATABASE_URL already contains calls. Move into an empty "
            "database, or copy the calls with `cachewatch export` and `cachewatch import`."
        )
    # Start again if `source` has changed since the checkpoint.
    if checkpoint is None or checkpoint.source_seq != source.seq:
        checkpoint = _TransferCheckpoint(source.seq)
        with target.db.transaction():
            target.db.delete_rows(calls, true())
            _save_checkpoint(target, checkpoint)
    copied_count = count_calls(target)
    for until_us in _compute_batch_ends_us(source, checkpoint.next_us, batch_call_count):
        statement = select(calls).where(calls.c.start_us.between(checkpoint.next_us, until_us - 1))
        rows = source.db.fetch_arrow(statement)
        checkpoint.next_us = until_us
        with target.db.transaction():
            target.db.insert_rows(calls, rows)
            _save_checkpoint(target, checkpoint)
        copied_count += rows.num_rows
        yield copied_count
    actual_count, expected_count = count_calls(target), count_calls(source)
    if actual_count != expected_count:
        raise StoreError(
            f"Only {actual_count:,} of {expected_count:,} calls were copied. "
            "Move into a new database."
        )
    checkpoint.is_done = True
    with target.db.transaction():
        for table in (removals, losses, *tables):
            target.db.delete_rows(table, true())
            target.db.insert_rows(table, source.db.fetch_arrow(select(table)))
        # Materialized views and their state are not copied, because the target rebuilds them.
        state_rows = source.db.fetch_rows(select(state).where(~state.c.name.like("derived/%")))
        for name, value in state_rows:
            target.put_state(name, value)
        _save_checkpoint(target, checkpoint)


def _compute_batch_ends_us(source: CallStore, from_us: int, batch_call_count: int) -> Iterator[int]:
    """Yield the minute boundaries that split the calls from `from_us` on into batches."""
    minute_us = floor_time_us(calls.c.start_us, MINUTE_US).label("minute_us")
    statement = select(minute_us, func.count()).where(calls.c.start_us >= from_us)
    minute_rows = source.db.fetch_rows(statement.group_by(minute_us).order_by(minute_us))
    pending_count = 0
    for start_us, call_count in minute_rows:
        pending_count += call_count
        if pending_count >= batch_call_count or start_us == minute_rows[-1][0]:
            yield start_us + MINUTE_US
            pending_count = 0


def _load_checkpoint(target: CallStore) -> _TransferCheckpoint | None:
    encoded = target.get_state(_CHECKPOINT_STATE_NAME)
    return msgspec.json.decode(encoded, type=_TransferCheckpoint) if encoded else None


def _save_checkpoint(target: CallStore, checkpoint: _TransferCheckpoint) -> None:
    target.put_state(_CHECKPOINT_STATE_NAME, msgspec.json.encode(checkpoint))
