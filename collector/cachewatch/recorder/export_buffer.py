"""Buffers records until the server acknowledges them: briefly in memory, then in the spool."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Final

from xxhash import xxh3_64_hexdigest

from cachewatch.internal_errors import log_warning_once
from cachewatch.paths import get_data_directory, get_spool_directory
from cachewatch.recorder.worker import PeriodicWorker
from cachewatch.settings import ExportDestination
from cachewatch.spool_directory import LOCAL_PARTITION, SpoolDirectory
from cachewatch.spool_format import encode_as_dropped_calls

MAX_BUFFERED_BYTES: Final = 16 * 2**20
# A batch that is unacknowledged after this delay is also spooled, in case the process is killed.
_SPOOL_DELAY_S: Final = 0.3


@dataclass(slots=True)
class ExportBatch:
    data: bytes
    created_s: float
    is_acknowledged: bool = False


class ExportBuffer:
    """Only the encoder thread adds or removes batches. The exporter only sets `is_acknowledged`."""

    def __init__(self, destination: ExportDestination, exporter_worker: PeriodicWorker) -> None:
        self.destination = destination
        self.pending_batches: deque[ExportBatch] = deque()
        spool_directory = get_spool_directory(destination.data_directory or get_data_directory())
        self.spool = SpoolDirectory(spool_directory, destination.spool_max_bytes)
        endpoint = destination.endpoint
        self.partition = (
            xxh3_64_hexdigest(endpoint.encode(errors="replace")) if endpoint else LOCAL_PARTITION
        )
        self._exporter_worker = exporter_worker if endpoint else None

    def add_batch(self, data: bytes) -> None:
        if data:
            self.pending_batches.append(ExportBatch(data, time.monotonic()))
            if self._exporter_worker is not None:
                self._exporter_worker.request_run()
            self.spool_overdue_batches(is_flushing=False)

    def spool_overdue_batches(self, is_flushing: bool) -> None:
        """Discard acknowledged batches, and spool those older than `_SPOOL_DELAY_S`.

        If `is_flushing` is true or there is no endpoint, spool them regardless of age.
        """
        should_delay = self._exporter_worker is not None and not is_flushing
        cutoff_s = time.monotonic() - (_SPOOL_DELAY_S if should_delay else 0)
        while self.pending_batches:
            batch = self.pending_batches[0]
            if not batch.is_acknowledged:
                if batch.created_s > cutoff_s:
                    return
                try:
                    self.spool.append_records(batch.data, self.partition)
                except OSError as error:
                    self._retain_in_memory(error)
                    return
            self.pending_batches.popleft()

    def get_unacknowledged_records(self) -> bytes:
        return b"".join(batch.data for batch in self.pending_batches if not batch.is_acknowledged)

    def _retain_in_memory(self, error: OSError) -> None:
        log_warning_once(
            f"cannot write to {self.spool.path} ({error.strerror or type(error).__name__}); "
            "calls are buffered in memory. Set CACHEWATCH_DATA to a writable directory."
        )
        buffered_bytes = sum(len(batch.data) for batch in self.pending_batches)
        dropped_batches = []
        while buffered_bytes > MAX_BUFFERED_BYTES:
            batch = self.pending_batches.popleft()
            buffered_bytes -= len(batch.data)
            if not batch.is_acknowledged:
                dropped_batches.append(batch.data)
        if dropped_batches:
            dropped_call_records = encode_as_dropped_calls(
                b"".join(dropped_batches), "spool not writable"
            )
            self.pending_batches.appendleft(ExportBatch(dropped_call_records, 0))
