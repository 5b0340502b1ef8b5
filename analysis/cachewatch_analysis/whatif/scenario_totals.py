"""The token sums of one scenario, grouped by rates so that costs are computed only once."""

from collections import defaultdict

from cachewatch.call import Call
from cachewatch_analysis.prices.rates import (
    TTL_1H_S,
    TTL_12H_S,
    TokenRates,
    compute_input_cost,
    round_usd,
)


class ScenarioTotals:
    def __init__(self) -> None:
        # Each list holds the token arguments of `compute_input_cost`, in the same order.
        self._tokens_by_rates: defaultdict[TokenRates | None, list[int]] = defaultdict(
            lambda: [0] * 5
        )

    def add_observed_call(
        self, rates: TokenRates | None, call: Call, extra_read_tokens: int = 0
    ) -> None:
        """Add the usage of `call`, with `extra_read_tokens` converted to cache reads.

        They are taken in prompt order: long-TTL writes, other writes, then uncached tokens.
        """
        sums, write_tokens = self._tokens_by_rates[rates], call.cache_write_tokens or 0
        sums[0] += (call.uncached_tokens or 0) - max(extra_read_tokens - write_tokens, 0)
        sums[1] += (call.cache_read_tokens or 0) + extra_read_tokens
        sums[2] += max(write_tokens - extra_read_tokens, 0)
        sums[3] += max((call.cache_write_1h_tokens or 0) - extra_read_tokens, 0)
        sums[4] += max((call.cache_write_12h_tokens or 0) - extra_read_tokens, 0)

    def add_simulated_call(
        self,
        rates: TokenRates | None,
        input_tokens: int,
        read_tokens: int,
        write_tokens: int,
        ttl_s: int,
    ) -> None:
        sums = self._tokens_by_rates[rates]
        sums[0] += input_tokens - read_tokens - write_tokens
        sums[1] += read_tokens
        sums[2] += write_tokens
        sums[3] += write_tokens * (ttl_s == TTL_1H_S)
        sums[4] += write_tokens * (ttl_s == TTL_12H_S)

    @property
    def input_tokens(self) -> int:
        return sum(sum(sums[:3]) for sums in self._tokens_by_rates.values())

    @property
    def cache_read_tokens(self) -> int:
        return sum(sums[1] for sums in self._tokens_by_rates.values())

    @property
    def cache_write_tokens(self) -> int:
        return sum(sums[2] for sums in self._tokens_by_rates.values())

    @property
    def cost_usd(self) -> float | None:
        costs_usd = [
            compute_input_cost(rates, *sums)
            for rates, sums in self._tokens_by_rates.items()
            if rates
        ]
        return round_usd(sum(costs_usd)) if costs_usd else None

    @property
    def dominant_rates(self) -> TokenRates | None:
        """The rates that apply to the most input tokens."""
        input_tokens_by_rates = {
            rates: sum(sums[:3]) for rates, sums in self._tokens_by_rates.items() if rates
        }
        return max(input_tokens_by_rates, key=input_tokens_by_rates.__getitem__, default=None)
