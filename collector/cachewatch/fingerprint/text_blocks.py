"""Renders the tools, system text and messages of any provider as canonical text blocks.

Two values render the same if the model receives the same content. Cache breakpoints, the key order
of a message or part, null fields and the choice between a string and a one-item list are ignored.
Key order in schemas and tool arguments is preserved, because providers pass it to the model.
"""

import re
from typing import Any, Final

from msgspec import Struct, json
from xxhash import xxh3_64_hexdigest

from cachewatch.fingerprint.layout import BlockKind, PromptPart

# The nominal size of a media item. An image's token count depends on its pixels, not its bytes.
MEDIA_BYTES: Final = 4000
MAX_NAME_CHARACTERS: Final = 128

_BREAKPOINT_KEYS: Final = ("cache_control", "prompt_cache_breakpoint", "cachePoint")
_TTL_PATTERN: Final = re.compile(r"(\d{1,4})([smh])")
_SECONDS_BY_UNIT: Final = {"s": 1, "m": 60, "h": 3600}
_ROLE_BY_ALIAS: Final = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
# The kind of a content part, by its `type` or, in Converse and Gemini, by its key.
_KIND_BY_TYPE: Final = {
    name: kind
    for kind, names in {
        BlockKind.TEXT: "text input_text output_text",
        BlockKind.MEDIA: "image image_url input_image input_audio input_file file document "
        "video audio blob inlineData inline_data fileData file_data",
        BlockKind.TOOL_CALL: "tool_use server_tool_use tool_call function function_call "
        "custom_tool_call toolUse functionCall",
        BlockKind.TOOL_RESULT: "tool_result tool_call_response function_call_output "
        "custom_tool_call_output toolResult functionResponse function_response",
        BlockKind.THINKING: "thinking redacted_thinking reasoning reasoningContent",
    }.items()
    for name in names.split()
}
_PAYLOAD_KEYS: Final = frozenset({"input", "args", "arguments", "json", "response"})
_OPAQUE_KEYS: Final = frozenset(
    {"signature", "encrypted_content", "thoughtSignature", "thought_signature"}
)
_BINARY_KEYS: Final = frozenset({"data", "bytes", "url", "image_url", "file_data", "content"})
# Media digests contain no digits, so that a changed image is not classified as a changed id.
_DIGITS_TO_LETTERS: Final = str.maketrans("0123456789", "ghijklmnop")
_IGNORED_KEYS: Final = frozenset({"type", "status", *_BREAKPOINT_KEYS})


class TextBlock(Struct, gc=False):
    """One tool, one system block or one part of a message."""

    part: PromptPart
    kind: BlockKind
    text: str
    role: str = "other"
    name: str | None = None  # Set only for a tool.
    starts_message: bool = False
    media: int = 0  # The number of images, recordings and files. Each is a digest in `text`.
    marker_s: int | None = None  # The TTL of the block's cache breakpoint; 0 for the default.


