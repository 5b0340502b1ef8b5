"""Builds a plain (unkeyed) fingerprint from a request body.

A JSON value that is already cached costs one hash and one lookup, so each call of a conversation
processes only its new messages. The caches hold digests and tool names, never prompt text.
"""

from collections.abc import Callable
from typing import Any, Final

from msgspec import Raw, Struct, json
from xxhash import xxh3_64_intdigest

from cachewatch.call import Call
from cachewatch.fingerprint import layout
from cachewatch.fingerprint.decoding import Fingerprint, decode_fingerprint
from cachewatch.fingerprint.digests import compute_normalized_digests, compute_segment_digests
from cachewatch.fingerprint.generational_cache import GenerationalCache
from cachewatch.fingerprint.layout import (
    DIGEST_MASK,
    PLAIN_RECORD,
    PackedFingerprint,
    PackedSegments,
    StaticPrefix,
    UnobservedParts,
)
from cachewatch.fingerprint.request import (
    ParsedRequest,
    RequestBody,
    parse_request,
    translate_json_errors,
)
from cachewatch.fingerprint.text_blocks import MEDIA_BYTES, TextBlock, TextBlockBuilder

_INDEX_BY_SETTING: Final = {
    name: index for index, name in enumerate(layout.INVALIDATED_PART_BY_SETTING)
}
# Limits on the timestamp and id candidates examined per block. The leading values are the tools,
# the system blocks and the first message; the history is every later message.
_MAX_LEADING_CANDIDATES: Final = 512
_MAX_HISTORY_CANDIDATES: Final = 12


class _DigestedValue(Struct, gc=False):
    """The block records of one JSON value. Block indexes are relative to its first block."""

    records: bytes
    breakpoints: list[tuple[int, int]]  # Block index and TTL in seconds.
    segments: list[PackedSegments]
    tool_names: list[str]
    is_static: bool


_leading_cache: Final = GenerationalCache[int, _DigestedValue](2_000_000)
_history_cache: Final = GenerationalCache[int, _DigestedValue](12_000_000)
_record_cache: Final = GenerationalCache[int, bytes](1_000_000)


def fill_fingerprint(
    call: Call, request: RequestBody, unobserved_parts: UnobservedParts = UnobservedParts.NONE
) -> None:
    """Set `call.fingerprint` from `request`, and `call.prompt_hash` if it is `None`.

    `unobserved_parts` names what the source omits from `request`. Raises `BadRecordError`.
    """
    packed = _build_packed_fingerprint(request, unobserved_parts)
    call.fingerprint = layout.pack_struct(packed)
    if call.prompt_hash is None:
        call.prompt_hash = layout.compute_prompt_hash(packed.static_prefix)


def fingerprint_of(request: RequestBody) -> Fingerprint:
    """Return the plain fingerprint of `request`, for use with `compare`.

    Raises `BadRecordError` if `request` is invalid.
    """
    return decode_fingerprint(
        layout.pack_struct(_build_packed_fingerprint(request, UnobservedParts.NONE))
    )


def _build_packed_fingerprint(
    request: RequestBody, unobserved_parts: UnobservedParts
) -> PackedFingerprint:
    with translate_json_errors():
        body = parse_request(request)
        static_values, message_values = _digest_request(body)
        setting_digests = sorted(
            (_INDEX_BY_SETTING[name], xxh3_64_intdigest(_encode_setting(name, value)) & DIGEST_MASK)
            for name, value in body.settings.items()
        )
    breakpoint_ttls_s: dict[int, int] = {}
    static_records, static_segments = _join_values(static_values, 0, breakpoint_ttls_s)
    records, segments = _join_values(
        message_values, len(static_records) // PLAIN_RECORD.size, breakpoint_ttls_s
    )
    if body.last_breakpoint_ttl_s is not None:
        last_index = (len(static_records) + len(records)) // PLAIN_RECORD.size - 1
        breakpoint_ttls_s[last_index] = body.last_breakpoint_ttl_s
    breakpoint_ttls_s.pop(-1, None)
    return PackedFingerprint(
        version=1,
        key_id=layout.PLAIN_KEY_ID,
        unobserved_parts=body.unobserved_parts | int(unobserved_parts),
        is_explicit_only=body.is_explicit_only,
        ttl_s=body.ttl_s,
        static_prefix=layout.pack_struct(
            StaticPrefix(static_values[0].tool_names, static_records, static_segments)
        ),
        setting_digests=setting_digests,
        segments=segments,
        records=records,
        breakpoints=list(breakpoint_ttls_s.items()),
    )


def _encode_setting(name: str, value: Any) -> bytes:
    return json.encode(value, order=None if name == "output_format" else "sorted")


