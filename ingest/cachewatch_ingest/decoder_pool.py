"""Decodes request bodies into rows, in this process or, under load, in worker processes.

Decoding dominates the cost of ingestion, and one interpreter uses only one core. No request depends
on a worker: if none is available in time, or one exits or is killed, this process decodes the body.
"""

import logging
import os
import threading
import time
from multiprocessing.connection import Connection
from typing import Final, NamedTuple

from cachewatch.call import BadRecordError
from cachewatch.spool_format import decode_records
from cachewatch_ingest import otlp
from cachewatch_ingest.store.validation import CallValidator, ValidatedBatch
from cachewatch_ingest.worker_process import start_worker

SPOOL_MEDIA_TYPE: Final = "spool"

# Two workers decode faster than the database writes.
_WORKER_COUNT: Final = 2 if (os.cpu_count() or 1) > 1 else 0
# Decoding a body this small is faster than sending it to a worker.
_SMALL_BODY_BYTES: Final = 16 * 1024
# The pool is busy when decoding keeps taking more than this fraction of the elapsed time, which is
# about 10,000 spans per second.
_BUSY_FRACTION: Final = 0.2
_BUSY_BACKLOG_S: Final = 0.5
_RESTART_INTERVAL_S: Final = 10
_ACQUIRE_TIMEOUT_S: Final = 1
_IDLE_TIMEOUT_S: Final = 30  # An idle worker exits to release its memory.

_log: Final = logging.getLogger(__name__)


class DecodedRequest(NamedTuple):
    batch: ValidatedBatch
    rejected_span_count: int = 0
    error_message: str = ""  # The reason for the first rejection.


class DecoderPool:
    """Starts worker processes on demand. Thread-safe."""

    def __init__(self, validator: CallValidator) -> None:
        self._validator = validator
        self._condition = threading.Condition()
        self._idle_workers: list[Connection] = []
        self._ready_worker_count = 0
        self._supervisor_threads: list[threading.Thread] = []
        self._backlog_end_s = 0.0
        self._next_start_s = 0.0

    @property
    def is_busy(self) -> bool:
        return self._backlog_end_s - time.monotonic() > _BUSY_BACKLOG_S

    def decode_body(self, body: bytes, media_type: str) -> DecodedRequest:
        """Decode and validate `body`. Raises `BadRecordError` if it cannot be decoded.

        `media_type` is `SPOOL_MEDIA_TYPE` or an OTLP media type.
        """
        if len(body) <= _SMALL_BODY_BYTES:
            return _decode_and_validate(self._validator, body, media_type)
        started_s = time.monotonic()
        decoded = self._decode_in_worker(body, media_type) or _decode_and_validate(
            self._validator, body, media_type
        )
        self._record_load(started_s)
        return decoded

    def _decode_in_worker(self, body: bytes, media_type: str) -> DecodedRequest | None:
        """Decode `body` in a worker. Return `None` if none is available or the worker dies."""
        if not (worker := self._acquire_worker()):
            return None
        try:
            worker.send(media_type)
            worker.send_bytes(body)
            result: DecodedRequest | BadRecordError = worker.recv()
        except OSError, EOFError:
            worker.close()
            return None
        self._release_worker(worker)
        if isinstance(result, BadRecordError):
            raise result
        return result

    def _acquire_worker(self) -> Connection | None:
        with self._condition:
            self._condition.wait_for(
                lambda: self._idle_workers or not self._ready_worker_count, _ACQUIRE_TIMEOUT_S
            )
            return self._idle_workers.pop() if self._idle_workers else None

    def _release_worker(self, worker: Connection) -> None:
        with self._condition:
            self._idle_workers.append(worker)
            self._condition.notify()

    def _record_load(self, started_s: float) -> None:
        """Record the decoding time since `started_s`, and start workers if the pool is busy.

        The load is a leaky bucket: decoding adds to a backlog that drains as time passes.
        """
        now_s = time.monotonic()
        with self._condition:
            # A single slow request does not start workers.
            is_isolated = self._backlog_end_s < started_s
            backlog_s = max(self._backlog_end_s - now_s, 0) + (now_s - started_s) / _BUSY_FRACTION
            self._backlog_end_s = now_s + min(backlog_s, 2 * _BUSY_BACKLOG_S)
            if is_isolated or not self.is_busy or now_s < self._next_start_s:
                return
            self._next_start_s = now_s + _RESTART_INTERVAL_S
            self._supervisor_threads = [
                thread for thread in self._supervisor_threads if thread.is_alive()
            ]
            while len(self._supervisor_threads) < _WORKER_COUNT:
                self._supervisor_threads.append(
                    threading.Thread(target=self._supervise_worker, daemon=True)
                )
                self._supervisor_threads[-1].start()

    def _supervise_worker(self) -> None:
        try:
            process, worker = start_worker(_run_decoder_loop, self._validator)
            worker.recv()
        except EOFError:  # The worker was stopped, or has already printed its traceback.
            return
        except OSError as error:
            _log.warning("Cannot start a decoder process, so ingestion will be slower: %r", error)
            return
        with self._condition:
            self._ready_worker_count += 1
            self._release_worker(worker)
        process.join()
        with self._condition:
            self._ready_worker_count -= 1
            if worker in self._idle_workers:
                self._idle_workers.remove(worker)
                worker.close()
            self._condition.notify_all()


def _decode_and_validate(validator: CallValidator, body: bytes, media_type: str) -> DecodedRequest:
    if media_type == SPOOL_MEDIA_TYPE:
        records = decode_records(body)
        batch = validator(records.calls)
        batch.dropped_calls += records.dropped_calls
        return DecodedRequest(batch)
    traces = otlp.decode_traces(body, media_type)
    batch = validator(traces.calls)
    batch.dropped_calls += traces.dropped_calls
    return DecodedRequest(batch, traces.rejected_span_count, traces.error_message)


def _run_decoder_loop(validator: CallValidator, connection: Connection) -> None:
    validator([])  # Trigger Arrow's deferred imports now, so that no request waits for them.
    connection.send("ready")
    while connection.poll(_IDLE_TIMEOUT_S):
        media_type = connection.recv()
        try:
            connection.send(_decode_and_validate(validator, connection.recv_bytes(), media_type))
        except BadRecordError as error:
            connection.send(BadRecordError(str(error)))