class TextBlockBuilder:
    """Appends the blocks of decoded JSON values to `blocks`, in order."""

    def __init__(self) -> None:
        self.blocks: list[TextBlock] = []
        # Set by a `cachePoint` that comes first, and so applies to the block before `blocks`.
        self.leading_breakpoint_ttl_s: int | None = None

    def add_tools(self, tools: Any) -> None:
        for tool in _to_list(tools):
            if not isinstance(tool, dict):
                self.blocks.append(
                    TextBlock("tools", BlockKind.TOOL, _encode_json(tool), name="unnamed")
                )
            elif declarations := tool.get("functionDeclarations") or tool.get(
                "function_declarations"
            ):
                self.add_tools(declarations)
            else:
                if "cachePoint" not in tool:
                    text = _encode_json(
                        {key: value for key, value in tool.items() if key not in _BREAKPOINT_KEYS}
                    )
                    self.blocks.append(
                        TextBlock("tools", BlockKind.TOOL, text, name=_get_tool_name(tool))
                    )
                self._apply_breakpoint(tool)

    def add_system(self, system: Any) -> None:
        if isinstance(system, dict) and "parts" in system:
            system = system["parts"]
        for part in _to_list(system):
            self._add_part(part, "system", "system")

    def add_message(self, message: Any, *, is_leading: bool) -> None:
        """Add the parts of `message`. `is_leading` means that only system messages precede it."""
        if not isinstance(message, dict):
            message = {"role": "user", "content": message}
        first_index = len(self.blocks)
        role = _ROLE_BY_ALIAS.get(str(message.get("role")), "other")
        part: PromptPart = "system" if is_leading and role == "system" else "messages"
        content = message.get("content", message.get("parts"))
        if isinstance(content, str) and content and len(message) == 2 and "role" in message:
            self.blocks.append(TextBlock(part, BlockKind.TEXT, content, role))
        elif "tool_call_id" in message:
            result = {key: value for key, value in message.items() if key != "role"}
            self._add_part(result | {"type": "tool_result"}, part, role)
        elif "role" not in message and "parts" not in message:
            self._add_part(message, part, role)
        else:
            for item in (*_to_list(content), *_to_list(message.get("tool_calls"))):
                self._add_part(item, part, role)
            if len(self.blocks) == first_index and part == "messages":
                self._add_part(message.get("function_call") or "", part, role)
            self._apply_breakpoint(message)
        if part == "messages" and len(self.blocks) > first_index:
            self.blocks[first_index].starts_message = True

    def _add_part(self, value: Any, part: PromptPart, role: str) -> None:
        if isinstance(value, str):
            self.blocks.append(TextBlock(part, BlockKind.TEXT, value, role))
        elif isinstance(value, dict) and "cachePoint" in value:
            self._apply_breakpoint(value)
        else:
            block = TextBlock(part, _classify_part(value), "", role)
            self.blocks.append(block)
            block.text = self._render_value(value, block, is_in_media=False)

    def _render_value(self, value: Any, block: TextBlock, *, is_in_media: bool) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, list):
            return "\n".join(
                self._render_value(item, block, is_in_media=is_in_media) for item in value
            )
        if not isinstance(value, dict):
            return _encode_json(value)
        self._apply_breakpoint(value)
        kind = _classify_part(value)
        if kind is BlockKind.TEXT:
            text = value.get("text", value.get("content"))
            if isinstance(text, str):
                return text
        is_in_media = is_in_media or kind is BlockKind.MEDIA
        if is_in_media and value.get("type") == "text":  # A document whose source is plain text.
            is_in_media = False
        return "\n".join(
            f"{key}: {self._render_field(key, item, block, is_in_media=is_in_media)}"
            for key, item in sorted(value.items())
            if item is not None and key not in _IGNORED_KEYS
        )

    def _render_field(self, key: str, value: Any, block: TextBlock, *, is_in_media: bool) -> str:
        if isinstance(value, str):
            is_binary = is_in_media and key in _BINARY_KEYS
            block.media += is_binary
            if is_binary or key in _OPAQUE_KEYS:
                return f"<{xxh3_64_hexdigest(value.encode()).translate(_DIGITS_TO_LETTERS)}>"
            return value
        if key in _PAYLOAD_KEYS:
            return _encode_json(value)
        return self._render_value(value, block, is_in_media=is_in_media)

    def _apply_breakpoint(self, value: dict[str, Any]) -> None:
        for key in _BREAKPOINT_KEYS:
            cache_control = value.get(key)
            if cache_control is None or cache_control is False:
                continue
            if self.blocks:
                self.blocks[-1].marker_s = parse_ttl_s(cache_control)
            else:
                self.leading_breakpoint_ttl_s = parse_ttl_s(cache_control)


def parse_ttl_s(value: Any) -> int:
    """Parse `"1h"` or `{"ttl": "1h"}` into seconds. Return 0, the default TTL, for other values."""
    ttl = value.get("ttl") if isinstance(value, dict) else value
    match = _TTL_PATTERN.fullmatch(ttl) if isinstance(ttl, str) else None
    return int(match[1]) * _SECONDS_BY_UNIT[match[2]] if match else 0


def _to_list(value: Any) -> list[Any]:
    if value is None or value == "":
        return []
    return value if isinstance(value, list) else [value]


def _encode_json(value: Any) -> str:
    return json.encode(value).decode()


def _classify_part(value: Any) -> BlockKind:
    if not isinstance(value, dict):
        return BlockKind.OTHER
    if "type" in value:
        return _KIND_BY_TYPE.get(str(value["type"]), BlockKind.OTHER)
    return next(
        (_KIND_BY_TYPE[key] for key in value if key in _KIND_BY_TYPE and value[key]),
        BlockKind.OTHER,
    )


def _get_tool_name(tool: dict[str, Any]) -> str:
    spec = tool.get("function") or tool.get("toolSpec") or tool.get("custom") or tool
    name = (spec.get("name") if isinstance(spec, dict) else None) or tool.get("type")
    return name[:MAX_NAME_CHARACTERS] if isinstance(name, str) else "unnamed"
