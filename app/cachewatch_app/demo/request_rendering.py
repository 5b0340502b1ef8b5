"""Conversion of a request to the sequence of blocks that a simulated provider caches.

This deliberately shares no code with the fingerprints, because tests check one against the other.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

from msgspec import json

CHARACTERS_PER_TOKEN: Final = 4

type JsonObject = Mapping[str, Any]

_BREAKPOINT_KEYS: Final = ("cache_control", "prompt_cache_breakpoint")
_TEXT_TYPES: Final = ("text", "input_text", "output_text")


class RenderedBlock(NamedTuple):
    """A content block. `cache_scope` is part of the cache key but adds no tokens."""

    text: str
    cache_scope: str
    block_type: str = "text"
    cache_breakpoint: JsonObject | None = None

    @property
    def estimated_tokens(self) -> int:
        return -(-len(self.text) // CHARACTERS_PER_TOKEN)


def render_anthropic_request(request: JsonObject) -> list[RenderedBlock]:
    messages = [(message["role"], message["content"]) for message in request["messages"]]
    has_images = any(
        block["type"] == "image"
        for _, content in messages
        if not isinstance(content, str)
        for block in content
    )
    speed = request.get("speed")
    effort = request.get("output_config", {}).get("effort")
    settings = repr(
        (speed, request.get("tool_choice"), request.get("thinking"), effort, has_images)
    )
    blocks = [
        *_render_blocks(request.get("tools"), "tools"),
        *_render_blocks(request.get("system"), f"system {speed}"),
    ]
    for role, content in messages:
        blocks += _render_blocks(content, f"{role} {settings}")
    if cache_breakpoint := request.get("cache_control"):
        blocks[-1] = blocks[-1]._replace(cache_breakpoint=cache_breakpoint)
    return blocks


def render_openai_request(request: JsonObject) -> list[RenderedBlock]:
    schema = request.get("response_format") or request.get("text", {}).get("format")
    blocks = [
        *_render_blocks(request.get("tools"), "tools"),
        *_render_blocks([schema] if schema else None, "schema"),
        *_render_blocks(request.get("instructions"), "system"),
    ]
    items = request.get("messages") or request["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if "role" in item:
            blocks += _render_blocks(item.get("content"), item["role"])
            blocks += _render_blocks(item.get("tool_calls"), item["role"])
        else:
            blocks += _render_blocks([item], "item")
    return blocks


def _render_blocks(
    content: str | list[JsonObject] | None, cache_scope: str
) -> Iterator[RenderedBlock]:
    if isinstance(content, str):
        yield RenderedBlock(content, cache_scope)
        return
    for block in content or ():
        cache_breakpoint = next((block[key] for key in _BREAKPOINT_KEYS if block.get(key)), None)
        block_type = block.get("type", "tool")
        if block_type in _TEXT_TYPES:
            yield RenderedBlock(block["text"], cache_scope, "text", cache_breakpoint)
        else:
            content_fields = {
                key: value for key, value in block.items() if key not in _BREAKPOINT_KEYS
            }
            yield RenderedBlock(
                json.encode(content_fields).decode(), cache_scope, block_type, cache_breakpoint
            )
