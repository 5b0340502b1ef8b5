"""Single-writer MVCC transactions for ClickHouse, which has no transactions of its own.

Each insert tags its rows with a new, increasing transaction id. A delete only records a tombstone:
a condition that hides rows. A manifest lists the visible ids and the tombstones of each table.
Every query is filtered by a manifest, and a commit inserts the next manifest as a single row, which
is atomic. Rows left by a crash are in no manifest, so they are never visible. Hidden rows are
purged later, in bulk.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Final

import msgspec
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from cachewatch.call import MINUTE_US, get_now_us
from cachewatch_ingest.store.clickhouse.connection import ClickHouseConnection
from cachewatch_ingest.store.clickhouse.ddl import TRANSACTION_ID_COLUMN
from cachewatch_ingest.store.clickhouse.lease import WriterLease
from cachewatch_ingest.store.clickhouse.sql_compiler import TABLE_PLACEHOLDER

_MANIFESTS_TABLE: Final = "manifests"
_COLUMNS_SQL: Final = "slot UInt8 DEFAULT 0, number Int64, manifest String"
_ID_COLUMN_SQL: Final = TABLE_PLACEHOLDER + TRANSACTION_ID_COLUMN
# Each tombstone slows a table's queries a little, but each purge costs a ClickHouse mutation.
_MAX_TOMBSTONE_COUNT: Final = 16
_MAX_TOMBSTONE_CHARS: Final = 50_000
_MAX_TOMBSTONE_AGE_US: Final = 10 * MINUTE_US


class Tombstone(Struct, frozen=True, rename={"transaction_id": "stamp"}):
    transaction_id: int
    condition: str


class TableSnapshot(
    Struct,
    frozen=True,
    rename={"high_watermark": "horizon", "uncommitted_ids": "unfinished", "tombstones": "erasures"},
):
    """Defines which rows of one table are visible."""

    high_watermark: int = 0
    uncommitted_ids: tuple[int, ...] = ()  # Ids of open transactions, up to `high_watermark`.
    tombstones: tuple[Tombstone, ...] = ()


type Manifest = Mapping[str, TableSnapshot]


class ClickHouseTransaction:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.insert_ids_by_table: defaultdict[str, list[int]] = defaultdict(list)
        self.tombstones_by_table: defaultdict[str, list[Tombstone]] = defaultdict(list)

    def build_visibility_condition(self, table: str) -> str:
        """Build the filter for the initial snapshot of `table` plus this transaction's writes."""
        snapshot = self.manifest.get(table, TableSnapshot())
        condition = f"{_ID_COLUMN_SQL} <= {snapshot.high_watermark}"
        if snapshot.uncommitted_ids:
            condition += f" AND NOT {_build_id_condition(snapshot.uncommitted_ids)}"
        if insert_ids := self.insert_ids_by_table.get(table):
            condition = f"({condition} OR {_build_id_condition(insert_ids)})"
        if tombstones := (*snapshot.tombstones, *self.tombstones_by_table.get(table, ())):
            condition += f" AND NOT ({_build_tombstone_condition(tombstones)})"
        return condition


