"""A simulated prompt cache that computes a provider's usage from a request and its start time."""

import random
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Final, NamedTuple

from cachewatch.call import HOUR_US, MINUTE_US
from cachewatch_app.demo.request_rendering import (
    CHARACTERS_PER_TOKEN,
    JsonObject,
    RenderedBlock,
    render_anthropic_request,
    render_openai_request,
)

TTL_US_BY_NAME: Final = {
    "5m": 5 * MINUTE_US,
    "30m": 30 * MINUTE_US,
    "1h": HOUR_US,
    "12h": 12 * HOUR_US,
    "in_memory": 5 * MINUTE_US,
    "24h": 30 * MINUTE_US,  # 24 hours is an upper bound. In practice it is often 30 minutes.
}
MAX_BREAKPOINTS: Final = 4
LOOK_BACK_POSITIONS: Final = 20
OPENAI_MIN_TOKENS: Final = 1024
OPENAI_STEP_TOKENS: Final = 128
CLAUDE_MIN_TOKENS: Final = (
    (r"opus-5|sonnet-5[-.]5|haiku-5|fable|mythos", 512),
    (r"opus-4[-.]7|haiku-3[-.]5|3[-.]5-haiku", 2048),
    (r"opus-4[-.][56]|haiku-4[-.]5", 4096),
    (r"", 1024),
)


@dataclass(slots=True)
class _SimulatedCacheEntry:
    ready_us: int
    last_used_us: int
    ttl_us: int


class _CacheAccess(NamedTuple):
    start_us: int
    ready_us: int
    is_forced_miss: bool


class _SimulatedTokenCounts(NamedTuple):
    input_tokens: int
    read_tokens: int
    write_tokens_by_ttl: dict[str, int]


