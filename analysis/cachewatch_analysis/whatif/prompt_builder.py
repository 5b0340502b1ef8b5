"""Conversion of a stored call to a cache lookup, from its fingerprint or else from its usage."""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate, count
from struct import iter_unpack
from typing import Final, Literal

from msgspec import Struct

from cachewatch.cache_rules import SYSTEM_FIRST_ORDER, CacheRule
from cachewatch.call import SECOND_US, Call
from cachewatch.fingerprint import BlockKind, Fingerprint, UnobservedParts, decode_fingerprint
from cachewatch.fingerprint.layout import INVALIDATED_PART_BY_SETTING, KIND_MASK, SEGMENT_BOUNDARIES
from cachewatch.prompt_diff import BYTES_PER_TOKEN
from cachewatch_analysis.misses import MissFinding
from cachewatch_analysis.totals import count_cached_tokens
from cachewatch_analysis.whatif.prefix_cache import INFINITE_TTL_US, CacheLookup

_TOOL_BLOCK_KINDS: Final = (BlockKind.TOOL_CALL, BlockKind.TOOL_RESULT)

type ReplayBasis = Literal["fingerprints", "usage"]


class ReplayPrompt(Struct, gc=False):
    lookup: CacheLookup
    basis: ReplayBasis
    static_tokens: int  # A call that reads at least this many tokens counts as reusing its prefix.
    has_added_breakpoints: bool = False  # The request had none, so `lookup` is hypothetical.
    fixed_prompt: ReplayPrompt | None = None  # The same prompt with the top finding fixed.


@dataclass(slots=True)
class _StaticPrefixEstimate:
    """The TTLs and the size of one prompt hash's static prefix, as inferred from usage so far."""

    ttl_us: int
    history_ttl_us: int  # Of the messages after the static prefix.
    last_used_us: int
    tokens: int = 0


class ReplayPromptBuilder:
    """Builds the prompts of one feature. Calls must be passed in order of `start_us`."""

    def __init__(self, finding_to_fix: MissFinding | None) -> None:
        self._finding_to_fix = finding_to_fix
        self._estimates: dict[int, _StaticPrefixEstimate] = {}
        # The prefix key and the token count of each conversation's last turn.
        self._last_turns: dict[int, tuple[int, int]] = {}
        self._turn_keys = count()

    def build_prompt(self, call: Call, rule: CacheRule) -> ReplayPrompt | None:
        """Return None if `call` has no usable fingerprint, prompt hash or conversation."""
        if call.fingerprint:
            prompt = decode_fingerprint(
                call.fingerprint, is_system_first=rule.order == SYSTEM_FIRST_ORDER
            )
            has_unobserved_breakpoints = (
                rule.needs_marker and not prompt.breakpoint_ttls_s and count_cached_tokens(call)
            )
            if (
                prompt.size_bytes
                and not has_unobserved_breakpoints
                and not prompt.has_unobserved(UnobservedParts.HISTORY)
            ):
                build = _build_breakpoint_prompt if rule.needs_marker else _build_automatic_prompt
                replay_prompt = build(call, rule, prompt, _compute_prefix_keys(call, prompt, None))
                if self._finding_to_fix:
                    fixed_keys = _compute_prefix_keys(call, prompt, self._finding_to_fix)
                    replay_prompt.fixed_prompt = build(call, rule, prompt, fixed_keys)
                return replay_prompt
        if (call.prompt_hash or call.conversation) and call.cache_read_tokens is not None:
            return self._build_usage_prompt(call, rule)
        return None

    def _build_usage_prompt(self, call: Call, rule: CacheRule) -> ReplayPrompt:
        """Assume that `prompt_hash` identifies the static prefix and that turns only append."""
        static_key = hash((call.provider, call.model, call.prompt_hash))
        default_ttl_us = _resolve_ttl_us(rule, None)
        estimate = self._estimates.setdefault(
            static_key, _StaticPrefixEstimate(default_ttl_us, default_ttl_us, call.start_us)
        )
        tokens = count_cached_tokens(call) if rule.needs_marker else call.input_tokens or 0
        conversation_key = hash((static_key, call.conversation))
        previous_key, previous_tokens = self._last_turns.get(conversation_key, (0, 0))
        _update_estimate(estimate, call, rule, is_first_turn=not previous_tokens)
        tokens_by_key = {static_key: min(estimate.tokens, tokens)}
        if call.conversation:
            if tokens_by_key[static_key] < previous_tokens <= tokens:
                tokens_by_key[previous_key] = previous_tokens
            turn_key = next(self._turn_keys)
            self._last_turns[conversation_key] = turn_key, tokens
            tokens_by_key[turn_key] = tokens
        lookup = _build_lookup(call, rule, list(tokens_by_key), list(tokens_by_key.values()))
        lookup.ttl_us_by_breakpoint = {
            index: estimate.ttl_us if key == static_key else estimate.history_ttl_us
            for index, key in enumerate(lookup.prefix_keys)
        }
        return ReplayPrompt(lookup, "usage", tokens_by_key[static_key])


