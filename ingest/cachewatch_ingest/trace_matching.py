"""Matches duplicates that share no id: same trace, time and input tokens, but different sources."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Final

from msgspec import Struct

from cachewatch.call import UNKNOWN, Call, CallFlag, SourceLayer

# Search limits, so that a trace with thousands of parallel calls takes linear time.
_MAX_NEIGHBOR_DISTANCE: Final = 32
_MAX_SOURCES: Final = 16
_CLOCK_TOLERANCE_US: Final = 2000  # JavaScript spans start on whole milliseconds.


class _DuplicateGroup(Struct, gc=False):
    """The records that are known to describe one call."""

    records: list[Call]
    primary: Call  # The best-ranked record, from the layer closest to the HTTP request.
    usage_record: Call  # See `select_best_usage`.
    sources: set[str]
    has_response_id: bool

    def merge_group(self, other: _DuplicateGroup) -> None:
        self.records += other.records
        self.usage_record = select_best_usage([self.usage_record, other.usage_record])
        self.sources |= other.sources
        self.has_response_id |= other.has_response_id


def select_best_usage(ranked_duplicates: Iterable[Call]) -> Call:
    """Return the first record with cache token counts, else the first with input tokens."""
    return min(
        ranked_duplicates,
        key=lambda record: (record.cache_read_tokens is None, not record.input_tokens),
    )


def select_trace_key(ranked_duplicates: Sequence[Call]) -> int | None:
    """Return the trace key of duplicates, which may belong to several traces.

    A record without the provider's id takes precedence, because it can be matched only by trace.
    """
    trace_key = None
    for record in ranked_duplicates:
        if record.trace_key is not None and (trace_key is None or record.flags & CallFlag.LOCAL_ID):
            trace_key = record.trace_key
    return trace_key


def join_groups_by_trace(groups: list[list[Call]]) -> list[list[Call]]:
    """Join the `groups` that describe the same call. The joined groups are unordered.

    Each of `groups` holds the records with one id, best-ranked first.
    """
    joined_groups: list[list[Call]] = []
    hook_services = {
        select_trace_key(group): group[0].service
        for group in groups
        if group[0].distance == SourceLayer.WIRE
    }
    for trace, trace_groups in _group_by_key(
        groups, partial(_get_service_and_trace, hook_services)
    ).items():
        sources = {record.source for group in trace_groups for record in group}
        if trace is None or len(trace_groups) == 1 or not 1 < len(sources) <= _MAX_SOURCES:
            joined_groups += trace_groups
            continue
        groups_by_input = _group_by_key(
            map(_build_duplicate_group, trace_groups), _get_comparable_input_tokens
        )
        groups_without_input = groups_by_input.pop(None, [])
        matches = [
            match
            for candidates in groups_by_input.values()
            for match in _match_groups(candidates, _has_time_overlap)
        ]
        if groups_without_input or any(
            match.usage_record.cache_read_tokens is None for match in matches
        ):
            matches = _match_groups(matches + groups_without_input, _is_match_without_usage)
        joined_groups += [match.records for match in matches]
    return joined_groups


def _group_by_key[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _get_service_and_trace(
    hook_services: dict[int | None, str], group: list[Call]
) -> tuple[str, int] | None:
    """Return the service and trace key of `group`, or `None` if it has no trace.

    In a trace with a call from the hook, the hook's service applies, because a span may duplicate
    that call under any service name.
    """
    trace_key = select_trace_key(group)
    return (
        None if trace_key is None else (hook_services.get(trace_key, group[0].service), trace_key)
    )


def _build_duplicate_group(group: list[Call]) -> _DuplicateGroup:
    has_response_id = any(not record.flags & CallFlag.LOCAL_ID for record in group)
    sources = {record.source for record in group}
    return _DuplicateGroup(
        list(group), group[0], select_best_usage(group), sources, has_response_id
    )


def _get_comparable_input_tokens(group: _DuplicateGroup) -> int | None:
    """Return the input token count that is comparable across sources.

    This is the minimum, because the hook includes a compaction's input and the libraries omit it.
    """
    input_counts = (
        record.input_tokens for record in group.records if record.cache_read_tokens is not None
    )
    return min(filter(None, input_counts), default=group.usage_record.input_tokens)


def _match_groups(
    groups: list[_DuplicateGroup], is_match: Callable[[_DuplicateGroup, _DuplicateGroup], bool]
) -> list[_DuplicateGroup]:
    """Merge each group into its best match among earlier sources, innermost layer first."""
    layers = _group_by_key(groups, lambda group: (group.primary.distance, group.primary.source))
    merged_groups: list[_DuplicateGroup] = []
    for (_, source), layer in sorted(layers.items()):
        unmatched = sorted(
            (group for group in merged_groups if source not in group.sources), key=_get_end_time_key
        )
        for outer in sorted(layer, key=_get_end_time_key):
            middle = bisect_left(unmatched, _get_end_time_key(outer), key=_get_end_time_key)
            nearby_indexes = range(
                max(0, middle - _MAX_NEIGHBOR_DISTANCE),
                min(len(unmatched), middle + _MAX_NEIGHBOR_DISTANCE),
            )
            scored_candidates = [
                (_score_mismatch(inner, outer), index)
                for index in nearby_indexes
                if _can_be_duplicates(inner := unmatched[index], outer) and is_match(inner, outer)
            ]
            if scored_candidates:
                unmatched.pop(min(scored_candidates)[1]).merge_group(outer)
            else:
                merged_groups.append(outer)
    return merged_groups


def _get_end_time_key(group: _DuplicateGroup) -> tuple[int, int, str]:
    return group.primary.end_us, group.primary.start_us, group.primary.id


def _can_be_duplicates(inner: _DuplicateGroup, outer: _DuplicateGroup) -> bool:
    has_two_response_ids = inner.has_response_id and outer.has_response_id
    return not has_two_response_ids and inner.sources.isdisjoint(outer.sources)


def _has_time_overlap(inner: _DuplicateGroup, outer: _DuplicateGroup) -> bool:
    inner_record, outer_record = inner.primary, outer.primary
    return (
        inner_record.start_us <= outer_record.end_us
        and outer_record.start_us <= inner_record.end_us
    )


def _is_match_without_usage(inner: _DuplicateGroup, outer: _DuplicateGroup) -> bool:
    """Return whether `inner` and `outer` match when at least one has no cache token counts.

    If an input count is missing too, the models must agree and the outer span must start first.
    """
    if not _has_time_overlap(inner, outer):
        return False
    inner_record, outer_record = inner.usage_record, outer.usage_record
    if inner_record.input_tokens is not None and outer_record.input_tokens is not None:
        # A library without cache support reports the uncached tokens as the input tokens.
        return any(
            incomplete.cache_read_tokens is None
            and incomplete.input_tokens == complete.uncached_tokens
            for incomplete, complete in ((inner_record, outer_record), (outer_record, inner_record))
        )
    is_same_model = (
        inner_record.model in outer_record.model or outer_record.model in inner_record.model
    )
    return (is_same_model or UNKNOWN in (inner_record.model, outer_record.model)) and (
        inner.primary.distance == outer.primary.distance
        or outer.primary.start_us <= inner.primary.start_us + _CLOCK_TOLERANCE_US
    )


def _score_mismatch(inner: _DuplicateGroup, outer: _DuplicateGroup) -> tuple[bool, bool, bool, int]:
    """Return a sort key under which the best match is the smallest."""
    inner_record, outer_record = inner.primary, outer.primary
    return (
        inner_record.status != outer_record.status,
        inner.usage_record.cache_read_tokens != outer.usage_record.cache_read_tokens,
        inner_record.output_tokens != outer_record.output_tokens,
        abs(inner_record.start_us - outer_record.start_us)
        + abs(inner_record.end_us - outer_record.end_us),
    )
