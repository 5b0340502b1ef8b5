"""Extracts the id, model, usage and outcome from a provider's response or stream events."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

type _JsonObject = dict[str, Any]

# Keys under which events nest the response: Anthropic, Responses, Interactions, Nova and Groq.
_ENVELOPE_KEYS: Final = ("message", "response", "interaction", "metadata", "x_groq")
_FINAL_EVENT_TYPES: Final = frozenset(
    {"message_stop", "response.completed", "response.incomplete", "interaction.completed"}
)
_ERROR_EVENT_TYPES: Final = frozenset({"error", "response.failed"})


@dataclass(slots=True)
class ParsedResponse:
    id: str | None = None
    model: str | None = None
    usage_blocks: list[_JsonObject] = field(default_factory=list)
    # Bedrock's metrics or llama.cpp's timings, for a response without usage.
    server_usage: _JsonObject | None = None
    service_tier: str | None = None
    speed: str | None = None
    miss_reason: str | None = None
    has_failed: bool = False
    has_stopped: bool = False  # Generation has ended, but usage may follow.
    is_complete: bool = False  # No relevant event can follow.


def parse_response(documents: Iterable[bytes]) -> ParsedResponse:
    """Parse `documents`, skipping any that are not JSON in a known format."""
    response = ParsedResponse()
    for document in documents:
        try:
            decoded = msgspec.json.decode(document)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            if document.strip() == b"[DONE]":
                response.has_stopped = response.is_complete = True
            continue
        for event in decoded if isinstance(decoded, list) else (decoded,):
            if isinstance(event, dict):
                _parse_response_event(response, event)
    return response


def _parse_response_event(response: ParsedResponse, event: _JsonObject) -> None:
    event_type = _get_first_string(event, "type", "event_type")
    if event_type in _ERROR_EVENT_TYPES or event.get("error"):
        response.has_failed = True
    if event_type in _FINAL_EVENT_TYPES:
        response.has_stopped = response.is_complete = True
    response.has_stopped = response.has_stopped or _has_stop_reason(event)
    _parse_fields(response, event)
    for key in _ENVELOPE_KEYS:
        inner = event.get(key)
        # A non-streaming Responses body also has a "metadata" key, which holds user data.
        if isinstance(inner, dict) and (key != "metadata" or "id" not in event):
            _parse_fields(response, inner)
    _parse_miss_reason(response, event.get("delta"))


def _parse_fields(response: ParsedResponse, node: _JsonObject) -> None:
    response.id = response.id or _get_first_string(node, "id", "responseId", "response_id")
    response.model = (
        _get_first_string(node, "model", "modelVersion", "model_version") or response.model
    )
    response.service_tier = (
        _get_first_string(node, "service_tier")
        or _get_first_string(node.get("serviceTier"), "type")
        or response.service_tier
    )
    response.speed = _get_first_string(node, "speed") or response.speed
    usage = node.get("usage") or node.get("usageMetadata") or node.get("usage_metadata")
    if isinstance(usage, dict):
        response.usage_blocks.append(usage)
        response.is_complete = response.has_stopped
    server_usage = node.get("amazon-bedrock-invocationMetrics") or node.get("timings")
    if isinstance(server_usage, dict):
        response.server_usage = server_usage
    _parse_miss_reason(response, node)


def _parse_miss_reason(response: ParsedResponse, node: object) -> None:
    if not isinstance(node, dict):
        return
    if isinstance(diagnostics := node.get("diagnostics"), dict):
        response.miss_reason = (
            _get_first_string(diagnostics.get("cache_miss_reason"), "type") or response.miss_reason
        )
    response.miss_reason = (
        _get_first_string(node.get("prompt_cache_diagnostics"), "reason") or response.miss_reason
    )


def _has_stop_reason(event: _JsonObject) -> bool:
    choices = event.get("choices") or event.get("candidates")
    for node in (event, event.get("delta"), *(choices if isinstance(choices, list) else ())):
        if isinstance(node, dict) and (
            node.get("stop_reason")
            or node.get("finish_reason")
            or node.get("finishReason")
            or node.get("stopReason")
        ):
            return True
    return "messageStop" in event or "amazon-bedrock-invocationMetrics" in event


def _get_first_string(node: object, *keys: str) -> str | None:
    if isinstance(node, dict):
        for key in keys:
            if (value := node.get(key)) and isinstance(value, str):
                return value
    return None
