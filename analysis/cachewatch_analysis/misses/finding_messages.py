"""The text of a finding: its cause, its impact, and the fix for the provider in use."""

from typing import Final

from cachewatch.cache_rules import OPENAI_RETENTION_TTLS_S, CacheRule
from cachewatch_analysis.formatting import format_duration, format_quantity, format_ttl, format_usd
from cachewatch_analysis.misses.tables import MissedCall

_VALUE_NAME_BY_CHANGE: Final = {"timestamp": "a timestamp", "id": "an ID"}
_SENTENCE_BY_CHANGE: Final = {
    "order": "Only the order differs.",
    "key_order": "Only the order of JSON keys differs.",
    "whitespace": "Only the whitespace differs.",
}
_VERB_BY_EDIT: Final = {"added": "inserted", "removed": "removed", "moved": "moved"}


def format_impact(
    miss: MissedCall,
    call_count: int,
    missed_tokens: int,
    lost_usd: float | None,
    lost_usd_per_day: float | None,
) -> str:
    calls = format_quantity(call_count, "call")
    if not missed_tokens:
        if miss.cause == "unknown":
            return f"{calls} had no cache read. The extra cost is unknown."
        return f"{calls} had no cached prefix to read yet."
    if call_count == 1:
        summary = f"{calls} missed {missed_tokens:,} tokens."
    else:
        summary = f"{calls} missed about {round(missed_tokens / call_count):,} tokens each."
    if lost_usd is None:
        return f"{summary} The extra cost is unknown because the model has no price."
    cost = format_usd(lost_usd)
    if lost_usd_per_day is not None:
        cost += f", or {format_usd(lost_usd_per_day)} per day at that rate"
    return f"{summary} Extra cost: {cost}."


def format_savings(gain_usd: float) -> str:
    """Describe the net savings from adding a cache breakpoint."""
    if gain_usd <= 0:
        return "With the default TTL, the calls are too far apart to recoup the cache write cost."
    return f"Caching would save {format_usd(gain_usd)} after the cache write premium."


def describe_cause(miss: MissedCall, rule: CacheRule, *, is_never_cached: bool) -> str:
    """Describe a finding by its latest `miss`. `is_never_cached` applies to the whole finding."""
    interval = format_duration(miss.reuse_interval_s or 0)
    ttl_suffix = f" of {format_duration(miss.ttl_s)}" if miss.ttl_s else ""
    description_by_cause = {
        "below_minimum": "The repeated prefix is shorter than the minimum cacheable length of "
        f"{miss.labels['model']}, which is {rule.minimum_tokens:,} tokens.",
        "no_breakpoint": "A repeated prefix is never cached because the request has no cache "
        "breakpoint.",
        "settings_changed": "The prompt text is unchanged, but a request setting that invalidates "
        f"the cache differs from the earlier call: {miss.detail}.",
        "prefix_changed": _describe_prefix_changed(miss),
        "history_rewritten": _describe_history_rewritten(miss),
        "breakpoint_misplaced": _describe_breakpoint_misplaced(miss, rule),
        "concurrent": "Calls were sent before the response to the first call with the same prefix "
        "had started.",
        "expired": f"The prefix was reused after its TTL{ttl_suffix} had expired. In the latest "
        f"case, it had been unused for {interval}.",
        "downstream": "The app sends the same prefix in every call, but it is never cached."
        if is_never_cached
        else f"The app sent the same prefix {interval} earlier, but it was not read from the "
        "cache.",
        "first_use": _describe_first_use(miss),
        "unknown": _describe_unknown_cause(miss, is_never_cached=is_never_cached),
    }
    diagnosis = f"The provider's diagnosis: {miss.provider_reason}." if miss.provider_reason else ""
    return _join_sentences(description_by_cause[miss.cause], diagnosis)


