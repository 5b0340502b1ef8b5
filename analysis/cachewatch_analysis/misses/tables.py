"""The derived tables of the miss analysis: missed calls, their hourly rollup, and checkpoints."""

from typing import Any, Final, Self

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Double,
    FromClause,
    LargeBinary,
    MetaData,
    Select,
    String,
    Table,
    case,
    cast,
    func,
    select,
)

from cachewatch.dimensions import BOUNDED_LABELS, FILTER_LABELS
from cachewatch.fingerprint import ChangeKind, PromptPart
from cachewatch_analysis.misses.results import MissCause
from cachewatch_ingest.store.database import DatabaseRow


class MissedCall(Struct, array_like=True, gc=False):
    """A row of `missed_calls`."""

    labels: dict[str, Any]  # The call's `BOUNDED_LABELS`, one column each.
    time_us: int
    # The start of the call that made `cause` final. Reclassifying that call replaces this row.
    decided_us: int
    cause: MissCause
    part: PromptPart | None
    change: ChangeKind | None
    is_never_cached: bool
    call_count: int  # 0 for a call that missed nothing and only contributes to `gain_usd`.
    missed_tokens: int
    lost_usd: float | None
    gain_usd: float | None
    input_tokens: int
    location: str | None
    block_index: int | None
    from_character: int | None
    to_character: int | None
    detail: str | None
    reuse_interval_s: int | None
    ttl_s: int | None
    provider_reason: str | None

    @classmethod
    def from_row(cls, row: DatabaseRow) -> Self:
        label_count = len(BOUNDED_LABELS)
        return cls(dict(zip(BOUNDED_LABELS, row, strict=False)), *row[label_count:])

    def to_row(self) -> DatabaseRow:
        return (*self.labels.values(), *astuple(self)[1:])


CAUSE_COLUMNS: Final = ("cause", "part", "change")
_STRING_COLUMNS: Final = {*BOUNDED_LABELS, *CAUSE_COLUMNS, "location", "detail", "provider_reason"}
_COUNT_COLUMNS: Final = ("call_count", "unpriced_calls", "never_cached_calls", "missed_tokens")
_USD_COLUMNS: Final = ("lost_usd", "gain_usd")


def _build_column(name: str) -> Column[Any]:
    if name == "is_never_cached":
        return Column(name, Boolean)
    return Column(
        name, String if name in _STRING_COLUMNS else Double if name in _USD_COLUMNS else BigInteger
    )


_metadata = MetaData()
missed_calls: Final = Table(
    "missed_calls",
    _metadata,
    *map(_build_column, (*BOUNDED_LABELS, *MissedCall.__struct_fields__[1:])),
)
hourly_misses: Final = Table(
    "hourly_misses",
    _metadata,
    *map(
        _build_column,
        (
            "time_us",
            *FILTER_LABELS,
            *CAUSE_COLUMNS,
            *_COUNT_COLUMNS,
            *_USD_COLUMNS,
            "first_us",
            "last_us",
        ),
    ),
)
# `memory` is the serialized `PromptIndex` after the `calls` calls that started before `time_us`.
miss_checkpoints: Final = Table(
    "miss_checkpoints",
    _metadata,
    Column("time_us", BigInteger),
    Column("calls", BigInteger),
    Column("memory", LargeBinary),
)


def select_missed_calls(condition: ColumnElement[bool]) -> Select[Any]:
    """Select rows of `missed_calls` with the columns of `hourly_misses`."""
    row = missed_calls.c
    miss_time_us = case((row.call_count > 0, row.time_us))
    computed_columns = {
        "unpriced_calls": case((row.lost_usd.is_(None), row.call_count), else_=0),
        "never_cached_calls": case((row.is_never_cached, row.call_count), else_=0),
        "first_us": miss_time_us,
        "last_us": miss_time_us,
    }
    columns = dict(row.items()) | computed_columns
    names = hourly_misses.c.keys()
    return select(*(columns[name].label(name) for name in names)).where(condition)


def select_miss_sums(source: FromClause, *keys: ColumnElement[Any]) -> Select[Any]:
    """Select `keys` and the aggregated measures of `source`, which is like `hourly_misses`."""
    return select(
        *keys,
        *(cast(func.sum(source.c[name]), BigInteger) for name in _COUNT_COLUMNS),
        *(func.sum(source.c[name]) for name in _USD_COLUMNS),
        func.min(source.c.first_us),
        func.max(source.c.last_us),
    ).group_by(*keys)
