"""The choice of the best scenario, the text that recommends it, and notes on its accuracy."""

from collections.abc import Iterator
from typing import Final

from cachewatch.cache_rules import OPENAI_RETENTION_TTLS_S
from cachewatch.call import DAY_US, HOUR_US
from cachewatch_analysis.formatting import format_percent, format_ttl, format_usd
from cachewatch_analysis.misses import MissFinding
from cachewatch_analysis.whatif.replay import FeatureReplay
from cachewatch_analysis.whatif.results import ReplayFidelity, WhatIfScenario

# Smaller savings are within the error of estimating tokens from bytes.
_MIN_SAVING_FRACTION: Final = 0.01
_HIT_RATIO_TOLERANCE: Final = 0.05


def choose_best_scenario(scenarios: list[WhatIfScenario]) -> WhatIfScenario | None:
    """Return the cheapest scenario, or the observed one if none costs significantly less.

    Return None if the observed cost is unknown.
    """
    observed = scenarios[0]
    if observed.input_cost_usd is None:
        return None
    best = max(scenarios, key=lambda scenario: scenario.saving_usd or 0)
    is_significant = (best.saving_usd or 0) > _MIN_SAVING_FRACTION * observed.input_cost_usd
    return best if is_significant else observed


def compute_daily_saving_usd(best: WhatIfScenario | None, replay: FeatureReplay) -> float | None:
    """Return None if the savings are unknown or `replay` covers less than one hour."""
    duration_us = replay.last_us - replay.first_us
    if best is None or best.saving_usd is None or duration_us < HOUR_US:
        return None
    return best.saving_usd * DAY_US / duration_us


def format_recommendation(
    best: WhatIfScenario | None, replay: FeatureReplay, finding: MissFinding | None
) -> str:
    if best is None:
        is_unreported = replay.unreported_call_count == replay.call_count
        missing_data = "cache token counts" if is_unreported else "known price"
        return f"No recommendation: these calls have no {missing_data}."
    if best.name == "observed":
        return "Keep the current configuration: no scenario costs significantly less."
    observed_usd = replay.baseline_run.totals.cost_usd
    savings = f"would have saved {format_usd(best.saving_usd)} of {format_usd(observed_usd)}"
    if (daily_usd := compute_daily_saving_usd(best, replay)) is not None:
        savings += f", or {format_usd(daily_usd)} per day on average"
    if best.name == "no_cache":
        return f"Turn caching off, which {savings}. Too few cache writes are ever read."
    if finding and best.name == "fixed":
        ttl_clause = f" and use the {format_ttl(best.ttl_s)} TTL" if best.ttl_s else ""
        return f"Fix the top finding{ttl_clause}, which {savings}. {finding.fix}"
    action = "Add cache breakpoints with" if replay.no_breakpoint_call_count else "Use"
    return (
        f"{action} the {best.name} TTL, which {savings}. The prefix is reused within {best.name} "
        f"in {format_percent(best.reuse_fraction, 0)} of calls, and caching breaks even at "
        f"{format_percent(best.break_even_reuse_fraction, 0)}."
    )


def compute_fidelity(replay: FeatureReplay) -> ReplayFidelity | None:
    if not replay.compared_input_tokens:
        return None
    return ReplayFidelity(
        observed_hit_ratio=replay.compared_observed_tokens / replay.compared_input_tokens,
        replayed_hit_ratio=replay.compared_replayed_tokens / replay.compared_input_tokens,
        matching_call_fraction=replay.matching_call_count / replay.compared_call_count,
    )


def format_notes(replay: FeatureReplay, selected_call_count: int) -> Iterator[str]:
    if replay.call_count < selected_call_count:
        yield (
            f"Only the latest {replay.call_count:,} of {selected_call_count:,} calls were replayed."
        )
    fidelity = compute_fidelity(replay)
    if (
        fidelity
        and abs(fidelity.observed_hit_ratio - fidelity.replayed_hit_ratio) > _HIT_RATIO_TOLERANCE
    ):
        yield (
            "The replayed hit ratio is far from the observed one, so the TTL scenarios are "
            "approximate. Hits and misses that the replay does not reproduce stay as observed in "
            "every TTL scenario."
        )
    if not replay.ttl_runs:
        yield "This provider and model have no TTL to choose."
    if [run.ttl_s for run in replay.ttl_runs] == [*OPENAI_RETENTION_TTLS_S]:
        yield "OpenAI's 24h retention is an upper limit, and is replayed as the typical 30 minutes."
    for call_count, note in (
        (
            replay.no_breakpoint_call_count,
            "had no cache breakpoint. The TTL scenarios add one after the static prefix, and one "
            "at the end of the prompt if the call has a conversation ID",
        ),
        (
            replay.call_count_by_basis["usage"],
            "were replayed from usage alone, assuming that each prompt hash is one prefix and "
            "that a conversation only appends messages",
        ),
        (
            replay.call_count - replay.call_count_by_basis.total(),
            "could not be replayed, and stay as observed in every TTL scenario. A replay needs "
            "the request, or cache token counts with a prompt hash or a conversation ID",
        ),
        (
            replay.unreported_call_count,
            "have no cache token counts and are excluded from tokens and costs",
        ),
        (replay.unpriced_call_count, "have no known price and are excluded from costs"),
    ):
        if call_count:
            yield f"{call_count:,} of {replay.call_count:,} calls {note}."
