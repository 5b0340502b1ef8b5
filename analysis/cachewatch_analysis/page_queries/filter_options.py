"""The query for the values that each dashboard filter offers."""

from typing import Final

from sqlalchemy import func, select

from cachewatch.dimensions import FILTER_LABELS
from cachewatch_analysis import rollup
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.query_context import AnalysisContext

MAX_FILTER_OPTIONS: Final = 2000


def query_label_values(
    analysis_context: AnalysisContext, services: tuple[str, ...]
) -> dict[str, list[str]]:
    """Return the most recently used values of each label within `services`.

    Services themselves are not filtered. Versions are newest first, and other values alphabetical.
    """
    rollup.refresh_rollup(analysis_context)
    hourly = rollup.hourly_totals
    values_by_label = {}
    for label in FILTER_LABELS:
        column = hourly.c[label]
        service_filter = CallFilter().with_labels(service=() if label == "service" else services)
        recency_us = (
            func.min(hourly.c.first_us) if label == "version" else func.max(hourly.c.last_us)
        )
        statement = (
            select(column)
            .where(service_filter.build_condition(hourly, "time_us"), column.is_not(None))
            .group_by(column)
            .order_by(recency_us.desc(), column)
            .limit(MAX_FILTER_OPTIONS)
        )
        values = [value for (value,) in analysis_context.store.db.fetch_rows(statement)]
        values_by_label[label] = values if label == "version" else sorted(values, key=str.casefold)
    return values_by_label
