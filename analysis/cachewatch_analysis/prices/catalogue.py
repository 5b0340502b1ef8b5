"""List prices from genai-prices. That takes a second to load, so import this module lazily."""

from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Final

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, TieredPrices

from cachewatch.call import UNKNOWN
from cachewatch.providers import normalize_provider
from cachewatch_analysis.prices.rates import PriceTier, convert_mtok_prices

_CATALOGUE_ID_BY_PROVIDER: Final = {
    "bedrock": "aws",
    "gemini": "google",
    "vertex": "google",
    "xai": "x-ai",
}
# These often name an API format or a proxy instead of the billing provider, so the model is also
# looked up under other providers.
_GATEWAY_PROVIDERS: Final = {UNKNOWN, "openai", "anthropic", "litellm"}
_PRICE_KEYS: Final = (
    "input_mtok",
    "cache_read_mtok",
    "cache_write_mtok",
    "cache_write_1h_mtok",
    "output_mtok",
)

# Multipliers for prices that genai-prices does not list.
_WRITE_12H_MULTIPLIER: Final = 2.5
_MULTIPLIER_BY_VARIANT: Final = {
    ("anthropic", "inference_geo=us"): 1.1,
    ("azure", "processing=batch"): 0.5,
    ("aws", "processing=batch"): 0.5,
    ("aws", "service_tier=flex"): 0.5,
    ("aws", "service_tier=priority"): 1.75,
}


def find_list_price_tiers(
    provider: str,
    model: str,
    variant: str | None,
    call_time: datetime,
    *,
    should_match_any_provider: bool,
) -> tuple[PriceTier, ...]:
    """Return the tiers in effect at `call_time`, lowest first, or none if `model` is not listed."""
    match = _find_model(
        provider, model, should_match_any_provider or provider in _GATEWAY_PROVIDERS
    )
    if match is None:
        return ()
    catalogue_id, model_info, is_own_model = match
    variant_pairs = variant.split(",") if variant else []
    # A reseller that inherits the model vendor's list price does not inherit its discounts.
    context = dict(pair.partition("=")[::2] for pair in variant_pairs) if is_own_model else None
    model_prices = model_info.get_prices(call_time, context)
    prices = [getattr(model_prices, key) for key in _PRICE_KEYS]
    multiplier = 1.0
    for pair in variant_pairs:
        multiplier *= _MULTIPLIER_BY_VARIANT.get((catalogue_id, pair), 1.0)
    thresholds = {
        tier.start for price in prices if isinstance(price, TieredPrices) for tier in price.tiers
    }
    tiers = []
    for above_tokens in sorted({0, *thresholds}):
        input_usd, read_usd, write_usd, write_1h_usd, output_usd = (
            _get_tier_price_usd(price, above_tokens, multiplier) for price in prices
        )
        if input_usd is not None:
            write_12h_usd = input_usd * _WRITE_12H_MULTIPLIER
            rates = convert_mtok_prices(
                input_usd, read_usd, write_usd, write_1h_usd, write_12h_usd, output_usd
            )
            tiers.append(PriceTier(above_tokens, rates))
    return tuple(tiers)


def _get_tier_price_usd(
    price: Decimal | TieredPrices | None, above_tokens: int, multiplier: float
) -> float | None:
    if isinstance(price, TieredPrices):
        applicable_prices = [tier.price for tier in price.tiers if tier.start <= above_tokens]
        price = applicable_prices[-1] if applicable_prices else price.base
    return None if price is None else float(price) * multiplier


@lru_cache(maxsize=20_000)
def _find_model(
    provider: str, model: str, should_match_any_provider: bool
) -> tuple[str, ModelInfo, bool] | None:
    """Return the catalogue's provider ID, the model, and whether that provider lists it itself."""
    model = model.removeprefix("models/")
    prefix, _, unprefixed_model = model.partition("/")
    candidates: list[tuple[str | None, str]] = [(provider, model)]
    if unprefixed_model and (should_match_any_provider or normalize_provider(prefix) == provider):
        candidates.append((normalize_provider(prefix), unprefixed_model))
    if provider == "vertex":  # publishers/google/models/gemini-2.5-pro
        candidates.append((provider, model.rpartition("/")[2]))
    if should_match_any_provider:
        candidates.append(("openrouter" if unprefixed_model else None, model))
    for provider_name, model_name in candidates:
        catalogue_id = (
            _CATALOGUE_ID_BY_PROVIDER.get(provider_name, provider_name) if provider_name else None
        )
        with suppress(LookupError):
            provider_info, model_info = get_snapshot().find_provider_model(
                model_name, None, catalogue_id, None
            )
            is_own_model = any(model_info is own_model for own_model in provider_info.models)
            return provider_info.id, model_info, is_own_model
    return None
