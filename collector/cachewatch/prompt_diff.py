"""Finds the first difference between two requests in cache order, and the cache miss it causes."""

from bisect import bisect_left
from itertools import accumulate
from typing import Final

from msgspec import Struct, json

from cachewatch.cache_rules import CacheRule, CacheRules
from cachewatch.call import UNKNOWN
from cachewatch.fingerprint import (
    ChangeKind,
    PromptComparison,
    PromptPart,
    compare,
    fingerprint_of,
    split_request,
)
from cachewatch.fingerprint.layout import INVALIDATED_PART_BY_SETTING
from cachewatch.fingerprint.request import RequestBody
from cachewatch.text import escape_control_characters

BYTES_PER_TOKEN: Final = 4  # An estimate, for when no provider has counted the tokens.

_EXCERPT_CHARS_BEFORE: Final = 40
_EXCERPT_CHARS_AFTER: Final = 60
_DESCRIPTION_BY_CHANGE: Final[dict[ChangeKind, str]] = {
    "timestamp": "looks like a timestamp",
    "id": "looks like an id",
    "order": "is the same content in another order",
    "key_order": "is JSON keys in another order",
    "whitespace": "is whitespace only",
    "text": "is in the text",
}


class RequestSnapshot:
    """A copy of a request, split into blocks. Raises BadRecordError if `request` is invalid."""

    def __init__(self, request: RequestBody) -> None:
        self.fingerprint = fingerprint_of(request)
        prompt = split_request(request)
        self.block_texts = [block.text for block in prompt.blocks]
        self.settings = prompt.settings
        self.model = str(prompt.settings.get("model", UNKNOWN))
        # The byte offset of each block, followed by the total size.
        self.block_offsets = [0, *accumulate(self.fingerprint.block_sizes)]


class PromptDiff(Struct, kw_only=True):
    """Fractions are of the second prompt's size, from which token counts are also estimated."""

    prompt_part: PromptPart | None = None  # None if one prompt equals or is a prefix of the other.
    location: str | None = None
    change: ChangeKind | None = None
    edit: str | None = None
    character_position: int | None = None  # 1-based, within the block.
    text_a: str | None = None
    text_b: str | None = None
    changed_settings: dict[str, tuple[str, str]]  # Both values of each setting, as JSON.
    intact_block_count: int  # Leading blocks that no difference or setting invalidates.
    shared_fraction: float  # The common prefix.
    readable_fraction: float  # What the second request can read from the first one's cache entry.
    lost_fraction: float  # Would be readable without the difference. Excludes appended text.
    prompt_tokens: int
    lost_tokens: int
    notes: list[str]


def compute_prompt_diff(
    a: RequestSnapshot, b: RequestSnapshot, rules: CacheRules | None = None
) -> PromptDiff:
    """Compute what `b` can read from the cache if it is sent immediately after `a`."""
    comparison = compare(a.fingerprint, b.fingerprint)
    rule = (rules or CacheRules()).get_rule(UNKNOWN, b.model)
    difference_index, difference = comparison.shared_blocks, comparison.difference
    invalidated_indexes = [
        b.fingerprint.get_part_start_index(INVALIDATED_PART_BY_SETTING[name])
        for name in comparison.settings
    ]
    intact_block_count = min([difference_index, *invalidated_indexes])
    common_prefix = (
        _get_common_prefix(a.block_texts[difference_index], b.block_texts[difference_index])
        if difference
        else ""
    )
    shared_bytes = min(
        [
            b.block_offsets[difference_index] + len(common_prefix.encode()),
            *(b.block_offsets[index] for index in invalidated_indexes),
        ]
    )
    breakpoints, total_bytes = a.fingerprint.breakpoint_ttls_s, b.block_offsets[-1] or 1
    notes = []
    if breakpoints and (rule.needs_marker or rule == CacheRule() or a.fingerprint.is_explicit_only):
        readable_bytes = max(
            (b.block_offsets[index + 1] for index in breakpoints if index < intact_block_count),
            default=0,
        )
        cached_offsets = [a.block_offsets[index + 1] for index in breakpoints]
        if (
            difference
            and difference.where == "messages"
            and min(breakpoints) >= intact_block_count == difference_index > 0
        ):
            cached_offsets.append(a.block_offsets[intact_block_count])
            notes.append(
                f"A has no cache breakpoint before {difference.label}. A breakpoint on the "
                "preceding block would let B read "
                f"{b.block_offsets[intact_block_count] / total_bytes:.1%} from the cache."
            )
    else:
        readable_bytes, cached_offsets = shared_bytes, a.block_offsets
    reusable_bytes = a.block_offsets[_count_reusable_blocks(a, b, comparison)]
    cached_bytes = max((offset for offset in cached_offsets if offset <= reusable_bytes), default=0)
    lost_bytes = max(min(cached_bytes, b.block_offsets[-1]) - readable_bytes, 0)
    diff = PromptDiff(
        changed_settings={
            name: (_format_setting(a, name), _format_setting(b, name))
            for name in comparison.settings
        },
        intact_block_count=intact_block_count,
        shared_fraction=shared_bytes / total_bytes,
        readable_fraction=readable_bytes / total_bytes,
        lost_fraction=lost_bytes / total_bytes,
        prompt_tokens=b.block_offsets[-1] // BYTES_PER_TOKEN,
        lost_tokens=lost_bytes // BYTES_PER_TOKEN,
        notes=notes + _build_rule_notes(a, b, rule, readable_bytes),
    )
    if difference:
        diff.prompt_part, diff.location = difference.where, difference.label
        diff.change, diff.edit = difference.change, difference.edit
        diff.character_position = len(common_prefix) + 1
        diff.text_a, diff.text_b = (
            _format_excerpt(snapshot.block_texts[difference_index], len(common_prefix))
            for snapshot in (a, b)
        )
    return diff


