"""The binary format of a fingerprint. The order of fields, settings and roles is part of it.

Data that repeats from call to call (the static prefix, a conversation's earlier messages) is
contiguous, and the cache breakpoints, which move, are stored separately. This lets a column of
fingerprints compress well.
"""

import struct
from bisect import bisect_left
from enum import IntEnum, IntFlag
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct, msgpack
from xxhash import xxh3_64_hexdigest

PromptPart = Literal["tools", "system", "messages"]
type UInt32 = Annotated[int, Meta(ge=0, le=0xFFFF_FFFF)]

DIGEST_MASK: Final = 0xFFFF_FFFF
PLAIN_KEY_ID: Final = 0  # The `key_id` of an unkeyed fingerprint.

# One record per block: flags, size in bytes, exact digest and five normalised digests. The
# normalised digests only classify a change, so keying truncates them to 16 bits.
PLAIN_RECORD: Final = struct.Struct("<BII5I")
KEYED_RECORD: Final = struct.Struct("<BII5H")
PLAIN_DIGEST_FORMAT: Final = "I"
KEYED_DIGEST_FORMAT: Final = "H"

# The bit fields of a record's flags byte.
KIND_MASK: Final = 0x07
ROLE_SHIFT: Final = 3
ROLE_MASK: Final = 0x07
STARTS_MESSAGE: Final = 0x40
HAS_MEDIA: Final = 0x80
ROLES: Final = ("other", "system", "user", "assistant", "tool")

# System blocks and the parts of the first message get segment digests from these lengths.
MIN_SEGMENTED_SYSTEM_CHARACTERS: Final = 65
MIN_SEGMENTED_FIRST_MESSAGE_CHARACTERS: Final = 2048
SKETCH_DIGEST_COUNT: Final = 8
# Segment boundaries in characters from either end of a block, four per doubling. They are fixed,
# because content-defined boundaries would leak information about the content.
SEGMENT_BOUNDARIES: Final = (
    0,
    64,
    128,
    192,
    *(step << shift for shift in range(6, 30) for step in (4, 5, 6, 7)),
)

# The settings that affect the cached prefix, each with the first part that a change invalidates.
INVALIDATED_PART_BY_SETTING: Final[frozendict[str, PromptPart]] = frozendict(
    model="tools",
    prompt_cache_key="tools",
    cache_salt="tools",
    service_tier="tools",
    cached_content="tools",
    output_format="system",
    speed="system",
    verbosity="system",
    parallel_tool_calls="system",
    tool_choice="messages",
    thinking="messages",
    effort="messages",
)
type _SettingIndex = Annotated[int, Meta(ge=0, lt=len(INVALIDATED_PART_BY_SETTING))]


class BlockKind(IntEnum):
    OTHER = 0
    TOOL = 1
    TEXT = 2
    MEDIA = 3
    TOOL_CALL = 4
    TOOL_RESULT = 5
    THINKING = 6


class UnobservedParts(IntFlag):
    """The parts of a request that the provider received but the fingerprint does not cover."""

    NONE = 0
    BREAKPOINTS = 1
    TOOLS = 2
    # Stored by the provider (previous_response_id, cachedContent), or truncated by the source.
    HISTORY = 4
    SETTINGS = 8


class PackedSegments(Struct, array_like=True, frozen=True, gc=False):
    """The digests within one block: segments from the front, from the back, and a sketch."""

    block_index: UInt32
    character_count: UInt32
    digests: bytes


class StaticPrefix(Struct, array_like=True, gc=False):
    tool_names: list[str]
    records: bytes  # Tools, then system blocks.
    segments: list[PackedSegments]


class PackedFingerprint(Struct, array_like=True, gc=False):
    version: Literal[1]
    key_id: UInt32
    unobserved_parts: Annotated[int, Meta(ge=0, le=15)]
    is_explicit_only: bool  # The request disabled the provider's implicit breakpoint.
    ttl_s: UInt32  # The request-level TTL, or 0 for the default.
    static_prefix: bytes
    setting_digests: list[tuple[_SettingIndex, UInt32]]
    segments: list[PackedSegments]
    records: bytes
    # Block index, and TTL in seconds or 0 for the default.
    breakpoints: list[tuple[UInt32, UInt32]]


pack_struct: Final = msgpack.Encoder().encode
unpack_fingerprint: Final = msgpack.Decoder(PackedFingerprint).decode
unpack_static_prefix: Final = msgpack.Decoder(StaticPrefix).decode


def count_segments(character_count: int) -> int:
    return bisect_left(SEGMENT_BOUNDARIES, character_count)


def compute_prompt_hash(static_prefix: bytes) -> str:
    return xxh3_64_hexdigest(static_prefix)
