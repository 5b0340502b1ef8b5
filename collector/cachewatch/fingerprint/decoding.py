"""Decodes and validates stored fingerprints."""

import struct
from functools import cached_property, lru_cache
from typing import Final

from msgspec import MsgspecError, Struct

from cachewatch.call import BadRecordError
from cachewatch.fingerprint import layout
from cachewatch.fingerprint.layout import (
    BlockKind,
    PackedFingerprint,
    PackedSegments,
    PromptPart,
    StaticPrefix,
    UnobservedParts,
)

_SETTING_NAMES: Final = tuple(layout.INVALIDATED_PART_BY_SETTING)
_KINDS: Final = (*BlockKind, BlockKind.OTHER)
_ROLES: Final = (*layout.ROLES, "other", "other", "other")


class SegmentDigests(Struct, frozen=True, gc=False):
    character_count: int
    front_digests: tuple[int, ...]
    back_digests: tuple[int, ...]
    sketch: frozenset[int]


class FingerprintBlock(Struct, gc=False):
    """One tool, one system block or one part of a message, without its text."""

    part: PromptPart
    number: int  # The 1-based number of the tool, the system block or the containing message.
    kind: BlockKind
    role: str
    size_bytes: int
    digest: int
    normalized_digests: tuple[int, ...]  # See `compute_normalized_digests`.
    name: str | None  # Set only for a tool.
    has_media: bool
    segments: SegmentDigests | None

    @property
    def label(self) -> str:
        if self.part == "tools":
            return f"tool {self.name}"
        if self.part == "system":
            return f"system block {self.number}"
        role = "" if self.role == "other" else f" ({self.role})"
        return f"message {self.number}{role}"


class Fingerprint:
    """A prompt's blocks in cache order, comparable only with those of the same `key_id`.

    `records` has `record_size_bytes` bytes per block, so a common prefix of `records` is a common
    prefix of the prompts.
    """

    def __init__(
        self,
        packed: PackedFingerprint,
        static_prefix: StaticPrefix,
        *,
        is_system_first: bool = False,
    ) -> None:
        self._record_format = layout.KEYED_RECORD if packed.key_id else layout.PLAIN_RECORD
        self.record_size_bytes = self._record_format.size
        self.key_id = packed.key_id
        self.unobserved_parts = packed.unobserved_parts
        self.is_explicit_only = packed.is_explicit_only
        self.ttl_s = packed.ttl_s or None
        self.tool_names = static_prefix.tool_names
        self.static_block_count = len(static_prefix.records) // self.record_size_bytes
        self.records = static_prefix.records + packed.records
        self.block_count = len(self.records) // self.record_size_bytes
        # By block index. A TTL of 0 is the provider's default.
        self.breakpoint_ttls_s = dict(packed.breakpoints)
        self.setting_digests = packed.setting_digests
        self._segments_by_index = {
            entry.block_index: entry for entry in static_prefix.segments + packed.segments
        }
        self._tool_indexes = range(len(self.tool_names))
        if is_system_first:
            self._move_tools_after_system()

    @property
    def digest_by_setting(self) -> dict[str, int]:
        return {_SETTING_NAMES[index]: digest for index, digest in self.setting_digests}

    @cached_property
    def blocks(self) -> list[FingerprintBlock]:
        return [self.get_block(index) for index in range(self.block_count)]

    @cached_property
    def block_sizes(self) -> tuple[int, ...]:
        return _build_sizes_format(self.record_size_bytes, self.block_count).unpack(self.records)

    @cached_property
    def block_flags(self) -> bytes:
        return self.records[:: self.record_size_bytes]

    @cached_property
    def size_bytes(self) -> int:
        return sum(self.block_sizes)

    def has_unobserved(self, parts: UnobservedParts) -> bool:
        return bool(self.unobserved_parts & parts.value)

    def get_part(self, index: int) -> PromptPart:
        if index >= self.static_block_count:
            return "messages"
        return "tools" if index in self._tool_indexes else "system"

    def get_part_start_index(self, part: PromptPart) -> int:
        """Return the index of the first block that is invalidated when `part` is."""
        if part == "messages":
            return self.static_block_count
        return self._tool_indexes.stop if part == "system" and self._tool_indexes.start == 0 else 0

    def get_block(self, index: int) -> FingerprintBlock:
        flags, size_bytes, digest, *normalized_digests = self._record_format.unpack_from(
            self.records, index * self.record_size_bytes
        )
        part = self.get_part(index)
        if part == "messages":
            number = self._message_numbers[index]
        elif part == "tools":
            number = index - self._tool_indexes.start + 1
        else:
            number = (
                index + 1 - (len(self._tool_indexes) if index >= self._tool_indexes.stop else 0)
            )
        entry = self._segments_by_index.get(index)
        return FingerprintBlock(
            part,
            number,
            _KINDS[flags & layout.KIND_MASK],
            _ROLES[flags >> layout.ROLE_SHIFT & layout.ROLE_MASK],
            size_bytes,
            digest,
            tuple(normalized_digests),
            self.tool_names[number - 1] if part == "tools" else None,
            bool(flags & layout.HAS_MEDIA),
            _unpack_segments(entry.character_count, entry.digests, self.key_id) if entry else None,
        )

    @cached_property
    def _message_numbers(self) -> list[int]:
        number = 0
        return [
            (number := number + bool(flags & layout.STARTS_MESSAGE)) for flags in self.block_flags
        ]

    def _move_tools_after_system(self) -> None:
        tool_count, static_count, record_size = (
            len(self._tool_indexes),
            self.static_block_count,
            self.record_size_bytes,
        )

        def remap_index(index: int) -> int:
            return (index - tool_count) % static_count if index < static_count else index

        records = self.records
        self.records = (
            records[tool_count * record_size : static_count * record_size]
            + records[: tool_count * record_size]
            + records[static_count * record_size :]
        )
        self.breakpoint_ttls_s = {
            remap_index(index): ttl_s for index, ttl_s in self.breakpoint_ttls_s.items()
        }
        self._segments_by_index = {
            remap_index(index): entry for index, entry in self._segments_by_index.items()
        }
        self._tool_indexes = range(static_count - tool_count, static_count)


