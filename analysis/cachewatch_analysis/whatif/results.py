"""The results of a replay."""

from typing import Literal

from msgspec import Struct


class WhatIfScenario(Struct, frozen=True, kw_only=True):
    """Tokens cover the calls with cache token counts. Costs cover those that also have a price."""

    name: str  # "observed", "no_cache", a TTL such as "5m" or "1h", or "fixed".
    label: str
    cache_read_tokens: int
    cache_write_tokens: int | None
    hit_ratio: float | None
    input_cost_usd: float | None
    saving_usd: float | None  # The observed cost minus `input_cost_usd`.
    ttl_s: int | None = None
    # The simulated cache reads of all calls of known size, before correction by observed reads.
    replayed_read_tokens: int | None = None
    reuse_fraction: float | None = None  # The fraction of calls whose prefix is still cached.
    break_even_reuse_fraction: float | None = None  # Above this, caching lowers the cost.
    break_even_reads_per_write: float | None = None


class ReplayFidelity(Struct, frozen=True, kw_only=True):
    """The replay of the current configuration, compared with the usage the provider reported."""

    observed_hit_ratio: float
    replayed_hit_ratio: float
    matching_call_fraction: float  # Calls whose replayed and observed cache reads are close.


class WhatIfResult(Struct, frozen=True, kw_only=True):
    service: str
    feature: str
    call_count: int  # The replayed calls, which are the latest of `selected_call_count`.
    selected_call_count: int
    unreported_call_count: int
    unpriced_call_count: int
    first_us: int
    last_us: int
    basis: Literal["fingerprints", "usage", "mixed", "none"]
    scenarios: list[WhatIfScenario]  # The first is "observed".
    recommended_scenario_name: str | None  # None if the observed cost is unknown.
    recommendation: str
    saving_usd_per_day: float | None
    fidelity: ReplayFidelity | None
    notes: list[str]
