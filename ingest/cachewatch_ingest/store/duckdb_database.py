"""The `Database` implementation for one machine: a DuckDB file that one process owns."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import duckdb
import pyarrow as pa
from sqlalchemy import (
    BigInteger,
    Boolean,
    ClauseElement,
    ColumnElement,
    Double,
    LargeBinary,
    Select,
    String,
    Table,
    select,
    text,
)
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.selectable import SelectBase

from cachewatch_ingest.errors import StoreError
from cachewatch_ingest.store.database import ColumnType, DatabaseRow, InputTables
from cachewatch_ingest.store.duckdb_pagination import (
    PAGE_TABLE,
    select_page_rows,
    select_row_sizes,
    split_pages,
)

_DIALECT: Final = PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
_SQL_BY_COLUMN_TYPE: Final = {
    BigInteger: "BIGINT",
    Boolean: "BOOLEAN",
    Double: "DOUBLE",
    LargeBinary: "BLOB USING COMPRESSION zstd",
    String: "VARCHAR",
}
_CONFIG: Final[dict[str, Any]] = {
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    # By default, DuckDB caches up to 80% of the machine's memory. Larger sorts spill to disk.
    "memory_limit": "448MB",
    # Each thread uses part of `memory_limit`, so more threads could make a large query fail.
    "threads": min(os.cpu_count() or 1, 3),
    # Each checkpoint rewrites the last row group, so the default of 16 MB slows long imports.
    "checkpoint_threshold": "64MB",
}


class _DuckDbThreadState(threading.local):
    connection: duckdb.DuckDBPyConnection | None = None
    cursor: duckdb.DuckDBPyConnection
    is_in_transaction = False


class DuckDbDatabase:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread_state = _DuckDbThreadState()
        self._reconnect_lock = threading.Lock()
        self._should_reconnect = False
        with self._translate_errors():
            self._connection = duckdb.connect(path, config=_CONFIG)
        path.chmod(0o600)

    def fetch_rows(
        self, statement: SelectBase, inputs: InputTables | None = None
    ) -> list[DatabaseRow]:
        return self._execute_sql(*_compile_statement(statement), inputs)

    def fetch_arrow(self, statement: SelectBase, inputs: InputTables | None = None) -> pa.Table:
        sql, parameters = _compile_statement(statement)
        with self._acquire_cursor(inputs) as cursor:
            return cursor.sql(sql, params=parameters).to_arrow_table()

    def stream_batches(
        self, statement: Select[Any], batch_size: int
    ) -> Iterator[list[DatabaseRow]]:
        # Use a separate cursor, so that the caller can run other statements between batches.
        with self._translate_errors(), self._get_connection().cursor() as cursor:
            cursor.begin()
            sql, parameters = _compile_statement(select_row_sizes(statement))
            pages = split_pages(cursor.sql(sql, params=parameters).to_arrow_table())
            for page in pages:
                cursor.register(PAGE_TABLE.name, page)
                cursor.execute(*_compile_statement(select_page_rows(statement, page)))
                while rows := cursor.fetchmany(batch_size):
                    yield rows

    def insert_rows(self, table: Table, data: pa.Table) -> None:
        if data.num_rows:
            self._execute_sql(
                f"{_build_insert_clause(table)} FROM new_rows", inputs={"new_rows": data}
            )

    def insert_from_select(
        self, table: Table, statement: SelectBase, inputs: InputTables | None = None
    ) -> None:
        sql, parameters = _compile_statement(statement)
        self._execute_sql(f"{_build_insert_clause(table)} {sql}", parameters, inputs)

    def delete_rows(
        self, table: Table, where: ColumnElement[bool], inputs: InputTables | None = None
    ) -> None:
        self._execute_sql(*_compile_statement(table.delete().where(where)), inputs)

    def create_table(self, table: Table) -> None:
        columns = ", ".join(
            f'"{c.name}" {_SQL_BY_COLUMN_TYPE[type(c.type)]}' for c in table.columns
        )
        self._execute_sql(f'CREATE TABLE IF NOT EXISTS "{table.name}" ({columns})')

    def add_column(self, table_name: str, column_name: str, column_type: ColumnType) -> None:
        definition = f'"{column_name}" {_SQL_BY_COLUMN_TYPE[column_type]}'
        self._execute_sql(f'ALTER TABLE "{table_name}" ADD COLUMN IF NOT EXISTS {definition}')

    def drop_table(self, table: Table) -> None:
        self._execute_sql(f'DROP TABLE IF EXISTS "{table.name}"')

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._thread_state.is_in_transaction:
            yield
            return
        self._execute_sql("BEGIN")
        self._thread_state.is_in_transaction = True
        try:
            yield
        except BaseException:
            self._execute_sql("ROLLBACK")
            raise
        else:
            self._execute_sql("COMMIT")
        finally:
            self._thread_state.is_in_transaction = False

    def write_snapshot(self, target_path: Path) -> None:
        """Write a consistent snapshot to the new file `target_path`, without blocking writers."""
        ((name,),) = self.fetch_rows(select(text("current_database()")))
        quoted_path = str(target_path).replace("'", "''")
        self._execute_sql(f"ATTACH '{quoted_path}' AS snapshot")
        try:
            self._execute_sql(f'COPY FROM DATABASE "{name}" TO snapshot')
        finally:
            self._execute_sql("DETACH snapshot")

    def close(self) -> None:
        self._connection.close()

    def _execute_sql(
        self, sql: str, parameters: list[Any] | None = None, inputs: InputTables | None = None
    ) -> list[DatabaseRow]:
        with self._acquire_cursor(inputs) as cursor:
            return cursor.execute(sql, parameters).fetchall()

    @contextmanager
    def _acquire_cursor(self, inputs: InputTables | None) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._translate_errors():
            # Never switch cursors in a transaction: it must fail rather than be partly applied.
            if not self._thread_state.is_in_transaction:
                connection = self._get_connection()
                if self._thread_state.connection is not connection:
                    self._thread_state.cursor = connection.cursor()
                    self._thread_state.connection = connection
            cursor = self._thread_state.cursor
            for name, data in (inputs or {}).items():
                cursor.register(name, data)
            yield cursor
            for name in inputs or ():
                cursor.unregister(name)

    def _get_connection(self) -> duckdb.DuckDBPyConnection:
        """Return the connection, reopened if necessary.

        After a failed checkpoint, as on a full disk, DuckDB rejects every statement until then.
        """
        with self._reconnect_lock:
            if self._should_reconnect:
                self._connection.close()
                self._connection = duckdb.connect(self._path, config=_CONFIG)
                self._should_reconnect = False
            return self._connection

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.OperationalError, duckdb.FatalException) as error:
            self._should_reconnect |= isinstance(error, duckdb.FatalException)
            raise StoreError(f"The database {self._path} cannot be used: {error}") from error


def _build_insert_clause(table: Table) -> str:
    names = ", ".join(f'"{column.name}"' for column in table.columns)
    return f'INSERT INTO "{table.name}" ({names})'


def _compile_statement(statement: ClauseElement) -> tuple[str, list[Any]]:
    compiled = statement.compile(dialect=_DIALECT, compile_kwargs={"render_postcompile": True})
    assert isinstance(compiled, SQLCompiler)
    values = compiled.params
    return str(compiled), [values[name] for name in compiled.positiontup or ()]
