"""The search for earlier prompts that a prompt could have reused, and the size of each match."""

from bisect import bisect_left
from itertools import accumulate
from typing import Final

from msgspec import Struct
from xxhash import xxh3_64_intdigest as digest

from cachewatch.fingerprint import Fingerprint, PromptDifference, layout
from cachewatch.fingerprint.comparison import (
    compute_block_similarity,
    count_shared_blocks,
    find_changed_settings,
    get_block_identities,
    get_difference_at,
)
from cachewatch_analysis.misses.classifier_state import IndexedPrompt, PromptIndex, hash_text

_MAX_STATIC_KEYS: Final = 6
_MAX_MESSAGE_HITS: Final = 2
_RENDERINGS: Final = ("whitespace", "key_order", "timestamp")
_ASSISTANT: Final = layout.ROLES.index("assistant")
# Each maps a block's tag to 1 or 0.
_IS_REPLY: Final = bytes(
    tag >> layout.ROLE_SHIFT & layout.ROLE_MASK == _ASSISTANT
    or tag & layout.KIND_MASK == layout.BlockKind.TOOL_CALL
    for tag in range(256)
)
_IS_MEDIA: Final = bytes(tag >= layout.HAS_MEDIA for tag in range(256))


class PrefixMatch(Struct, gc=False):
    """The comparison of a prompt with an earlier one. Sizes are in bytes of the later prompt."""

    sent: IndexedPrompt
    blocks: int  # Leading blocks that are the same.
    same_bytes: int  # Those blocks, and what is certainly the same at the start of the next.
    settings: tuple[str, ...]  # That differ.
    usable_bytes: int  # Of `same_bytes`, what those settings leave intact.
    difference: PromptDifference | None = None
    common_bytes: int = 0  # `same_bytes`, and what is the same beyond the difference.
    stranded_bytes: int = 0  # Of those, what certainly lies beyond it.
    is_thread: bool = False  # The earlier prompt is a turn of the same conversation.


class PromptLayout:
    """The byte offsets of one prompt's blocks, and its keys in the `PromptIndex`."""

    def __init__(self, prompt: Fingerprint, scope: int) -> None:
        self.prompt = prompt
        self.offsets = [0, *accumulate(prompt.block_sizes)]
        self.static_bytes = self.offsets[prompt.static_block_count]
        self.replies = prompt.block_flags.translate(_IS_REPLY)
        self.has_media = 1 in prompt.block_flags.translate(_IS_MEDIA)
        self._scope = scope ^ prompt.key_id
        self.static_key = self._prefix_key(prompt.static_block_count)

    def static_keys(self, owner: int) -> list[int]:
        """The whole static part, its prefixes from the last tool on, and the feature."""
        static, tools = self.prompt.static_block_count, len(self.prompt.tool_names)
        ends = range(max(tools, 1), min(static, tools + _MAX_STATIC_KEYS))
        return [self.static_key, *map(self._prefix_key, ends), owner ^ self.prompt.key_id]

    def message_keys(self, conversation: str | None) -> list[int]:
        """The places by which a later prompt is most likely to recognise this one."""
        first, last = self.prompt.static_block_count, self.prompt.block_count - 1
        places = {first, last - 1, last, self.replies.rfind(1), *self.prompt.breakpoint_ttls_s}
        keys = [self.message_key(at) for at in sorted(places) if first <= at <= last]
        if 1 in self.replies:
            keys.append(self._opening_key())
        return keys if conversation is None else [*keys, hash_text(conversation, self._scope)]

    def message_key(self, index: int) -> int:
        """A block with the one before it, which survives a change anywhere else in the prompt."""
        size, records = self.prompt.record_size_bytes, self.prompt.records
        at = index * size
        before = (
            records[at - size + 1 : at - size + 9]
            if index > self.prompt.static_block_count
            else b""
        )
        return digest(before + records[at + 1 : at + 9], self._scope)

    def candidates(
        self, memory: PromptIndex, owner: int, conversation: str | None
    ) -> list[IndexedPrompt]:
        found: list[IndexedPrompt] = []
        first, hits, is_extended = self.prompt.static_block_count, 0, False
        for index in range(self.prompt.block_count - 1, first, -1):
            if row := memory.open_turns(self.message_key(index)):
                found += row
                is_extended = any(self.prompt.records.startswith(s.prompt.records) for s in row)
                if is_extended or (hits := hits + 1) == _MAX_MESSAGE_HITS:
                    break
        if first < self.prompt.block_count:
            found += memory.open_turns(self.message_key(first))
        if not is_extended and 1 in self.replies:
            found += memory.open_turns(self._opening_key())
        if conversation is not None:
            found += memory.open_turns(hash_text(conversation, self._scope))
        whole, *partial = self.static_keys(owner)
        for key in [whole] if whole in memory.prompts_by_static_key else partial:
            found += memory.prompts_by_static_key.get(key, ())
        return list(dict.fromkeys(found))

    def blocks_within(self, size_bytes: int) -> int:
        return bisect_left(self.offsets, size_bytes + 1) - 1

    def _opening_key(self) -> int:
        """The first message, which this key finds even if it is rendered anew for every turn."""
        opening = self.prompt.get_block(
            min(self.prompt.static_block_count, self.prompt.block_count - 1)
        )
        return hash_text(str(opening.normalized_digests[2]), self._scope)

    def _prefix_key(self, blocks: int) -> int:
        return digest(self.prompt.records[: blocks * self.prompt.record_size_bytes], self._scope)


