"""`CallStore`: writes and reads calls, and tracks changes with a sequence number (`seq`)."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Final, Self

import msgspec
import pyarrow as pa
from sqlalchemy import ColumnElement, column, func, literal, select, table, true, tuple_

from cachewatch.call import HOUR_US, Call, DroppedCalls, get_now_us
from cachewatch_ingest.store.cardinality_limits import CardinalityLimiter
from cachewatch_ingest.store.database import Database, to_arrow
from cachewatch_ingest.store.dedup_index import DedupIndex
from cachewatch_ingest.store.duckdb_database import DuckDbDatabase
from cachewatch_ingest.store.hash_key import HASH_KEY_FILE, load_or_create_secret
from cachewatch_ingest.store.migrations import STORE_MIGRATIONS, apply_migrations
from cachewatch_ingest.store.schema import (
    CALL_COLUMNS,
    calls,
    floor_time_us,
    losses,
    removals,
    state,
)
from cachewatch_ingest.store.upsert import StoredCall, plan_live_upsert, plan_upsert
from cachewatch_ingest.store.validation import CallRejection, CallValidator, ValidatedBatch

DATABASE_FILE: Final = "cachewatch.duckdb"
# At least this many of the newest rows are searched for duplicates even if times do not overlap.
_RECENT_WINDOW_ROW_COUNT: Final = 20_000


class AddCallsResult(msgspec.Struct):
    new_call_count: int  # The other accepted records are duplicates.
    rejections: list[CallRejection]


class StoreChanges(msgspec.Struct):
    """The changes after a given sequence number, up to and including `seq`."""

    seq: int
    added_hours_us: list[int]  # Sorted hours with inserted rows: new or merged calls.
    removed_hours_us: list[int]  # Sorted hours with rows deleted by a merge or by retention.
    earliest_added_us: int | None


class CallStore:
    """Thread-safe. Only one process may write to a store at a time."""

    def __init__(self, db: Database, hash_key: str) -> None:
        apply_migrations(db, "store", STORE_MIGRATIONS)
        self.db = db
        self.validator = CallValidator(hash_key.encode())
        self._cardinality_limiter = CardinalityLimiter(db)
        self._write_lock = threading.RLock()
        self._recent_window_seqs = (1, 1)  # Initially all rows. An empty store's `seq` is 0.
        self._recent_row_count = 0
        #: Every row with this sequence number or a lower one is committed.
        self.seq: int = max(
            db.fetch_rows(select(func.max(seq_table.c.seq)))[0][0] or 0
            for seq_table in (calls, removals)
        )
        self._dedup_index = DedupIndex(self.seq, self._fetch_latest_end_us)

    @classmethod
    def open(cls, directory: Path, hash_key: str | None = None) -> Self:
        """Open the DuckDB store in `directory`, creating both if necessary."""
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        db = DuckDbDatabase(directory / DATABASE_FILE)
        return cls(db, hash_key or load_or_create_secret(directory / HASH_KEY_FILE))

    def close(self) -> None:
        with self._write_lock:
            self.db.close()

    def add_calls(self, batch: Sequence[Call], *, is_backfill: bool = False) -> AddCallsResult:
        """Validate `batch` and store it durably, merged with any duplicates. Idempotent.

        Files can replay calls with new timestamps, so `is_backfill` searches all history for
        duplicates. The importer reports rejections to its user. Nobody sees those of live calls,
        so they are also recorded as dropped calls.
        """
        validated_batch = self.validator(batch, is_backfill=is_backfill)
        new_call_count = self.add_validated_batches([validated_batch], is_backfill=is_backfill)
        return AddCallsResult(new_call_count, validated_batch.rejections)

    def add_validated_batches(
        self, batches: Sequence[ValidatedBatch], *, is_backfill: bool = False
    ) -> int:
        """Store `batches` from `validator` in one commit, and return the number of new calls.

        A call that exceeds a cardinality limit is added to the `rejections` of its batch.
        """
        with self._write_lock:
            for batch in batches:
                self._cardinality_limiter.enforce_limits(batch)
            if not is_backfill:
                self.add_dropped_calls([*batch.dropped_calls for batch in batches])
            rows = pa.concat_batches([batch.rows for batch in batches])
            if not len(rows):
                return 0
            seq = self._compute_next_seq()
            if is_backfill:
                plan = plan_upsert(self.db, rows, seq, None)
            else:
                recent_seq = self._recent_window_seqs[0]
                plan = plan_live_upsert(self.db, rows, seq, recent_seq, self._dedup_index)
            if len(plan.inserts):
                if is_backfill:
                    self._dedup_index.mark_unindexed(plan.inserts, seq)
                else:
                    self._dedup_index.add_rows(plan.inserts, seq)
                with self.db.transaction() if plan.replaced_rows else nullcontext():
                    self._delete_replaced_rows(plan.replaced_rows, seq)
                    self.db.insert_rows(calls, pa.table(plan.inserts))
                self.seq = seq
                self._advance_recent_window(len(plan.inserts))
            return plan.new_call_count

    def add_dropped_calls(self, batch: Sequence[DroppedCalls]) -> None:
        """Store the records in `batch` whose `id` is not stored yet."""
        if not batch:
            return
        row_by_id = {record.id: msgspec.structs.astuple(record) for record in batch}
        with self._write_lock:
            statement = select(losses.c.id).where(losses.c.id.in_(row_by_id))
            for (stored_id,) in self.db.fetch_rows(statement):
                row_by_id.pop(stored_id, None)
            self.db.insert_rows(losses, to_arrow(losses, list(row_by_id.values())))

    def count_dropped_calls(self) -> list[tuple[str, str, int]]:
        """Return `(service, reason, call_count)` for all recorded dropped calls."""
        group_columns = (losses.c.service, losses.c.reason)
        return self.db.fetch_rows(
            select(*group_columns, func.sum(losses.c.calls))
            .group_by(*group_columns)
            .order_by(*group_columns)
        )

    def delete_expired_calls(self, before_us: int) -> None:
        """Delete the calls and the dropped-call records from before `before_us`."""
        is_expired = calls.c.start_us < before_us
        with self._write_lock:
            self.db.delete_rows(losses, losses.c.time_us < before_us)
            if not self.db.fetch_rows(select(calls.c.key).where(is_expired).limit(1)):
                return
            seq = self._compute_next_seq()
            hour_us = floor_time_us(calls.c.start_us)
            expired_hours = select(literal(seq), hour_us).where(is_expired).distinct()
            with self.db.transaction():
                self.db.insert_from_select(removals, expired_hours)
                self.db.delete_rows(calls, is_expired)
            self.seq = seq
            self._cardinality_limiter.clear_cache()

    def scan_calls(
        self,
        where: ColumnElement[bool] | None = None,
        *,
        order_by: Sequence[ColumnElement[Any]] = (calls.c.start_us, calls.c.key),
        limit: int | None = None,
        batch_size: int = 20_000,
    ) -> Iterator[list[Call]]:
        """Yield the calls that match `where` in batches, ordered by start time by default."""
        statement = select(*CALL_COLUMNS).where(true() if where is None else where)
        for rows in self.db.stream_batches(statement.order_by(*order_by).limit(limit), batch_size):
            yield Call.from_rows(rows)

    def get_changes(self, since_seq: int, seq: int) -> StoreChanges:
        """Return the changes after `since_seq`, up to and including `seq`.

        Read `seq` before opening a transaction, because a transaction does not see later commits.
        """
        if seq <= since_seq:
            return StoreChanges(since_seq, [], [], None)
        hour_us = floor_time_us(calls.c.start_us).label("hour_us")
        added_rows = self.db.fetch_rows(
            select(hour_us, func.min(calls.c.start_us))
            .where(calls.c.seq > since_seq, calls.c.seq <= seq)
            .group_by(hour_us)
            .order_by(hour_us)
        )
        removed_rows = self.db.fetch_rows(
            select(removals.c.hour_us).where(removals.c.seq > since_seq, removals.c.seq <= seq)
        )
        return StoreChanges(
            seq,
            added_hours_us=[hour for hour, _ in added_rows],
            removed_hours_us=sorted({hour for (hour,) in removed_rows}),
            earliest_added_us=added_rows[0][1] if added_rows else None,
        )

    def get_state(self, name: str) -> bytes | None:
        rows = self.db.fetch_rows(select(state.c.value).where(state.c.name == name))
        return bytes(rows[0][0]) if rows else None

    def put_state(self, name: str, value: bytes) -> None:
        """Store a small `value` under `name`, as part of the current transaction if any."""
        with self.db.transaction():
            self.db.delete_rows(state, state.c.name == name)
            self.db.insert_rows(state, to_arrow(state, [(name, value)]))

    def _advance_recent_window(self, row_count: int) -> None:
        """Keep `_recent_window_seqs[0]` at least `_RECENT_WINDOW_ROW_COUNT` rows behind `seq`."""
        self._recent_row_count += row_count
        if self._recent_row_count >= _RECENT_WINDOW_ROW_COUNT:
            self._recent_window_seqs = (self._recent_window_seqs[1], self.seq)
            self._recent_row_count = 0

    def _fetch_latest_end_us(self) -> int:
        return self.db.fetch_rows(select(func.max(calls.c.end_us)))[0][0] or 0

    def _compute_next_seq(self) -> int:
        return max(get_now_us(), self.seq + 1)

    def _delete_replaced_rows(self, rows: list[StoredCall], seq: int) -> None:
        if not rows:
            return
        starts_us = [row.call.start_us for row in rows]
        stale_rows = table("stale", column("key"), column("start_us"))
        self.db.delete_rows(
            calls,
            calls.c.start_us.between(min(starts_us), max(starts_us))
            & tuple_(calls.c.key, calls.c.start_us).in_(select(stale_rows)),
            {"stale": pa.table({"key": [row.key for row in rows], "start_us": starts_us})},
        )
        hours_us = {start_us - start_us % HOUR_US for start_us in starts_us}
        self.db.insert_rows(removals, to_arrow(removals, [(seq, hour_us) for hour_us in hours_us]))
