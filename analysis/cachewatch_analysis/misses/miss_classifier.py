"""The classifier that assigns at most one miss cause to each call, in order of `start_us`."""

from dataclasses import replace
from functools import lru_cache
from typing import Final

from cachewatch.cache_rules import SYSTEM_FIRST_ORDER, CacheRule
from cachewatch.call import Call
from cachewatch.dimensions import BOUNDED_LABELS
from cachewatch.fingerprint import Fingerprint, PromptPart, UnobservedParts, decode_fingerprint
from cachewatch_analysis.misses.call_classification import ClassificationResult, MissClassification
from cachewatch_analysis.misses.classifier_state import FeaturePromptState, PromptIndex, hash_text
from cachewatch_analysis.misses.fingerprint_history import classify_by_fingerprint
from cachewatch_analysis.misses.results import MissCause
from cachewatch_analysis.misses.tables import MissedCall
from cachewatch_analysis.misses.usage_classifier import classify_by_usage
from cachewatch_analysis.prices.rates import TokenRates
from cachewatch_analysis.query_context import AnalysisContext

_SWEEP_EVERY_CALLS: Final = 4000
# How a cache has been seen to differ from its rule, as when a local server or a gateway stands
# behind a provider's name.
_NEEDS_NO_MARKER: Final = 1
_HAS_NO_MINIMUM: Final = 2

_DIAGNOSES: Final[dict[str, tuple[MissCause, PromptPart | None]]] = {
    "tools_changed": ("prefix_changed", "tools"),
    "system_changed": ("prefix_changed", "system"),
    "messages_changed": ("history_rewritten", "messages"),
    "context_compacted": ("history_rewritten", "messages"),
    **{
        f"{name}_changed": ("settings_changed", None)
        for name in (
            *("model", "prompt_cache_key", "text_format"),
            *("reasoning_effort", "verbosity", "service_tier"),
        )
    },
}


class MissClassifier:
    def __init__(self, analysis_context: AnalysisContext, prompt_index: PromptIndex) -> None:
        self.prompt_index = prompt_index
        self.final_misses: list[MissedCall] = []  # Settled since the caller last emptied it.
        self._analysis_context = analysis_context
        self._context = lru_cache(maxsize=20_000)(self._look_up)

    def classify_call(self, call: Call) -> ClassificationResult | None:
        memory = self.prompt_index
        memory.call_count += 1
        if memory.call_count % _SWEEP_EVERY_CALLS == 0:
            for idle in memory.features.values():
                self._settle(idle, call.start_us)
            memory.sweep(call.start_us)
        tokens = call.input_tokens
        if tokens == 0 or (tokens is None and call.status == "error"):
            return None
        scope, owner, cache, rule = self._context(
            call.service, call.environment, call.feature, call.provider, call.model
        )
        feature = memory.features.get(owner)
        if feature is None:
            feature = memory.features[owner] = FeaturePromptState()
        if feature.churn.waiting:
            self._settle(feature, call.start_us)
        feature.churn.calls += 1
        prompt = None
        if call.fingerprint is not None:
            prompt = decode_fingerprint(
                call.fingerprint, is_system_first=rule.order == SYSTEM_FIRST_ORDER
            )
        rule = self._as_observed(rule, cache, call, prompt)
        if (
            prompt is None
            or prompt.has_unobserved(UnobservedParts.HISTORY)
            or not prompt.size_bytes
        ):
            outcome = classify_by_usage(memory, call, rule, scope, owner)
        else:
            outcome = classify_by_fingerprint(memory, call, prompt, rule, scope, owner)
        feature.start_us, feature.version = call.start_us, call.version
        feature.static_key = outcome.static_key
        if outcome.classification:
            self._record(call, outcome.classification, outcome, feature)
        return outcome

    def get_provisional_misses(self) -> list[MissedCall]:
        """The misses that later calls may yet give another cause, with the likelier one."""
        return [
            m
            for feature in self.prompt_index.features.values()
            for m in feature.churn.as_things_stand()
        ]

    def _settle(self, feature: FeaturePromptState, now_us: int) -> None:
        for miss in feature.churn.release(now_us):
            miss.decided_us = now_us
            self.final_misses.append(miss)

    def _look_up(
        self, service: str, environment: str | None, feature: str, provider: str, model: str
    ) -> tuple[int, int, int, CacheRule]:
        scope = hash_text(f"{service}\0{environment}")
        rule = self._analysis_context.get_cache_rule(provider, model)
        return (
            scope,
            hash_text(f"\0{feature}", scope),
            hash_text(f"{provider}\0{model}", scope),
            rule,
        )

    def _as_observed(
        self, rule: CacheRule, cache: int, call: Call, prompt: Fingerprint | None
    ) -> CacheRule:
        seen = self.prompt_index.lenient.get(cache, 0)
        read = call.cache_read_tokens or 0
        if 0 < 2 * read < rule.minimum_tokens:
            seen = self.prompt_index.lenient[cache] = seen | _HAS_NO_MINIMUM
        is_unmarked = prompt and not (
            prompt.breakpoint_ttls_s or prompt.has_unobserved(UnobservedParts.BREAKPOINTS)
        )
        if rule.needs_marker and is_unmarked and (read or call.cache_write_tokens):
            seen = self.prompt_index.lenient[cache] = seen | _NEEDS_NO_MARKER
        return _relax_rule(rule, seen) if seen else rule

    def _record(
        self,
        call: Call,
        verdict: MissClassification,
        outcome: ClassificationResult,
        feature: FeaturePromptState,
    ) -> None:
        reason = call.provider_miss_reason
        if verdict.cause == "unknown" and reason in _DIAGNOSES:
            verdict.cause, verdict.where = _DIAGNOSES[reason]
            verdict.detail = None if verdict.where else reason.removesuffix("_changed")
        if outcome.is_change:
            feature.churn.note_change(call.start_us, verdict.change)
        miss = _build_missed_call(call, verdict, self._analysis_context.prices.get_rates(call))
        if verdict.is_provisional:
            feature.churn.hold(miss, outcome.static_key)
        else:
            self.final_misses.append(miss)