def describe_fix(miss: MissedCall, rule: CacheRule, *, is_never_cached: bool) -> str:
    """Describe the fix for a finding. The parameters are those of `describe_cause`."""
    parameter = _format_breakpoint_parameter(miss, rule)
    fix_by_cause = {
        "below_minimum": f"Extend the static prefix to {rule.minimum_tokens:,} tokens with useful "
        "content, such as examples, or use a model with a lower minimum cacheable length.",
        "no_breakpoint": f"Put {parameter} on the last block that is the same in every call. If "
        "your code already sets it, a library is removing it from the request.",
        "settings_changed": f"Use the same {miss.detail} in all calls that share this prefix, "
        "and in every turn of a conversation.",
        "prefix_changed": _describe_prefix_changed_fix(miss, rule),
        "history_rewritten": _describe_history_rewritten_fix(miss),
        "breakpoint_misplaced": _describe_breakpoint_misplaced_fix(miss, parameter),
        "concurrent": "Send one call first, and send the others after its response has started.",
        "expired": _describe_expired_fix(miss, rule),
        "downstream": _describe_downstream_fix(miss, rule),
        "first_use": "No fix is needed: a new or edited prompt must be written to the cache once.",
        "unknown": f"Check that the request has {parameter} at the end of its static prefix. "
        "`cachewatch.instrument()` records fingerprints, which identify the cause."
        if is_never_cached and rule.needs_marker
        else "Record these calls with `cachewatch.instrument()`, or add `request` to the call "
        "log, so that their prompts can be compared.",
    }
    return fix_by_cause[miss.cause]


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _capitalize_first_letter(text: str) -> str:
    return text[:1].upper() + text[1:]


def _format_part_plural(miss: MissedCall) -> str:
    return "system blocks" if miss.part == "system" else miss.part or "blocks"


def _format_character_range(miss: MissedCall) -> str | None:
    if miss.from_character is None or miss.to_character is None:
        return None
    if miss.from_character == miss.to_character:
        return "at the end"
    if not miss.from_character:
        return f"in the first {format_quantity(miss.to_character, 'character')}"
    return f"in characters {miss.from_character:,} to {miss.to_character:,}"


def _describe_difference(character_range: str | None, change: str | None) -> str:
    """Describe the position and the kind of a difference. Return "" if both are unknown."""
    position = f"The first difference is {character_range}" if character_range else ""
    if value_name := _VALUE_NAME_BY_CHANGE.get(change or ""):
        subject = f"{position} and" if position else "The difference"
        return f"{subject} looks like {value_name}."
    return _join_sentences(position and f"{position}.", _SENTENCE_BY_CHANGE.get(change or "", ""))


def _describe_prefix_changed(miss: MissedCall) -> str:
    if miss.location is None:
        subject = f"{miss.part} part of the prompt" if miss.part else "static prefix"
        return f"The {subject} differs from call to call."
    if miss.detail == "moved":
        return (
            f"The order of the {_format_part_plural(miss)} differs from call to call, starting at "
            f"{miss.location}."
        )
    location = _capitalize_first_letter(miss.location)
    if miss.detail in _VERB_BY_EDIT:
        return f"{location} is present in some calls and absent from others."
    return _join_sentences(
        f"{location} differs from call to call.",
        _describe_difference(_format_character_range(miss), miss.change),
    )


def _describe_history_rewritten(miss: MissedCall) -> str:
    summary = "Earlier messages change between the turns of a conversation."
    if miss.location is None:
        return summary
    verb = _VERB_BY_EDIT.get(miss.detail or "")
    return _join_sentences(
        f"{summary} In the latest case, {miss.location} was {verb or 'edited'}.",
        "" if verb else _describe_difference(None, miss.change),
    )


def _describe_breakpoint_misplaced(miss: MissedCall, rule: CacheRule) -> str:
    if miss.detail == "look_back":
        return (
            f"The cache breakpoint is {rule.look_back_blocks} or more blocks after the last cache "
            "write, which is outside the provider's look-back window."
        )
    if miss.detail == "inside":
        return (
            f"The start of {miss.location} repeats, but its end differs from call to call, and a "
            "block can only be cached as a whole."
        )
    breakpoint_kind = "implicit" if miss.detail == "implicit" else "cache"
    return (
        f"The prompt repeats up to {miss.location}, but the {breakpoint_kind} breakpoint comes "
        "after text that differs from call to call."
    )


def _describe_first_use(miss: MissedCall) -> str:
    if miss.location is None:
        return "A prompt was used for the first time."
    consequence = "so this is the first use of the new prefix"
    if miss.change == "timestamp":
        return f"A date in {miss.location} changed, {consequence}."
    return _join_sentences(
        f"{_capitalize_first_letter(miss.location)} changed, {consequence}.",
        _describe_difference(_format_character_range(miss), None),
    )