def decode_fingerprint(data: bytes, *, is_system_first: bool = False) -> Fingerprint:
    """Decode `data`. Raises `BadRecordError` if it is invalid.

    Set `is_system_first` for a provider whose cache order puts system blocks before tools.
    """
    packed = decode_packed_fingerprint(data)
    return Fingerprint(
        packed,
        decode_static_prefix(packed.static_prefix, packed.key_id),
        is_system_first=is_system_first,
    )


def decode_packed_fingerprint(data: bytes) -> PackedFingerprint:
    try:
        packed = layout.unpack_fingerprint(data)
    except MsgspecError, UnicodeError, RecursionError:
        raise _make_corruption_error() from None
    block_count = _count_blocks(packed.records, packed.segments, packed.key_id)
    if packed.breakpoints:
        static_prefix = decode_static_prefix(packed.static_prefix, packed.key_id)
        if max(packed.breakpoints)[0] >= block_count + _count_blocks(
            static_prefix.records, [], packed.key_id
        ):
            raise _make_corruption_error()
    return packed


@lru_cache(maxsize=256)
def decode_static_prefix(data: bytes, key_id: int) -> StaticPrefix:
    try:
        static_prefix = layout.unpack_static_prefix(data)
    except MsgspecError, UnicodeError, RecursionError:
        raise _make_corruption_error() from None
    if len(static_prefix.tool_names) > _count_blocks(
        static_prefix.records, static_prefix.segments, key_id
    ):
        raise _make_corruption_error()
    return static_prefix


def _count_blocks(records: bytes, segments: list[PackedSegments], key_id: int) -> int:
    """Return the number of `records`. Raises `BadRecordError` if any length is inconsistent."""
    record_size = (layout.KEYED_RECORD if key_id else layout.PLAIN_RECORD).size
    block_count, remainder = divmod(len(records), record_size)
    for entry in segments:
        digest_count = 2 * layout.count_segments(entry.character_count) + layout.SKETCH_DIGEST_COUNT
        if not entry.character_count or len(entry.digests) != digest_count * (2 if key_id else 4):
            raise _make_corruption_error()
    if remainder:
        raise _make_corruption_error()
    return block_count


def _make_corruption_error() -> BadRecordError:
    # The text is stored as a reason for dropped calls, so it must not change.
    return BadRecordError("fingerprint: damaged, or written by a newer version of cachewatch")


@lru_cache(maxsize=512)
def _build_sizes_format(record_size: int, block_count: int) -> struct.Struct:
    return struct.Struct("<" + f"xI{record_size - 5}x" * block_count)


@lru_cache(maxsize=1024)
def _unpack_segments(character_count: int, packed_digests: bytes, key_id: int) -> SegmentDigests:
    segment_count = layout.count_segments(character_count)
    digest_format = layout.KEYED_DIGEST_FORMAT if key_id else layout.PLAIN_DIGEST_FORMAT
    digests = struct.unpack(
        f"<{2 * segment_count + layout.SKETCH_DIGEST_COUNT}{digest_format}", packed_digests
    )
    front, back, sketch = (
        digests[:segment_count],
        digests[segment_count : 2 * segment_count],
        digests[2 * segment_count :],
    )
    return SegmentDigests(character_count, front, back, frozenset(sketch))