def find_prefix_matches(
    now: PromptLayout, call: IndexedPrompt, candidates: list[IndexedPrompt]
) -> list[PrefixMatch]:
    """Leaves out the prompts that a turn which this one merely extends makes irrelevant."""
    shared = [(earlier, count_shared_blocks(earlier.prompt, now.prompt)) for earlier in candidates]
    extended = [n for e, n in shared if e.variant == call.variant and n == e.prompt.block_count]
    least = max((n for n in extended if n > now.prompt.static_block_count), default=0)
    return [
        _build_match(now, call, earlier, blocks)
        for earlier, blocks in shared
        if blocks >= least or earlier.static_key != call.static_key
    ]


def _build_match(
    now: PromptLayout, call: IndexedPrompt, earlier: IndexedPrompt, blocks: int
) -> PrefixMatch:
    same_bytes = now.offsets[blocks]
    result = PrefixMatch(earlier, blocks, same_bytes, (), same_bytes, common_bytes=same_bytes)
    if blocks == earlier.prompt.block_count:
        result.is_thread = earlier.prompt.static_block_count < blocks < now.prompt.block_count
    elif blocks < now.prompt.block_count and _can_match_after_difference(
        now, call, earlier, blocks
    ):
        _match_after_difference(now, call, result)
    result.usable_bytes = result.same_bytes
    if earlier.variant != call.variant:
        _apply_settings(now, call, result)
    return result


def _can_match_after_difference(
    now: PromptLayout, call: IndexedPrompt, earlier: IndexedPrompt, blocks: int
) -> bool:
    """Spares the common case, two short questions under one static part, a closer look."""
    if earlier.static_key != call.static_key:
        return True
    is_long = now.prompt.block_sizes[blocks] >= layout.MIN_SEGMENTED_FIRST_MESSAGE_CHARACTERS
    return is_long or blocks + 1 < now.prompt.block_count


