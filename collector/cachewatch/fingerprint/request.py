"""Splits a request body of any supported API into tools, system text, messages and settings."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, TypedDict, cast

from msgspec import MsgspecError, Raw, Struct, json

from cachewatch.call import BadRecordError
from cachewatch.fingerprint.layout import UnobservedParts
from cachewatch.fingerprint.text_blocks import TextBlock, TextBlockBuilder, parse_ttl_s

type RequestBody = bytes | bytearray | memoryview | str | Mapping[str, Any]

_NULL: Final = Raw(b"null")
_TOOL_KEYS: Final = ("tools", "functions")
_SYSTEM_KEYS: Final = ("system", "instructions", "systemInstruction", "system_instruction")
_MESSAGE_KEYS: Final = ("messages", "input", "contents", "prompt")
_HISTORY_KEYS: Final = ("previous_response_id", "previous_interaction_id", "conversation")
# By top-level key: the name of each setting under that key, and its path from there.
_SETTING_PATHS: Final[dict[str, dict[str, tuple[str, ...]]]] = {
    "model": {"model": ()},
    "modelId": {"model": ()},
    "prompt_cache_key": {"prompt_cache_key": ()},
    "cache_salt": {"cache_salt": ()},
    "service_tier": {"service_tier": ()},
    "cachedContent": {"cached_content": ()},
    "cached_content": {"cached_content": ()},
    "response_format": {"output_format": ()},
    "output_format": {"output_format": ()},
    "output_config": {"output_format": ("format",), "effort": ("effort",)},
    "text": {"output_format": ("format",), "verbosity": ("verbosity",)},
    "speed": {"speed": ()},
    "verbosity": {"verbosity": ()},
    "parallel_tool_calls": {"parallel_tool_calls": ()},
    "tool_choice": {"tool_choice": ()},
    "toolChoice": {"tool_choice": ()},
    "functionCallingConfig": {"tool_choice": ()},
    "thinking": {"thinking": ()},
    "reasoning": {"effort": ("effort",)},
    "reasoning_effort": {"effort": ()},
    "additionalModelRequestFields": {
        "thinking": ("thinking",),
        "effort": ("output_config", "effort"),
    },
    "generationConfig": {"thinking": ("thinkingConfig",), "output_format": ("responseSchema",)},
}
_OPTION_KEYS: Final = ("prompt_cache_options", "prompt_cache_retention", "cache_control")
# Objects with nested request fields: in Converse and Gemini, and in google-genai's arguments.
_WRAPPER_KEYS: Final = ("toolConfig", "config")
# A single pass decodes the short values, slices the long ones as `Raw` and skips all others.
_FIELD_TYPES: Final = {
    **dict.fromkeys((*_SETTING_PATHS, *_HISTORY_KEYS, *_OPTION_KEYS), Any),
    **dict.fromkeys((*_TOOL_KEYS, *_SYSTEM_KEYS, *_WRAPPER_KEYS), Raw),
    **dict.fromkeys(_MESSAGE_KEYS, list[Raw] | dict[str, Any] | str | int | float | None),
}
_RequestFields: Final = cast(Any, TypedDict)("_RequestFields", _FIELD_TYPES, total=False)
_decode_fields: Final[Callable[[Any], dict[str, Any]]] = json.Decoder(_RequestFields).decode


class ParsedRequest(Struct, gc=False):
    """A request whose long values are still undecoded slices of the body."""

    tools: Raw
    system: Raw
    messages: list[Raw]
    settings: dict[str, Any]
    # A top-level `cache_control` is a cache breakpoint on the last block.
    last_breakpoint_ttl_s: int | None
    ttl_s: int
    is_explicit_only: bool
    unobserved_parts: int


class SplitPrompt(Struct):
    """A prompt with its text. `blocks` has the same indexes as the blocks of its fingerprint."""

    blocks: list[TextBlock]
    settings: dict[str, Any]


@contextmanager
def translate_json_errors() -> Iterator[None]:
    """Convert JSON errors to a `BadRecordError` that quotes nothing from the body."""
    try:
        yield
    except RecursionError:
        raise BadRecordError("request: nested too deeply") from None
    except MsgspecError, UnicodeError, TypeError, OverflowError:
        raise BadRecordError("request: not a valid JSON object") from None


def parse_request(request: RequestBody) -> ParsedRequest:
    if isinstance(request, Mapping):
        request = json.encode(request, enc_hook=_convert_to_builtin)
    fields = _decode_fields(request)
    for wrapper_key in _WRAPPER_KEYS:
        if (nested_json := fields.get(wrapper_key, _NULL)) != _NULL:
            fields = _decode_fields(nested_json) | fields
    if fields.keys().isdisjoint((*_MESSAGE_KEYS, *_SYSTEM_KEYS, *_HISTORY_KEYS, *_TOOL_KEYS)):
        raise BadRecordError("request: has no messages, input, contents, system or tools")
    messages, settings = _get_first_value(fields, _MESSAGE_KEYS, []), _extract_settings(fields)
    options, retention, cache_control = map(fields.get, _OPTION_KEYS)
    has_unobserved_history = (
        "cached_content" in settings or _get_first_value(fields, _HISTORY_KEYS, None) is not None
    )
    return ParsedRequest(
        _get_first_value(fields, _TOOL_KEYS, _NULL),
        _get_first_value(fields, _SYSTEM_KEYS, _NULL),
        messages if isinstance(messages, list) else [Raw(json.encode(messages))],
        settings,
        None if cache_control is None else parse_ttl_s(cache_control),
        parse_ttl_s(options) or parse_ttl_s(retention),
        _get_nested_value(options, ("mode",)) == "explicit",
        UnobservedParts.HISTORY.value if has_unobserved_history else 0,
    )


def split_request(request: RequestBody) -> SplitPrompt:
    """Return the blocks of `request` in cache order, with their text. Raises `BadRecordError`."""
    with translate_json_errors():
        body = parse_request(request)
        builder = TextBlockBuilder()
        builder.add_tools(json.decode(body.tools))
        builder.add_system(json.decode(body.system))
        for message in body.messages:
            is_leading = not builder.blocks or builder.blocks[-1].part != "messages"
            builder.add_message(json.decode(message), is_leading=is_leading)
    if body.last_breakpoint_ttl_s is not None and builder.blocks:
        builder.blocks[-1].marker_s = body.last_breakpoint_ttl_s
    return SplitPrompt(builder.blocks, body.settings)


def _get_first_value(fields: dict[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    for key in keys:
        if key in fields and fields[key] not in (None, _NULL):
            return fields[key]
    return default


def _extract_settings(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for key, field_value in fields.items()
        if key in _SETTING_PATHS
        for name, path in _SETTING_PATHS[key].items()
        if (value := _get_nested_value(field_value, path)) is not None
    }


def _get_nested_value(value: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _convert_to_builtin(value: Any) -> Any:
    """Convert a value that msgspec cannot encode, such as an SDK model from an earlier response."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if not value:  # The SDKs' `NOT_GIVEN` sentinels are falsy.
        return None
    raise TypeError
