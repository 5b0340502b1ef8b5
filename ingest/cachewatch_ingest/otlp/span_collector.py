"""Collects the calls and rejected spans of one OTLP request, in either encoding."""

from typing import Final

from msgspec import Struct

from cachewatch.call import (
    UNKNOWN,
    UNTAGGED,
    BadRecordError,
    Call,
    CallFlag,
    DroppedCalls,
    get_now_us,
)
from cachewatch.limits import MAX_LABEL_CHARS
from cachewatch.spans.instrumentation_profiles import InstrumentationProfile
from cachewatch.spans.span_attributes import FinishedSpan, SpanAttributes
from cachewatch.spans.span_parser import parse_span

# The limit on spans, attributes and events combined. A real 64 MiB request has about half as many.
MAX_ITEMS: Final = 3_000_000
MAX_SPANS: Final = 200_000
_MAX_ANCESTORS: Final = 32


class DecodedTraces(Struct):
    calls: list[Call] = []
    rejected_span_count: int = 0
    error_message: str = ""  # The reason for the first rejection.
    dropped_calls: list[DroppedCalls] = []  # The rejected spans, counted by service and reason.


class SpanCollector:
    def __init__(self) -> None:
        self._traces = DecodedTraces()
        self._calls_with_parent: list[tuple[Call, bytes]] = []
        # The spans that are not calls: parent key, feature and conversation, by span key. A key is
        # the trace id followed by the span id.
        self._non_call_spans: dict[bytes, tuple[bytes, str | None, str | None]] = {}
        self._dropped_calls: dict[tuple[str, str], DroppedCalls] = {}

    def add_span(
        self, span: FinishedSpan, resource: SpanAttributes, profile: InstrumentationProfile
    ) -> None:
        try:
            call = parse_span(span, resource, profile)
        except BadRecordError as error:
            self.reject_span((span.trace_id + span.span_id).hex(), resource, str(error))
            return
        parent_key = span.parent_id and span.trace_id + span.parent_id
        if call is None:
            attributes = span.attributes
            entry = (
                parent_key,
                attributes.explicit_feature,
                attributes.conversation or attributes.session,
            )
            self._non_call_spans[span.trace_id + span.span_id] = entry
        else:
            self._traces.calls.append(call)
            if parent_key:
                self._calls_with_parent.append((call, parent_key))

    def reject_span(self, span_key: str, resource: SpanAttributes, reason: str) -> None:
        """Count a rejected span. `reason` is stored and is a metric label, so keep it stable."""
        self._traces.rejected_span_count += 1
        self._traces.error_message = self._traces.error_message or reason
        service = (resource.service or UNKNOWN)[:MAX_LABEL_CHARS]
        # The id comes from the first rejected span, so a retried request is counted once.
        dropped_calls = DroppedCalls(
            f"span-{span_key[:64]}", get_now_us(), service, f"refused: {reason}", 0
        )
        self._dropped_calls.setdefault((service, reason), dropped_calls).call_count += 1

    def build_result(self) -> DecodedTraces:
        if self._non_call_spans:
            for call, parent_key in self._calls_with_parent:
                self._inherit_labels(call, parent_key)
        self._traces.dropped_calls = list(self._dropped_calls.values())
        return self._traces

    def _inherit_labels(self, call: Call, parent_key: bytes) -> None:
        """Fill the feature and conversation of `call` from its ancestor spans.

        An agent's name is often set only on an enclosing span.
        """
        for _ in range(_MAX_ANCESTORS):
            if parent_key not in self._non_call_spans:
                return
            parent_key, feature, conversation = self._non_call_spans[parent_key]
            if feature and (call.feature == UNTAGGED or call.flags & CallFlag.FEATURE_INFERRED):
                call.feature = feature
                call.flags &= ~CallFlag.FEATURE_INFERRED
            call.conversation = call.conversation or conversation


class TooManyItemsError(BadRecordError):
    def __init__(self) -> None:
        super().__init__(
            f"the request has more than {MAX_SPANS:,} spans or {MAX_ITEMS:,} values; "
            "send smaller batches"
        )
