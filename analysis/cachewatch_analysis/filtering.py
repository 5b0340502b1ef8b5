"""The time range and label filter that every query takes."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, FromClause, and_, true

from cachewatch.call import HOUR_US


class CallFilter(Struct, frozen=True, kw_only=True):
    """Calls that start in [`since_us`, `until_us`) and have a listed value of each label."""

    since_us: int | None = None
    until_us: int | None = None
    labels: frozendict[str, tuple[str, ...]] = frozendict()  # Set through `with_labels`.

    def with_labels(self, **labels: Iterable[str]) -> Self:
        """Return a copy with new allowed values for `labels`. An empty list allows all."""
        merged = {**self.labels, **{name: tuple(values) for name, values in labels.items()}}
        return replace(self, labels=frozendict(item for item in merged.items() if item[1]))

    def keep_labels(self, *names: str) -> Self:
        """Return a copy that filters on no label other than `names`."""
        return self.with_labels(**{name: () for name in self.labels if name not in names})

    def get_values(self, label: str) -> tuple[str, ...]:
        return self.labels.get(label, ())

    def build_condition(
        self, table: FromClause, time_column: str = "start_us"
    ) -> ColumnElement[bool]:
        conditions: list[ColumnElement[bool]] = [
            table.c[label].in_(values) for label, values in self.labels.items()
        ]
        if self.since_us is not None:
            conditions.append(table.c[time_column] >= self.since_us)
        if self.until_us is not None:
            conditions.append(table.c[time_column] < self.until_us)
        return and_(true(), *conditions)

    def split_at_hour_boundaries(self) -> tuple[CallFilter, list[CallFilter]]:
        """Return a filter for the whole hours, which a rollup covers, and one per partial hour."""
        since_us = None if self.since_us is None else self.since_us + -self.since_us % HOUR_US
        until_us = None if self.until_us is None else self.until_us - self.until_us % HOUR_US
        whole_hours = replace(self, since_us=since_us, until_us=until_us)
        if since_us is not None and until_us is not None and since_us > until_us:
            return whole_hours, [self]
        partial_hours = []
        if since_us != self.since_us:
            partial_hours.append(replace(self, until_us=since_us))
        if until_us != self.until_us:
            partial_hours.append(replace(self, since_us=until_us))
        return whole_hours, partial_hours
