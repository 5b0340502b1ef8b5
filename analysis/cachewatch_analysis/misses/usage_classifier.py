"""Classification of a call without a fingerprint, by usage, time, prompt hash and conversation."""

from typing import Final

from cachewatch.cache_rules import CacheRule
from cachewatch.call import SECOND_US, Call
from cachewatch_analysis.misses.call_classification import (
    MIN_MISSED_TOKENS,
    ClassificationResult,
    MissClassification,
    compute_ready_us,
    has_expired,
    infer_write_ttl_s,
    is_read_below_expected,
)
from cachewatch_analysis.misses.classifier_state import (
    FeaturePromptState,
    PrefixUsage,
    PromptIndex,
    hash_text,
)

# A call on another model continues a conversation only if it is about as long as the last one.
_MOST_GROWTH_ACROSS_MODELS: Final = 1.5
# A count read this often in a row is taken for the size of the static part.
_STEADY_READS: Final = 10
# Prompts this close in length may well be one template.
_MOST_SPREAD: Final = 1.25
# Fewer calls than this without a read may each be the first of its tenant.
_LEAST_UNREAD_CALLS: Final = 10


def classify_by_usage(
    memory: PromptIndex, call: Call, rule: CacheRule, scope: int, owner: int
) -> ClassificationResult:
    """Without a prompt hash, the feature stands in for the static part, with less to go on."""
    feature = memory.features[owner]
    static_key = owner if call.prompt_hash is None else hash_text(call.prompt_hash, scope)
    model_key = hash_text(call.model, static_key)
    static = memory.statics.get(model_key)
    turn_key = turn = None
    if call.conversation is not None:
        turn_key = hash_text(call.conversation, owner)
        turn = _find_previous_turn(memory, call, turn_key)
    last = turn or static
    lifetime_s = infer_write_ttl_s(call, rule) or (last.lifetime_s if last else rule.default_ttl_s)
    gap_us = call.start_us - last.start_us if last else None
    outcome = ClassificationResult(None, gap_us, lifetime_s, static_key)
    if call.cache_read_tokens is not None:
        if turn:
            outcome.classification = _classify_against_turn(
                call, rule, turn, feature, static, static_key
            )
        if outcome.classification is None and static:
            outcome.classification = _classify_against_static_prefix(
                call, rule, static, is_continued=turn is not None
            )
        elif outcome.classification is None:
            outcome.classification = _classify_new_static_prefix(call, rule, feature, static_key)
    if outcome.classification and outcome.classification.is_provisional:
        outcome.is_change = static is None
    if static and turn is None and feature.static_key != static_key:
        feature.churn.note_return(call.start_us, static_key)
    static = memory.statics[model_key] = _record_static_prefix(
        call, rule, static, feature, owner, lifetime_s
    )
    static.read_alone |= turn is None and bool(call.cache_read_tokens)
    if turn_key is not None and call.cache_read_tokens is not None:
        _record_turn(memory, call, turn_key, owner, static_key, lifetime_s)
    return outcome


def _find_previous_turn(memory: PromptIndex, call: Call, turn_key: int) -> PrefixUsage | None:
    """The conversation's last call, if this one can be that call plus more."""
    tokens = call.input_tokens or 0
    turn = memory.conversations.get(turn_key)
    if turn and turn.model != call.model:
        if turn.input_tokens <= tokens <= _MOST_GROWTH_ACROSS_MODELS * turn.input_tokens:
            return turn
        turn = memory.conversations.get(hash_text(call.model, turn_key))
    return turn if turn and turn.input_tokens <= tokens else None


def _count_reusable_tokens(earlier: PrefixUsage, rule: CacheRule) -> int:
    if rule.needs_marker or earlier.cached_tokens > earlier.read_tokens:
        return earlier.cached_tokens
    tokens = earlier.input_tokens
    return tokens - tokens % rule.step_tokens if tokens >= rule.minimum_tokens else 0


