"""Detects trace sampling, under which the received spans may be only a fraction of the calls."""

import re
from typing import Final

from opentelemetry.sdk.trace.sampling import Sampler

# A non-zero rejection threshold (`th`) in `tracestate`, or the p-value (`p`) that it replaced.
_SAMPLING_THRESHOLD_PATTERN: Final = re.compile(
    r"(^|[,\s])ot=([^,]{0,256};)?(th:0*[1-9a-f]|p:[1-9])"
)
_ALWAYS_ON_SAMPLER_PATTERN: Final = re.compile(
    r"(ParentBased\{root:)?(AlwaysOnSampler|TraceIdRatioBased\{1(\.0)?\})"
)


def has_sampling_threshold(trace_state: str) -> bool:
    return _SAMPLING_THRESHOLD_PATTERN.search(trace_state) is not None


def is_dropping_sampler(sampler: Sampler) -> bool:
    """Return whether `sampler` may drop the root spans of its tracer provider."""
    return _ALWAYS_ON_SAMPLER_PATTERN.match(sampler.get_description()) is None
