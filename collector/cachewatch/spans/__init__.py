"""Parses third-party OpenTelemetry spans into calls, for the span processor and for OTLP."""

from cachewatch.spans.sampling import is_dropping_sampler
from cachewatch.spans.sdk_spans import is_llm_span_candidate, parse_sdk_span

__all__ = ["is_dropping_sampler", "is_llm_span_candidate", "parse_sdk_span"]