def _classify_against_turn(
    call: Call,
    rule: CacheRule,
    turn: PrefixUsage,
    feature: FeaturePromptState,
    static: PrefixUsage | None,
    static_key: int,
) -> MissClassification | None:
    read, expected = call.cache_read_tokens or 0, _count_reusable_tokens(turn, rule)
    if not is_read_below_expected(read, expected, rule):
        feature.grows |= read > turn.read_tokens > 0
        return None
    # Calls that merely share a conversation's tag have no history to read, and do not pay to
    # write one on every turn.
    is_stuck = (
        rule.needs_marker
        and call.cache_write_tokens
        and turn.same_reads
        and 0 < read == turn.read_tokens
    )
    if not (feature.grows or is_stuck) and (read >= MIN_MISSED_TOKENS or not turn.cached_tokens):
        return None
    missed = expected - read
    if (call.input_tokens or 0) < rule.minimum_tokens:
        return MissClassification("below_minimum", missed, never_cached=True)
    if turn.model != call.model:
        return MissClassification("settings_changed", missed, detail="model")
    if turn.static_key != static_key and call.prompt_hash is not None:
        if turn.version != call.version:
            return MissClassification("first_use", missed)
        return MissClassification("prefix_changed", missed, is_provisional=True)
    # With one marker at the end, a rewritten history loses the static part too.
    is_known = not rule.needs_marker or bool(static and static.read_alone)
    return _classify_by_timing(call, turn, missed) or _classify_unexplained_miss(
        call, static, missed, is_known=is_known
    )


