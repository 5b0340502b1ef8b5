"""The rate of each class of token, the input cost formula, and the rounding of costs."""

from typing import Any, Final, NamedTuple, overload

from cachewatch.call import Call

TTL_1H_S: Final = 3600
TTL_12H_S: Final = 12 * TTL_1H_S
_TOKENS_PER_MTOK: Final = 1_000_000
_USD_DIGITS: Final = 10  # No price has more decimal places.


class TokenRates(NamedTuple):
    """US dollars per token."""

    input: float
    read: float
    write: float
    write_1h: float
    write_12h: float
    output: float | None = None

    def compute_input_cost_usd(self, call: Call) -> float:
        """Return the input cost of `call`, which must have cache token counts."""
        cost_usd: float = compute_input_cost(
            self,
            call.uncached_tokens or 0,
            call.cache_read_tokens or 0,
            call.cache_write_tokens or 0,
            call.cache_write_1h_tokens or 0,
            call.cache_write_12h_tokens or 0,
        )
        return cost_usd


class PriceTier(NamedTuple):
    """Rates for all the tokens of a call whose input exceeds `above_tokens`."""

    above_tokens: int
    rates: TokenRates


def compute_input_cost(
    rates: Any,
    uncached_tokens: Any,
    read_tokens: Any,
    write_tokens: Any,
    write_1h_tokens: Any,
    write_12h_tokens: Any,
) -> Any:
    """Accept numbers or SQL expressions, so that Python and the database use the same formula."""
    return (
        uncached_tokens * rates.input
        + read_tokens * rates.read
        + (write_tokens - write_1h_tokens - write_12h_tokens) * rates.write
        + write_1h_tokens * rates.write_1h
        + write_12h_tokens * rates.write_12h
    )


@overload
def round_usd(usd: float) -> float: ...
@overload
def round_usd(usd: None) -> None: ...
def round_usd(usd: float | None) -> float | None:
    """Remove the floating-point error of a sum, which depends on the order of its terms."""
    # Adding 0.0 converts -0.0 to 0.0.
    return None if usd is None else round(usd, _USD_DIGITS) + 0.0


def convert_mtok_prices(
    input_usd: float,
    read_usd: float | None,
    write_usd: float | None,
    write_1h_usd: float | None,
    write_12h_usd: float | None,
    output_usd: float | None,
) -> TokenRates:
    """Convert prices per million tokens to rates per token.

    `read_usd` and `write_usd` default to `input_usd`, and the longer TTLs default to `write_usd`.
    """
    write_usd = input_usd if write_usd is None else write_usd
    return TokenRates(
        input_usd / _TOKENS_PER_MTOK,
        (input_usd if read_usd is None else read_usd) / _TOKENS_PER_MTOK,
        write_usd / _TOKENS_PER_MTOK,
        (write_usd if write_1h_usd is None else write_1h_usd) / _TOKENS_PER_MTOK,
        (write_usd if write_12h_usd is None else write_12h_usd) / _TOKENS_PER_MTOK,
        None if output_usd is None else output_usd / _TOKENS_PER_MTOK,
    )


def get_cache_write_rate(rates: TokenRates, ttl_s: int) -> float:
    return {TTL_1H_S: rates.write_1h, TTL_12H_S: rates.write_12h}.get(ttl_s, rates.write)
