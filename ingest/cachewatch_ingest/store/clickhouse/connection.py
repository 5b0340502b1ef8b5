"""A thread-safe pool of ClickHouse clients. Every driver failure becomes a `StoreError`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Final

import pyarrow as pa
lazy from clickhouse_connect import get_client
lazy from clickhouse_connect.driver import Client
lazy from clickhouse_connect.driver.exceptions import ClickHouseError

from cachewatch_ingest.errors import StoreError
from cachewatch_ingest.store.clickhouse.connection_config import ClickHouseConfig
from cachewatch_ingest.store.clickhouse.ddl import DdlBuilder
from cachewatch_ingest.store.database import DatabaseRow

_SETTINGS: Final = {
    "async_insert": 0,  # An insert returns only after its rows are stored.
    "max_query_size": 2**30,  # Lists of keys are inlined in the SQL.
    "max_partitions_per_insert_block": 0,
    "max_bytes_before_external_sort": 2**29,
    "output_format_arrow_string_as_string": 0,
    "preferred_block_size_bytes": 2**22,
}
# An insert needs a majority of the replicas, and a replica that lacks an insert rejects reads.
_CLUSTER_SETTINGS: Final = {
    "distributed_foreground_insert": 1,
    "insert_quorum": "auto",
    "insert_quorum_parallel": 0,
    "parallel_distributed_insert_select": 0,
    "select_sequential_consistency": 1,
}
_MAX_MESSAGE_CHARS: Final = 400


class ClickHouseConnection:
    def __init__(self, config: ClickHouseConfig) -> None:
        _require_packages(config)
        # The driver logs each failure that it also raises.
        logging.getLogger("clickhouse_connect").setLevel(logging.ERROR)
        self.config = config
        self.ddl = DdlBuilder(config.database, config.cluster)
        self._idle_clients: list[Client] = []
        self._is_closed = False
        quoted_database = f"'{config.database}'"
        tables_sql = f"SELECT name FROM system.tables WHERE database = {quoted_database}"
        self._existing_tables = {name for (name,) in self.fetch_rows(tables_sql)}
        # Check first, because the user of an existing database may lack the CREATE privilege.
        database_sql = f"SELECT 1 FROM system.databases WHERE name = {quoted_database}"
        if not (self._existing_tables or self.fetch_rows(database_sql)):
            self.execute_sql(self.ddl.build_create_database_sql())

    def create_table(self, table: str, statements: Sequence[str]) -> None:
        """Run `statements` unless `table` is known to exist, because DDL is slow on a cluster."""
        if table not in self._existing_tables:
            for statement in statements:
                self.execute_sql(statement)
            self._existing_tables.add(table)

    def drop_table(self, table: str) -> None:
        self._existing_tables.discard(table)
        self.execute_sql(self.ddl.build_drop_table_sql(table))

    def execute_sql(self, sql: str) -> None:
        with self._acquire_client() as client:
            client.command(sql)

    def fetch_rows(
        self, sql: str, column_formats: dict[str, Any] | None = None
    ) -> list[DatabaseRow]:
        with self._acquire_client() as client:
            return list(map(tuple, client.query(sql, column_formats=column_formats).result_rows))

    def stream_blocks(
        self, sql: str, column_formats: dict[str, Any]
    ) -> Iterator[Sequence[DatabaseRow]]:
        with (
            self._acquire_client() as client,
            client.query_column_block_stream(sql, column_formats=column_formats) as stream,
        ):
            for columns in stream:
                yield list(zip(*columns, strict=True))

    def fetch_arrow(self, sql: str) -> pa.Table:
        with self._acquire_client() as client:
            return pa.ipc.open_file(client.raw_query(sql, fmt="Arrow")).read_all()

    def insert_rows(
        self, table: str, data: pa.Table, settings: Mapping[str, Any] | None = None
    ) -> None:
        with self._acquire_client() as client:
            client.insert_arrow(
                self.ddl.qualify_table_name(table), data, settings=dict(settings or {})
            )

    def close(self) -> None:
        self._is_closed = True
        while self._idle_clients:
            self._idle_clients.pop().close()

    @contextmanager
    def _acquire_client(self) -> Iterator[Client]:
        """Take a client from the pool or create one. A client runs one statement at a time."""
        if self._is_closed:
            raise StoreError(f"The connection to {self.config.display_name} is closed.")
        try:
            try:
                client = self._idle_clients.pop()
            except IndexError:
                client = self._create_client()
            try:
                yield client
            finally:
                self._idle_clients.append(client)
                if self._is_closed:
                    self.close()
        except (ClickHouseError, OSError) as error:
            raise StoreError(self._format_error(error)) from None

    def _create_client(self) -> Client:
        if directory := self.config.directory:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings = _SETTINGS | (_CLUSTER_SETTINGS if self.config.cluster else {})
        return get_client(**self.config.client_arguments, settings=settings)

    def _format_error(self, error: Exception) -> str:
        cause = " ".join(str(error).split())
        if password := self.config.client_arguments.get("password"):
            cause = cause.replace(password, "***")
        if "Unable to open the chdb engine" in cause:
            cause = f"only one process at a time can open it. {cause}"
        return f"{self.config.display_name} cannot be used: {cause[:_MAX_MESSAGE_CHARS]}"


def _require_packages(config: ClickHouseConfig) -> None:
    extra = "chdb" if config.directory else "clickhouse"
    if not find_spec("clickhouse_connect") or (config.directory and not find_spec("chdb")):
        raise StoreError(
            f"CACHEWATCH_DATABASE_URL refers to {config.display_name}, which needs the `{extra}` "
            f'extra. In a checkout of cachewatch, run: pip install ".[{extra}]"'
        )
