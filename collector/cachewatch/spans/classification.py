"""Distinguishes the span of an LLM call from enclosing spans, which may repeat its usage."""

import re
from functools import lru_cache
from typing import Final

from cachewatch.spans.instrumentation_profiles import InstrumentationProfile
from cachewatch.spans.span_attributes import FinishedSpan

_CALL_OPERATION_PATTERN: Final = re.compile(
    r"chat|completion|generate_content|responses|messages|converse"
)
_NON_CALL_OPERATION_PATTERN: Final = re.compile(
    r"embed|agent|tool|workflow|chain|task|step|plan|handoff|framework|retriev|rerank|search|"
    r"vector|memory|guardrail|moderat|evaluat|image|video|audio|speech|transcri|ocr|count"
)
_NON_CALL_NAME_PATTERN: Final = re.compile(
    r"(invoke_agent|create_agent|invoke_workflow|execute_tool)|.*embed"
)
_CALL_NAME_PATTERN: Final = re.compile(r"(?:chat|text_completion|generate_content) (\S{1,200})")
# LlamaIndex gives the methods that wrap a call the same span kind as the call.
_LLAMA_INDEX_WRAPPER_PATTERN: Final = re.compile(r"predict|\._")
_MAX_NAME_CHARS: Final = 120


def is_llm_call(span: FinishedSpan, profile: InstrumentationProfile) -> bool:
    attributes = span.attributes
    if attributes.is_from_response_cache or attributes.logfire_type == "pending_span":
        return False
    if attributes.vercel_operation:
        return attributes.vercel_operation.endswith((".doGenerate", ".doStream"))
    has_usage = bool(
        attributes.input_tokens
        or attributes.cache_read_tokens
        or attributes.raw_usage
        or attributes.validation_error
    )
    name = span.name[:_MAX_NAME_CHARS]
    if attributes.span_kind:
        if not has_usage and "llama" in profile.name and _LLAMA_INDEX_WRAPPER_PATTERN.search(name):
            return False
        return attributes.span_kind.lower() in ("llm", "generation")
    if profile.name in ("logfire.anthropic", "logfire.openai"):
        # A stream's first span ends before the response; a later log record has the whole call.
        has_response = (
            has_usage
            or attributes.response_id
            or attributes.response
            or attributes.stream_duration_s
        )
        return bool(has_response or span.has_failed) and not re.match("Embedding|Image", name)
    if span.has_failed and profile.name.startswith("openlit") and parse_model_from_span_name(name):
        return True
    return _is_call_by_conventions(span, name, has_usage)


def parse_model_from_span_name(span_name: str) -> str | None:
    """Return the model in a span name such as "chat <model>", or `None`.

    OpenLIT's span for a failed call has this name and no attributes.
    """
    match = _CALL_NAME_PATTERN.fullmatch(span_name)
    return match[1] if match else None


def _is_call_by_conventions(span: FinishedSpan, name: str, has_usage: bool) -> bool:
    """Classify `span` by the GenAI semantic conventions, for lack of a library-specific rule."""
    attributes = span.attributes
    model = attributes.request_model or attributes.response_model or attributes.model_name
    if operation := attributes.operation or attributes.request_type:
        is_call = _is_call_operation(operation[:_MAX_NAME_CHARS])
        if is_call is not None:
            return is_call and bool(has_usage or model or attributes.provider or attributes.system)
    elif model and not has_usage:
        # Such a span may be a failed call, or a request to count tokens.
        has_usage = (
            bool(attributes.provider or attributes.system) and _is_call_operation(name) is not False
        )
    if not has_usage or (attributes.agent and not model):
        return False
    return not _NON_CALL_NAME_PATTERN.match(name.lower()) and "embed" not in (model or "")


@lru_cache(maxsize=256)
def _is_call_operation(operation: str) -> bool | None:
    """Return whether `operation` names an LLM call, or `None` if it is not recognised."""
    if _NON_CALL_OPERATION_PATTERN.search(operation.lower()):
        return False
    return True if _CALL_OPERATION_PATTERN.search(operation.lower()) else None
