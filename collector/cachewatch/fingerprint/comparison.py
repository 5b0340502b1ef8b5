"""Finds and classifies the first difference between two fingerprints."""

from collections import Counter
from typing import Final, Literal

from msgspec import Struct

from cachewatch.fingerprint.decoding import Fingerprint, FingerprintBlock, SegmentDigests
from cachewatch.fingerprint.layout import (
    INVALIDATED_PART_BY_SETTING,
    SEGMENT_BOUNDARIES,
    SKETCH_DIGEST_COUNT,
    PromptPart,
    UnobservedParts,
)

ChangeKind = Literal["timestamp", "id", "order", "key_order", "whitespace", "text"]
EditKind = Literal["changed", "moved", "added", "removed"]

# In the order of `FingerprintBlock.normalized_digests`.
_NORMALIZED_CHANGES: Final[tuple[ChangeKind, ...]] = ("whitespace", "key_order", "timestamp", "id")


class BlockSimilarity(Struct, frozen=True, gc=False):
    """The similarity of two differing blocks. Sizes refer to the later block."""

    change: ChangeKind
    prefix_bytes: int  # A lower bound on the common prefix.
    common_bytes: int  # Common content anywhere in the block, including the prefix.
    character_range: tuple[int, int] | None  # The first difference lies in [start, end).


class PromptDifference(Struct, frozen=True, gc=False):
    index: int  # The index of the first differing block, the same in both prompts.
    where: PromptPart
    label: str
    change: ChangeKind
    edit: EditKind
    characters: tuple[int, int] | None
    prefix_bytes: int  # A lower bound on the common prefix within that block.


class PromptComparison(Struct, frozen=True, gc=False):
    difference: PromptDifference | None  # None if one prompt is a prefix of the other.
    # The names of the settings that differ, which may include "model".
    settings: tuple[str, ...]
    shared_blocks: int  # The number of identical leading blocks.
    shared_bytes: int  # The prefix that neither `difference` nor `settings` invalidates.
    total_bytes: int  # The size of the later prompt.

    @property
    def shared_share(self) -> float:
        return self.shared_bytes / self.total_bytes if self.total_bytes else 1.0


def compare(earlier: Fingerprint, later: Fingerprint) -> PromptComparison:
    """Compare `later` with `earlier`. Raises `ValueError` if their `key_id` values differ."""
    if earlier.key_id != later.key_id:
        raise ValueError("cannot compare fingerprints that were hashed with different keys")
    shared_block_count = count_shared_blocks(earlier, later)
    difference = get_difference_at(earlier, later, shared_block_count)
    shared_bytes = sum(later.block_sizes[:shared_block_count]) + (
        difference.prefix_bytes if difference else 0
    )
    settings = find_changed_settings(earlier, later)
    for name in settings:
        invalidated_index = later.get_part_start_index(INVALIDATED_PART_BY_SETTING[name])
        shared_bytes = min(shared_bytes, sum(later.block_sizes[:invalidated_index]))
    return PromptComparison(
        difference, settings, shared_block_count, shared_bytes, later.size_bytes
    )


def find_changed_settings(earlier: Fingerprint, later: Fingerprint) -> tuple[str, ...]:
    if earlier.setting_digests == later.setting_digests:
        return ()
    if earlier.has_unobserved(UnobservedParts.SETTINGS) or later.has_unobserved(
        UnobservedParts.SETTINGS
    ):
        return ()
    old_digests, new_digests = earlier.digest_by_setting, later.digest_by_setting
    return tuple(
        name
        for name in INVALIDATED_PART_BY_SETTING
        if old_digests.get(name) != new_digests.get(name)
    )


