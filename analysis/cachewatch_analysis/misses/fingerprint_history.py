"""Classification of a fingerprinted call against the `PromptIndex`, which it also updates."""

from xxhash import xxh3_64_intdigest

from cachewatch.cache_rules import SYSTEM_FIRST_ORDER, CacheRule
from cachewatch.call import Call
from cachewatch.fingerprint import Fingerprint, UnobservedParts
from cachewatch_analysis.misses.call_classification import (
    ClassificationResult,
    MissClassification,
    compute_ready_us,
    infer_write_ttl_s,
)
from cachewatch_analysis.misses.classifier_state import (
    FeaturePromptState,
    IndexedPrompt,
    PrefixUsage,
    PromptIndex,
)
from cachewatch_analysis.misses.fingerprint_classifier import FingerprintClassifier
from cachewatch_analysis.misses.prefix_matching import (
    PrefixMatch,
    PromptLayout,
    find_prefix_matches,
)
from cachewatch_analysis.totals import count_cached_tokens


def classify_by_fingerprint(
    memory: PromptIndex, call: Call, prompt: Fingerprint, rule: CacheRule, scope: int, owner: int
) -> ClassificationResult:
    now = PromptLayout(prompt, scope)
    sent = _build_indexed_prompt(call, now, rule, owner)
    static = memory.statics.get(now.static_key)
    matches = find_prefix_matches(now, sent, now.candidates(memory, owner, call.conversation))
    sent.was_read = bool(call.cache_read_tokens) or any(
        match.sent.was_read and match.sent.variant == sent.variant for match in matches
    )
    outcome = ClassificationResult(static_key=now.static_key, ttl_s=sent.lifetime_s)
    is_new = static is None
    if static is None:
        static = memory.statics[now.static_key] = PrefixUsage(owner, call.start_us, call.start_us)
    static.start_us = call.start_us
    if static.model != sent.model:
        static.model, static.read_tokens, static.cached_tokens = sent.model, 0, 0
    static.cached_tokens = static.cached_tokens or call.cache_read_tokens or 0
    if matches:
        trial = FingerprintClassifier(call, rule, now, sent, matches, static)
        if sent.input_tokens and call.cache_read_tokens is not None:
            outcome.classification = trial.verdict()
            _reclassify_by_other_variant(memory, trial, outcome)
            _update_static_tokens(static, trial)
        _record_reuse(trial, outcome)
        _record_static_variant(memory.features[owner], trial, static, outcome, is_new=is_new)
    if is_new and outcome.classification is None and call.cache_read_tokens == 0:
        outcome.classification = _classify_first_use(call, now, rule)
    memory.file(sent, now.static_keys(owner), now.message_keys(call.conversation))
    return outcome


def _build_indexed_prompt(
    call: Call, now: PromptLayout, rule: CacheRule, owner: int
) -> IndexedPrompt:
    model, prompt = f"{call.provider}/{call.model}", now.prompt
    assert call.fingerprint is not None
    sent = IndexedPrompt(
        owner,
        call.start_us,
        compute_ready_us(call),
        call.version,
        call.conversation,
        model,
        now.static_key,
        xxh3_64_intdigest(f"{model}{prompt.setting_digests}".encode(), now.static_key),
        call.input_tokens,
        count_cached_tokens(call),
        rule.get_effective_ttl_s(prompt.ttl_s)
        or infer_write_ttl_s(call, rule)
        or rule.default_ttl_s,
        call.fingerprint,
        rule.order == SYSTEM_FIRST_ORDER,
    )
    sent.__dict__["prompt"] = prompt
    return sent


def _classify_first_use(
    call: Call, now: PromptLayout, rule: CacheRule
) -> MissClassification | None:
    """Nothing could have been read. Without a marker, a fix would have this call write."""
    prompt = now.prompt
    if rule.needs_marker and not (call.cache_write_tokens or prompt.breakpoint_ttls_s):
        tokens = (call.input_tokens or 0) * now.static_bytes // (now.offsets[-1] or 1)
        if tokens >= rule.minimum_tokens:
            return MissClassification("no_breakpoint", 0, extra_write_tokens=tokens, is_cold=True)
    return MissClassification("first_use", 0)


