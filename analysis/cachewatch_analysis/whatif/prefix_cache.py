"""The simulated prefix cache of every replay. Its size is unlimited, and its entries expire."""

from collections.abc import Sequence
from typing import Final

from msgspec import Struct

INFINITE_TTL_US: Final = 1 << 60
_MIN_EVICTION_THRESHOLD: Final = 100_000  # In entries.


class CacheLookup(Struct, gc=False):
    """The cacheable prefixes of one prompt, shortest first."""

    start_us: int
    ready_us: int  # From this time on, other calls can read what this one writes.
    prefix_keys: Sequence[int]  # Each key identifies a whole prefix, not only its last block.
    prefix_tokens: Sequence[int]  # The length of each prefix.
    ttl_us: int = INFINITE_TTL_US
    # The indexes of the prefixes to store, with their TTLs. None stores all, with `ttl_us`.
    ttl_us_by_breakpoint: dict[int, int] | None = None


class PrefixCache:
    """Processes lookups in order of `start_us`. A `ttl_override_us` replaces their own TTLs."""

    def __init__(self, ttl_override_us: int | None = None) -> None:
        self.ttl_override_us = ttl_override_us
        self._expires_us: dict[int, int] = {}
        self._ready_us: dict[int, int] = {}
        self._eviction_threshold = _MIN_EVICTION_THRESHOLD

    def process_lookup(self, lookup: CacheLookup) -> int:
        """Return the cache read tokens, and restart the TTL of every entry read or written."""
        keys, now_us, breakpoints = lookup.prefix_keys, lookup.start_us, lookup.ttl_us_by_breakpoint
        expires_us, ready_us = self._expires_us, self._ready_us
        hit_index = len(keys) - 1
        while hit_index >= 0 and not (
            ready_us.get(keys[hit_index], 0) <= now_us <= expires_us.get(keys[hit_index], -1)
        ):
            hit_index -= 1
        for index in range(hit_index + 1, len(keys)) if breakpoints is None else breakpoints:
            if index > hit_index and expires_us.get(keys[index], -1) < now_us:
                ready_us[keys[index]] = lookup.ready_us
        self._renew_entries(lookup, hit_index)
        if len(expires_us) > self._eviction_threshold:
            self._evict_expired_entries(now_us)
        return lookup.prefix_tokens[hit_index] if hit_index >= 0 else 0

    def _renew_entries(self, lookup: CacheLookup, hit_index: int) -> None:
        if lookup.ttl_us_by_breakpoint is None:
            expires_us = lookup.start_us + (self.ttl_override_us or lookup.ttl_us)
            self._expires_us.update(dict.fromkeys(lookup.prefix_keys, expires_us))
            return
        previous_index = -1
        for index, ttl_us in lookup.ttl_us_by_breakpoint.items():
            expires_us = lookup.start_us + (self.ttl_override_us or ttl_us)
            self._expires_us[lookup.prefix_keys[index]] = expires_us
            if previous_index < hit_index < index:
                self._expires_us[lookup.prefix_keys[hit_index]] = expires_us
            previous_index = index

    def _evict_expired_entries(self, now_us: int) -> None:
        self._expires_us = {
            key: time_us for key, time_us in self._expires_us.items() if time_us >= now_us
        }
        self._ready_us = {
            key: time_us for key, time_us in self._ready_us.items() if time_us > now_us
        }
        self._eviction_threshold = max(_MIN_EVICTION_THRESHOLD, 2 * len(self._expires_us))
