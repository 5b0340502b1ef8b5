"""Group commit: concurrent requests share one commit, which costs far more than a row does."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from cachewatch_ingest.store.validation import CallValidator, ValidatedBatch


class CallSink(Protocol):
    """Durable storage for received calls: the call store, or the ingest queue that feeds it."""

    validator: CallValidator

    def add_validated_batches(
        self, batches: Sequence[ValidatedBatch], *, is_backfill: bool = False
    ) -> int: ...


class GroupCommitter:
    def __init__(self, sink: CallSink) -> None:
        self._sink = sink
        self._pending: deque[tuple[ValidatedBatch, Future[None]]] = deque()
        self._condition = threading.Condition()
        self._is_committing = False

    def commit_batch(self, batch: ValidatedBatch) -> None:
        """Block until `batch` is durable. One thread at a time commits all pending batches."""
        future: Future[None] = Future()
        with self._condition:
            self._pending.append((batch, future))
            self._condition.wait_for(lambda: future.done() or not self._is_committing)
            if future.done():
                return future.result()
            self._is_committing = True
        try:
            self._commit_pending_batches()
        finally:
            with self._condition:
                self._is_committing = False
                self._condition.notify_all()
        return future.result()

    def _commit_pending_batches(self) -> None:
        jobs = [self._pending.popleft() for _ in range(len(self._pending))]
        try:
            self._sink.add_validated_batches([batch for batch, _ in jobs])
        except Exception as error:
            for _, future in jobs:
                future.set_exception(error)
        else:
            for _, future in jobs:
                future.set_result(None)
