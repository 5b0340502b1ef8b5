"""The results of the miss analysis. Text may contain label values, and is never markup."""

from typing import Final, Literal, get_args

from msgspec import Struct

from cachewatch.fingerprint import ChangeKind, PromptPart

MissCause = Literal[
    "below_minimum",
    "no_breakpoint",
    "settings_changed",
    "prefix_changed",
    "history_rewritten",
    "breakpoint_misplaced",
    "concurrent",
    "expired",
    "downstream",
    "first_use",
    "unknown",
]
# In order of precedence: if several causes apply to a miss, the first is reported.
MISS_CAUSES: Final[tuple[MissCause, ...]] = get_args(MissCause)


class ExampleCall(Struct, frozen=True):
    """The latest call of a finding."""

    start_us: int
    provider: str
    model: str
    input_tokens: int
    block_index: int | None  # The first block that differs from the earlier call.
    character_range: tuple[int, int] | None  # Contains the first difference in that block.


class MissFinding(Struct, frozen=True, kw_only=True):
    """The misses of one feature that have the same `cause`, `part` and `change`."""

    service: str
    feature: str
    cause: MissCause
    part: PromptPart | None
    change: ChangeKind | None
    call_count: int
    missed_tokens: int
    lost_usd: float | None  # The extra cost. None if it is unknown, as for unpriced calls.
    fix: str
    description: str  # The cause, location and impact, without the feature name or the fix.
    location: str | None  # Such as "tool search", "system block 2" or "message 7 (user)".
    lost_usd_per_day: float | None  # None if there are too few calls or too short a duration.
    gain_usd: float | None  # The savings from the fix, net of the cache write premium it adds.
    is_never_cached: bool
    unpriced_call_count: int
    provider_reason: str | None  # The provider's own diagnosis of the example.
    first_us: int
    last_us: int
    example: ExampleCall

    @property
    def is_avoidable(self) -> bool:
        return self.cause != "first_use"


class MissCauseBucket(Struct, frozen=True):
    time_us: int
    cause: MissCause
    call_count: int
    missed_tokens: int
    lost_usd: float | None


class RecoverableCost(Struct, frozen=True):
    """The totals of one feature's avoidable misses."""

    service: str
    feature: str
    missed_tokens: int
    lost_usd: float | None
    top_cause: MissCause


class PromptBreakdownBlock(Struct, frozen=True):
    label: str
    part: PromptPart
    kind: str  # tool, text, media, tool_call, tool_result, thinking or other.
    input_tokens: int  # Estimated from the block's size; the blocks add up to the call's input.
    cache_read_tokens: int
    is_breakpoint: bool


class PromptBreakdown(Struct, frozen=True):
    """The blocks of one prompt, in the order in which the provider caches them."""

    start_us: int
    blocks: list[PromptBreakdownBlock]
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    divergence_block_index: int | None
    divergence_token_index: int | None


class BlockChange(Struct, frozen=True):
    label: str
    part: PromptPart
    status: Literal["same", "changed", "moved", "added", "removed"]
    change: ChangeKind | None
    character_range: tuple[int, int] | None
    old_tokens: int | None
    new_tokens: int | None


class ReuseIntervals(Struct, frozen=True):
    """The idle time before each reuse of a prefix, over the latest calls."""

    hit_intervals_s: list[float]
    miss_intervals_s: list[float]
    ttl_s: int | None  # Of the latest call. None if entries last until they are evicted.
    supported_ttls_s: tuple[int, ...]
    fraction_within_ttl: float | None