def _match_after_difference(now: PromptLayout, call: IndexedPrompt, result: PrefixMatch) -> None:
    prompt, old, index = now.prompt, result.sent.prompt, result.blocks
    difference = result.difference = get_difference_at(old, prompt, index)
    assert difference is not None
    result.same_bytes += difference.prefix_bytes
    result.common_bytes = result.same_bytes
    if result.sent.owner != call.owner:
        return
    before = set(get_block_identities(old, index))
    kept = [at for at, it in enumerate(get_block_identities(prompt, index), index) if it in before]
    static_bytes = sum(prompt.block_sizes[at] for at in kept if at < prompt.static_block_count)
    message_bytes = sum(prompt.block_sizes[at] for at in kept if at >= prompt.static_block_count)
    doubtful_bytes = -difference.prefix_bytes
    is_rendered_anew = index >= prompt.static_block_count and difference.change in _RENDERINGS
    stop = prompt.block_count if is_rendered_anew else max(prompt.static_block_count, index + 1)
    for at in _find_edited_blocks(old, prompt, range(index, min(stop, old.block_count)), set(kept)):
        block = prompt.get_block(at)
        like = compute_block_similarity(old.get_block(at), block)
        if is_rendered_anew and at > index and like.change in _RENDERINGS:
            kept.append(at)
        if at == index and like.character_range and block.segments:
            to_end_bytes = (
                block.size_bytes * like.character_range[1] // block.segments.character_count
            )
            doubtful_bytes += min(like.common_bytes, to_end_bytes)
        if at < prompt.static_block_count:
            static_bytes += like.common_bytes
        else:
            message_bytes += like.common_bytes
    result.is_thread = _is_same_conversation(now, call, result, kept)
    is_tagged = call.conversation is not None and result.sent.conversation is not None
    if (
        result.is_thread
        and is_tagged
        and difference.edit == "changed"
        and index == old.block_count - 1
    ):
        # The turn before ended here, so all of it was there to read had it been sent unchanged.
        kept_bytes = min(old.block_sizes[index], prompt.block_sizes[index])
        if index >= prompt.static_block_count and kept_bytes > message_bytes:
            message_bytes, doubtful_bytes = kept_bytes, 0
    is_same_template = 2 * (now.offsets[index] + static_bytes) >= now.static_bytes
    if not (result.is_thread or is_same_template):
        message_bytes = 0
    result.common_bytes = max(now.offsets[index] + static_bytes + message_bytes, result.same_bytes)
    result.stranded_bytes = result.common_bytes - result.same_bytes - max(doubtful_bytes, 0)


def _find_edited_blocks(
    old: Fingerprint, new: Fingerprint, places: range, kept: set[int]
) -> list[int]:
    """The differing blocks that stand where a block of the same part stood before."""
    return [at for at in places if at not in kept and old.get_part(at) == new.get_part(at)]


def _is_same_conversation(
    now: PromptLayout, call: IndexedPrompt, result: PrefixMatch, kept: list[int]
) -> bool:
    """Whether the prompt goes on from the earlier one, rather than just resembling it."""
    earlier, prompt = result.sent, now.prompt
    if now.replies.find(1, result.blocks) < 0:
        return False
    if call.conversation is not None and earlier.conversation is not None:
        return call.conversation == earlier.conversation
    old = earlier.prompt
    is_longer = (
        prompt.block_count - prompt.static_block_count > old.block_count - old.static_block_count
    )
    if not (
        is_longer
        or get_block_identities(old, old.block_count - 1)[0] in get_block_identities(prompt)[:-1]
    ):
        return False  # One-off questions after the same examples.
    return now.replies.find(1, 0, result.blocks) >= 0 or any(
        at >= prompt.static_block_count for at in kept
    )


def _apply_settings(now: PromptLayout, call: IndexedPrompt, result: PrefixMatch) -> None:
    names = [
        name for name in find_changed_settings(result.sent.prompt, now.prompt) if name != "model"
    ]
    if result.sent.model != call.model:
        names.insert(0, "model")
    result.settings = tuple(names)
    for name in names:
        intact_bytes = now.offsets[
            now.prompt.get_part_start_index(layout.INVALIDATED_PART_BY_SETTING[name])
        ]
        result.usable_bytes = min(result.usable_bytes, intact_bytes)
    if result.sent.owner != call.owner:  # Another feature's settings are its own business.
        result.same_bytes = result.common_bytes = result.usable_bytes


def is_first_media_added(now: PromptLayout, earlier: IndexedPrompt) -> bool:
    return now.has_media and 1 not in earlier.prompt.block_flags.translate(_IS_MEDIA)
