"""The classification of one call, and the thresholds and helpers that the classifiers share."""

from typing import Final

from msgspec import Struct

from cachewatch.cache_rules import CacheRule
from cachewatch.call import HOUR_US, SECOND_US, Call
from cachewatch.fingerprint import ChangeKind, PromptPart
from cachewatch_analysis.misses.results import MissCause

# A shorter shortfall is within what chat templates and estimates account for.
MIN_MISSED_TOKENS: Final = 64
# A shorter repeated prefix is a greeting, not something that anyone hoped to cache.
MIN_PREFIX_TOKENS: Final = 32
_ASSUMED_READY_MS: Final = 2000
# Beyond this, a miss in a cache that states no lifetime counts as expiry rather than eviction.
_UNSTATED_LIFETIME_US: Final = HOUR_US


class MissClassification(Struct, array_like=True, gc=False):
    """The cause, the size and the location of one cache miss."""

    cause: MissCause
    missed_tokens: int
    where: PromptPart | None = None
    change: ChangeKind | None = None
    place: str | None = None
    block: int | None = None
    characters: tuple[int, int] | None = None
    detail: str | None = None  # The settings that differ, the kind of edit, or another variant.
    gap_s: int | None = None  # Since the prefix was last used.
    lifetime_s: int | None = None
    never_cached: bool = False
    # Tokens that the fix would add to the call's writes. A cold call would not read, either.
    extra_write_tokens: int = 0
    is_cold: bool = False
    # A difference in the static part is a fault only if it keeps happening, which later calls show.
    is_provisional: bool = False


class ClassificationResult(Struct, gc=False):
    classification: MissClassification | None = None
    reuse_interval_us: int | None = None  # Since the best earlier match, if there is one.
    ttl_s: int | None = None
    static_key: int = 0
    is_change: bool = False  # The feature's static part took yet another form.


def compute_ready_us(call: Call) -> int:
    """When what a call writes can be read: once the answer starts."""
    waited_ms = call.ttft_ms if call.ttft_ms is not None else call.duration_ms
    return call.start_us + round((_ASSUMED_READY_MS if waited_ms is None else waited_ms) * 1000)


def infer_write_ttl_s(call: Call, rule: CacheRule) -> int | None:
    """The lifetime that the usage shows for the end of the prompt, if the call wrote anything."""
    if not call.cache_write_tokens:
        return None
    if call.cache_write_12h_tokens == call.cache_write_tokens:
        return 43200
    if call.cache_write_1h_tokens == call.cache_write_tokens:
        return 3600
    return rule.default_ttl_s


def has_expired(gap_us: int, lifetime_s: int | None) -> bool:
    return gap_us > (lifetime_s * SECOND_US if lifetime_s else _UNSTATED_LIFETIME_US)


def is_read_below_expected(read_tokens: int, expected_tokens: int, rule: CacheRule) -> bool:
    """Whether a read is below a count that is known exactly, by more than rounding."""
    slack = rule.step_tokens + MIN_MISSED_TOKENS + expected_tokens // 100
    return expected_tokens - read_tokens >= slack
