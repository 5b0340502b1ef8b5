"""Limits on the number of services, and on the distinct values of each label per service."""

from collections import defaultdict
from itertools import count, filterfalse
from operator import attrgetter
from typing import Final

from sqlalchemy import select

from cachewatch.dimensions import BOUNDED_LABELS, MAX_CARDINALITY_BY_LABEL
from cachewatch_ingest.store.arrow_rows import to_calls
from cachewatch_ingest.store.database import Database
from cachewatch_ingest.store.schema import calls
from cachewatch_ingest.store.validation import (
    CallRejection,
    LabelValues,
    ValidatedBatch,
    get_label_values,
    to_dropped_calls,
)

_MAX_CACHED_COMBINATIONS: Final = 100_000
# The other labels are limited per service, so that one service cannot exhaust another's limit.
(_, _MAX_SERVICE_COUNT), *_PER_SERVICE_LIMITS = MAX_CARDINALITY_BY_LABEL.items()

type _ValuesByLabel = dict[str, set[str | None]]


class CardinalityLimiter:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._values_by_service: dict[str, _ValuesByLabel] | None = None
        self._accepted_combinations: set[LabelValues] = set()

    def enforce_limits(self, batch: ValidatedBatch) -> None:
        """Move the rows that exceed a limit from `batch.rows` to `batch.rejections`."""
        reason_by_labels = {
            labels: reason
            for labels in batch.label_combinations
            if labels not in self._accepted_combinations
            and (reason := self._register_labels(labels))
        }
        if not reason_by_labels:
            return
        batch_calls = to_calls(batch.rows)
        row_reasons = [reason_by_labels.get(get_label_values(call)) for call in batch_calls]
        new_rejections = [
            CallRejection(index, reason) for index, reason in enumerate(row_reasons) if reason
        ]
        batch.dropped_calls += to_dropped_calls(batch_calls, new_rejections)
        batch.rows = batch.rows.filter([reason is None for reason in row_reasons])
        # A rejection's index refers to the input of the validator, which has removed some rows.
        rejected_indexes = {rejection.index for rejection in batch.rejections}
        original_indexes = filterfalse(rejected_indexes.__contains__, count())
        batch.rejections += [
            CallRejection(index, reason)
            for reason, index in zip(row_reasons, original_indexes, strict=False)
            if reason
        ]
        batch.rejections.sort(key=attrgetter("index"))

    def clear_cache(self) -> None:
        """Discard the cached label values. Call this after deleting calls."""
        self._values_by_service = None
        self._accepted_combinations.clear()

    def _register_labels(self, labels: LabelValues) -> str | None:
        """Count `labels` towards the limits, or return a rejection reason if they exceed one."""
        values_by_service = self._values_by_service or self._fetch_stored_values()
        self._values_by_service = values_by_service
        service, *label_values = labels
        if service not in values_by_service and len(values_by_service) >= _MAX_SERVICE_COUNT:
            return f"the store already holds {_MAX_SERVICE_COUNT:,} services"
        values_by_label = values_by_service.setdefault(service, defaultdict(set))
        limits_and_values = list(zip(_PER_SERVICE_LIMITS, label_values, strict=True))
        for (name, limit), value in limits_and_values:
            if value not in values_by_label[name] and len(values_by_label[name]) >= limit:
                return (
                    f"the service already has {limit:,} distinct values of `{name}`; "
                    "keep ids of users and requests out of it"
                )
        for (name, _), value in limits_and_values:
            values_by_label[name].add(value)
        if len(self._accepted_combinations) >= _MAX_CACHED_COMBINATIONS:
            self._accepted_combinations.clear()
        self._accepted_combinations.add(labels)
        return None

    def _fetch_stored_values(self) -> dict[str, _ValuesByLabel]:
        values_by_service: dict[str, _ValuesByLabel] = {}
        statement = select(*(calls.c[name] for name in BOUNDED_LABELS)).distinct()
        for service, *label_values in self._db.fetch_rows(statement):
            values_by_label = values_by_service.setdefault(service, defaultdict(set))
            for (name, _), value in zip(_PER_SERVICE_LIMITS, label_values, strict=True):
                values_by_label[name].add(value)
        return values_by_service
