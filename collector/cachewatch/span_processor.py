"""The span processor that records LLM spans from third-party instrumentation, read-only."""

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from cachewatch.feature_inference import open_span_registry
from cachewatch.internal_errors import suppress_internal_errors
from cachewatch.recorder import FLUSH_TIMEOUT_S, recorder
from cachewatch.recorder.events import EndedSpan
from cachewatch.spans import is_dropping_sampler, is_llm_span_candidate


class CacheSpanProcessor(SpanProcessor):
    """For an app that configures its own tracer provider. Takes the arguments of `instrument()`."""

    # Shared by all instances, so that two processors on one provider record a span once.
    _last_span_key: tuple[int, int | None] | None = None

    def __init__(
        self,
        *,
        service: str | None = None,
        version: str | None = None,
        environment: str | None = None,
        endpoint: str | None = None,
        token: str | None = None,
    ) -> None:
        self._is_sampled: bool | None = None
        suppress_internal_errors(recorder.configure)(
            service=service,
            version=version,
            environment=environment,
            endpoint=endpoint,
            token=token,
        )

    @suppress_internal_errors
    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if recorder.resource_attributes is None:
            recorder.resource_attributes = span.resource.attributes
        if self._is_sampled is None and (sampler := getattr(span, "_sampler", None)):
            self._is_sampled = is_dropping_sampler(sampler)
        open_span_registry.add_span(span)

    @suppress_internal_errors
    def on_end(self, span: ReadableSpan) -> None:
        if span.context is None:
            return
        labels = open_span_registry.pop_labels(span)
        span_key = span.context.span_id, span.end_time
        if span_key == CacheSpanProcessor._last_span_key or not is_llm_span_candidate(span):
            return
        CacheSpanProcessor._last_span_key = span_key
        labels.feature = _get_feature_attribute(span) or labels.feature
        open_span_registry.fill_labels(labels, span)
        recorder.submit_event(EndedSpan(span, labels, bool(self._is_sampled)))

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        suppress_internal_errors(recorder.flush)(min(timeout_millis / 1000, FLUSH_TIMEOUT_S))
        return True  # False would stop the provider from flushing the app's own processors.

    @suppress_internal_errors
    def shutdown(self) -> None:
        recorder.flush_at_shutdown()


def _get_feature_attribute(span: ReadableSpan) -> str | None:
    name = (span.attributes or {}).get("cachewatch.feature")
    return name if isinstance(name, str) else None