def _update_estimate(
    estimate: _StaticPrefixEstimate, call: Call, rule: CacheRule, *, is_first_turn: bool
) -> None:
    read_tokens, write_tokens = call.cache_read_tokens or 0, call.cache_write_tokens or 0
    if call.prompt_hash and is_first_turn and (read_tokens or write_tokens):
        estimate.tokens = read_tokens or min(write_tokens, estimate.tokens or write_tokens)
    long_ttl_tokens = (call.cache_write_1h_tokens or 0) + (call.cache_write_12h_tokens or 0)
    long_ttl_s = 43200 if call.cache_write_12h_tokens else 3600 if long_ttl_tokens else None
    if write_tokens:
        history_ttl_s = long_ttl_s if long_ttl_tokens == write_tokens else None
        estimate.history_ttl_us = _resolve_ttl_us(rule, history_ttl_s)
    if long_ttl_tokens or (write_tokens and not read_tokens):
        estimate.ttl_us = _resolve_ttl_us(rule, long_ttl_s)
    idle_us = call.start_us - estimate.last_used_us
    if read_tokens and idle_us > estimate.ttl_us and not rule.best_effort:
        # A prefix in steady use is never rewritten, so only a late read reveals its long TTL.
        ttls_us = [ttl_s * SECOND_US for ttl_s in rule.lifetimes_s if ttl_s * SECOND_US >= idle_us]
        estimate.ttl_us = min(ttls_us, default=estimate.ttl_us)
    estimate.last_used_us = call.start_us


def _build_breakpoint_prompt(
    call: Call, rule: CacheRule, prompt: Fingerprint, keys: list[int]
) -> ReplayPrompt:
    """Build the prompt for a cache that needs breakpoints, adding some if the request had none."""
    ttl_s_by_breakpoint = prompt.breakpoint_ttls_s
    if not ttl_s_by_breakpoint:
        added_breakpoints = [
            prompt.static_block_count - 1,
            *([prompt.block_count - 1] if call.conversation else []),
        ]
        ttl_s_by_breakpoint = {index: 0 for index in added_breakpoints if index >= 0}
    last_breakpoint = max(ttl_s_by_breakpoint, default=-1)
    prefix_bytes = list(accumulate(prompt.block_sizes))
    tokens_per_byte = _estimate_tokens_per_byte(call, prompt)
    if prompt.breakpoint_ttls_s and count_cached_tokens(call) and prefix_bytes[last_breakpoint]:
        tokens_per_byte = count_cached_tokens(call) / prefix_bytes[last_breakpoint]
    block_indexes = sorted(
        {*_get_look_back_range(prompt, index, rule) for index in ttl_s_by_breakpoint}
    )
    lookup = _build_lookup(
        call,
        rule,
        [keys[index] for index in block_indexes],
        [round(prefix_bytes[index] * tokens_per_byte) for index in block_indexes],
    )
    cacheable_indexes = block_indexes[len(block_indexes) - len(lookup.prefix_keys) :]
    lookup.ttl_us_by_breakpoint = {
        prefix_index: _resolve_ttl_us(rule, ttl_s_by_breakpoint[block_index] or prompt.ttl_s)
        for prefix_index, block_index in enumerate(cacheable_indexes)
        if block_index in ttl_s_by_breakpoint
    }
    static_block_count = min(prompt.static_block_count, last_breakpoint + 1)
    static_tokens = round(sum(prompt.block_sizes[:static_block_count]) * tokens_per_byte)
    return ReplayPrompt(
        lookup, "fingerprints", static_tokens, has_added_breakpoints=not prompt.breakpoint_ttls_s
    )


def _get_look_back_range(prompt: Fingerprint, breakpoint_index: int, rule: CacheRule) -> range:
    """Return the blocks at which the provider looks for an entry, given one breakpoint.

    Consecutive tool calls, or consecutive tool results, count as one block of the window.
    """
    remaining_count = rule.look_back_blocks or prompt.block_count
    first_index, flags = breakpoint_index, prompt.block_flags
    while first_index and remaining_count > 1:
        kind = flags[first_index] & KIND_MASK
        first_index -= 1
        remaining_count -= kind not in _TOOL_BLOCK_KINDS or kind != flags[first_index] & KIND_MASK
    return range(first_index, breakpoint_index + 1)