def _digest_request(body: ParsedRequest) -> tuple[list[_DigestedValue], list[_DigestedValue]]:
    """Return the digested values of the static prefix, and those of the remaining messages."""
    static_values = [
        _digest_leading_value(body.tools, 1, TextBlockBuilder.add_tools),
        _digest_leading_value(body.system, 2, TextBlockBuilder.add_system),
    ]
    for index, message in enumerate(body.messages):
        digested = _digest_leading_value(message, 3, _add_leading_message)
        if not digested.is_static:
            get_cached = _history_cache.current_generation.get
            history = body.messages[index + 1 :]
            return static_values, [
                digested,
                *[
                    get_cached(xxh3_64_intdigest(raw)) or _digest_history_message(raw)
                    for raw in history
                ],
            ]
        static_values.append(digested)
    return static_values, []


def _add_leading_message(builder: TextBlockBuilder, message: Any) -> None:
    builder.add_message(message, is_leading=True)


def _digest_leading_value(
    raw: Raw, seed: int, add_blocks: Callable[[TextBlockBuilder, Any], None]
) -> _DigestedValue:
    key = xxh3_64_intdigest(raw, seed)
    if digested := _leading_cache.current_generation.get(key):
        return digested
    if (digested := _leading_cache.get_from_previous_generation(key)) is None:
        builder = TextBlockBuilder()
        add_blocks(builder, json.decode(raw))
        digested = _digest_blocks(builder, _MAX_LEADING_CANDIDATES)
        digested.segments = [
            PackedSegments(index, len(block.text), compute_segment_digests(block.text))
            for index, block in enumerate(builder.blocks)
            if _is_segmented(block)
        ]
    return _leading_cache.put(
        key, digested, 3 * len(digested.records) + 600 * len(digested.segments) + 250
    )


def _digest_history_message(raw: Raw) -> _DigestedValue:
    key = xxh3_64_intdigest(raw)
    if (digested := _history_cache.get_from_previous_generation(key)) is None:
        builder = TextBlockBuilder()
        builder.add_message(json.decode(raw), is_leading=False)
        digested = _digest_blocks(builder, _MAX_HISTORY_CANDIDATES)
    return _history_cache.put(key, digested, len(digested.records) + 200)


def _is_segmented(block: TextBlock) -> bool:
    if block.part == "system":
        return len(block.text) >= layout.MIN_SEGMENTED_SYSTEM_CHARACTERS
    return (
        block.part == "messages"
        and len(block.text) >= layout.MIN_SEGMENTED_FIRST_MESSAGE_CHARACTERS
    )


def _digest_blocks(builder: TextBlockBuilder, max_candidates: int) -> _DigestedValue:
    records = b"".join([_build_record(block, max_candidates) for block in builder.blocks])
    digested = _DigestedValue(records, [], [], [], is_static=True)
    if builder.leading_breakpoint_ttl_s is not None:
        digested.breakpoints.append((-1, builder.leading_breakpoint_ttl_s))
    for index, block in enumerate(builder.blocks):
        if block.marker_s is not None:
            digested.breakpoints.append((index, block.marker_s))
        if block.name is not None:
            digested.tool_names.append(block.name)
        digested.is_static = block.part != "messages"
    return digested


def _build_record(block: TextBlock, max_candidates: int) -> bytes:
    """Pack the record of `block`.

    Records are also cached by text, because moving a cache breakpoint changes a message's bytes.
    """
    text = block.text.encode()
    flags = block.kind | layout.ROLES.index(block.role) << layout.ROLE_SHIFT
    flags |= layout.STARTS_MESSAGE * block.starts_message | layout.HAS_MEDIA * (block.media > 0)
    exact_digest = xxh3_64_intdigest(text)
    key = exact_digest ^ (max_candidates << 8 | flags)
    if record := _record_cache.current_generation.get(
        key
    ) or _record_cache.get_from_previous_generation(key):
        return record
    size_bytes = min(len(text) + block.media * MEDIA_BYTES, DIGEST_MASK)
    record = PLAIN_RECORD.pack(
        flags,
        size_bytes,
        exact_digest & DIGEST_MASK,
        *compute_normalized_digests(text, max_candidates),
    )
    return _record_cache.put(key, record, 0)


def _join_values(
    values: list[_DigestedValue], start_index: int, breakpoint_ttls_s: dict[int, int]
) -> tuple[bytes, list[PackedSegments]]:
    """Concatenate the records and segments of `values`, which start at block `start_index`.

    Their cache breakpoints are added to `breakpoint_ttls_s`.
    """
    records, segments = bytearray(), []
    for digested in values:
        if digested.breakpoints or digested.segments:
            offset = start_index + len(records) // PLAIN_RECORD.size
            for index, ttl_s in digested.breakpoints:
                breakpoint_ttls_s[offset + index] = ttl_s
            for entry in digested.segments:
                segments.append(
                    PackedSegments(offset + entry.block_index, entry.character_count, entry.digests)
                )
        records += digested.records
    return bytes(records), segments
