"""A prefix cache with explicit or automatic caching. It tracks only token counts, for speed."""

from dataclasses import dataclass

from tests.support.detection_simulation.workloads import SimulatedRequest

_AUTOMATIC_CACHE_INCREMENT_TOKENS = 128


@dataclass(frozen=True, slots=True)
class SimulatedBuild:
    """The prompt layout and cache settings of the code that handles a request."""

    version: str = "v1"
    prompt_id: str = "a"
    prefix_scale: float = 1.0  # Multiplies the length of the static prefix.
    is_other_model: bool = False
    min_cacheable_tokens: int = 1024
    ttl_s: int = 300
    # If set, the static prefix differs from call to call after this fraction of its length.
    stable_fraction: float | None = None
    has_hidden_variation: bool = False  # A gateway adds the variation, so the hash is unchanged.
    is_history_rewritten: bool = False
    has_breakpoints: bool = True
    miss_fraction: float = 0.0  # The probability that the provider misses a cached prefix.


class SimulatedTokenCache:
    def __init__(self, *, is_explicit_caching: bool, has_static_breakpoint: bool) -> None:
        self._is_explicit_caching = is_explicit_caching
        self._is_static_prefix_cached = has_static_breakpoint or not is_explicit_caching
        self._entries = {}  # Prefix key -> (tokens, ready_s, expiry_s)

    def serve_request(
        self, request: SimulatedRequest, build: SimulatedBuild, static_tokens: int
    ) -> tuple[int, int, int]:
        """Update the cache, and return the uncached, cache read and cache write tokens."""
        cacheable_tokens = static_tokens + request.history_tokens
        input_tokens = cacheable_tokens + request.tail_tokens
        if self._is_explicit_caching and not build.has_breakpoints:
            return input_tokens, 0, 0
        prompt_key = (build.is_other_model, build.prompt_id, request.tenant_index)
        prefixes = []
        if build.stable_fraction is not None:
            prefixes.append(((prompt_key, "stable"), int(static_tokens * build.stable_fraction)))
        elif self._is_static_prefix_cached or not request.history_tokens:
            prefixes.append((prompt_key, static_tokens))
        if (
            request.history_tokens
            and build.stable_fraction is None
            and not build.is_history_rewritten
        ):
            prefixes.append(((prompt_key, request.conversation_id), cacheable_tokens))

        read_tokens, now_s = 0, request.time_s
        for key, prefix_tokens in prefixes:
            if prefix_tokens < build.min_cacheable_tokens:
                continue
            entry_tokens, ready_s, expiry_s = self._entries.get(key, (0, 0.0, -1.0))
            if now_s > expiry_s:
                ready_s = now_s + request.duration_s / 3
            elif now_s >= ready_s:
                read_tokens = min(entry_tokens, prefix_tokens)
            self._entries[key] = (prefix_tokens, ready_s, now_s + build.ttl_s)
        if request.provider_draw < build.miss_fraction:
            read_tokens = 0
        if not self._is_explicit_caching:
            read_tokens -= read_tokens % _AUTOMATIC_CACHE_INCREMENT_TOKENS
            return input_tokens - read_tokens, read_tokens, 0
        is_cacheable = cacheable_tokens >= build.min_cacheable_tokens
        write_tokens = cacheable_tokens - read_tokens if is_cacheable else 0
        return input_tokens - read_tokens - write_tokens, read_tokens, write_tokens
