"""`Call`, the record that every source produces and every analysis reads, and related types."""

import time
from collections.abc import Iterable
from enum import IntEnum
from itertools import starmap
from typing import Annotated, Any, Final, Literal, Self

from msgspec import Meta, Struct

from cachewatch import limits

UNKNOWN: Final = "unknown"
UNTAGGED: Final = "untagged"

SECOND_US: Final = 1_000_000
MINUTE_US: Final = 60 * SECOND_US
HOUR_US: Final = 60 * MINUTE_US
DAY_US: Final = 24 * HOUR_US

CallStatus = Literal["ok", "error", "aborted"]
Label = Annotated[str, Meta(max_length=limits.MAX_LABEL_CHARS)]
TokenCount = Annotated[int, Meta(ge=0, le=limits.MAX_TOKENS)]
Milliseconds = Annotated[float, Meta(ge=0, le=limits.MAX_DURATION_MS)]


class SourceLayer(IntEnum):
    """The layer at which a call was observed. The lowest takes precedence when duplicates merge."""

    WIRE = 0
    SDK = 1
    SDK_WRAPPER = 2
    FRAMEWORK = 3
    LOG = 4


class CallFlag:
    """Bits of `Call.flags`, which mark the limitations of a record."""

    FEATURE_INFERRED: Final = 1  # The calling function's name. An explicit name overrides it.
    LOCAL_ID: Final = 2  # Not the provider's response id, so duplicates have different ids.
    STREAM_WITHOUT_USAGE: Final = 4
    ATTRIBUTES_DROPPED: Final = 8
    SAMPLED: Final = 16  # A sampler kept this span and may have dropped others.


class Call(Struct, gc=False, omit_defaults=True):
    """One call to a provider.

    Token counts are disjoint, and an unreported count is None, never zero. A call has cache token
    counts if `cache_read_tokens` is set; otherwise its whole input, if known, is in
    `unreported_input_tokens`. If both are set, `unreported_input_tokens` is additional input that
    the cache token counts do not cover. The 1h and 12h cache writes are included in
    `cache_write_tokens`.
    """

    id: Label  # Records with the same id and service are duplicates of one call.
    start_us: int
    service: Label = UNKNOWN
    feature: Label = UNTAGGED
    version: Label | None = None
    environment: Label | None = None
    conversation: Label | None = None
    provider: Label = UNKNOWN
    model: Label = UNKNOWN
    price_variant: Label | None = None  # Sorted pairs, as in "processing=batch,speed=fast".
    status: CallStatus = "ok"
    duration_ms: Milliseconds | None = None
    ttft_ms: Milliseconds | None = None

    uncached_tokens: TokenCount | None = None
    cache_read_tokens: TokenCount | None = None
    cache_write_tokens: TokenCount | None = None
    cache_write_1h_tokens: TokenCount | None = None
    cache_write_12h_tokens: TokenCount | None = None
    unreported_input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    # The cost that the provider reported, including output.
    reported_cost_usd: Annotated[float, Meta(ge=0, le=limits.MAX_COST_USD)] | None = None
    provider_miss_reason: Label | None = None

    prompt_hash: Label | None = None
    fingerprint: Annotated[bytes, Meta(max_length=limits.MAX_FINGERPRINT_BYTES)] | None = None

    source: Label = UNKNOWN  # The hook, instrumentation scope or file format that recorded it.
    distance: Annotated[int, Meta(ge=0, le=255)] = SourceLayer.LOG.value  # A `SourceLayer`.
    # The low 63 bits of the trace id.
    trace_key: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    flags: Annotated[int, Meta(ge=0, le=2**31)] = 0

    @classmethod
    def from_rows(cls, rows: Iterable[Iterable[Any]]) -> list[Self]:
        """Build calls from values in the order of `CALL_FIELDS`, without validation.

        All other code passes the fields after `start_us` by keyword.
        """
        return list(starmap(cls, rows))

    @property
    def input_tokens(self) -> int | None:
        if self.cache_read_tokens is None:
            return self.unreported_input_tokens
        return (self.uncached_tokens or 0) + self.cache_read_tokens + (self.cache_write_tokens or 0)

    @property
    def end_us(self) -> int:
        return self.start_us + round((self.duration_ms or 0) * 1000)


CALL_FIELDS: Final = Call.__struct_fields__


class DroppedCalls(Struct, gc=False, rename={"call_count": "calls"}):
    """A count of calls that were observed but not stored. `id` deduplicates a resent record."""

    id: str
    time_us: int
    service: str
    reason: str
    call_count: int


class BadRecordError(ValueError):
    """A record is invalid. The message names the field and cause, and never quotes a prompt."""


def get_now_us() -> int:
    return time.time_ns() // 1000
