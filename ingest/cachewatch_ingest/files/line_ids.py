"""Deterministic ids for call log lines that have no `id`."""

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from cachewatch.call import Call


class LineIdGenerator:
    """Derives an id from a line's content hash and the number of identical lines before it.

    Identical lines are therefore separate calls, and get the same ids when the file is imported
    again. Earlier lines are stored as sorted runs of hashes, at 8 bytes per line.
    """

    def __init__(self) -> None:
        self._sorted_runs: list[NDArray[np.uint64]] = []
        self._pending_calls: list[Call] = []
        self._pending_hashes: list[int] = []

    def enqueue_call(self, call: Call, content: bytes) -> None:
        self._pending_calls.append(call)
        self._pending_hashes.append(xxh3_64_intdigest(content))

    def assign_ids(self) -> None:
        """Set the `id` of every enqueued call and clear the queue."""
        if not self._pending_calls:
            return
        hashes = np.array(self._pending_hashes, np.uint64)
        order = hashes.argsort(kind="stable")
        run = hashes[order]
        sorted_occurrences = np.arange(len(run)) - run.searchsorted(run)
        for earlier_run in self._sorted_runs:
            sorted_occurrences += earlier_run.searchsorted(run, "right") - earlier_run.searchsorted(
                run
            )
        occurrences = np.empty_like(sorted_occurrences)
        occurrences[order] = sorted_occurrences
        for call, content_hash, occurrence in zip(
            self._pending_calls, self._pending_hashes, occurrences.tolist(), strict=True
        ):
            call.id = f"line-{content_hash:x}-{occurrence}"
        while self._sorted_runs and len(self._sorted_runs[-1]) <= len(run):
            run = np.concatenate((self._sorted_runs.pop(), run))
            run.sort(kind="stable")
        self._sorted_runs.append(run)
        self._pending_calls, self._pending_hashes = [], []
