"""Extracts a span's token counts from the provider's usage object, or else from its attributes."""

from typing import Any, Final

from cachewatch.call import Call, CallFlag
from cachewatch.providers import get_provider_from_url
from cachewatch.spans.embedded_json import parse_embedded_object
from cachewatch.spans.instrumentation_profiles import InstrumentationProfile
from cachewatch.spans.span_attributes import SpanAttributes
from cachewatch.token_counts import is_cache_included, set_input_tokens
from cachewatch.usage import fill_usage

_PROVIDERS_REPORTING_CACHE_READS: Final = frozenset(
    ["anthropic", "openai", "azure", "deepseek", "xai"]
)
_PYTHON_TO_JSON: Final = (("'", '"'), ("None", "null"), ("True", "true"), ("False", "false"))


def fill_span_usage(
    call: Call, attributes: SpanAttributes, profile: InstrumentationProfile, usage: object
) -> None:
    """Set the token counts of `call`. `usage` comes from the response on the span, if any."""
    if attributes.raw_usage is not None:
        usage = _parse_raw_usage(attributes.raw_usage)
    is_input_exclusive = profile.has_exclusive_input_count
    if attributes.vercel_operation:
        usage = _parse_vercel_metadata(attributes)
        # Before version 6, the AI SDK passed each provider's input count through unchanged.
        is_input_exclusive = not attributes.has_input_details and _has_exclusive_input_count(
            attributes.system or ""
        )
    if usage and isinstance(usage, dict):
        fill_usage(call, usage)
        if profile.name == "litellm" and call.provider != "openrouter":
            # LiteLLM's estimate, not a cost that the provider reported.
            call.reported_cost_usd = None
    if call.cache_read_tokens is None or not call.input_tokens:
        _fill_from_attributes(call, attributes, profile, is_input_exclusive, bool(usage))
        if call.input_tokens and (compaction_tokens := attributes.compaction_input_tokens):
            # The SDK reports one total for compaction, so its cache reads are unknown.
            call.unreported_input_tokens = (call.unreported_input_tokens or 0) + compaction_tokens
            call.output_tokens = (call.output_tokens or 0) + attributes.compaction_output_tokens


def _fill_from_attributes(
    call: Call,
    attributes: SpanAttributes,
    profile: InstrumentationProfile,
    is_input_exclusive: bool,
    has_usage: bool,
) -> None:
    input_tokens = attributes.input_tokens or call.input_tokens
    output_tokens = attributes.output_tokens or call.output_tokens
    read_tokens, write_tokens = attributes.cache_read_tokens, attributes.cache_write_tokens
    call.uncached_tokens = call.cache_read_tokens = call.cache_write_tokens = None
    call.unreported_input_tokens = call.output_tokens = None
    if not input_tokens:
        # No prompt is empty, so all-zero counts are placeholders for missing usage.
        if not ((read_tokens or write_tokens) and (attributes.is_input_zero or is_input_exclusive)):
            call.output_tokens = output_tokens or None
            return
        input_tokens = 0
    if read_tokens is None:
        if call.flags & CallFlag.ATTRIBUTES_DROPPED and not attributes.is_cache_read_zero:
            write_tokens = None
        elif attributes.is_cache_read_zero or (
            profile.has_implicit_zero_reads
            and (attributes.provider or has_usage)
            and _is_cache_read_always_reported(call, attributes)
        ):
            read_tokens = 0
        elif profile.has_estimated_stream_usage and attributes.is_streamed and not write_tokens:
            return
    is_input_inclusive = not is_input_exclusive and is_cache_included(
        input_tokens, read_tokens, write_tokens, output_tokens, attributes.total_tokens
    )
    set_input_tokens(
        call,
        input_tokens,
        read_tokens,
        write_tokens,
        is_input_inclusive,
        attributes.cache_write_1h_tokens,
        attributes.cache_write_12h_tokens,
    )
    call.output_tokens = output_tokens or (0 if attributes.is_output_zero else None)


def _is_cache_read_always_reported(call: Call, attributes: SpanAttributes) -> bool:
    """Return whether the provider always reports cache reads, so an omitted count means zero."""
    if call.provider in ("gemini", "vertex"):
        return "gemini" in call.model
    return (
        get_provider_from_url(attributes.server_address or "") in _PROVIDERS_REPORTING_CACHE_READS
    )


def _parse_raw_usage(value: object) -> dict[str, Any]:
    if isinstance(value, str) and value.startswith("{'"):  # LiteLLM writes a Python repr.
        for python_literal, json_literal in _PYTHON_TO_JSON:
            value = value.replace(python_literal, json_literal)
    return parse_embedded_object(value)


def _has_exclusive_input_count(vercel_provider: str) -> bool:
    return "anthropic" in vercel_provider or "bedrock" in vercel_provider


def _parse_vercel_metadata(attributes: SpanAttributes) -> object:
    """Return Anthropic's usage object from the AI SDK's provider metadata, if it is there.

    Otherwise copy to `attributes` the cache token counts that versions 4 and 5 record only in the
    metadata, and return `None`.
    """
    metadata = parse_embedded_object(attributes.provider_metadata)
    anthropic = parse_embedded_object(metadata.get("anthropic"))
    if usage := anthropic.get("usage"):
        return usage
    bedrock = parse_embedded_object(parse_embedded_object(metadata.get("bedrock")).get("usage"))
    counts = parse_embedded_object(metadata.get("openai")) | anthropic | bedrock
    read_tokens = counts.get("cacheReadInputTokens", counts.get("cachedPromptTokens"))
    write_tokens = counts.get("cacheCreationInputTokens", counts.get("cacheWriteInputTokens"))
    if type(read_tokens) is int and read_tokens >= 0 and not attributes.cache_read_tokens:
        attributes.cache_read_tokens = read_tokens
    if type(write_tokens) is int and write_tokens > 0 and not attributes.cache_write_tokens:
        attributes.cache_write_tokens = write_tokens
    return None