def _classify_against_static_prefix(
    call: Call, rule: CacheRule, static: PrefixUsage, *, is_continued: bool
) -> MissClassification | None:
    read, written = call.cache_read_tokens or 0, call.cache_write_tokens or 0
    tokens, has_hash = call.input_tokens or 0, call.prompt_hash is not None
    if read >= MIN_MISSED_TOKENS:
        return None
    ever_cached = bool(static.cached_tokens)
    if not (has_hash or ever_cached):
        is_alike = 0 < rule.minimum_tokens <= tokens <= _MOST_SPREAD * static.input_tokens
        if not is_alike or static.calls < _LEAST_UNREAD_CALLS:
            return None
        # Nothing shows how much of the prompt repeats, so no tokens are claimed.
        return MissClassification("unknown", 0, detail="unsized", never_cached=True)
    sizes = (static.read_tokens, static.cached_tokens, static.input_tokens, written, tokens)
    missed = min(size for size in sizes if size) - read
    if tokens < rule.minimum_tokens:
        return MissClassification("below_minimum", missed, never_cached=True) if has_hash else None
    if missed < max(MIN_MISSED_TOKENS, rule.minimum_tokens // 2):
        return None
    if not (ever_cached or written) and rule.needs_marker:
        return MissClassification("unknown", missed, detail="usage", never_cached=True)
    is_same = has_hash or written == static.cached_tokens
    if not is_same and call.conversation is not None and not is_continued:
        return MissClassification("first_use", 0)
    timed = _classify_by_timing(call, static, missed) if is_same or static.read_tokens else None
    if not (timed or has_hash) and static.version != call.version:
        return MissClassification("first_use", 0)
    is_known = written == static.read_tokens if written else static.same_reads >= _STEADY_READS
    return timed or _classify_unexplained_miss(call, static, missed, is_known=is_known)


def _classify_by_timing(call: Call, earlier: PrefixUsage, missed: int) -> MissClassification | None:
    gap_us = call.start_us - earlier.start_us
    if call.start_us < earlier.ready_us:
        return MissClassification("concurrent", missed)
    if has_expired(gap_us, earlier.lifetime_s):
        return MissClassification(
            "expired", missed, gap_s=gap_us // SECOND_US, lifetime_s=earlier.lifetime_s
        )
    return None


def _classify_unexplained_miss(
    call: Call, static: PrefixUsage | None, missed: int, *, is_known: bool
) -> MissClassification:
    """Downstream only if the same static part is alive, nothing at all was read, and the prompt
    `is_known` to start with something cached. Earlier reads may have been of another document."""
    if static is None:
        return MissClassification("unknown", missed, detail="usage")
    still_asks = bool(call.cache_write_tokens) or not static.has_written
    was_read = call.prompt_hash is not None and static.read_tokens
    if is_known and was_read and still_asks and not call.cache_read_tokens:
        return MissClassification(
            "downstream", missed, gap_s=(call.start_us - static.start_us) // SECOND_US
        )
    never_cached = not (static.cached_tokens or call.cache_write_tokens)
    return MissClassification("unknown", missed, detail="usage", never_cached=never_cached)


def _classify_new_static_prefix(
    call: Call, rule: CacheRule, feature: FeaturePromptState, static_key: int
) -> MissClassification | None:
    read, tokens = call.cache_read_tokens or 0, call.input_tokens or 0
    written = call.cache_write_tokens
    expected = min(feature.static_tokens, read + written if written else tokens)
    if 2 * read >= expected or expected < max(rule.minimum_tokens, MIN_MISSED_TOKENS):
        return None if read else MissClassification("first_use", 0)
    if feature.static_key == static_key:
        if call.prompt_hash is None:
            return MissClassification("first_use", 0)
        return MissClassification("settings_changed", expected - read, detail="model")
    if feature.version != call.version or call.prompt_hash is None:
        return MissClassification("first_use", 0)
    return MissClassification("prefix_changed", expected - read, is_provisional=True)


def _record_static_prefix(
    call: Call,
    rule: CacheRule,
    static: PrefixUsage | None,
    feature: FeaturePromptState,
    owner: int,
    lifetime_s: int | None,
) -> PrefixUsage:
    """Keeps the least counts seen, since the static part is no longer than any of them."""
    read, tokens = call.cache_read_tokens or 0, call.input_tokens or 0
    cached = read + (call.cache_write_tokens or 0)
    if static is None:
        static = PrefixUsage(owner, call.start_us, call.start_us, compute_ready_us(call))
    elif has_expired(call.start_us - static.start_us, static.lifetime_s):
        static.ready_us = compute_ready_us(call)
    # Reading the static part renews it for as long as it was written for, whatever follows it.
    if read < MIN_MISSED_TOKENS or static.lifetime_s is None:
        static.lifetime_s = 3600 if call.cache_write_1h_tokens else lifetime_s
    static.start_us, static.version = call.start_us, call.version
    static.calls += 1
    static.has_written |= cached > read
    if read >= MIN_MISSED_TOKENS:
        static.same_reads = static.same_reads + 1 if read == static.read_tokens else 0
        static.read_tokens = min(static.read_tokens or read, read)
    if cached >= MIN_MISSED_TOKENS and not 0 < static.cached_tokens <= cached:
        static.cached_tokens = cached
    if tokens and not 0 < static.input_tokens <= tokens:
        static.input_tokens = tokens
    if static.born_us < call.start_us and static.read_tokens:
        feature.static_tokens = static.read_tokens
    elif not feature.static_tokens:
        feature.static_tokens = cached if cached or rule.needs_marker else tokens
    return static


def _record_turn(
    memory: PromptIndex,
    call: Call,
    turn_key: int,
    owner: int,
    static_key: int,
    lifetime_s: int | None,
) -> None:
    last, read = memory.conversations.get(turn_key), call.cache_read_tokens or 0
    if last and last.model != call.model:  # Agents put small calls to other models in between.
        memory.conversations[hash_text(last.model, turn_key)] = last
    memory.conversations[turn_key] = PrefixUsage(
        owner,
        call.start_us,
        call.start_us,
        compute_ready_us(call) if call.ttft_ms is not None or not read else call.start_us,
        call.model,
        static_key,
        call.version,
        lifetime_s,
        call.input_tokens or 0,
        read + (call.cache_write_tokens or 0),
        read,
        last.same_reads + 1 if last and last.read_tokens == read else 0,
    )
