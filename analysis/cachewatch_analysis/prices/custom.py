"""Prices that the user sets in cachewatch.toml."""

from collections.abc import Sequence
from datetime import date
from fnmatch import fnmatchcase
from typing import Annotated

import msgspec
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from cachewatch.providers import normalize_provider
from cachewatch_analysis.prices.rates import PriceTier, convert_mtok_prices

NonEmptyString = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
UsdPerMtok = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class CustomPrice(BaseModel):
    """One `[[prices]]` table, in US dollars per million tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: NonEmptyString
    provider: NonEmptyString | None = None
    variant: NonEmptyString | None = None
    since: date = date.min
    above_input_tokens: int = Field(0, ge=0)
    input: UsdPerMtok
    read: UsdPerMtok | None = None
    write: UsdPerMtok | None = None
    write_1h: UsdPerMtok | None = None
    write_12h: UsdPerMtok | None = None
    output: UsdPerMtok | None = None

    def is_applicable(self, provider: str, model: str, variant: str | None, day: date) -> bool:
        return (
            (model == self.model or fnmatchcase(model.lower(), self.model.lower()))
            and (self.provider is None or normalize_provider(self.provider) == provider)
            and (self.variant is None or self.variant in (variant or "").split(","))
            and self.since <= day
        )


def find_custom_price_tiers(
    prices: Sequence[CustomPrice], provider: str, model: str, variant: str | None, day: date
) -> tuple[PriceTier, ...]:
    """Return the most specific applicable price of each tier. The latest `since` breaks ties."""
    applicable_prices = sorted(
        (price for price in prices if price.is_applicable(provider, model, variant, day)),
        key=lambda price: (
            price.variant is not None,
            "*" not in price.model,
            price.provider is not None,
            price.since,
        ),
    )
    price_by_threshold = {price.above_input_tokens: price for price in applicable_prices}
    return tuple(
        PriceTier(
            above_tokens,
            convert_mtok_prices(
                price.input, price.read, price.write, price.write_1h, price.write_12h, price.output
            ),
        )
        for above_tokens, price in sorted(price_by_threshold.items())
    )


def format_price_snippet(model: str) -> str:
    """Return example lines for cachewatch.toml that give `model` a price."""
    quoted_model = msgspec.json.encode(model).decode()  # A JSON string is also valid TOML.
    return (
        f"[[prices]]  # US dollars per million tokens. Replace these with your prices.\n"
        f"model = {quoted_model}\ninput = 3.00\nread = 0.30\nwrite = 3.75\n"
        f"# Or, if it is an alias for a model with a list price, add this under [aliases]:\n"
        f'# {quoted_model} = "claude-sonnet-4-5"'
    )
