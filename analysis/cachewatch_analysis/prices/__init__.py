"""Token prices at the time of a call."""

from cachewatch_analysis.prices.custom import CustomPrice, format_price_snippet
from cachewatch_analysis.prices.rates import TokenRates
from cachewatch_analysis.prices.resolver import PriceResolver

__all__ = ["CustomPrice", "PriceResolver", "TokenRates", "format_price_snippet"]
