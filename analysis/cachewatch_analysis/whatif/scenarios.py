"""Conversion of a finished `FeatureReplay` to its list of scenarios."""

from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from cachewatch_analysis.formatting import format_ttl
from cachewatch_analysis.misses import MissFinding
from cachewatch_analysis.prices.rates import get_cache_write_rate, round_usd
from cachewatch_analysis.whatif.replay import FeatureReplay, ScenarioRun
from cachewatch_analysis.whatif.results import WhatIfScenario
from cachewatch_analysis.whatif.scenario_totals import ScenarioTotals

_CAUSES_WITHOUT_FIX: Final = ("first_use", "unknown")


def select_top_findings(findings: Sequence[MissFinding]) -> dict[tuple[str, str], MissFinding]:
    """Return, for each service and feature, the first of `findings` that has a fix."""
    return {
        (finding.service, finding.feature): finding
        for finding in reversed(findings)
        if finding.cause not in _CAUSES_WITHOUT_FIX and finding.missed_tokens
    }


def build_scenarios(replay: FeatureReplay, finding: MissFinding | None) -> list[WhatIfScenario]:
    """Return the scenarios in this order: observed, no caching, each TTL, `finding` fixed."""
    observed_usd = replay.baseline_run.totals.cost_usd
    observed = _build_run_scenario("observed", "As observed", replay.baseline_run, observed_usd)
    no_cache = _build_scenario("no_cache", "No caching", replay.no_cache_totals, observed_usd)
    ttl_scenarios = [_build_ttl_scenario(run, replay) for run in replay.ttl_runs if run.call_count]
    scenarios = [observed, no_cache, *ttl_scenarios]
    if finding:
        label = f"Top finding fixed ({finding.cause.replace('_', ' ')})"
        fixed = _build_replayed_fix(label, replay, observed) or _build_estimated_fix(
            label, finding, observed, ttl_scenarios, replay.no_cache_totals.input_tokens
        )
        if fixed:
            scenarios.append(fixed)
    return scenarios


def _build_scenario(
    name: str, label: str, totals: ScenarioTotals, observed_usd: float | None
) -> WhatIfScenario:
    cost_usd = totals.cost_usd
    return WhatIfScenario(
        name=name,
        label=label,
        cache_read_tokens=totals.cache_read_tokens,
        cache_write_tokens=totals.cache_write_tokens,
        hit_ratio=totals.cache_read_tokens / totals.input_tokens if totals.input_tokens else None,
        input_cost_usd=cost_usd,
        saving_usd=None if cost_usd is None else round_usd((observed_usd or 0) - cost_usd),
    )


def _build_run_scenario(
    name: str, label: str, run: ScenarioRun, observed_usd: float | None
) -> WhatIfScenario:
    scenario = _build_scenario(name, label, run.totals, observed_usd)
    if not run.call_count:
        return scenario
    return replace(
        scenario,
        replayed_read_tokens=run.replayed_read_tokens,
        reuse_fraction=run.reuse_call_count / run.call_count,
    )


def _build_ttl_scenario(run: ScenarioRun, replay: FeatureReplay) -> WhatIfScenario:
    ttl_s = run.ttl_s or 0
    name = format_ttl(ttl_s)
    label = f"{name} TTL" + (", with breakpoints" if replay.no_breakpoint_call_count else "")
    observed_usd = replay.baseline_run.totals.cost_usd
    scenario = replace(_build_run_scenario(name, label, run, observed_usd), ttl_s=ttl_s)
    rates = run.totals.dominant_rates
    if rates is None or rates.read >= rates.input:
        return scenario
    write_premium_usd = max(get_cache_write_rate(rates, ttl_s) - rates.input, 0)
    read_discount_usd = rates.input - rates.read
    return replace(
        scenario,
        break_even_reads_per_write=write_premium_usd / read_discount_usd,
        break_even_reuse_fraction=write_premium_usd / (write_premium_usd + read_discount_usd),
    )


def _build_replayed_fix(
    label: str, replay: FeatureReplay, observed: WhatIfScenario
) -> WhatIfScenario | None:
    """Return the cheapest of `replay.fixed_runs` that reads more than `observed`, if any.

    Every TTL is a candidate, because a fix can change which TTL is the cheapest.
    """
    scenarios = [
        replace(
            _build_ttl_scenario(run, replay),
            name="fixed",
            label=f"{label}, {format_ttl(run.ttl_s)}",
        )
        if run.ttl_s
        else _build_run_scenario("fixed", label, run, observed.input_cost_usd)
        for run in replay.fixed_runs
        if run.call_count
    ]
    improvements = _select_improvements(scenarios, observed)
    return max(improvements, key=lambda scenario: scenario.saving_usd or 0, default=None)


def _build_estimated_fix(
    label: str,
    finding: MissFinding,
    observed: WhatIfScenario,
    ttl_scenarios: list[WhatIfScenario],
    input_tokens: int,
) -> WhatIfScenario | None:
    """Derive the fixed scenario from a TTL scenario or from the totals of `finding`."""
    if finding.cause in ("expired", "no_breakpoint"):
        # The TTL scenarios have already replayed the fixes for these two causes.
        if improvements := _select_improvements(ttl_scenarios, observed):
            return replace(improvements[0], name="fixed", label=label)
        if finding.cause == "expired":
            return None
    read_tokens = min(observed.cache_read_tokens + finding.missed_tokens, input_tokens)
    cost_usd = None
    if observed.input_cost_usd is not None and finding.gain_usd is not None:
        cost_usd = round_usd(observed.input_cost_usd - finding.gain_usd)
    return WhatIfScenario(
        name="fixed",
        label=label,
        cache_read_tokens=read_tokens,
        cache_write_tokens=None,
        hit_ratio=read_tokens / input_tokens if input_tokens else None,
        input_cost_usd=cost_usd,
        saving_usd=finding.gain_usd,
    )


def _select_improvements(
    scenarios: list[WhatIfScenario], observed: WhatIfScenario
) -> list[WhatIfScenario]:
    """Return the `scenarios` that have more cache read tokens than `observed`."""
    return [
        scenario
        for scenario in scenarios
        if scenario.cache_read_tokens > observed.cache_read_tokens
    ]
