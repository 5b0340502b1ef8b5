"""Reconstructs a request from a span's prompt attributes, in order to fingerprint it."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from cachewatch.call import BadRecordError, Call, SourceLayer
from cachewatch.fingerprint import UnobservedParts, fill_fingerprint
from cachewatch.spans.embedded_json import (
    is_json_too_dense,
    parse_embedded_json,
    parse_embedded_object,
)
from cachewatch.spans.instrumentation_profiles import InstrumentationProfile
from cachewatch.spans.span_attributes import FinishedSpan

_MESSAGE_PREFIXES: Final = ("gen_ai.prompt.", "llm.input_messages.")
_TOOL_PREFIXES: Final = ("llm.request.functions.", "llm.tools.")
_REDACTION_PLACEHOLDERS: Final = ("__REDACTED__", "redacted-by-litellm", "[REDACTED]", "<elided>")


class _UnavailableTextError(Exception):
    """The prompt text is redacted or truncated, so different prompts would hash the same."""


def fill_span_fingerprint(call: Call, span: FinishedSpan, profile: InstrumentationProfile) -> None:
    """Set `call.fingerprint` from `span`. Leave `call` unchanged if the prompt is unusable."""
    request = span.attributes.request
    if span.attributes.is_content_truncated or (
        isinstance(request, str) and is_json_too_dense(request)
    ):
        return
    # Only the instrumentation of a provider's SDK records the request as it was sent.
    if isinstance(request, str | Mapping) and profile.source_layer <= SourceLayer.SDK_WRAPPER:
        with suppress(BadRecordError):
            fill_fingerprint(call, request)
            return
    with suppress(BadRecordError, _UnavailableTextError):
        _fill_reconstructed_fingerprint(call, span, profile)


def _fill_reconstructed_fingerprint(
    call: Call, span: FinishedSpan, profile: InstrumentationProfile
) -> None:
    attributes = span.attributes
    messages = [
        _normalize_message(message)
        for message in _extract_messages(span)
        if isinstance(message, Mapping)
    ]
    system = _parse_instructions(attributes.instructions)
    if not messages and not system:
        return
    has_system_message = bool(messages) and messages[0]["role"] in ("system", "developer")
    if has_system_message and profile.name.startswith("openlit"):
        system = []  # OpenLIT records the system prompt in both attributes.
    tools = _extract_tools(span)
    unobserved_parts = UnobservedParts.SETTINGS
    # Some libraries omit the `instructions` and `previous_response_id` of a Responses call.
    if not messages or (call.id.startswith("resp_") and not system and not has_system_message):
        unobserved_parts |= UnobservedParts.HISTORY | UnobservedParts.BREAKPOINTS
    if not tools and (
        attributes.tools or span.dropped_attribute_count or not profile.has_tool_definitions
    ):
        unobserved_parts |= UnobservedParts.TOOLS
    if tools or unobserved_parts & UnobservedParts.TOOLS or not profile.has_message_breakpoints:
        unobserved_parts |= UnobservedParts.BREAKPOINTS
    model = attributes.request_model or call.model
    request = {"model": model, "tools": tools, "system": system, "messages": messages}
    fill_fingerprint(call, request, unobserved_parts)


def _extract_messages(span: FinishedSpan) -> list[Any]:
    if span.attributes.messages is not None:
        return _to_list(parse_embedded_json(span.attributes.messages))
    if span.attributes.has_flat_messages and not span.dropped_attribute_count:
        return [
            _unflatten_message(fields)
            for fields in _group_indexed_attributes(span, _MESSAGE_PREFIXES)
        ]
    return []


def _parse_instructions(value: object) -> list[Any]:
    if value is None:
        return []
    parts = parse_embedded_json(value)
    if isinstance(parts, list | tuple):
        return _normalize_parts(parts)
    if isinstance(value, str) and value.startswith("[{"):
        raise _UnavailableTextError  # Truncated by the attribute length limit.
    return _normalize_parts(value)


def _extract_tools(span: FinishedSpan) -> list[Any]:
    if span.attributes.tools is not None:
        return [
            parse_embedded_json(tool) or tool
            for tool in _to_list(parse_embedded_json(span.attributes.tools))
        ]
    if not span.attributes.has_flat_tools or span.dropped_attribute_count:
        return []
    return [
        parse_embedded_json(fields.get("tool.json_schema"))
        or {key: parse_embedded_json(value) or value for key, value in fields.items()}
        for fields in _group_indexed_attributes(span, _TOOL_PREFIXES)
    ]


def _normalize_message(message: Mapping[str, Any]) -> dict[str, Any]:
    normalized = _normalize_breakpoint(message)
    normalized.setdefault("role", "user")
    normalized["content"] = _normalize_parts(
        normalized.pop("parts", None) or normalized.get("content")
    )
    return normalized


def _normalize_parts(content: object) -> list[Any]:
    parts: list[Any] = []
    for part in _to_list(content):
        is_text = isinstance(part, Mapping) and part.get("type") == "text"
        text = part.get("text", part.get("content")) if is_text else part
        if text in _REDACTION_PLACEHOLDERS or (
            is_text and "text" not in part and "content" not in part
        ):
            raise _UnavailableTextError
        if text is None:
            continue  # OpenLLMetry records a `cachePoint` in a Bedrock system prompt as null.
        if is_text and isinstance(text, list | tuple):
            parts.extend(text)  # OpenLIT nests the provider's own blocks.
        elif isinstance(text, str) and text.startswith('{"cachePoint"'):
            # OpenLLMetry records a `cachePoint` in a Bedrock message as text.
            parts.append(parse_embedded_json(text) or text)
        else:
            parts.append(_normalize_breakpoint(part) if isinstance(part, Mapping) else part)
    return parts


def _normalize_breakpoint(value: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `value` with the AI SDK's cache breakpoint converted to `cache_control`."""
    normalized = dict(value)
    if options := normalized.pop("providerOptions", None):
        for option in map(parse_embedded_object, parse_embedded_object(options).values()):
            if cache_control := option.get("cacheControl") or option.get("cachePoint"):
                normalized["cache_control"] = cache_control
    return normalized


def _group_indexed_attributes(
    span: FinishedSpan, prefixes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Group the attributes named `<prefix><index>.<field>` into one dict per index, in order."""
    attributes = span.details.get_attributes(prefixes)
    fields_by_index: dict[int, dict[str, Any]] = defaultdict(dict)
    for prefix in prefixes:
        for key, value in attributes.items():
            index, _, field = key.removeprefix(prefix).partition(".")
            if index.isdecimal() and len(index) < 9:
                fields_by_index[int(index)][field.removeprefix("message.")] = value
        if fields_by_index:
            break
    return [fields_by_index[index] for index in sorted(fields_by_index)]


def _unflatten_message(fields: dict[str, Any]) -> dict[str, Any]:
    role, content = fields.pop("role", "user"), fields.pop("content", None)
    if isinstance(content, str) and content.startswith("[{"):
        content = parse_embedded_json(content) or content
    parts = _to_list(content)
    other_fields = {}
    for key, value in fields.items():
        if key.endswith("message_content.text"):
            parts.append(value)
        elif not key.endswith("message_content.type"):
            other_fields[key] = value
    return {"role": role, "content": [*parts, other_fields] if other_fields else parts}


def _to_list(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
