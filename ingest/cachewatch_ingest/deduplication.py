"""Groups the duplicate records of a call and merges them, independently of arrival order."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

import msgspec

from cachewatch.call import UNTAGGED, Call, CallFlag, SourceLayer
from cachewatch_ingest.trace_matching import (
    join_groups_by_trace,
    select_best_usage,
    select_trace_key,
)

_INPUT_FIELDS: Final = (
    "uncached_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "cache_write_12h_tokens",
    "unreported_input_tokens",
)
_FILLABLE_FIELDS: Final = tuple(
    (field.name, field.default)
    for field in msgspec.structs.fields(Call)
    if not field.required
    and field.name not in {*_INPUT_FIELDS, "feature", "status", "distance", "flags", "trace_key"}
)
_encode_msgpack: Final = msgspec.msgpack.Encoder().encode
_MISSING_USAGE_FLAGS: Final = CallFlag.STREAM_WITHOUT_USAGE | CallFlag.ATTRIBUTES_DROPPED


def group_duplicates(calls: Iterable[Call]) -> list[list[Call]]:
    """Group `calls` into one list per actual call, best-ranked record first.

    Of identical records, only the first is kept.
    """
    calls = list(calls)
    # An app's exporter may report a different service name than the hook does, or none.
    wire_keys = {
        (record.service, record.id) for record in calls if record.distance == SourceLayer.WIRE
    }
    hook_services: dict[tuple[int | None, str], str] = {
        (record.trace_key, record.id): record.service
        for record in calls
        if record.trace_key is not None and (record.service, record.id) in wire_keys
    }
    records_by_id: dict[tuple[str, str], list[Call]] = defaultdict(list)
    for record in calls:
        records_by_id[
            hook_services.get((record.trace_key, record.id), record.service), record.id
        ].append(record)
    groups = [
        _sort_by_rank(group)
        for records in records_by_id.values()
        for group in _split_reused_id(records)
    ]
    return [_sort_by_rank(group) for group in join_groups_by_trace(groups)]


def merge_duplicates(ranked_duplicates: Sequence[Call]) -> Call:
    """Return the first of `ranked_duplicates`, with its unset fields filled from the others."""
    if len(ranked_duplicates) == 1:
        return ranked_duplicates[0]
    merged = msgspec.structs.replace(ranked_duplicates[0])
    for name, default in _FILLABLE_FIELDS:
        for record in ranked_duplicates:
            if (value := getattr(record, name)) != default:
                setattr(merged, name, value)
                break
    # A log repeats a call as its output grows, each time with a later timestamp.
    merged.start_us = min(
        record.start_us
        for record in ranked_duplicates
        if record.source == ranked_duplicates[0].source
    )
    merged.trace_key = select_trace_key(ranked_duplicates)
    usage_record = select_best_usage(ranked_duplicates)
    _merge_input_tokens(merged, usage_record, ranked_duplicates)

    feature_record = min(
        ranked_duplicates,
        key=lambda record: (record.feature == UNTAGGED, record.flags & CallFlag.FEATURE_INFERRED),
    )
    id_record = min(ranked_duplicates, key=lambda record: record.flags & CallFlag.LOCAL_ID)
    merged.feature, merged.id = feature_record.feature, id_record.id
    merged.flags = (
        feature_record.flags & CallFlag.FEATURE_INFERRED | id_record.flags & CallFlag.LOCAL_ID
    )
    if all(record.flags & CallFlag.SAMPLED for record in ranked_duplicates):
        merged.flags |= CallFlag.SAMPLED
    for record in ranked_duplicates if merged.cache_read_tokens is None else [usage_record]:
        merged.flags |= record.flags & _MISSING_USAGE_FLAGS
    return merged


def _merge_input_tokens(
    merged: Call, usage_record: Call, ranked_duplicates: Sequence[Call]
) -> None:
    """Set the input token counts of `merged` from one record that agrees with `usage_record`.

    Counts from different records may be inconsistent, so they are never mixed.
    """
    counts = usage_record.input_tokens, usage_record.cache_read_tokens
    matching_records = [
        record
        for record in ranked_duplicates
        if (record.input_tokens, record.cache_read_tokens) == counts
    ]
    # Some libraries omit cache writes, or their split by TTL.
    most_detailed = min(
        matching_records,
        key=lambda record: (
            not record.cache_write_tokens,
            record.cache_write_1h_tokens is None and record.cache_write_12h_tokens is None,
        ),
    )
    for name in _INPUT_FIELDS:
        setattr(merged, name, getattr(most_detailed, name))


def _sort_by_rank(group: list[Call]) -> list[Call]:
    if len(group) == 1:
        return group
    if len(set(map(_get_rank, group))) < len(group):
        # Break ties by the encoded bytes, so that the order does not depend on arrival order.
        record_by_bytes = {
            _encode_msgpack(msgspec.structs.astuple(record)): record for record in reversed(group)
        }
        group = [record_by_bytes[encoded] for encoded in sorted(record_by_bytes)]
    return sorted(group, key=_get_rank)


def _get_rank(record: Call) -> tuple[int, int, int]:
    return record.distance, -(record.output_tokens or 0), record.start_us


def _split_reused_id(records: list[Call]) -> list[list[Call]]:
    """Split records that share an id into one group per start time at `SourceLayer.WIRE`.

    Two HTTP requests are two calls, even if the server reuses its response ids.
    """
    if len(records) == 1:
        return [records]
    starts_us = sorted(
        {record.start_us for record in records if record.distance == SourceLayer.WIRE}
    )
    if len(starts_us) < 2:
        return [records]
    records_by_start: dict[int, list[Call]] = defaultdict(list)
    for record in records:
        index = bisect_left(starts_us, record.start_us)
        nearby_starts_us = starts_us[max(0, index - 1) : index + 1]
        records_by_start[
            min((abs(start_us - record.start_us), start_us) for start_us in nearby_starts_us)[1]
        ].append(record)
    return list(records_by_start.values())
