"""Numbered migrations that upgrade a database of any earlier version to the current schema.

A released migration never changes, so it lists its columns instead of reading `schema`.
ClickHouse cannot roll back DDL, so a migration must be safe to run again after a crash.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    LargeBinary,
    MetaData,
    String,
    Table,
    func,
    select,
)

from cachewatch_ingest.errors import StoreError
from cachewatch_ingest.store import schema
from cachewatch_ingest.store.database import Database, to_arrow

type Migration = Callable[[Database], None]


def apply_migrations(db: Database, owner: str, migrations: Sequence[Migration]) -> None:
    """Apply the `migrations` of the package `owner` that `db` has not recorded yet."""
    table = schema.migrations
    db.create_table(table)
    ((version,),) = db.fetch_rows(
        select(func.count()).select_from(table).where(table.c.owner == owner)
    )
    if version > len(migrations):
        raise StoreError(
            f"The database was written by a newer cachewatch version (its {owner} format is "
            f"{version}; this version reads up to {len(migrations)}). Upgrade cachewatch."
        )
    for number, migration in enumerate(migrations[version:], start=version + 1):
        with db.transaction():
            migration(db)
            db.insert_rows(table, to_arrow(table, [(owner, number)]))


def _m001_create_tables(db: Database) -> None:
    columns_by_table: dict[str, list[Column[Any]]] = {
        "calls": [
            Column("id", String, nullable=False),
            Column("start_us", BigInteger, nullable=False),
            Column("service", String, nullable=False),
            Column("feature", String, nullable=False),
            Column("version", String),
            Column("environment", String),
            Column("conversation", String),
            Column("provider", String, nullable=False),
            Column("model", String, nullable=False),
            Column("price_variant", String),
            Column("status", String, nullable=False),
            Column("duration_ms", Double),
            Column("ttft_ms", Double),
            Column("uncached_tokens", BigInteger),
            Column("cache_read_tokens", BigInteger),
            Column("cache_write_tokens", BigInteger),
            Column("cache_write_1h_tokens", BigInteger),
            Column("cache_write_12h_tokens", BigInteger),
            Column("unreported_input_tokens", BigInteger),
            Column("output_tokens", BigInteger),
            Column("reported_cost_usd", Double),
            Column("provider_miss_reason", String),
            Column("prompt_hash", String),
            Column("fingerprint", LargeBinary),
            Column("source", String, nullable=False),
            Column("distance", BigInteger, nullable=False),
            Column("trace_key", BigInteger),
            Column("flags", BigInteger, nullable=False),
            Column("key", BigInteger, nullable=False),
            Column("seq", BigInteger, nullable=False),
            Column("first_seq", BigInteger, nullable=False),
            Column("copies", LargeBinary),
            Column("end_us", BigInteger, nullable=False),
        ],
        "removals": [
            Column("seq", BigInteger, nullable=False),
            Column("hour_us", BigInteger, nullable=False),
        ],
        "losses": [
            Column("id", String, nullable=False),
            Column("time_us", BigInteger, nullable=False),
            Column("service", String, nullable=False),
            Column("reason", String, nullable=False),
            Column("calls", BigInteger, nullable=False),
        ],
        "state": [
            Column("name", String, nullable=False),
            Column("value", LargeBinary, nullable=False),
        ],
    }
    for name, columns in columns_by_table.items():
        db.create_table(Table(name, MetaData(), *columns))


STORE_MIGRATIONS: Final[tuple[Migration, ...]] = (_m001_create_tables,)