class TransactionManager:
    def __init__(self, connection: ClickHouseConnection, lease: WriterLease) -> None:
        self._connection = connection
        self._lease = lease
        ddl = connection.ddl
        create_sql = ddl.build_merge_tree_sql(
            _MANIFESTS_TABLE, _COLUMNS_SQL, "ORDER BY slot", version_column="number"
        )
        connection.create_table(_MANIFESTS_TABLE, [create_sql])
        latest_manifest_sql = (
            f"SELECT number, manifest FROM {ddl.qualify_table_name(_MANIFESTS_TABLE)} "
            "ORDER BY number DESC LIMIT 1"
        )
        ((last_id, manifest_json),) = connection.fetch_rows(latest_manifest_sql) or [(0, "{}")]
        self._last_id: int = last_id
        self._manifest: Manifest = msgspec.json.decode(manifest_json, type=dict[str, TableSnapshot])
        self._open_transactions: list[ClickHouseTransaction] = []  # Oldest first.
        # Tombstones for aborted inserts, saved with the table's next commit. Every table that this
        # process has written to has an entry.
        self._rollback_tombstones_by_table: dict[str, list[Tombstone]] = {}
        self._state_lock = threading.RLock()
        self._manifest_lock = threading.Lock()

    @contextmanager
    def begin_transaction(self) -> Iterator[ClickHouseTransaction]:
        """Yield a transaction that commits on normal exit and rolls back on an exception."""
        with self._state_lock:
            transaction = ClickHouseTransaction(self._manifest)
            self._open_transactions.append(transaction)
        try:
            yield transaction
            if transaction.insert_ids_by_table or transaction.tombstones_by_table:
                self._commit_transaction(transaction)
        finally:
            with self._state_lock:
                self._open_transactions.remove(transaction)
                # A successful commit has cleared `insert_ids_by_table`.
                for table, insert_ids in transaction.insert_ids_by_table.items():
                    tombstone = Tombstone(insert_ids[-1], _build_id_condition(insert_ids))
                    self._rollback_tombstones_by_table[table].append(tombstone)

    def record_insert(self, transaction: ClickHouseTransaction, table: str) -> int:
        """Return the transaction id for the rows that are about to be inserted into `table`."""
        self._prepare_write(table)
        with self._state_lock:
            insert_id = self._allocate_id()
            transaction.insert_ids_by_table[table].append(insert_id)
            return insert_id

    def record_delete(self, transaction: ClickHouseTransaction, table: str, condition: str) -> None:
        self._prepare_write(table)
        delete_id = self._allocate_id()
        transaction.tombstones_by_table[table].append(
            Tombstone(delete_id, f"{_ID_COLUMN_SQL} < {delete_id} AND ifNull({condition}, false)")
        )

    def remove_table(self, table: str) -> None:
        """Remove `table` from the manifest before it is dropped.

        Its tombstones can reference columns that a new table with the same name lacks.
        """
        self._lease.check_held()
        with self._manifest_lock:
            if table in self._manifest:
                self._save_manifest(
                    {name: snapshot for name, snapshot in self._manifest.items() if name != table}
                )
            self._rollback_tombstones_by_table.pop(table, None)

    def find_tables_to_purge(self) -> list[str]:
        return [
            table
            for table, snapshot in self._manifest.items()
            if _should_purge(snapshot.tombstones)
        ]

    def purge_table(self, table: str) -> None:
        """Physically delete the hidden rows of `table` that no open transaction can see."""
        with self._state_lock:
            manifests = [self._manifest]
            manifests += (transaction.manifest for transaction in self._open_transactions)
        purgeable_tombstones = set.intersection(
            *(set(manifest.get(table, TableSnapshot()).tombstones) for manifest in manifests)
        )
        if not purgeable_tombstones:
            return
        self._lease.check_held()
        condition = _build_tombstone_condition(purgeable_tombstones).replace(TABLE_PLACEHOLDER, "")
        self._connection.execute_sql(self._connection.ddl.build_delete_sql(table, condition))
        with self._manifest_lock:
            snapshot = self._manifest.get(table, TableSnapshot())
            remaining = tuple(t for t in snapshot.tombstones if t not in purgeable_tombstones)
            self._save_manifest({**self._manifest, table: replace(snapshot, tombstones=remaining)})

    def _commit_transaction(self, transaction: ClickHouseTransaction) -> None:
        with self._manifest_lock:
            manifest = dict(self._manifest)
            with self._state_lock:
                other_transactions = [t for t in self._open_transactions if t is not transaction]
                tables = (*transaction.insert_ids_by_table, *transaction.tombstones_by_table)
                rollbacks_by_table = {
                    table: self._rollback_tombstones_by_table[table].copy() for table in tables
                }
                for table, rollback_tombstones in rollbacks_by_table.items():
                    uncommitted_ids = tuple(
                        *other.insert_ids_by_table.get(table, ()) for other in other_transactions
                    )
                    tombstones = (
                        *manifest.get(table, TableSnapshot()).tombstones,
                        *rollback_tombstones,
                        *transaction.tombstones_by_table.get(table, ()),
                    )
                    manifest[table] = TableSnapshot(self._last_id, uncommitted_ids, tombstones)
            self._save_manifest(manifest)
            with self._state_lock:
                transaction.insert_ids_by_table.clear()
                for table, rollback_tombstones in rollbacks_by_table.items():
                    del self._rollback_tombstones_by_table[table][: len(rollback_tombstones)]

    def _save_manifest(self, manifest: Manifest) -> None:
        self._lease.check_held()
        row = {"number": [self._allocate_id()], "manifest": [msgspec.json.encode(manifest)]}
        self._connection.insert_rows(_MANIFESTS_TABLE, pa.table(row))
        self._manifest = manifest

    def _prepare_write(self, table: str) -> None:
        """Check the lease and, before the first write to `table`, run crash recovery.

        The rows that an earlier process left uncommitted get a tombstone, because raising the high
        watermark would otherwise make them visible.
        """
        self._lease.check_held()
        if table in self._rollback_tombstones_by_table:
            return
        snapshot = self._manifest.get(table, TableSnapshot())
        id_rows = self._connection.fetch_rows(
            f"SELECT DISTINCT {TRANSACTION_ID_COLUMN} "
            f"FROM {self._connection.ddl.qualify_table_name(table)} "
            f"WHERE {TRANSACTION_ID_COLUMN} > {snapshot.high_watermark}"
        )
        aborted_ids = [*snapshot.uncommitted_ids, *(insert_id for (insert_id,) in id_rows)]
        with self._state_lock:
            self._last_id = max([self._last_id, *aborted_ids])
            tombstones = []
            if aborted_ids:
                tombstones.append(Tombstone(max(aborted_ids), _build_id_condition(aborted_ids)))
            self._rollback_tombstones_by_table.setdefault(table, tombstones)

    def _allocate_id(self) -> int:
        """Return the time in microseconds, raised if necessary to exceed the previous id."""
        with self._state_lock:
            self._last_id = max(get_now_us(), self._last_id + 1)
            return self._last_id


def _should_purge(tombstones: tuple[Tombstone, ...]) -> bool:
    cutoff_us = get_now_us() - _MAX_TOMBSTONE_AGE_US
    return (
        len(tombstones) >= _MAX_TOMBSTONE_COUNT
        or sum(len(tombstone.condition) for tombstone in tombstones) > _MAX_TOMBSTONE_CHARS
        or any(tombstone.transaction_id < cutoff_us for tombstone in tombstones)
    )


def _build_id_condition(transaction_ids: Iterable[int]) -> str:
    return f"({_ID_COLUMN_SQL} IN ({', '.join(map(str, transaction_ids))}))"


def _build_tombstone_condition(tombstones: Iterable[Tombstone]) -> str:
    return " OR ".join(f"({tombstone.condition})" for tombstone in tombstones)
