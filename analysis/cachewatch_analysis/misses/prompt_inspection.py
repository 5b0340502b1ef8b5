"""Queries on individual prompts: a block breakdown, a diff of two versions, and reuse intervals."""

from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Final

from msgspec.structs import replace
from sqlalchemy import ColumnElement, func, select

from cachewatch.cache_rules import SYSTEM_FIRST_ORDER, CacheRule
from cachewatch.call import SECOND_US, Call
from cachewatch.fingerprint import Fingerprint, FingerprintBlock, decode_fingerprint
from cachewatch.fingerprint.comparison import compute_block_similarity
from cachewatch.prompt_diff import BYTES_PER_TOKEN
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.misses.call_classification import has_expired
from cachewatch_analysis.misses.classifier_state import PromptIndex
from cachewatch_analysis.misses.miss_classifier import MissClassifier
from cachewatch_analysis.misses.results import (
    BlockChange,
    MissFinding,
    PromptBreakdown,
    PromptBreakdownBlock,
    ReuseIntervals,
)
from cachewatch_analysis.misses.token_estimation import TokenEstimator
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_analysis.totals import count_cached_tokens
from cachewatch_ingest.store.schema import calls

_MAX_REUSE_INTERVAL_CALLS: Final = 2000
_MAX_CALLS_PER_VERSION: Final = 200


def query_prompt_breakdown(
    analysis_context: AnalysisContext, finding: MissFinding
) -> PromptBreakdown | None:
    """Return the blocks of the latest call of `finding`, or None if it has no fingerprint."""
    example = finding.example
    call_filter = CallFilter(since_us=example.start_us, until_us=example.start_us + 1).with_labels(
        service=[finding.service], feature=[finding.feature]
    )
    candidates = [
        call
        for batch in analysis_context.store.scan_calls(call_filter.build_condition(calls))
        for call in batch
        if call.fingerprint and call.input_tokens == example.input_tokens
    ]
    if not candidates:
        return None
    call = min(candidates, key=lambda call: call.cache_read_tokens or 0)
    prompt, read_tokens = _decode_prompt(analysis_context, call), call.cache_read_tokens or 0
    token_offsets = _estimate_token_offsets(analysis_context, call, prompt)
    blocks = [
        PromptBreakdownBlock(
            block.label,
            block.part,
            block.kind.name.lower(),
            end - start,
            min(max(read_tokens, start), end) - start,
            index in prompt.breakpoint_ttls_s,
        )
        for index, (block, (start, end)) in enumerate(
            zip(prompt.blocks, pairwise(token_offsets), strict=True)
        )
    ]
    block_index = token_index = None
    if example.block_index is not None and example.block_index < len(blocks):
        block_index = example.block_index
        token_index, segments = token_offsets[block_index], prompt.blocks[block_index].segments
        if segments and example.character_range:
            block_tokens = blocks[block_index].input_tokens
            token_index += block_tokens * example.character_range[0] // segments.character_count
    return PromptBreakdown(
        start_us=call.start_us,
        blocks=blocks,
        input_tokens=example.input_tokens,
        cache_read_tokens=read_tokens,
        cache_write_tokens=call.cache_write_tokens or 0,
        divergence_block_index=block_index,
        divergence_token_index=token_index,
    )


def query_prompt_changes(
    analysis_context: AnalysisContext, call_filter: CallFilter, old_version: str, new_version: str
) -> list[BlockChange] | None:
    """Compare the most common static prefix of `new_version` with that of `old_version`.

    Return None if either version has no fingerprint, or if their hash keys differ.
    """
    old_call, new_call = (
        _find_representative_call(analysis_context, call_filter.with_labels(version=[version]))
        for version in (old_version, new_version)
    )
    if old_call is None or new_call is None:
        return None
    old_prompt = _decode_prompt(analysis_context, old_call)
    new_prompt = _decode_prompt(analysis_context, new_call)
    if old_prompt.key_id != new_prompt.key_id:
        return None
    old_blocks = _list_static_blocks(analysis_context, old_call, old_prompt)
    new_blocks = _list_static_blocks(analysis_context, new_call, new_prompt)
    old_index_by_new = _match_blocks(
        [block for block, _ in old_blocks], [block for block, _ in new_blocks]
    )
    # The mapping as it would be if no block had moved.
    unmoved_index_by_new = dict(
        zip(old_index_by_new, sorted(old_index_by_new.values()), strict=True)
    )
    changes = []
    for index, (block, tokens) in enumerate(new_blocks):
        if index not in old_index_by_new:
            changes.append(BlockChange(block.label, block.part, "added", None, None, None, tokens))
            continue
        old_block, old_tokens = old_blocks[old_index_by_new[index]]
        change = BlockChange(block.label, block.part, "same", None, None, old_tokens, tokens)
        if old_block.digest != block.digest:
            similarity = compute_block_similarity(old_block, block)
            change = replace(
                change,
                status="changed",
                change=similarity.change,
                character_range=similarity.character_range,
            )
        elif unmoved_index_by_new[index] != old_index_by_new[index]:
            change = replace(change, status="moved", change="order")
        changes.append(change)
    matched_indexes = set(old_index_by_new.values())
    return changes + [
        BlockChange(block.label, block.part, "removed", None, None, tokens, None)
        for index, (block, tokens) in enumerate(old_blocks)
        if index not in matched_indexes
    ]


