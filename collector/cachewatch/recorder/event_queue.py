"""`Recorder`: the bounded event queue and the worker threads that drain it."""

import os
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import Final, NamedTuple

from cachewatch.feature_scope import to_optional_text
from cachewatch.internal_errors import log_warning_once, suppress_internal_errors
from cachewatch.recorder.fork_safety import fork_guard
from cachewatch.recorder.shutdown import register_shutdown_handler
from cachewatch.recorder.worker import ENCODER_THREAD_NAME, EXPORTER_THREAD_NAME, PeriodicWorker
from cachewatch.settings import CollectorSettings, read_settings, warn_if_spool_is_ephemeral
lazy from cachewatch.recorder.event_encoder import EventEncoder, QueuedEvent
lazy from cachewatch.recorder.events import CapturedEvent, HttpExchange
lazy from cachewatch.recorder.export_buffer import ExportBuffer
lazy from cachewatch.recorder.http_exporter import HttpExporter

FLUSH_TIMEOUT_S: Final = 4.0  # Keeps the total exit delay under 5 seconds.
MAX_QUEUE_BYTES: Final = 64 * 2**20
# Above this size, events are queued without request bodies: the fingerprint is dropped so that the
# call is not.
_MAX_BYTES_WITH_REQUESTS: Final = 48 * 2**20
_WAKE_THRESHOLD_BYTES: Final = 8 * 2**20
_ENCODE_PERIOD_S: Final = 0.2
_EXPORT_PERIOD_S: Final = 1.0
_MAX_BATCH_EVENTS: Final = 500
_SPOOL_TIMEOUT_S: Final = 0.3


class _RecorderWorkers(NamedTuple):
    encoder: PeriodicWorker
    exporter: PeriodicWorker