def format_prompt_diff(diff: PromptDiff) -> list[str]:
    """Return `diff` as lines of text, with control characters escaped."""
    lines = [
        f"The setting {name} differs: {value_a} in A, {value_b} in B."
        for name, (value_a, value_b) in diff.changed_settings.items()
    ]
    if diff.change:
        description = (
            f"at character {diff.character_position:,}. "
            f"The difference {_DESCRIPTION_BY_CHANGE[diff.change]}"
        )
        description = description if diff.edit == "changed" else f"which is {diff.edit} in B"
        lines += [
            f"The prompts first differ in {diff.location}, {description}.",
            f"  A: {diff.text_a}",
            f"  B: {diff.text_b}",
        ]
    else:
        lines.append("The prompts are the same, or one is a prefix of the other.")
    lines.append(
        f"Common prefix: {diff.shared_fraction:.1%} of B. "
        f"Readable from A's cache: {diff.readable_fraction:.1%} of B."
    )
    lines.append(
        f"Avoidable cache miss: {diff.lost_fraction:.1%} of the prompt, about "
        f"{diff.lost_tokens:,} of {diff.prompt_tokens:,} tokens."
        if diff.lost_fraction
        else "There is no avoidable cache miss."
    )
    return [escape_control_characters(line) for line in lines + diff.notes]


def _get_common_prefix(a: str, b: str) -> str:
    lengths = range(1, min(len(a), len(b)) + 1)
    return a[: bisect_left(lengths, True, key=lambda length: a[:length] != b[:length])]


def _count_reusable_blocks(
    a: RequestSnapshot, b: RequestSnapshot, comparison: PromptComparison
) -> int:
    """Count the blocks of `a`, excluding a final message that `b` replaces with a new one."""
    last_index = a.fingerprint.block_count - 1
    if (
        last_index < a.fingerprint.static_block_count
        or a.block_texts[last_index] in b.block_texts[b.fingerprint.static_block_count :]
    ):
        return last_index + 1
    difference = comparison.difference
    is_incidental_change = (
        difference is not None and difference.index == last_index and difference.change != "text"
    )
    return last_index + is_incidental_change


def _build_rule_notes(
    a: RequestSnapshot, b: RequestSnapshot, rule: CacheRule, readable_bytes: int
) -> list[str]:
    if rule.needs_marker and not (
        a.fingerprint.breakpoint_ttls_s and b.fingerprint.breakpoint_ttls_s
    ):
        return [
            "This model caches only up to a cache breakpoint. "
            "These values assume that each request has one."
        ]
    if 0 < readable_bytes < rule.minimum_tokens * BYTES_PER_TOKEN:
        return [
            "The readable prefix appears shorter than this model's minimum cacheable length of "
            f"{rule.minimum_tokens:,} tokens. If it is, none of it is read from the cache."
        ]
    return []


def _format_setting(snapshot: RequestSnapshot, setting: str) -> str:
    return _format_excerpt(json.encode(snapshot.settings.get(setting)).decode(), 0)


def _format_excerpt(text: str, offset: int) -> str:
    start, end = max(offset - _EXCERPT_CHARS_BEFORE, 0), offset + _EXCERPT_CHARS_AFTER
    return f"{'...' * (start > 0)}{text[start:end]}{'...' * (end < len(text))}"
