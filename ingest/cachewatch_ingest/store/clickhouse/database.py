"""The `Database` implementation on ClickHouse, for the process that holds the writer lease."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, islice
from typing import Any, Final

import pyarrow as pa
from sqlalchemy import Column, ColumnElement, LargeBinary, Table
from sqlalchemy.sql.selectable import SelectBase

from cachewatch_ingest.errors import StoreError
from cachewatch_ingest.store.clickhouse.connection import ClickHouseConnection
from cachewatch_ingest.store.clickhouse.connection_config import parse_database_url
from cachewatch_ingest.store.clickhouse.ddl import TRANSACTION_ID_COLUMN
from cachewatch_ingest.store.clickhouse.lease import LEASE_DURATION_S, WriterLease
from cachewatch_ingest.store.clickhouse.sql_compiler import compile_condition, compile_select
from cachewatch_ingest.store.clickhouse.transactions import (
    ClickHouseTransaction,
    TransactionManager,
)
from cachewatch_ingest.store.database import ARROW_TYPES, ColumnType, DatabaseRow, InputTables

_log: Final = logging.getLogger(__name__)


class _ClickHouseThreadState(threading.local):
    transaction: ClickHouseTransaction | None = None


class ClickHouseDatabase:
    """DDL is immediate and is never rolled back. Do not drop a table inside a transaction."""

    def __init__(
        self, url: str, server_url: str | None = None, lease_duration_s: float = LEASE_DURATION_S
    ) -> None:
        self._purge_lock = threading.Lock()  # Dropping a table would abort its running purge.
        with ExitStack() as stack:
            self.connection = stack.enter_context(
                closing(ClickHouseConnection(parse_database_url(url)))
            )
            self.lease = stack.enter_context(
                closing(WriterLease(self.connection, server_url, lease_duration_s))
            )
            self._transaction_manager = TransactionManager(self.connection, self.lease)
            stack.callback(self._purge_overdue_tables)
            self._purge_executor = stack.enter_context(ThreadPoolExecutor(1, "purge"))
            self._exit_stack = stack.pop_all()
        self._ddl = self.connection.ddl
        self._thread_state = _ClickHouseThreadState()
        self._purge_future: Future[None] | None = None
        # With `insert_quorum`, a replicated table accepts only one insert at a time.
        self._insert_lock_by_table: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def fetch_rows(
        self, statement: SelectBase, inputs: InputTables | None = None
    ) -> list[DatabaseRow]:
        with self._join_transaction() as transaction:
            sql = compile_select(
                statement, inputs, self._ddl, transaction.build_visibility_condition
            )
            return self.connection.fetch_rows(sql, _get_column_formats(statement))

    def fetch_arrow(self, statement: SelectBase, inputs: InputTables | None = None) -> pa.Table:
        with self._join_transaction() as transaction:
            sql = compile_select(
                statement, inputs, self._ddl, transaction.build_visibility_condition
            )
            result = self.connection.fetch_arrow(sql)
        columns = [
            values.cast(ARROW_TYPES.get(type(column.type), values.type))
            for values, column in zip(result.columns, statement.selected_columns, strict=True)
        ]
        return pa.table(columns, names=result.column_names)

    def stream_batches(self, statement: SelectBase, batch_size: int) -> Iterator[list[DatabaseRow]]:
        # The transaction can end after the first block: a running query reads from a snapshot.
        with self._transaction_manager.begin_transaction() as transaction:
            sql = compile_select(statement, None, self._ddl, transaction.build_visibility_condition)
            blocks = self.connection.stream_blocks(sql, _get_column_formats(statement))
            rows = chain(next(blocks, ()), chain.from_iterable(blocks))
        while batch := list(islice(rows, batch_size)):
            yield batch

    def insert_rows(self, table: Table, data: pa.Table) -> None:
        if not data.num_rows:
            return
        with self._join_transaction() as transaction, self._insert_lock_by_table[table.name]:
            transaction_id = self._transaction_manager.record_insert(transaction, table.name)
            rows = data.append_column(
                TRANSACTION_ID_COLUMN, pa.repeat(transaction_id, data.num_rows)
            )
            self.connection.insert_rows(
                table.name, rows.rename_columns([*table.c.keys(), TRANSACTION_ID_COLUMN])
            )

    def insert_from_select(
        self, table: Table, statement: SelectBase, inputs: InputTables | None = None
    ) -> None:
        with self._join_transaction() as transaction, self._insert_lock_by_table[table.name]:
            sql = compile_select(
                statement, inputs, self._ddl, transaction.build_visibility_condition
            )
            transaction_id = self._transaction_manager.record_insert(transaction, table.name)
            names = ", ".join(f"`{name}`" for name in (*table.c.keys(), TRANSACTION_ID_COLUMN))
            self.connection.execute_sql(
                f"INSERT INTO {self._ddl.qualify_table_name(table.name)} ({names}) "
                f"SELECT *, {transaction_id} FROM ({sql})"
            )

    def delete_rows(
        self, table: Table, where: ColumnElement[bool], inputs: InputTables | None = None
    ) -> None:
        with self._join_transaction() as transaction:
            condition = compile_condition(where, inputs, self._ddl)
            self._transaction_manager.record_delete(transaction, table.name, condition)

    def create_table(self, table: Table) -> None:
        self.connection.create_table(table.name, self._ddl.build_create_table_sql(table))

    def add_column(self, table_name: str, column_name: str, column_type: ColumnType) -> None:
        self.lease.check_held()
        column: Column[Any] = Column(column_name, column_type())
        for statement in self._ddl.build_add_column_sql(table_name, column):
            self.connection.execute_sql(statement)

    def drop_table(self, table: Table) -> None:
        with self._purge_lock:
            self._transaction_manager.remove_table(table.name)
            self.connection.drop_table(table.name)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._join_transaction():
            yield

    def close(self) -> None:
        self._exit_stack.close()

    @contextmanager
    def _join_transaction(self) -> Iterator[ClickHouseTransaction]:
        """Yield this thread's open transaction, or else a new one that commits on exit."""
        if self._thread_state.transaction:
            yield self._thread_state.transaction
            return
        with self._transaction_manager.begin_transaction() as transaction:
            self._thread_state.transaction = transaction
            try:
                yield transaction
            finally:
                self._thread_state.transaction = None
            has_writes = bool(transaction.insert_ids_by_table or transaction.tombstones_by_table)
        # Purge in the background, because a DELETE waits for any running ClickHouse merge.
        if has_writes and (self._purge_future is None or self._purge_future.done()):
            self._purge_future = self._purge_executor.submit(self._purge_overdue_tables)

    def _purge_overdue_tables(self) -> None:
        for table in self._transaction_manager.find_tables_to_purge():
            try:
                with self._purge_lock:
                    self._transaction_manager.purge_table(table)
            except StoreError as error:
                _log.warning(
                    "Deleted rows of table %s could not be purged and still use disk space. %s",
                    table,
                    error,
                )


def _get_column_formats(statement: SelectBase) -> dict[str, str]:
    """Mark the binary columns of `statement`, as ClickHouse has one type for text and bytes."""
    columns = statement.selected_columns
    return {column.name: "bytes" for column in columns if isinstance(column.type, LargeBinary)}
