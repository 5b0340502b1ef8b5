"""The current schema of the tables that cannot be rebuilt. Each change needs a migration."""

from typing import Any, Final, cast

from msgspec import inspect
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Double,
    LargeBinary,
    MetaData,
    String,
    Table,
)
from sqlalchemy.types import TypeEngine

from cachewatch.call import CALL_FIELDS, HOUR_US, Call

_SQL_TYPE_BY_FIELD_TYPE: Final[dict[type[inspect.Type], type[TypeEngine[Any]]]] = {
    inspect.BytesType: LargeBinary,
    inspect.FloatType: Double,
    inspect.IntType: BigInteger,
    inspect.LiteralType: String,
    inspect.StrType: String,
}


def _build_column(field: inspect.Field) -> Column[Any]:
    if isinstance(field.type, inspect.UnionType):  # `T | None`
        return Column(field.name, _SQL_TYPE_BY_FIELD_TYPE[type(field.type.types[0])])
    return Column(field.name, _SQL_TYPE_BY_FIELD_TYPE[type(field.type)], nullable=False)


_metadata = MetaData()

calls: Final = Table(
    "calls",
    _metadata,
    *map(_build_column, cast(inspect.StructType, inspect.type_info(Call)).fields),
    # A hash of service and id. With `start_us`, it identifies the row.
    Column("key", BigInteger, nullable=False),
    # The write time in microseconds, by the store's clock. It is the same for all rows of a
    # batch, and increases with each batch.
    Column("seq", BigInteger, nullable=False),
    # The `seq` of the call's first record. A merge keeps it, so a cursor sees each call once.
    Column("first_seq", BigInteger, nullable=False),
    # The duplicates that were merged into this call, so that merging is order-independent.
    Column("copies", LargeBinary),
    # Stored because rows arrive in roughly this order, so a range filter skips most of them.
    Column("end_us", BigInteger, nullable=False),
)
CALL_COLUMNS: Final = tuple(calls.c[name] for name in CALL_FIELDS)

# The hours in which rows of `calls` were deleted or replaced, for refreshing materialized views.
removals: Final = Table(
    "removals",
    _metadata,
    Column("seq", BigInteger, nullable=False),
    Column("hour_us", BigInteger, nullable=False),
)

# One row per `DroppedCalls` record.
losses: Final = Table(
    "losses",
    _metadata,
    Column("id", String, nullable=False),
    Column("time_us", BigInteger, nullable=False),
    Column("service", String, nullable=False),
    Column("reason", String, nullable=False),
    Column("calls", BigInteger, nullable=False),
)

state: Final = Table(
    "state",
    _metadata,
    Column("name", String, nullable=False),
    Column("value", LargeBinary, nullable=False),
)

migrations: Final = Table(
    "migrations",
    _metadata,
    Column("owner", String, nullable=False),
    Column("number", BigInteger, nullable=False),
)


def floor_time_us(time_us: ColumnElement[int], step_us: int = HOUR_US) -> ColumnElement[int]:
    """Round `time_us` down to a multiple of `step_us` since the epoch."""
    return time_us - time_us % step_us
