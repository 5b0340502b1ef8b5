"""Posts records to the server, on a separate thread so that a slow server blocks nothing else."""

import logging
import random
import threading
import time
from contextlib import suppress
from typing import Final

import httpx2
import msgspec
from opentelemetry import context

from cachewatch.internal_errors import log_warning_once
from cachewatch.network import is_local_host
from cachewatch.recorder.export_buffer import ExportBuffer
from cachewatch.recorder.fork_safety import fork_guard
from cachewatch.recorder.worker import EXPORTER_THREAD_NAME, PeriodicWorker
from cachewatch.spool_directory import ANY_PARTITION
from cachewatch.spool_format import split_records

_TIMEOUT: Final = httpx2.Timeout(15, connect=3)
_REQUEST_CHUNK_BYTES: Final = 512 * 2**10  # Reverse proxies often reject bodies over 1 MB.
_MAX_RESPONSE_BYTES: Final = 64 * 2**10
_INITIAL_BACKOFF_S: Final = 0.5
_MAX_BACKOFF_S: Final = 5.0
_MAX_RETRY_AFTER_S: Final = 60
_MAX_FLUSH_ATTEMPTS: Final = 3

# httpx logs every request at INFO. Exclude the exporter's requests from the app's log.
logging.getLogger("httpx2").addFilter(
    lambda _: threading.current_thread().name != EXPORTER_THREAD_NAME
)


class _ExportError(Exception):
    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class HttpExporter:
    def __init__(self, export_buffer: ExportBuffer, worker: PeriodicWorker) -> None:
        self._export_buffer = export_buffer
        # The first export sends every partition that earlier processes spooled, regardless of
        # endpoint. Later exports send only this endpoint's partition.
        self._partition_pattern = ANY_PARTITION
        self._client: httpx2.Client | None = None
        self._last_error: _ExportError | None = None
        self._backoff_s = _INITIAL_BACKOFF_S
        self._next_attempt_s = 0.0
        self._worker = worker

    def flush(self, deadline_s: float) -> bool:
        """Send all pending records, and return whether that succeeded before `deadline_s`.

        A failure is retried only if its response has a `Retry-After` header.
        """
        for remaining_attempt_count in reversed(range(_MAX_FLUSH_ATTEMPTS)):
            if not self._worker.run_and_wait(deadline_s - time.monotonic()):
                return False
            error = self._last_error
            if error is None:
                return True
            retry_after_s = error.retry_after_s
            if (
                retry_after_s is None
                or not remaining_attempt_count
                or time.monotonic() + retry_after_s >= deadline_s
            ):
                return False
            time.sleep(retry_after_s)
        return False

    def export_pending_records(self, is_flushing: bool) -> None:
        if not is_flushing and time.monotonic() < self._next_attempt_s:
            return
        context_token = context.attach(
            context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True)
        )
        try:
            self._send_batches()
            self._send_spool()
        except _ExportError as error:
            self._last_error = error
            delay_s = error.retry_after_s or self._backoff_s * random.uniform(0.5, 1)
            self._next_attempt_s = time.monotonic() + delay_s
            self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S)
            log_warning_once(f"{error}. Calls are retained and delivery will be retried.")
        else:
            self._last_error, self._backoff_s, self._next_attempt_s = None, _INITIAL_BACKOFF_S, 0
        finally:
            context.detach(context_token)

    def _send_batches(self) -> None:
        unsent_batches = [
            batch
            for batch in self._export_buffer.pending_batches.copy()
            if not batch.is_acknowledged
        ]
        self._send_records(b"".join(batch.data for batch in unsent_batches))
        for batch in unsent_batches:
            batch.is_acknowledged = True

    def _send_spool(self) -> None:
        try:
            paths = self._export_buffer.spool.seal_and_list_files(self._partition_pattern)
        except OSError:  # `ExportBuffer` logs spool errors.
            return
        for path in paths:
            with suppress(OSError):  # Another process may have sent it.
                self._send_records(path.read_bytes())
                path.unlink()
            self._send_batches()  # A long backlog must not delay new calls.
        self._partition_pattern = self._export_buffer.partition

    def _send_records(self, data: bytes) -> None:
        for chunk in split_records(data, _REQUEST_CHUNK_BYTES):
            try:
                self._post_chunk(chunk)
            except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
                message = f"cannot reach the server at the endpoint ({type(error).__name__})"
                raise _ExportError(message) from None

    def _post_chunk(self, data: bytes) -> None:
        if self._client is None:
            destination = self._export_buffer.destination
            with fork_guard.lock:
                self._client = _create_client(destination.endpoint or "", destination.token)
        with self._client.stream("POST", "v1/spool", content=data) as response:
            status = response.status_code
            if status == 200 and _is_acknowledgement(response):
                return
        if status in (401, 403):
            raise _ExportError(f"the server denied access (HTTP {status}); check CACHEWATCH_TOKEN")
        if status in (429, 503):
            raise _ExportError(
                f"the server is busy (HTTP {status})", _parse_retry_after_s(response)
            )
        raise _ExportError(
            f"the endpoint did not respond as a cachewatch server (HTTP {status}); "
            "check CACHEWATCH_ENDPOINT"
        )


def _create_client(endpoint: str, token: str | None) -> httpx2.Client:
    base_url = endpoint.rstrip("/").removesuffix("/v1/traces")
    url = httpx2.URL(base_url if "://" in base_url else f"http://{base_url}")
    headers = {"Content-Type": "application/octet-stream"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    uses_tls = url.scheme != "http"  # Loading certificates takes 25 ms, so skip it for HTTP.
    # An explicit transport makes httpx ignore the proxy environment variables.
    direct_transport = httpx2.HTTPTransport(verify=uses_tls) if is_local_host(url.host) else None
    return httpx2.Client(
        base_url=url, headers=headers, timeout=_TIMEOUT, transport=direct_transport, verify=uses_tls
    )


def _is_acknowledgement(response: httpx2.Response) -> bool:
    """Check the body, because a login page or another service also responds with status 200."""
    body = b""
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > _MAX_RESPONSE_BYTES:
            return False
    try:
        return "accepted" in msgspec.json.decode(body, type=dict)
    except msgspec.DecodeError, RecursionError:
        return False


def _parse_retry_after_s(response: httpx2.Response) -> float | None:
    header_value = response.headers.get("retry-after", "")
    return min(int(header_value), _MAX_RETRY_AFTER_S) if header_value.isdecimal() else None
