"""DDL statements for a single ClickHouse server or a cluster.

On a cluster, `calls` is sharded behind a Distributed table. The other tables are comparatively
small and are fully replicated to every node, so that joins and lease queries stay local.
"""

from dataclasses import dataclass
from typing import Any, Final

from sqlalchemy import BigInteger, Boolean, Column, Double, LargeBinary, String, Table

from cachewatch.call import DAY_US
from cachewatch_ingest.store.schema import calls

# Identifies the insert that wrote each row. See transactions.py.
TRANSACTION_ID_COLUMN: Final = "_stamp"

_CLICKHOUSE_TYPE_BY_COLUMN_TYPE: Final = {
    BigInteger: "Int64",
    Boolean: "Bool",
    Double: "Float64",
    LargeBinary: "String",
    String: "String",
}
_SORT_KEY_COLUMNS: Final = ("start_us", "time_us", "slot_us", "key", "seq")
# These columns increase with write time, so a range filter on one skips nearly all older rows.
_MINMAX_INDEX_COLUMNS: Final = ("seq", "first_seq", "decided_us", TRANSACTION_ID_COLUMN)
_PARTITION_US: Final = 30 * DAY_US


@dataclass(frozen=True)
class DdlBuilder:
    database: str
    cluster: str | None

    def qualify_table_name(self, table: str) -> str:
        return f"`{self.database}`.`{table}`"

    def build_create_database_sql(self) -> str:
        return f"CREATE DATABASE IF NOT EXISTS `{self.database}`{self._on_cluster_clause}"

    def build_create_table_sql(self, table: Table) -> list[str]:
        column_names = [*table.c.keys(), TRANSACTION_ID_COLUMN]
        elements = [
            *map(_build_column_sql, table.columns),
            f"{TRANSACTION_ID_COLUMN} Int64",
            *(
                f"INDEX by_{name} {name} TYPE minmax GRANULARITY 1"
                for name in _MINMAX_INDEX_COLUMNS
                if name in column_names
            ),
        ]
        sort_key = [name for name in _SORT_KEY_COLUMNS if name in column_names][:2]
        clauses = f"ORDER BY tuple({', '.join(sort_key)})"
        if table.name == calls.name:
            clauses = f"PARTITION BY intDiv(start_us, {_PARTITION_US}) {clauses}"
        local_name = self._get_local_table_name(table.name)
        statements = [self.build_merge_tree_sql(local_name, ", ".join(elements), clauses)]
        if local_name != table.name:
            statements.append(
                f"CREATE TABLE IF NOT EXISTS {self.qualify_table_name(table.name)}"
                f"{self._on_cluster_clause} AS {self.qualify_table_name(local_name)} "
                f"ENGINE = Distributed('{self.cluster}', '{self.database}', '{local_name}', key)"
            )
        return statements

    def build_merge_tree_sql(
        self, table: str, elements: str, clauses: str, version_column: str | None = None
    ) -> str:
        """Build a CREATE TABLE statement for an engine of the MergeTree family.

        With `version_column`, ClickHouse eventually keeps only the highest version per sort key.
        """
        engine = "ReplacingMergeTree" if version_column else "MergeTree"
        arguments = [version_column] if version_column else []
        settings = "allow_nullable_key = 1"
        if self.cluster:
            replica_group = "{shard}" if table == self._get_local_table_name(calls.name) else "all"
            path = f"/clickhouse/tables/{replica_group}/{self.database}/{table}"
            engine = f"Replicated{engine}"
            arguments = [f"'{path}'", "'{shard}-{replica}'", *arguments]
        else:  # Without replicas, an insert is durable only after fsync.
            settings += ", fsync_after_insert = 1, fsync_part_directory = 1"
            # As on a cluster, deduplicate an insert that the driver retries.
            settings += ", non_replicated_deduplication_window = 100"
        return (
            f"CREATE TABLE IF NOT EXISTS {self.qualify_table_name(table)}{self._on_cluster_clause} "
            f"({elements}) ENGINE = {engine}({', '.join(arguments)}) {clauses} SETTINGS {settings}"
        )

    def build_add_column_sql(self, table: str, column: Column[Any]) -> list[str]:
        """Build one statement for the local table, then one for its Distributed table if any."""
        return [
            f"ALTER TABLE {self.qualify_table_name(name)}{self._on_cluster_clause} "
            f"ADD COLUMN IF NOT EXISTS {_build_column_sql(column)}"
            for name in dict.fromkeys((self._get_local_table_name(table), table))
        ]

    def build_drop_table_sql(self, table: str) -> str:
        return (
            f"DROP TABLE IF EXISTS {self.qualify_table_name(table)}{self._on_cluster_clause} SYNC"
        )

    def build_delete_sql(self, table: str, condition: str) -> str:
        local_name = self._get_local_table_name(table)
        cluster_clause = self._on_cluster_clause if local_name != table else ""
        return (
            f"DELETE FROM {self.qualify_table_name(local_name)}{cluster_clause} WHERE {condition}"
        )

    @property
    def _on_cluster_clause(self) -> str:
        return f" ON CLUSTER `{self.cluster}`" if self.cluster else ""

    def _get_local_table_name(self, table: str) -> str:
        return f"{table}_local" if self.cluster and table == calls.name else table


def _build_column_sql(column: Column[Any]) -> str:
    type_name = _CLICKHOUSE_TYPE_BY_COLUMN_TYPE[type(column.type)]
    if column.nullable:
        type_name = f"Nullable({type_name})"
    return f"`{column.name}` {type_name} CODEC(ZSTD(1))"