def _build_automatic_prompt(
    call: Call, rule: CacheRule, prompt: Fingerprint, keys: list[int]
) -> ReplayPrompt:
    """Build the prompt for a cache that needs no breakpoints. This modifies `keys`."""
    prefix_bytes = list(accumulate(prompt.block_sizes))
    # Such a cache can also read part of a block. Long leading blocks have segment digests for that.
    for index in reversed(range(min(prompt.static_block_count + 1, prompt.block_count))):
        if prompt.get_part(index) != "tools" and (segments := prompt.get_block(index).segments):
            parent_key = keys[index - 1] if index else _compute_scope_keys(call, prompt)[0]
            seed = hash((parent_key, "segments"))
            segment_keys = list(accumulate(segments.front_digests[:-1], _chain_key, initial=seed))
            keys[index:index] = segment_keys[1:]
            size_bytes = prompt.block_sizes[index]
            prefix_bytes[index:index] = [
                prefix_bytes[index] - size_bytes + boundary * size_bytes // segments.character_count
                for boundary in SEGMENT_BOUNDARIES[1 : len(segments.front_digests)]
            ]
    tokens_per_byte = _estimate_tokens_per_byte(call, prompt)
    prefix_tokens = [round(size_bytes * tokens_per_byte) for size_bytes in prefix_bytes]
    lookup = _build_lookup(call, rule, keys, prefix_tokens)
    lookup.ttl_us = _resolve_ttl_us(
        rule, max(prompt.breakpoint_ttls_s.values(), default=0) or prompt.ttl_s
    )
    static_tokens = round(sum(prompt.block_sizes[: prompt.static_block_count]) * tokens_per_byte)
    return ReplayPrompt(lookup, "fingerprints", static_tokens)


def _compute_scope_keys(call: Call, prompt: Fingerprint) -> dict[int, int]:
    """Hash the model and the request settings, keyed by the first block that each invalidates."""
    key_by_block = {0: hash((call.provider, call.model, prompt.key_id))}
    for name, digest in prompt.digest_by_setting.items():
        index = prompt.get_part_start_index(INVALIDATED_PART_BY_SETTING[name])
        key_by_block[index] = hash((key_by_block.get(index), name, digest))
    return key_by_block


def _compute_prefix_keys(
    call: Call, prompt: Fingerprint, finding_to_fix: MissFinding | None
) -> list[int]:
    """Return, for each block, a key of the prefix that ends with it."""
    contents: list[Hashable] = list(iter_unpack(f"{prompt.record_size_bytes}s", prompt.records))
    if finding_to_fix:
        for index, content in _build_fixed_contents(prompt, finding_to_fix).items():
            contents[index] = content
    get_scope_key, key = _compute_scope_keys(call, prompt).get, 0
    return [
        key := key if content is None else hash((key, content, get_scope_key(index)))
        for index, content in enumerate(contents)
    ]


def _build_fixed_contents(prompt: Fingerprint, finding: MissFinding) -> dict[int, Hashable]:
    """Return replacement contents, by block index, that are invariant to `finding.change`.

    A content of None excludes the block from the keys.
    """
    changed_index = finding.example.block_index
    if finding.change == "text" and finding.part == "tools":
        tool_indexes = [
            index for index in range(prompt.static_block_count) if prompt.get_part(index) == "tools"
        ]
        return {
            index: "fixed tools" if index == tool_indexes[0] else None for index in tool_indexes
        }
    if finding.change == "text":
        if changed_index is None or changed_index >= prompt.block_count:
            return {}
        return {changed_index: "fixed text"}
    stop_index = min(max(prompt.static_block_count, (changed_index or 0) + 1), prompt.block_count)
    blocks = {
        index: prompt.get_block(index)
        for index in range(stop_index)
        if prompt.get_part(index) == finding.part
    }
    # Digest 4 ignores order. Digest 3 ignores whitespace, key order, timestamps and IDs.
    if finding.change == "order":
        return dict.fromkeys(
            blocks, frozenset(block.normalized_digests[4] for block in blocks.values())
        )
    return {index: block.normalized_digests[3] for index, block in blocks.items()}


def _chain_key(key: int, digest: int) -> int:
    return hash((key, digest))


def _estimate_tokens_per_byte(call: Call, prompt: Fingerprint) -> float:
    return call.input_tokens / prompt.size_bytes if call.input_tokens else 1 / BYTES_PER_TOKEN


def _resolve_ttl_us(rule: CacheRule, requested_ttl_s: int | None) -> int:
    ttl_s = rule.get_effective_ttl_s(requested_ttl_s) or rule.default_ttl_s
    return ttl_s * SECOND_US if ttl_s else INFINITE_TTL_US


def _build_lookup(
    call: Call, rule: CacheRule, prefix_keys: list[int], prefix_tokens: list[int]
) -> CacheLookup:
    """Build a lookup of the prefixes that reach the minimum cacheable length."""
    index = bisect_left(prefix_tokens, max(rule.minimum_tokens, 1))
    ready_us = call.start_us + round((call.ttft_ms or 0) * 1000)
    return CacheLookup(call.start_us, ready_us, prefix_keys[index:], prefix_tokens[index:])
