"""Pagination of a sorted DuckDB query on one table, to bound its memory use.

Each thread of a DuckDB sort merges over 100,000 rows at a time, regardless of row width and the
memory limit. Rows with fingerprints do not fit, so the row ids are sorted first, and the full rows
are then sorted one page at a time.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Final

import numpy as np
import pyarrow as pa
from sqlalchemy import Integer, LargeBinary, Select, cast, column, func, literal, select, table

PAGE_TABLE: Final = table("page", column("id"))

_PAGE_BYTES: Final = 24_000_000
_BASE_ROW_BYTES: Final = 300  # The approximate size of a row without its blob columns.
_ROW_ID: Final = column("rowid", Integer)


def select_row_sizes(statement: Select[Any]) -> Select[int, int]:
    """Select the id and the size in bytes of each row of `statement`, in the same order."""
    blob_columns = (c for c in statement.selected_columns if isinstance(c.type, LargeBinary))
    size_bytes = sum(
        (func.coalesce(func.octet_length(c), 0) for c in blob_columns), literal(_BASE_ROW_BYTES)
    )
    return statement.with_only_columns(
        _ROW_ID, cast(size_bytes, Integer), maintain_column_froms=True
    )


def split_pages(row_sizes: pa.Table) -> Iterator[pa.Table]:
    """Split the result of `select_row_sizes` into pages with the schema of `PAGE_TABLE`."""
    row_ids, end_offsets = row_sizes[0], row_sizes[1].to_numpy().cumsum()
    if not len(row_ids):
        return iter(())
    start_indexes = np.unique(end_offsets.searchsorted(range(0, end_offsets[-1], _PAGE_BYTES)))
    page_bounds = pairwise((*start_indexes, len(row_ids)))
    return (pa.table({"id": row_ids[start:end]}) for start, end in page_bounds)


def select_page_rows(statement: Select[Any], page: pa.Table) -> Select[Any]:
    row_ids = page[0].to_numpy()
    # The range is redundant, but lets DuckDB skip the other row groups.
    is_in_range = _ROW_ID.between(int(row_ids.min()), int(row_ids.max()))
    return statement.limit(None).where(is_in_range, _ROW_ID.in_(select(PAGE_TABLE.c.id)))