@lru_cache(maxsize=256)
def _relax_rule(rule: CacheRule, seen: int) -> CacheRule:
    if seen & _HAS_NO_MINIMUM:
        rule = replace(rule, minimum_tokens=0)
    return replace(rule, needs_marker=False) if seen & _NEEDS_NO_MARKER else rule


def _build_missed_call(
    call: Call, verdict: MissClassification, rates: TokenRates | None
) -> MissedCall:
    lost_usd = gain_usd = None
    if rates:
        lost_usd = _compute_lost_usd(call, verdict.missed_tokens, rates)
        premium_usd = verdict.extra_write_tokens * (rates.write - rates.input)
        gain_usd = (0 if verdict.is_cold else lost_usd) - premium_usd
    from_character, to_character = verdict.characters or (None, None)
    return MissedCall(
        {name: getattr(call, name) for name in BOUNDED_LABELS},
        call.start_us,
        call.start_us,
        verdict.cause,
        verdict.where,
        verdict.change,
        verdict.never_cached,
        int(verdict.missed_tokens > 0 or verdict.cause in ("first_use", "unknown")),
        verdict.missed_tokens,
        lost_usd,
        gain_usd,
        call.input_tokens or 0,
        verdict.place,
        verdict.block,
        from_character,
        to_character,
        verdict.detail,
        verdict.gap_s,
        verdict.lifetime_s,
        call.provider_miss_reason,
    )


def _compute_lost_usd(call: Call, missed_tokens: int, rates: TokenRates) -> float:
    """Missed tokens follow the read ones: long-lived writes, other writes, then plain input."""
    in_12h, in_1h = call.cache_write_12h_tokens or 0, call.cache_write_1h_tokens or 0
    lost_usd = 0.0
    for tokens, paid in (
        (in_12h, rates.write_12h),
        (in_1h, rates.write_1h),
        ((call.cache_write_tokens or 0) - in_12h - in_1h, rates.write),
        (missed_tokens, rates.input),
    ):
        tokens = min(tokens, missed_tokens)
        lost_usd += tokens * (paid - rates.read)
        missed_tokens -= tokens
    return lost_usd
