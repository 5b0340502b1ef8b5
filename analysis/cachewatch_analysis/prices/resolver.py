"""Price lookup for a call: the user's custom price if there is one, otherwise the list price."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from importlib.metadata import version
from typing import Final

import xxhash

from cachewatch.call import MINUTE_US, SECOND_US, Call
from cachewatch_analysis.prices.custom import CustomPrice, find_custom_price_tiers
from cachewatch_analysis.prices.rates import PriceTier, TokenRates
lazy from cachewatch_analysis.prices.catalogue import find_list_price_tiers

# Prices change at midnight or, for off-peak discounts, on a half hour.
PRICE_SLOT_US: Final = 30 * MINUTE_US


class PriceResolver:
    def __init__(
        self, prices: Sequence[CustomPrice] = (), aliases: Mapping[str, str] | None = None
    ) -> None:
        self._prices = tuple(prices)
        self._aliases = {name.lower(): model for name, model in (aliases or {}).items()}
        #: `_resolve_tiers`, memoised.
        self.get_tiers = lru_cache(maxsize=50_000)(self._resolve_tiers)

    @cached_property
    def digest(self) -> str:
        """A hash of every input to the prices. When it changes, stored costs are recomputed."""
        inputs = (version("genai-prices"), version("cachewatch"), self._prices, self._aliases)
        return xxhash.xxh3_64_hexdigest(ascii(inputs).encode())

    def resolve_model_alias(self, model: str) -> str:
        return self._aliases.get(model.lower(), model)

    def get_rates(self, call: Call) -> TokenRates | None:
        slot_us = call.start_us - call.start_us % PRICE_SLOT_US
        tiers = self.get_tiers(call.provider, call.model, call.price_variant, slot_us)
        for above_tokens, rates in reversed(tiers):
            if not above_tokens or (call.input_tokens or 0) > above_tokens:
                return rates
        return None

    def _resolve_tiers(
        self, provider: str, model: str, variant: str | None, slot_us: int
    ) -> tuple[PriceTier, ...]:
        """Return the tiers in effect at `slot_us`, lowest first. An unpriced model has none."""
        slot_time = datetime.fromtimestamp(slot_us // SECOND_US, UTC)
        resolved_model = self.resolve_model_alias(model)
        custom_tiers = find_custom_price_tiers(
            self._prices, provider, model, variant, slot_time.date()
        ) or find_custom_price_tiers(
            self._prices, provider, resolved_model, variant, slot_time.date()
        )
        if custom_tiers and not custom_tiers[0].above_tokens:
            return custom_tiers
        list_tiers = find_list_price_tiers(
            provider,
            resolved_model,
            variant,
            slot_time,
            should_match_any_provider=resolved_model != model,
        )
        lower_tiers = (
            tier
            for tier in list_tiers
            if not custom_tiers or tier.above_tokens < custom_tiers[0].above_tokens
        )
        return (*lower_tiers, *custom_tiers)