def query_reuse_intervals(
    analysis_context: AnalysisContext, call_filter: CallFilter
) -> ReuseIntervals:
    """Return the idle time before each reuse of a prefix, over the latest matching calls."""
    classifier = MissClassifier(analysis_context, PromptIndex())
    hit_intervals_s: list[float] = []
    miss_intervals_s: list[float] = []
    within_ttl_count, ttl_s, rule = 0, None, CacheRule()
    condition = _limit_to_latest_calls(
        analysis_context, call_filter.build_condition(calls), _MAX_REUSE_INTERVAL_CALLS
    )
    for batch in analysis_context.store.scan_calls(condition):
        for call in batch:
            result = classifier.classify_call(call)
            if result is None or result.reuse_interval_us is None or call.cache_read_tokens is None:
                continue
            is_miss = result.classification is not None and result.classification.missed_tokens > 0
            intervals_s = miss_intervals_s if is_miss else hit_intervals_s
            intervals_s.append(result.reuse_interval_us / SECOND_US)
            ttl_s, rule = result.ttl_s, analysis_context.get_cache_rule(call.provider, call.model)
            within_ttl_count += not has_expired(result.reuse_interval_us, ttl_s)
    interval_count = len(hit_intervals_s) + len(miss_intervals_s)
    fraction_within_ttl = within_ttl_count / interval_count if ttl_s else None
    return ReuseIntervals(
        hit_intervals_s, miss_intervals_s, ttl_s, rule.lifetimes_s, fraction_within_ttl
    )


def _limit_to_latest_calls(
    analysis_context: AnalysisContext, condition: ColumnElement[bool], max_calls: int
) -> ColumnElement[bool]:
    """Narrow `condition` to the time range of its latest `max_calls` calls."""
    starts = select(calls.c.start_us).where(condition).order_by(calls.c.start_us.desc())
    start_us = starts.limit(max_calls).subquery("latest").c.start_us
    ((first_us, last_us),) = analysis_context.store.db.fetch_rows(
        select(func.min(start_us), func.max(start_us))
    )
    return condition & calls.c.start_us.between(first_us or 0, last_us or 0)


def _find_representative_call(
    analysis_context: AnalysisContext, call_filter: CallFilter
) -> Call | None:
    """Return the latest fingerprinted call with the most common `prompt_hash` of recent calls."""
    condition = call_filter.build_condition(calls) & calls.c.prompt_hash.is_not(None)
    calls_by_hash: dict[str | None, list[Call]] = {}
    for batch in analysis_context.store.scan_calls(
        _limit_to_latest_calls(analysis_context, condition, _MAX_CALLS_PER_VERSION)
    ):
        for call in batch:
            if call.fingerprint is not None:
                calls_by_hash.setdefault(call.prompt_hash, []).append(call)
    groups = calls_by_hash.values()
    return max(groups, key=lambda group: (len(group), group[-1].start_us))[-1] if groups else None


def _decode_prompt(analysis_context: AnalysisContext, call: Call) -> Fingerprint:
    assert call.fingerprint is not None
    rule = analysis_context.get_cache_rule(call.provider, call.model)
    return decode_fingerprint(call.fingerprint, is_system_first=rule.order == SYSTEM_FIRST_ORDER)


def _estimate_token_offsets(
    analysis_context: AnalysisContext, call: Call, prompt: Fingerprint
) -> list[int]:
    """Return the token offset at which each block starts, followed by the total."""
    byte_offsets = [0, *accumulate(prompt.block_sizes)]
    input_tokens = call.input_tokens or byte_offsets[-1] // BYTES_PER_TOKEN
    estimator = TokenEstimator(
        byte_offsets[-1], input_tokens, has_media=any(block.has_media for block in prompt.blocks)
    )
    rule = analysis_context.get_cache_rule(call.provider, call.model)
    if prompt.breakpoint_ttls_s and rule.needs_marker:
        cached_bytes = byte_offsets[max(prompt.breakpoint_ttls_s) + 1]
        estimator.add_known_count(cached_bytes, count_cached_tokens(call))
    return [estimator.estimate_tokens(offset) for offset in byte_offsets]


def _list_static_blocks(
    analysis_context: AnalysisContext, call: Call, prompt: Fingerprint
) -> list[tuple[FingerprintBlock, int]]:
    """Return each block of the static prefix with its estimated token count."""
    token_offsets = _estimate_token_offsets(analysis_context, call, prompt)
    return [
        (prompt.get_block(index), token_offsets[index + 1] - token_offsets[index])
        for index in range(prompt.static_block_count)
    ]


def _match_blocks(
    old_blocks: list[FingerprintBlock], new_blocks: list[FingerprintBlock]
) -> dict[int, int]:
    """Map new block indexes, ascending, to old ones: first by equal content, then by equal name."""
    old_index_by_new: dict[int, int] = {}
    for get_identity in (attrgetter("part", "digest"), attrgetter("part", "name")):
        unmatched_indexes: dict[object, list[int]] = {}
        for index in sorted(set(range(len(old_blocks))) - set(old_index_by_new.values())):
            unmatched_indexes.setdefault(get_identity(old_blocks[index]), []).append(index)
        for index, block in enumerate(new_blocks):
            if index not in old_index_by_new and unmatched_indexes.get(get_identity(block)):
                old_index_by_new[index] = unmatched_indexes[get_identity(block)].pop(0)
    return dict(sorted(old_index_by_new.items()))