class Recorder:
    """Takes no lock on the app's threads, so finalizers and signal handlers may call it."""

    def __init__(self) -> None:
        # The resource of the app's tracer provider.
        self.resource_attributes: Mapping[str, object] | None = None
        self._arguments: dict[str, str] = {}
        self._settings: CollectorSettings | None = None
        self._reset_state()

    def _reset_state(self) -> None:
        """Also runs in a forked child, because the parent records queued and in-flight calls."""
        self._in_flight_exchanges: dict[HttpExchange, None] = {}
        self._queue: deque[QueuedEvent] = deque()
        self._queued_bytes = 0
        self._drop_count = self._reported_drop_count = 0
        self._workers: _RecorderWorkers | None = None
        self._encoder: EventEncoder | None = None
        self._export_buffer: ExportBuffer | None = None
        self._exporter: HttpExporter | None = None
        self._is_exiting = False
        self._shutdown_timeout_s = FLUSH_TIMEOUT_S

    def configure(self, **arguments: object) -> CollectorSettings:
        self._arguments |= {
            name: text for name, value in arguments.items() if (text := to_optional_text(value))
        }
        is_first_call = self._settings is None
        settings = self._settings = read_settings(self._arguments)
        if is_first_call:
            register_shutdown_handler(self._shut_down)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._reset_state)
        self.start_workers()
        return settings

    def start_workers(self) -> _RecorderWorkers:
        """Start the threads eagerly, because Python cannot start one during shutdown."""
        if self._workers is None:
            workers = _RecorderWorkers(
                PeriodicWorker(ENCODER_THREAD_NAME, self._encode_queued_events, _ENCODE_PERIOD_S),
                PeriodicWorker(EXPORTER_THREAD_NAME, self._export_records, _EXPORT_PERIOD_S),
            )
            if self._workers is None:  # No other thread can run between this line and the next.
                self._workers = workers
        self._workers.encoder.start()
        if self._settings and self._settings.destination.endpoint:
            self._workers.exporter.start()
        return self._workers

    def track_exchange(self, exchange: HttpExchange) -> None:
        """Submit `exchange` when it ends, or at process exit if it is still in flight."""
        exchange.on_end = self.submit_exchange
        self.start_workers()
        self._in_flight_exchanges[exchange] = None

    def untrack_exchange(self, exchange: HttpExchange) -> bool:
        """Return True to exactly one caller, and never in a child forked after `track_exchange`."""
        return self._in_flight_exchanges.pop(exchange, False) is None

    def submit_exchange(self, exchange: HttpExchange) -> None:
        """Submit a tracked `exchange` at most once."""
        if self.untrack_exchange(exchange):
            self.submit_event(exchange)

    def submit_event(self, event: CapturedEvent) -> None:
        settings = self._settings or self.configure()
        workers = self.start_workers()
        size_bytes = event.get_size_bytes()
        if self._queued_bytes + size_bytes > _MAX_BYTES_WITH_REQUESTS:
            event.drop_request_body()
            size_bytes = event.get_size_bytes()
        if self._queued_bytes + size_bytes > MAX_QUEUE_BYTES:
            self._drop_count += 1
            return
        self._queued_bytes += size_bytes
        self._queue.append((event, settings, size_bytes))
        if self._is_exiting:  # An exit handler that ran after `_shut_down` made this call.
            self.flush_at_shutdown()
        elif self._queued_bytes - size_bytes < _WAKE_THRESHOLD_BYTES <= self._queued_bytes:
            workers.encoder.request_run()

    def flush(self, timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        if self._workers is None:
            return True
        encoder_worker = self._workers.encoder
        if not encoder_worker.run_and_wait(timeout_s):
            return False
        if (exporter := self._exporter) is not None:
            is_delivered = exporter.flush(deadline_s - _SPOOL_TIMEOUT_S)
        else:
            is_delivered = self._export_buffer is None or not self._export_buffer.pending_batches
        # Spool the batches that the server has not acknowledged.
        encoder_worker.run_and_wait(deadline_s - time.monotonic())
        return is_delivered

    def flush_at_shutdown(self) -> None:
        """Flush within one timeout that all flushes during shutdown share."""
        start_s = time.monotonic()
        if self.flush(max(self._shutdown_timeout_s, _SPOOL_TIMEOUT_S)):
            self._shutdown_timeout_s = FLUSH_TIMEOUT_S
        else:
            self._shutdown_timeout_s -= time.monotonic() - start_s

    @suppress_internal_errors
    def _shut_down(self) -> None:
        for exchange in list(self._in_flight_exchanges):
            exchange.end("closed")
            self.submit_exchange(exchange)
        self.flush_at_shutdown()
        self._is_exiting = True

    def _export_records(self, is_flushing: bool) -> None:
        if (exporter := self._exporter) is not None:
            exporter.export_pending_records(is_flushing)

    def _encode_queued_events(self, is_flushing: bool) -> None:
        settings = self._settings
        assert settings is not None
        if not (
            self._queue or self._drop_count or self._export_buffer or settings.destination.endpoint
        ):
            return
        encoder, export_buffer = self._prepare_pipeline(settings)
        export_buffer.spool_overdue_batches(is_flushing)
        remaining_count = len(self._queue)
        while True:
            batch = [self._queue.popleft() for _ in range(min(remaining_count, _MAX_BATCH_EVENTS))]
            remaining_count -= len(batch)
            try:
                with fork_guard.lock:
                    data = encoder.encode_events(
                        batch,
                        self.resource_attributes,
                        should_defer_spans=not is_flushing or remaining_count > 0,
                    )
            finally:
                freed_bytes = sum(size_bytes for _, _, size_bytes in batch)
                self._queued_bytes -= freed_bytes
            data += encoder.encode_dropped_calls(
                self._take_new_drop_counts(), settings, self.resource_attributes
            )
            export_buffer.add_batch(data)
            if not remaining_count:
                return

    def _take_new_drop_counts(self) -> Counter[str]:
        new_drop_count = self._drop_count - self._reported_drop_count
        self._reported_drop_count += new_drop_count
        if new_drop_count:
            log_warning_once("the queue is full, so some calls are dropped and counted")
        return Counter({"queue full": new_drop_count})

    def _prepare_pipeline(self, settings: CollectorSettings) -> tuple[EventEncoder, ExportBuffer]:
        """Create the encoder, buffer and exporter, and replace the last two on a new destination.

        Runs on the encoder thread. The imports are explicit so that they hold the fork lock.
        """
        with fork_guard.lock:
            from cachewatch.recorder.event_encoder import EventEncoder
            from cachewatch.recorder.export_buffer import ExportBuffer

        if self._export_buffer is None or self._export_buffer.destination != settings.destination:
            previous_buffer, exporter_worker = self._export_buffer, self.start_workers().exporter
            with fork_guard.lock:
                export_buffer, exporter = ExportBuffer(settings.destination, exporter_worker), None
                if settings.destination.endpoint:  # Only an endpoint needs an HTTP client.
                    from cachewatch.recorder.http_exporter import HttpExporter

                    exporter = HttpExporter(export_buffer, exporter_worker)
            self._exporter, self._export_buffer = exporter, export_buffer
            warn_if_spool_is_ephemeral(settings.destination)
            if previous_buffer is not None:
                self._export_buffer.add_batch(previous_buffer.get_unacknowledged_records())
        self._encoder = self._encoder or EventEncoder()
        return self._encoder, self._export_buffer


recorder: Final = Recorder()