def count_shared_blocks(earlier: Fingerprint, later: Fingerprint) -> int:
    length = min(len(earlier.records), len(later.records))
    difference_bits = int.from_bytes(earlier.records[:length]) ^ int.from_bytes(
        later.records[:length]
    )
    return (length - (difference_bits.bit_length() + 7) // 8) // later.record_size_bytes


def get_block_identities(
    prompt: Fingerprint, start: int = 0, stop: int | None = None
) -> list[bytes]:
    """Return the size and digest bytes of each block, which do not depend on its index."""
    record_size, records = prompt.record_size_bytes, prompt.records
    stop = prompt.block_count if stop is None else stop
    return [
        records[offset + 1 : offset + 9]
        for offset in range(start * record_size, stop * record_size, record_size)
    ]


def get_difference_at(
    earlier: Fingerprint, later: Fingerprint, index: int
) -> PromptDifference | None:
    """Describe the difference at `index`, the result of `count_shared_blocks`.

    Returns `None` if either prompt has no block at `index`.
    """
    if index >= min(earlier.block_count, later.block_count):
        return None
    old, new = earlier.get_block(index), later.get_block(index)
    edit = _classify_edit(earlier, later, index)
    if edit == "changed":
        similarity = compute_block_similarity(old, new)
        return PromptDifference(
            index,
            new.part,
            new.label,
            similarity.change,
            edit,
            similarity.character_range,
            similarity.prefix_bytes,
        )
    block = old if edit == "removed" else new
    change: ChangeKind = "order" if edit == "moved" else "text"
    return PromptDifference(index, block.part, block.label, change, edit, None, 0)


def _classify_edit(earlier: Fingerprint, later: Fingerprint, index: int) -> EditKind:
    old_part, new_part = earlier.get_part(index), later.get_part(index)
    if old_part != new_part:
        return "added" if old_part == "messages" or new_part == "tools" else "removed"
    is_static = new_part != "messages"
    old_identities = get_block_identities(
        earlier, index, earlier.static_block_count if is_static else None
    )
    new_identities = get_block_identities(
        later, index, later.static_block_count if is_static else None
    )
    is_old_in_later, is_new_in_earlier = (
        old_identities[0] in new_identities,
        new_identities[0] in old_identities,
    )
    if is_old_in_later and is_new_in_earlier:
        # A short message such as "ok" can recur by chance; a real reordering removes no block.
        removed_blocks = Counter(
            old_identities[: old_identities.index(new_identities[0]) + 1]
        ) - Counter(new_identities)
        return "moved" if is_static or not removed_blocks else "removed"
    if old_identities[1:2] and old_identities[1:2] == new_identities[1:2]:
        return "changed"
    if is_old_in_later or is_new_in_earlier:
        return "added" if is_old_in_later else "removed"
    return "changed"


def compute_block_similarity(old: FingerprintBlock, new: FingerprintBlock) -> BlockSimilarity:
    change = _classify_change(old, new)
    if old.segments is None or new.segments is None:
        common_bytes = min(old.size_bytes, new.size_bytes) if change != "text" else 0
        return BlockSimilarity(change, 0, common_bytes, None)
    length = new.segments.character_count
    front_match_count = _count_leading_matches(
        old.segments.front_digests, new.segments.front_digests
    )
    back_match_count = _count_leading_matches(old.segments.back_digests, new.segments.back_digests)
    start = min(SEGMENT_BOUNDARIES[front_match_count], length)
    end = min(SEGMENT_BOUNDARIES[front_match_count + 1], length)
    suffix_length = min(SEGMENT_BOUNDARIES[back_match_count], length)
    if start < length - suffix_length:
        end = min(end, length - suffix_length)
    common_length = (
        length if change != "text" else _estimate_common_characters(old.segments, new.segments)
    )
    common_length = min(
        max(common_length, start + suffix_length), length, old.segments.character_count
    )
    bytes_per_character = new.size_bytes / length
    return BlockSimilarity(
        change,
        int(start * bytes_per_character),
        int(common_length * bytes_per_character),
        (start, end),
    )


def _classify_change(old: FingerprintBlock, new: FingerprintBlock) -> ChangeKind:
    for level, change in enumerate(_NORMALIZED_CHANGES):
        # Normalisations are cumulative, so the later digests guard against a 16-bit collision.
        if old.normalized_digests[level:4] == new.normalized_digests[level:4]:
            return change
    return "order" if old.normalized_digests[4] == new.normalized_digests[4] else "text"


def _count_leading_matches(old: tuple[int, ...], new: tuple[int, ...]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next(
        (index for index, (old_digest, new_digest) in pairs if old_digest != new_digest),
        min(len(old), len(new)),
    )


def _estimate_common_characters(old: SegmentDigests, new: SegmentDigests) -> int:
    """Estimate the number of common characters, even if both ends of the block differ."""
    aligned_length = 0
    for old_digests, new_digests in (
        (old.front_digests, new.front_digests),
        (old.back_digests, new.back_digests),
    ):
        matching_indexes = [
            index
            for index, (old_digest, new_digest) in enumerate(
                zip(old_digests, new_digests, strict=False)
            )
            if old_digest == new_digest
        ]
        if len(matching_indexes) > 2:  # With 16-bit digests, one or two matches can be collisions.
            aligned_length = max(
                aligned_length,
                sum(
                    min(SEGMENT_BOUNDARIES[index + 1], new.character_count)
                    - SEGMENT_BOUNDARIES[index]
                    for index in matching_indexes
                ),
            )
    # Texts that only share some phrases also match on a few sketch digests.
    sketch_match_count = len(old.sketch & new.sketch)
    estimated_length = (
        new.character_count * sketch_match_count // SKETCH_DIGEST_COUNT
        if sketch_match_count >= SKETCH_DIGEST_COUNT - 2
        else 0
    )
    return max(aligned_length, estimated_length)