def _reclassify_by_other_variant(
    memory: PromptIndex, trial: FingerprintClassifier, outcome: ClassificationResult
) -> None:
    """A static part that missed while the same one, reordered or restamped, was in use.

    It may have expired meanwhile. If it has not, the cache is to blame only once both forms have
    been seen to be read: until then the prompt is not stable as sent.
    """
    verdict, now, sent = outcome.classification, trial.now, trial.sent
    if verdict is None:
        return
    is_unexplained = verdict.cause == "downstream" or verdict.detail == "implicit"
    if not (is_unexplained or (verdict.cause == "expired" and not trial.best.is_thread)):
        return
    for other in memory.prompts_by_static_key.get(now.static_keys(sent.owner)[-1], ()):
        if other.variant == sent.variant or other.version != sent.version:
            continue
        if is_unexplained and (
            (sent.was_read and other.was_read) or other.start_us <= trial.best.sent.start_us
        ):
            continue
        (rival,) = find_prefix_matches(now, sent, [other])
        if other.static_key == sent.static_key:
            could_cache = other.cached_tokens or not trial.markers_decide
            if is_unexplained and rival.settings and could_cache and not trial.read:
                outcome.classification = trial.settings_changed(rival, verdict.missed_tokens)
                return
            continue
        is_alike = rival.difference and rival.difference.change not in ("text", "id")
        is_in_reach = rival.same_bytes < trial.reach_bytes
        if is_alike and is_in_reach and not rival.settings and trial.is_alive(rival):
            outcome.classification = trial.rewritten(rival, verdict.missed_tokens)
            outcome.is_change = True
            return


def _update_static_tokens(static: PrefixUsage, trial: FingerprintClassifier) -> None:
    """A call that shares nothing but the static part shows its size by what it reads."""
    now, read = trial.now, trial.read
    if trial.best.usable_bytes != now.static_bytes or now.prompt.has_unobserved(
        UnobservedParts.TOOLS
    ):
        return
    if 0.6 * trial.ruler.estimate_tokens(now.static_bytes) <= read:
        static.read_tokens = min(static.read_tokens or read, read)


def _record_reuse(trial: FingerprintClassifier, outcome: ClassificationResult) -> None:
    best, sent = trial.best, trial.sent
    if not best.usable_bytes:
        return
    earlier = best.sent
    outcome.reuse_interval_us, outcome.ttl_s = (
        sent.start_us - earlier.start_us,
        trial.lifetime_s(best),
    )
    if trial.is_alive(best):
        is_warm = min(best.usable_bytes, trial.reach_bytes) <= earlier.warm_bytes
        sent.warm_us = min(earlier.warm_us if is_warm else earlier.ready_us, sent.ready_us)
        sent.warm_bytes = best.usable_bytes
    for other in trial.matches:
        if other.is_thread and _is_replaced(other, sent):
            other.sent.is_continued = True


def _is_replaced(turn: PrefixMatch, by: IndexedPrompt) -> bool:
    """A turn stays on file for a conversation that returns to its model, settings or tools."""
    return turn.difference is None and turn.sent.variant == by.variant


def _record_static_variant(
    feature: FeaturePromptState,
    trial: FingerprintClassifier,
    static: PrefixUsage,
    outcome: ClassificationResult,
    *,
    is_new: bool,
) -> None:
    """Whether the static part took a new form, or an old one came back."""
    sent, verdict = trial.sent, outcome.classification
    threads = [other.sent for other in trial.matches if other.is_thread]
    if not (is_new or threads) and feature.static_key != sent.static_key:
        feature.churn.note_return(sent.start_us, sent.static_key)
    if verdict is None or not verdict.is_provisional:
        return
    # After an edit, conversations move once to the new form. One that was on another form while
    # this one already existed is switching between them.
    last = max(threads, key=lambda other: other.start_us, default=None)
    if last and last.static_key != sent.static_key and last.start_us > static.born_us:
        verdict.detail = "switched" if verdict.change in ("text", "id") else verdict.detail
        outcome.is_change = True
    outcome.is_change |= is_new
    # No one reorders a prompt on purpose within one release.
    if verdict.change in ("order", "key_order") and sent.version is not None:
        verdict.is_provisional = False