class SimulatedProvider:
    """Computes the usage that a provider would report. Requests must be in order of start time.

    The model selects the rules: Claude's, GPT-5.6's breakpoints, or the automatic caching of older
    OpenAI models. A fraction `miss_rate` of the requests miss, as if routed to another server.
    """

    def __init__(self, *, miss_rate: float = 0.0, seed: int = 0) -> None:
        self._miss_rate = miss_rate
        self._random = random.Random(seed)
        self._entries: dict[int, _SimulatedCacheEntry] = {}

    def simulate_usage(
        self, request: JsonObject, start_us: int, *, ttft_ms: float = 500, output_tokens: int = 100
    ) -> dict[str, Any]:
        """Return the usage. The request's cache writes are readable `ttft_ms` after `start_us`."""
        is_forced_miss = self._random.random() < self._miss_rate
        access = _CacheAccess(start_us, start_us + round(ttft_ms * 1000), is_forced_miss)
        model = request["model"]
        if "claude" in model:
            return _build_anthropic_usage(self._simulate_claude(request, access), output_tokens)
        if re.search(r"gpt-(5\.[6-9]|[6-9])", model):
            return _build_openai_usage(
                request, self._simulate_gpt_breakpoints(request, access), output_tokens
            )
        return _build_openai_usage(
            request, self._simulate_gpt_automatic(request, access), output_tokens
        )

    def _simulate_claude(self, request: JsonObject, access: _CacheAccess) -> _SimulatedTokenCounts:
        model, blocks = request["model"], render_anthropic_request(request)
        ttl_by_index = {
            index: block.cache_breakpoint.get("ttl", "5m")
            for index, block in enumerate(blocks)
            if block.cache_breakpoint
        }
        if len(ttl_by_index) > MAX_BREAKPOINTS:
            raise ValueError(
                f"{len(ttl_by_index)} cache breakpoints exceed the limit of {MAX_BREAKPOINTS}"
            )
        min_tokens = next(
            tokens for pattern, tokens in CLAUDE_MIN_TOKENS if re.search(pattern, model)
        )
        positions = _compute_look_back_positions(blocks)
        readable_indexes = [
            index
            for index, position in enumerate(positions)
            if any(
                index <= breakpoint_index
                and positions[breakpoint_index] - position < LOOK_BACK_POSITIONS
                for breakpoint_index in ttl_by_index
            )
        ]
        return self._apply_breakpoints(
            model, blocks, ttl_by_index, readable_indexes, min_tokens, access
        )

    def _simulate_gpt_breakpoints(
        self, request: JsonObject, access: _CacheAccess
    ) -> _SimulatedTokenCounts:
        blocks, options = render_openai_request(request), request.get("prompt_cache_options", {})
        ttl = options.get("ttl", "30m")
        ttl_by_index = {
            index: block.cache_breakpoint.get("ttl", ttl)
            for index, block in enumerate(blocks)
            if block.cache_breakpoint
        }
        if options.get("mode") != "explicit":
            ttl_by_index.setdefault(len(blocks) - 1, ttl)
        ttl_by_index = dict(list(ttl_by_index.items())[-MAX_BREAKPOINTS:])
        readable_indexes = range(max(ttl_by_index, default=-1) + 1)
        tokens = self._apply_breakpoints(
            _get_openai_cache_scope(request),
            blocks,
            ttl_by_index,
            readable_indexes,
            OPENAI_MIN_TOKENS,
            access,
        )
        return tokens._replace(
            write_tokens_by_ttl={"30m": 0, "12h": 0} | tokens.write_tokens_by_ttl
        )

    def _apply_breakpoints(
        self,
        scope: Hashable,
        blocks: list[RenderedBlock],
        ttl_by_index: dict[int, str],
        readable_indexes: Sequence[int],
        min_tokens: int,
        access: _CacheAccess,
    ) -> _SimulatedTokenCounts:
        keys, key = [], hash(scope)
        for block in blocks:
            keys.append(key := hash((key, block.cache_scope, block.text)))
        cumulative_tokens = list(accumulate(block.estimated_tokens for block in blocks))
        hit_index = next(
            (
                index
                for index in reversed(readable_indexes)
                if self._read_entry(keys[index], access)
            ),
            None,
        )
        read_tokens = cached_tokens = 0 if hit_index is None else cumulative_tokens[hit_index]
        write_tokens_by_ttl: Counter[str] = Counter()
        for index, ttl in ttl_by_index.items():
            if cumulative_tokens[index] >= min_tokens:
                self._write_entry(keys[index], TTL_US_BY_NAME[ttl], access)
                write_tokens_by_ttl[ttl] += max(0, cumulative_tokens[index] - cached_tokens)
                cached_tokens = max(cached_tokens, cumulative_tokens[index])
        return _SimulatedTokenCounts(cumulative_tokens[-1], read_tokens, write_tokens_by_ttl)

    def _simulate_gpt_automatic(
        self, request: JsonObject, access: _CacheAccess
    ) -> _SimulatedTokenCounts:
        text = "".join(
            f"<{block.cache_scope}>{block.text}" for block in render_openai_request(request)
        )
        ttl_us = TTL_US_BY_NAME[request.get("prompt_cache_retention", "24h")]
        step_characters = OPENAI_STEP_TOKENS * CHARACTERS_PER_TOKEN
        keys, key = [], hash(_get_openai_cache_scope(request))
        for end in range(step_characters, len(text) + 1, step_characters):
            keys.append(key := hash((key, text[end - step_characters : end])))
        min_step_count = OPENAI_MIN_TOKENS // OPENAI_STEP_TOKENS
        read_step_count = next(
            (
                step_count
                for step_count in range(len(keys), min_step_count - 1, -1)
                if self._read_entry(keys[step_count - 1], access)
            ),
            0,
        )
        for key in keys[min_step_count - 1 :]:
            self._write_entry(key, ttl_us, access)
        return _SimulatedTokenCounts(
            -(-len(text) // CHARACTERS_PER_TOKEN), read_step_count * OPENAI_STEP_TOKENS, {}
        )

    def _read_entry(self, key: int, access: _CacheAccess) -> bool:
        entry = self._entries.get(key)
        if entry is None or access.is_forced_miss:
            return False
        if not entry.ready_us <= access.start_us <= entry.last_used_us + entry.ttl_us:
            return False
        entry.last_used_us = access.start_us
        return True

    def _write_entry(self, key: int, ttl_us: int, access: _CacheAccess) -> None:
        entry = self._entries.get(key)
        if entry is None or access.start_us > entry.last_used_us + entry.ttl_us:
            self._entries[key] = _SimulatedCacheEntry(access.ready_us, access.start_us, ttl_us)
        else:
            entry.last_used_us = access.start_us


def _compute_look_back_positions(blocks: list[RenderedBlock]) -> list[int]:
    """Return each block's position. Consecutive tool calls, or tool results, share one."""
    block_types = [block.block_type for block in blocks]
    return list(
        accumulate(
            int(block_type != previous_type or block_type not in ("tool_use", "tool_result"))
            for previous_type, block_type in zip(["", *block_types], block_types, strict=False)
        )
    )


def _get_openai_cache_scope(request: JsonObject) -> Hashable:
    effort = request.get("reasoning_effort") or request.get("reasoning", {}).get("effort")
    verbosity = request.get("verbosity") or request.get("text", {}).get("verbosity")
    cache_key, tier = request.get("prompt_cache_key"), request.get("service_tier")
    return request["model"], cache_key, tier, effort, verbosity


def _build_anthropic_usage(tokens: _SimulatedTokenCounts, output_tokens: int) -> dict[str, Any]:
    write_tokens = sum(tokens.write_tokens_by_ttl.values())
    return {
        "input_tokens": tokens.input_tokens - tokens.read_tokens - write_tokens,
        "cache_read_input_tokens": tokens.read_tokens,
        "cache_creation_input_tokens": write_tokens,
        "cache_creation": {
            f"ephemeral_{ttl}_input_tokens": tokens.write_tokens_by_ttl.get(ttl, 0)
            for ttl in ("5m", "1h")
        },
        "output_tokens": output_tokens,
    }


def _build_openai_usage(
    request: JsonObject, tokens: _SimulatedTokenCounts, output_tokens: int
) -> dict[str, Any]:
    is_chat = "messages" in request
    details: dict[str, Any] = {"cached_tokens": tokens.read_tokens}
    if tokens.write_tokens_by_ttl:
        details["cache_write_tokens"] = sum(tokens.write_tokens_by_ttl.values())
    if tokens.write_tokens_by_ttl and not is_chat:
        details["cache_write_tokens_details"] = {
            f"ttl_{ttl}_tokens": token_count
            for ttl, token_count in tokens.write_tokens_by_ttl.items()
        }
    input_prefix, output_prefix = ("prompt", "completion") if is_chat else ("input", "output")
    return {
        f"{input_prefix}_tokens": tokens.input_tokens,
        f"{input_prefix}_tokens_details": details,
        f"{output_prefix}_tokens": output_tokens,
        "total_tokens": tokens.input_tokens + output_tokens,
    }
