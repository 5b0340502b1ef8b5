"""The replay of one feature's calls through one simulated cache per scenario, in a single pass."""

from collections import Counter
from collections.abc import Collection
from typing import Final

from cachewatch.cache_rules import CacheRule
from cachewatch.call import SECOND_US, Call
from cachewatch_analysis.misses import MissFinding
from cachewatch_analysis.prices.rates import TokenRates
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.totals import count_cached_tokens
from cachewatch_analysis.whatif.prefix_cache import PrefixCache
from cachewatch_analysis.whatif.prompt_builder import ReplayBasis, ReplayPrompt, ReplayPromptBuilder
from cachewatch_analysis.whatif.scenario_totals import ScenarioTotals

# Tokens are estimated from bytes, so two cache reads this close count as the same prefix.
_RELATIVE_READ_TOLERANCE: Final = 0.15


class ScenarioRun:
    """The cache and the totals of one scenario. If `ttl_s` is None, calls keep their own TTLs."""

    def __init__(self, ttl_s: int | None = None) -> None:
        self.ttl_s = ttl_s
        self.totals = ScenarioTotals()
        self.replayed_read_tokens = self.call_count = self.reuse_call_count = 0
        self._cache = PrefixCache()

    def simulate_cache_read(self, call: Call, prompt: ReplayPrompt, rule: CacheRule) -> int:
        """Return the cache read tokens of `call` in this scenario. `totals` is not updated."""
        self.call_count += 1
        if prompt.has_added_breakpoints and self.ttl_s is None:
            return 0
        self._cache.ttl_override_us = (rule.get_effective_ttl_s(self.ttl_s) or 0) * SECOND_US
        read_tokens = self._cache.process_lookup(prompt.lookup)
        self.reuse_call_count += read_tokens >= max(prompt.static_tokens, 1)
        read_tokens = min(read_tokens - read_tokens % rule.step_tokens, call.input_tokens or 0)
        self.replayed_read_tokens += read_tokens
        return read_tokens

    def add_call(
        self,
        call: Call,
        prompt: ReplayPrompt | None,
        rule: CacheRule,
        rates: TokenRates | None,
        baseline_tokens: int,
    ) -> None:
        """Replay `call` into `totals`. `baseline_tokens` is its cache read in the baseline run."""
        observed_tokens = call.cache_read_tokens
        if prompt is None or (self.ttl_s and self.ttl_s not in rule.lifetimes_s):
            if observed_tokens is not None:
                self.totals.add_observed_call(rates, call)
            return
        replayed_tokens = self.simulate_cache_read(call, prompt, rule)
        if observed_tokens is None:
            return
        input_tokens, cached_tokens = call.input_tokens or 0, count_cached_tokens(call)
        if prompt.has_added_breakpoints and prompt.lookup.prefix_tokens:
            cached_tokens = min(prompt.lookup.prefix_tokens[-1], input_tokens)
        read_tokens = min(
            _correct_read_tokens(replayed_tokens, baseline_tokens, observed_tokens),
            cached_tokens if rule.needs_marker else input_tokens,
        )
        if self.ttl_s:
            write_tokens = max(cached_tokens - read_tokens, 0)
            self.totals.add_simulated_call(
                rates, input_tokens, read_tokens, write_tokens, self.ttl_s
            )
        else:
            self.totals.add_observed_call(rates, call, max(read_tokens - observed_tokens, 0))


class FeatureReplay:
    """The scenario runs of one feature. `baseline_run` replays the current configuration."""

    def __init__(
        self,
        analysis_context: AnalysisContext,
        ttls_s: Collection[int],
        top_finding: MissFinding | None,
    ) -> None:
        is_fix_replayable = top_finding is not None and top_finding.cause == "prefix_changed"
        self._analysis_context = analysis_context
        self._prompt_builder = ReplayPromptBuilder(top_finding if is_fix_replayable else None)
        self.baseline_run = ScenarioRun()
        self.ttl_runs = [ScenarioRun(ttl_s) for ttl_s in sorted(ttls_s)]
        self.fixed_runs = (
            [ScenarioRun(ttl_s) for ttl_s in (None, *sorted(ttls_s))] if is_fix_replayable else []
        )
        self.no_cache_totals = ScenarioTotals()
        self.first_us = self.last_us = 0
        self.call_count = self.unreported_call_count = self.unpriced_call_count = 0
        self.no_breakpoint_call_count = 0
        self.call_count_by_basis = Counter[ReplayBasis]()
        # Sums over the calls that have cache token counts and were replayed.
        self.compared_call_count = self.matching_call_count = self.compared_input_tokens = 0
        self.compared_observed_tokens = self.compared_replayed_tokens = 0

    def add_call(self, call: Call) -> None:
        """Replay `call` in every scenario. Calls must be added in order of `start_us`."""
        self.first_us, self.last_us = self.first_us or call.start_us, call.start_us
        rule = self._analysis_context.get_cache_rule(call.provider, call.model)
        rates = self._analysis_context.prices.get_rates(call)
        self.call_count += 1
        self.unpriced_call_count += rates is None
        self.unreported_call_count += call.cache_read_tokens is None
        is_rejected = call.status == "error" and call.input_tokens is None
        prompt = None if is_rejected else self._prompt_builder.build_prompt(call, rule)
        baseline_tokens = 0
        if prompt:
            self.call_count_by_basis[prompt.basis] += 1
            self.no_breakpoint_call_count += prompt.has_added_breakpoints
            baseline_tokens = self.baseline_run.simulate_cache_read(call, prompt, rule)
            self._record_fidelity(call, baseline_tokens)
        if call.cache_read_tokens is not None:
            self.baseline_run.totals.add_observed_call(rates, call)
            self.no_cache_totals.add_simulated_call(rates, call.input_tokens or 0, 0, 0, 0)
        for run in self.ttl_runs:
            run.add_call(call, prompt, rule, rates, baseline_tokens)
        for run in self.fixed_runs:
            run.add_call(call, prompt and prompt.fixed_prompt, rule, rates, baseline_tokens)

    def _record_fidelity(self, call: Call, replayed_tokens: int) -> None:
        if (observed_tokens := call.cache_read_tokens) is not None:
            self.compared_call_count += 1
            self.matching_call_count += _is_within_tolerance(observed_tokens, replayed_tokens)
            self.compared_input_tokens += call.input_tokens or 0
            self.compared_observed_tokens += observed_tokens
            self.compared_replayed_tokens += replayed_tokens


def _is_within_tolerance(observed_tokens: int, replayed_tokens: int) -> bool:
    tolerance_tokens = _RELATIVE_READ_TOLERANCE * max(observed_tokens, replayed_tokens)
    return abs(observed_tokens - replayed_tokens) <= tolerance_tokens


def _correct_read_tokens(replayed_tokens: int, baseline_tokens: int, observed_tokens: int) -> int:
    """Correct a scenario's cache read by comparing the baseline run with the observed read.

    A replay predicts only the effect of the scenario. A miss that it does not reproduce (routing,
    eviction), or such a hit (other traffic renewed the prefix), would occur with any TTL.
    """
    if replayed_tokens < baseline_tokens:
        return min(replayed_tokens, observed_tokens)
    if replayed_tokens == baseline_tokens or (
        observed_tokens < baseline_tokens
        and not _is_within_tolerance(observed_tokens, baseline_tokens)
    ):
        return observed_tokens
    return max(replayed_tokens, observed_tokens)
