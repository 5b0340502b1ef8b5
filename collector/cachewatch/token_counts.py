"""Disjoint token counts and price variants, shared by the usage and span parsers."""

from functools import lru_cache
from typing import Final

from cachewatch.call import Call

_MAX_VARIANT_VALUE_CHARS: Final = 64
_LIST_PRICE_VALUES: Final = frozenset(
    ["", "standard", "default", "auto", "on_demand", "global", "not_available", "unspecified"]
)


def is_cache_included(
    input_tokens: int,
    cache_read_tokens: int | None,
    cache_write_tokens: int | None,
    output_tokens: int | None,
    total_tokens: int | None,
) -> bool:
    """Return whether `input_tokens` includes cache reads and writes.

    This is assumed unless the counts contradict it.
    """
    cache_tokens = (cache_read_tokens or 0) + (cache_write_tokens or 0)
    return not cache_tokens or (
        input_tokens >= cache_tokens
        and total_tokens != input_tokens + cache_tokens + (output_tokens or 0)
    )


def set_input_tokens(
    call: Call,
    input_tokens: int | None,
    cache_read_tokens: int | None,
    cache_write_tokens: int | None,
    includes_cached_tokens: bool,
    cache_write_1h_tokens: int | None = None,
    cache_write_12h_tokens: int | None = None,
) -> None:
    """Set the disjoint input token counts of `call`.

    `includes_cached_tokens` is true if `input_tokens` includes the cache reads and writes.
    """
    if input_tokens is None or (cache_read_tokens is None and not cache_write_tokens):
        call.unreported_input_tokens = input_tokens
        return
    cache_read_tokens, cache_write_tokens = cache_read_tokens or 0, cache_write_tokens or 0
    if includes_cached_tokens and input_tokens >= cache_read_tokens + cache_write_tokens:
        input_tokens -= cache_read_tokens + cache_write_tokens
    call.unreported_input_tokens = None
    call.uncached_tokens = input_tokens
    call.cache_read_tokens = cache_read_tokens
    call.cache_write_tokens = cache_write_tokens
    if cache_write_1h_tokens is not None:
        call.cache_write_1h_tokens = cache_write_1h_tokens = (
            cache_write_1h_tokens
            if cache_write_1h_tokens < cache_write_tokens
            else cache_write_tokens
        )
    if cache_write_12h_tokens is not None:
        call.cache_write_12h_tokens = min(
            cache_write_12h_tokens, cache_write_tokens - (cache_write_1h_tokens or 0)
        )


def add_price_variant(call: Call, **pairs: object) -> None:
    """Record options that change the price, such as `service_tier="flex"` or `speed="fast"`.

    Values that select the list price, and values that are not strings, are ignored.
    """
    for name, value in pairs.items():
        if (
            isinstance(value, str)
            and value not in _LIST_PRICE_VALUES
            and len(value) < _MAX_VARIANT_VALUE_CHARS
        ):
            call.price_variant = _merge_variant_pair(call.price_variant, name, value)


@lru_cache(maxsize=256)
def _merge_variant_pair(variant: str | None, name: str, raw_value: str) -> str | None:
    value = raw_value.lower()
    for prefix in ("service_tier_", "traffic_type_", "on_demand_"):  # Google's enum names
        value = value.removeprefix(prefix)
    if value in _LIST_PRICE_VALUES or not value.replace("-", "_").isidentifier():
        return variant
    if (name, value) == ("service_tier", "batch"):
        name = "processing"
    other_pairs = [
        pair for pair in (variant or "").split(",") if pair and not pair.startswith(name + "=")
    ]
    return ",".join(sorted([*other_pairs, f"{name}={value}"]))
