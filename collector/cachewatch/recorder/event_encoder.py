"""Encodes queued events as spool records, on the encoder thread."""

import os
from collections import Counter, deque
from collections.abc import Mapping
from typing import Final

from cachewatch.call import (
    UNKNOWN,
    BadRecordError,
    Call,
    CallFlag,
    DroppedCalls,
    SourceLayer,
    get_now_us,
)
from cachewatch.dimensions import ALL_LABELS
from cachewatch.internal_errors import log_internal_error, log_warning_once
from cachewatch.limits import MAX_LABEL_CHARS
from cachewatch.recorder.events import CapturedEvent, EndedSpan
from cachewatch.recorder.exchange_parser import parse_exchange
from cachewatch.settings import CollectorSettings, ServiceIdentity, get_resource_identity
from cachewatch.spool_format import encode_record
lazy from cachewatch.spans import parse_sdk_span  # Imports the OpenTelemetry SDK.

# An event, the settings when it was queued, and its size in bytes.
type QueuedEvent = tuple[CapturedEvent, CollectorSettings, int]
type _ResourceAttributes = Mapping[str, object] | None

_MAX_RECENT_CALLS: Final = 2048
_CLOCK_TOLERANCE_US: Final = 1000
_TEXT_FIELDS: Final = ("id", *ALL_LABELS, "provider_miss_reason")


class EventEncoder:
    def __init__(self) -> None:
        self._recent_wire_calls: deque[Call] = deque(maxlen=_MAX_RECENT_CALLS)
        self._deferred_span_calls: list[Call] = []
        self._error_count_by_reason: Counter[str] = Counter()

    def encode_events(
        self, batch: list[QueuedEvent], resource: _ResourceAttributes, should_defer_spans: bool
    ) -> bytes:
        """Return the spool records for `batch`.

        A span may end just before its HTTP exchange does. If `should_defer_spans` is true, calls
        from spans are therefore deferred until the next batch.
        """
        resource_identity = get_resource_identity(resource or {})
        records: list[bytes] = []
        span_calls: list[Call] = []
        for event, settings, _ in batch:
            try:
                call = _parse_event(event, settings, resource_identity)
            except Exception as error:
                self._count_parse_error(error)
                continue
            if call is None:
                continue
            if isinstance(event, EndedSpan):
                span_calls.append(call)
                continue
            records.append(encode_record(call))
            if call.distance == SourceLayer.WIRE:
                call.fingerprint = None
                self._recent_wire_calls.append(call)
        ready_span_calls, self._deferred_span_calls = (
            (self._deferred_span_calls, span_calls)
            if should_defer_spans
            else (self._deferred_span_calls + span_calls, [])
        )
        for call in ready_span_calls:
            self._link_to_wire_call(call)
            records.append(encode_record(call))
        return b"".join(records)

    def encode_dropped_calls(
        self,
        drop_count_by_reason: Counter[str],
        settings: CollectorSettings,
        resource: _ResourceAttributes,
    ) -> bytes:
        call_counts, self._error_count_by_reason = (
            drop_count_by_reason + self._error_count_by_reason,
            Counter(),
        )
        if not call_counts:
            return b""
        service = (
            _resolve_identity(settings, get_resource_identity(resource or {})).service or UNKNOWN
        )
        return b"".join(
            encode_record(
                DroppedCalls(
                    os.urandom(12).hex(), get_now_us(), _sanitize_label(service), reason, call_count
                )
            )
            for reason, call_count in call_counts.items()
        )

    def _count_parse_error(self, error: Exception) -> None:
        if isinstance(error, BadRecordError):
            log_warning_once("a span with invalid values was dropped and counted")
            self._error_count_by_reason["bad span"] += 1
        else:
            log_internal_error(error)
            self._error_count_by_reason["fault in the hook"] += 1

    def _link_to_wire_call(self, span_call: Call) -> None:
        """Give `span_call` the id of the HTTP call that it encloses, so that ingest merges them.

        Many spans have no response id and belong to a trace that the hook cannot observe.
        """
        duplicates = []
        for wire_call in reversed(self._recent_wire_calls):
            if wire_call.end_us < span_call.start_us - 1000 * _CLOCK_TOLERANCE_US:
                break
            if wire_call.id == span_call.id or _is_duplicate(wire_call, span_call):
                duplicates.append(wire_call)
        if duplicates:
            duplicate = min(
                duplicates,
                key=lambda wire_call: (
                    wire_call.id != span_call.id,
                    wire_call.trace_key != span_call.trace_key,
                    abs(wire_call.start_us - span_call.start_us),
                ),
            )
            if span_call.cache_read_tokens is not None and span_call.unreported_input_tokens:
                # Enclosing spans also exclude compaction from their counts, so match them on this
                # span's total.
                duplicate.cache_read_tokens, duplicate.unreported_input_tokens = (
                    None,
                    span_call.input_tokens,
                )
            span_call.id, span_call.service = duplicate.id, duplicate.service
            # The app may export this span too, and ingest never merges two ids from one source.
            span_call.source = f"{duplicate.source}.span"


def _is_duplicate(wire_call: Call, span_call: Call) -> bool:
    if not span_call.start_us - _CLOCK_TOLERANCE_US <= wire_call.start_us <= span_call.end_us:
        return False
    if wire_call.input_tokens is not None and span_call.input_tokens is not None:
        return wire_call.input_tokens == span_call.input_tokens
    # Without token counts, compare the models, unless both calls have response ids.
    return bool((wire_call.flags | span_call.flags) & CallFlag.LOCAL_ID) and (
        wire_call.model in span_call.model
        or span_call.model in wire_call.model
        or span_call.model == UNKNOWN
    )


def _parse_event(
    event: CapturedEvent, settings: CollectorSettings, resource_identity: ServiceIdentity
) -> Call | None:
    call: Call | None
    if isinstance(event, EndedSpan):
        call = parse_sdk_span(event.span, event.is_sampled)
        resource_identity = get_resource_identity(event.span.resource.attributes)
    else:
        call = parse_exchange(event)
    if call is None:
        return None
    identity, labels = _resolve_identity(settings, resource_identity), event.feature_labels
    call.service = identity.service or UNKNOWN
    call.version, call.environment = identity.version, identity.environment
    call.conversation = labels.conversation or call.conversation
    call.prompt_hash = labels.prompt_hash or call.prompt_hash
    if labels.feature:
        call.feature = labels.feature
        call.flags &= ~CallFlag.FEATURE_INFERRED
        call.flags |= CallFlag.FEATURE_INFERRED if labels.is_inferred else 0
    for name in _TEXT_FIELDS:
        value = getattr(call, name)
        if value and (len(value) > MAX_LABEL_CHARS or not value.isascii()):
            setattr(call, name, _sanitize_label(value))
    return call


def _resolve_identity(
    settings: CollectorSettings, resource_identity: ServiceIdentity
) -> ServiceIdentity:
    return settings.explicit_identity.with_fallback(resource_identity).with_fallback(
        settings.fallback_identity
    )


def _sanitize_label(text: str) -> str:
    """Truncate `text` and replace lone surrogates, so that ingest does not reject the call."""
    return text[:MAX_LABEL_CHARS].encode(errors="replace").decode()
