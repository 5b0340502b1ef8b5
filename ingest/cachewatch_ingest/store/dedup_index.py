"""An in-memory index of the newest rows' keys and trace keys, for ruling out duplicates.

Most calls then need no database search. A search reads every row that overlaps the batch in time,
so its cost per call grows with the call rate.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# An entry is a row's `key` or `trace_key`, with the low bits replaced by a source id.
_SOURCE_MASK: Final = 0xFF
# The source id of a `key` entry or a merged row: a match from any source can be a duplicate.
_ANY_SOURCE: Final = _SOURCE_MASK
_MAX_RUN_ROWS: Final = 250_000  # Sorted runs are merged up to about this size.
MAX_INDEXED_ROWS: Final = 2_000_000  # 16 bytes per row.
_NO_ENTRIES: Final = np.empty(0, np.int64)

type _Entries = NDArray[np.int64]


class _SortedRun(NamedTuple):
    entries: _Entries
    row_count: int
    max_seq: int
    max_end_us: int


class DedupWindow(NamedTuple):
    """The rows that were written at or after `min_seq`, or ended at or after `min_end_us`."""

    min_seq: int
    min_end_us: int

    def overlaps_run(self, run: _SortedRun) -> bool:
        return run.max_seq >= self.min_seq or run.max_end_us >= self.min_end_us


class DedupIndex:
    """Can contain rows that were deleted or never committed. Not thread-safe."""

    def __init__(self, seq: int, get_latest_end_us: Callable[[], int]) -> None:
        """`seq` and `get_latest_end_us` give the upper bounds of the rows already stored."""
        self._initial_seq = seq
        self._get_latest_end_us = get_latest_end_us
        self._unindexed_bounds: _SortedRun | None = None
        self._runs: list[_SortedRun] = []
        self._id_by_source: dict[str, int] = {}

    def find_duplicate_candidates(
        self, rows: pa.RecordBatch, window: DedupWindow
    ) -> NDArray[np.bool_]:
        """Return a mask of the `rows` that can have a duplicate in `rows` or in `window`.

        A candidate shares its key with another row, or its trace key with a row of another source.
        """
        if window.overlaps_run(self._get_unindexed_bounds()):
            return np.ones(len(rows), np.bool_)
        entries, row_indexes = self._build_entries(rows)
        order = entries.argsort()
        entries = entries[order]
        has_match = _find_matches(entries, entries, self_match_count=1)
        for run in filter(window.overlaps_run, self._runs):
            has_match |= _find_matches(entries, run.entries, self_match_count=0)
        is_candidate = np.zeros(len(rows), np.bool_)
        is_candidate[row_indexes[order[has_match]]] = True
        return is_candidate

    def add_rows(self, rows: pa.RecordBatch, seq: int) -> None:
        """Index `rows`, which have all the columns of `calls` and are being written with `seq`."""
        end_us = int(rows["end_us"].to_numpy().max())
        runs = self._runs
        runs.append(_SortedRun(np.sort(self._build_entries(rows)[0]), len(rows), seq, end_us))
        while len(runs) > 1 and runs[-2].row_count < min(_MAX_RUN_ROWS, 4 * runs[-1].row_count):
            older, newer = runs[-2:]
            entries = np.concatenate((older.entries, newer.entries))
            entries.sort(kind="stable")  # A stable sort merges two sorted runs in one pass.
            end_us = max(older.max_end_us, end_us)
            runs[-2:] = [_SortedRun(entries, older.row_count + newer.row_count, seq, end_us)]
        while sum(run.row_count for run in runs) > MAX_INDEXED_ROWS:
            self._extend_unindexed_bounds(runs.pop(0))

    def mark_unindexed(self, rows: pa.RecordBatch, seq: int) -> None:
        """Record that `rows` are being written with `seq`, without using memory to index them."""
        end_us = int(rows["end_us"].to_numpy().max())
        self._extend_unindexed_bounds(_SortedRun(_NO_ENTRIES, 0, seq, end_us))

    def _extend_unindexed_bounds(self, run: _SortedRun) -> None:
        bounds = self._get_unindexed_bounds()
        self._unindexed_bounds = bounds._replace(
            max_seq=max(bounds.max_seq, run.max_seq),
            max_end_us=max(bounds.max_end_us, run.max_end_us),
        )

    def _get_unindexed_bounds(self) -> _SortedRun:
        """Return an empty run with the upper bounds of the stored rows that are not indexed."""
        if self._unindexed_bounds is None:
            end_us = self._get_latest_end_us()
            self._unindexed_bounds = _SortedRun(_NO_ENTRIES, 0, self._initial_seq, end_us)
        return self._unindexed_bounds

    def _build_entries(self, rows: pa.RecordBatch) -> tuple[_Entries, NDArray[np.intp]]:
        """Return the entries for `rows`, and the row index of each entry."""
        key_entries, row_indexes = rows["key"].to_numpy() | _ANY_SOURCE, np.arange(len(rows))
        trace_keys = rows["trace_key"]
        if trace_keys.null_count == len(rows):
            return key_entries, row_indexes
        sources = rows["source"].dictionary_encode()
        distinct_ids = [self._assign_source_id(source) for source in sources.dictionary.to_pylist()]
        source_ids = np.array(distinct_ids)[sources.indices.to_numpy()]
        if "copies" in rows.column_names and rows["copies"].null_count < len(rows):
            source_ids[rows["copies"].is_valid().to_numpy(zero_copy_only=False)] = _ANY_SOURCE
        traced_indexes = row_indexes
        if trace_keys.null_count:
            traced_indexes = np.flatnonzero(trace_keys.is_valid())
            trace_keys = trace_keys.drop_null()
        trace_entries = trace_keys.to_numpy() & ~_SOURCE_MASK | source_ids[traced_indexes]
        entries = np.concatenate((key_entries, trace_entries))
        return entries, np.concatenate((row_indexes, traced_indexes))

    def _assign_source_id(self, source: str) -> int:
        """Return the id of `source`, or `_ANY_SOURCE` if it is new and no id is free."""
        if len(self._id_by_source) < _ANY_SOURCE:
            self._id_by_source.setdefault(source, len(self._id_by_source))
        return self._id_by_source.get(source, _ANY_SOURCE)


def _find_matches(
    entries: _Entries, sorted_entries: _Entries, self_match_count: int
) -> NDArray[np.bool_]:
    """Return a mask of the `entries` whose key, or trace key from another source, has a match.

    `self_match_count` is 1 if `sorted_entries` contains `entries` themselves, and 0 otherwise.
    """
    first_indexes = sorted_entries.searchsorted(entries & ~_SOURCE_MASK)
    last_indexes = sorted_entries.searchsorted(entries | _SOURCE_MASK, "right") - 1
    is_first_equal = sorted_entries.take(first_indexes, mode="clip") == entries
    is_last_equal = sorted_entries[last_indexes] == entries
    is_single_source = is_first_equal & is_last_equal & (entries & _SOURCE_MASK != _ANY_SOURCE)
    has_match: NDArray[np.bool_] = last_indexes - first_indexes >= self_match_count
    return has_match & ~is_single_source
