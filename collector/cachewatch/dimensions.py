"""The labels of a call. Limits, rollups, filters, grouping and export derive from this list."""

from typing import Final, NamedTuple


class Dimension(NamedTuple):
    name: str  # The field of `Call`, which is also the column, option and query parameter.
    # The maximum number of distinct values per service; for `service`, per database. A dimension
    # without a limit is excluded from the hourly rollups.
    max_cardinality: int | None = None
    is_filter: bool = False  # Requires `max_cardinality`, because filters apply to the rollups.
    is_group_key: bool = True
    is_alert_label: bool = False  # Requires a field of this name in `Alert`.


DIMENSIONS: Final = (
    Dimension("service", 5_000, is_filter=True, is_alert_label=True),
    Dimension("feature", 10_000, is_filter=True, is_alert_label=True),
    Dimension("version", 100_000, is_filter=True, is_alert_label=True),
    Dimension("environment", 5_000, is_filter=True, is_alert_label=True),
    Dimension("conversation", is_group_key=False),
    Dimension("provider", 1_000),
    Dimension("model", 5_000, is_filter=True),
    Dimension("prompt_hash"),
)

ALL_LABELS: Final = tuple(dimension.name for dimension in DIMENSIONS)
MAX_CARDINALITY_BY_LABEL: Final = {
    dimension.name: dimension.max_cardinality
    for dimension in DIMENSIONS
    if dimension.max_cardinality
}
BOUNDED_LABELS: Final = tuple(MAX_CARDINALITY_BY_LABEL)
FILTER_LABELS: Final = tuple(dimension.name for dimension in DIMENSIONS if dimension.is_filter)
GROUP_LABELS: Final = tuple(dimension.name for dimension in DIMENSIONS if dimension.is_group_key)
ALERT_LABELS: Final = tuple(dimension.name for dimension in DIMENSIONS if dimension.is_alert_label)
