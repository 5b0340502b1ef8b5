"""The events that the app's threads queue: unparsed HTTP exchanges and ended spans."""

import time
from collections.abc import Callable, Mapping
from typing import Final, Literal

import msgspec
lazy from opentelemetry.sdk.trace import ReadableSpan

from cachewatch.call import SourceLayer, get_now_us
from cachewatch.feature_scope import FeatureLabels
from cachewatch.internal_errors import log_warning_once, suppress_internal_errors
from cachewatch.recorder.response_buffer import ResponseBuffer

type ExchangeOutcome = Literal["complete", "closed", "failed"]

_OVERHEAD_BYTES: Final = 1024


class HttpExchange:
    """One request and its response."""

    def __init__(self, source: str, feature_labels: FeatureLabels, trace_key: int | None) -> None:
        self.source = source
        self.feature_labels = feature_labels
        self.trace_key = trace_key
        self.source_layer = SourceLayer.WIRE
        self.start_us = get_now_us()
        self.start_counter_s = time.perf_counter()
        self.duration_ms: float | None = None
        self.ttft_ms: float | None = None
        self.outcome: ExchangeOutcome | None = None
        self.host = ""
        self.provider: str | None = None  # From the SDK or the path. `host` takes precedence.
        self.model: str | None = None  # From the path.
        self.request_body: bytes | None = None
        self.response_headers: Mapping[str, str] = {}
        self.response_buffer = ResponseBuffer()
        self.is_retryable = False
        # Set by `Recorder.track_exchange`.
        self.on_end: Callable[[HttpExchange], None] | None = None

    @suppress_internal_errors
    def add_chunk(self, chunk: bytes) -> None:
        if self.outcome is None:
            self.response_buffer.add_chunk(chunk)
            self._update_ttft()

    @suppress_internal_errors
    def add_event(self, event: object) -> None:
        """Add a stream event that the library has already decoded."""
        if self.outcome is None:
            self.response_buffer.add_event(msgspec.json.encode(event))
            self._update_ttft()

    @suppress_internal_errors
    def end(self, outcome: ExchangeOutcome) -> None:
        """Set `outcome` once, and call `on_end` unless the SDK may still retry a failure."""
        if self.outcome is None:
            self.outcome, self.duration_ms = outcome, self._get_elapsed_ms()
            if self.on_end is not None and (outcome != "failed" or not self.is_retryable):
                self.on_end(self)

    def __enter__(self) -> None:
        """An exception inside the block ends the exchange."""

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        # Task cancellation, an interrupt or a closed generator is an abort, not a failure.
        if error is not None:
            self.end("failed" if isinstance(error, Exception) else "closed")

    def get_size_bytes(self) -> int:
        return (
            _OVERHEAD_BYTES + len(self.request_body or b"") + self.response_buffer.get_size_bytes()
        )

    def drop_request_body(self) -> None:
        if self.request_body:
            log_warning_once(
                "the queue is nearly full, so some calls are recorded without a fingerprint"
            )
        self.request_body = None

    def _update_ttft(self) -> None:
        if self.ttft_ms is None and self.response_buffer.has_output:
            self.ttft_ms = self._get_elapsed_ms()

    def _get_elapsed_ms(self) -> float:
        return (time.perf_counter() - self.start_counter_s) * 1000


class EndedSpan:
    def __init__(self, span: ReadableSpan, feature_labels: FeatureLabels, is_sampled: bool) -> None:
        self.span = span
        self.is_sampled = is_sampled
        self.feature_labels = feature_labels

    def get_size_bytes(self) -> int:
        values = (self.span.attributes or {}).values()
        return 2 * _OVERHEAD_BYTES + sum(len(value) for value in values if isinstance(value, str))

    def drop_request_body(self) -> None:
        """Do nothing, because the span belongs to the app and must not be modified."""


type CapturedEvent = HttpExchange | EndedSpan
