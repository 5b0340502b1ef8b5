"""The `Database` protocol. Each engine implements it, and its callers are engine-independent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Final, Protocol

import pyarrow as pa
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Double,
    LargeBinary,
    Select,
    String,
    Table,
)
from sqlalchemy.sql.selectable import SelectBase

type DatabaseRow = tuple[Any, ...]
type ColumnType = type[BigInteger | Boolean | Double[float] | LargeBinary | String]
# Arrow tables that a statement references by name, for lists too long to bind as parameters.
type InputTables = Mapping[str, pa.Table]

ARROW_TYPES: Final = {
    BigInteger: pa.int64(),
    Boolean: pa.bool_(),
    Double: pa.float64(),
    LargeBinary: pa.large_binary(),
    String: pa.string(),
}


class Database(Protocol):
    """A thread-safe database. Columns have one of the five types in `ARROW_TYPES`."""

    def fetch_rows(
        self, statement: SelectBase, inputs: InputTables | None = None
    ) -> list[DatabaseRow]: ...

    def fetch_arrow(self, statement: SelectBase, inputs: InputTables | None = None) -> pa.Table: ...

    def stream_batches(
        self, statement: Select[Any], batch_size: int
    ) -> Iterator[list[DatabaseRow]]:
        """Stream one table's committed rows in bounded memory, at most `batch_size` at a time."""

    def insert_rows(self, table: Table, data: pa.Table) -> None:
        """Append `data`, whose columns are in the order of `table.columns` (see `to_arrow`).

        The stored table may order its columns differently, as it does after `add_column`.
        """

    def insert_from_select(
        self, table: Table, statement: SelectBase, inputs: InputTables | None = None
    ) -> None: ...

    def delete_rows(
        self, table: Table, where: ColumnElement[bool], inputs: InputTables | None = None
    ) -> None: ...

    def create_table(self, table: Table) -> None:
        """Create the table unless it exists."""

    def add_column(self, table_name: str, column_name: str, column_type: ColumnType) -> None:
        """Add a nullable column unless it exists. Existing rows get null."""

    def drop_table(self, table: Table) -> None:
        """Drop the table if it exists."""

    def transaction(self) -> AbstractContextManager[None]:
        """Commit this thread's writes atomically. A nested transaction joins the outer one."""

    def close(self) -> None: ...


def to_arrow(table: Table, rows: Sequence[DatabaseRow]) -> pa.Table:
    """Convert `rows`, in the column order of `table`, for `Database.insert_rows`."""
    return pa.Table.from_struct_array(pa.array(rows, build_row_type(table.columns)))


def build_row_type(columns: Iterable[Column[Any]]) -> pa.StructType:
    return pa.struct([(column.name, ARROW_TYPES[type(column.type)]) for column in columns])