def _describe_unknown_cause(miss: MissedCall, *, is_never_cached: bool) -> str:
    if miss.detail == "unsized":
        return (
            "Prompts of similar length, all long enough to cache, have no cache reads or cache "
            "writes. Usage alone does not show whether they share a prefix."
        )
    if is_never_cached:
        return (
            "The same prompt is sent repeatedly with no cache reads or cache writes. Usage alone "
            "does not show why, or how much of the prompt repeats."
        )
    return (
        "Fewer tokens were read from the cache than an earlier call had cached. The recorded data "
        "does not show why."
    )


def _format_breakpoint_parameter(miss: MissedCall, rule: CacheRule) -> str:
    if not rule.needs_marker:
        return "a `prompt_cache_breakpoint`"
    if miss.labels["provider"] == "bedrock":
        return "a `cachePoint` (Converse) or `cache_control` (InvokeModel)"
    return "`cache_control`"


def _describe_prefix_changed_fix(miss: MissedCall, rule: CacheRule) -> str:
    if miss.change == "order":
        is_moved = miss.detail == "moved"
        items = _format_part_plural(miss) if is_moved else f"lists in {miss.location}"
        return (
            f"Sort the {items} before you build the request, so that every worker sends them in "
            "the same order."
        )
    if miss.change == "key_order":
        return "Serialise the JSON with its keys in a fixed order."
    if miss.change == "whitespace":
        return "Build the text with the same spaces and line endings in every call."
    if miss.part == "tools":
        return "Send identical tool definitions in every call. Put variable content in a message."
    content_by_change = {"timestamp": "the timestamp", "id": "the ID"}
    content = content_by_change.get(miss.change or "", "the variable content")
    target = "after the last cache breakpoint" if rule.needs_marker else "to the end of the prompt"
    return f"Move {content} {target}, for example into the newest user message."


def _describe_history_rewritten_fix(miss: MissedCall) -> str:
    if miss.change == "order":
        return "Resend messages and parallel tool results in their original order."
    if miss.detail == "removed":
        return "Trim the history rarely and in large steps, so that most turns only append to it."
    if miss.change == "text":
        return "Resend earlier messages unchanged. If you must shorten them, shorten many at once."
    return "Keep each message as it was first sent, instead of rendering it again for every turn."


def _describe_breakpoint_misplaced_fix(miss: MissedCall, parameter: str) -> str:
    if miss.detail == "look_back":
        return f"Add {parameter} to the block at which the previous request ended."
    if miss.detail == "inside":
        return (
            f"Split {miss.location} into two blocks where it starts to differ, and put "
            f"{parameter} on the first."
        )
    return (
        f"Put {parameter} on the last block that is the same in every call, before {miss.location}."
    )


def _describe_expired_fix(miss: MissedCall, rule: CacheRule) -> str:
    insufficient_ttl_s = max(miss.reuse_interval_s or 0, miss.ttl_s or 0)
    longer_ttls_s = [ttl_s for ttl_s in rule.lifetimes_s if ttl_s > insufficient_ttl_s]
    if rule.lifetimes_s == OPENAI_RETENTION_TTLS_S:
        if longer_ttls_s and miss.ttl_s == rule.default_ttl_s:
            return (
                'Set `prompt_cache_retention` to "24h" if the model supports it (entries often '
                "last only 30 minutes even then), or send these calls closer together."
            )
    elif longer_ttls_s:
        target = "the cache breakpoint" if rule.needs_marker else "`prompt_cache_options`"
        return (
            f'Set `"ttl": "{format_ttl(longer_ttls_s[0])}"` on {target}. `cachewatch whatif` '
            "shows whether that lowers the cost."
        )
    return (
        "Send these calls closer together. `cachewatch whatif` shows whether caching lowers the "
        "cost at all."
    )


def _describe_downstream_fix(miss: MissedCall, rule: CacheRule) -> str:
    gateway_check = (
        "Check whether a gateway rewrites requests or distributes them across accounts or regions"
    )
    if miss.labels["provider"] in ("openai", "azure"):
        return f"Send the same `prompt_cache_key` in all calls with one prefix. {gateway_check}."
    if not rule.lifetimes_s:
        return (
            f"{gateway_check}, and whether the model server's cache is large enough to keep the "
            "prefix."
        )
    return f"{gateway_check}."
