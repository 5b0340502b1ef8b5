"""Deduplication merges the records of one call and keeps distinct calls separate."""

from hypothesis import given
from hypothesis import strategies as st

from cachewatch.call import CallFlag, SourceLayer
from cachewatch_ingest.deduplication import group_duplicates, merge_duplicates
from tests.support.calls import NOON_US, make_call

NO_USAGE = dict.fromkeys(
    ["uncached_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens"]
)


def make_record(layer, start_ms=0, end_ms=900, **fields):
    """Build a record without a provider id, from a source named after `layer`."""
    defaults = {"source": layer.name, "trace_key": 1, "flags": CallFlag.LOCAL_ID}
    return make_call(
        distance=layer.value,
        start_us=NOON_US + start_ms * 1000,
        duration_ms=float(end_ms - start_ms),
        **defaults | fields,
    )


def deduplicate_records(*records):
    """Deduplicate `records`, and assert that reversing their order gives the same calls."""
    forward_calls, reversed_calls = (
        sorted(
            (merge_duplicates(group) for group in group_duplicates(ordered_records)),
            key=lambda call: call.id,
        )
        for ordered_records in (records, records[::-1])
    )
    assert forward_calls == reversed_calls
    return forward_calls


def test_merge_uses_largest_output_and_earliest_start_of_log_records():
    first = make_call(id="m", output_tokens=4)
    (call,) = deduplicate_records(first, make_call(id="m", output_tokens=220, start_us=NOON_US + 9))
    assert (call.output_tokens, call.start_us) == (220, NOON_US)


def test_merge_prefers_innermost_record_and_fills_unset_fields():
    wire = make_record(SourceLayer.WIRE, id="m", feature="ask", flags=CallFlag.FEATURE_INFERRED)
    outer = make_record(SourceLayer.FRAMEWORK, feature="agent", conversation="c7", output_tokens=51)
    outer.cache_write_1h_tokens, outer.flags = 300, CallFlag.LOCAL_ID | CallFlag.SAMPLED
    (call,) = deduplicate_records(wire, outer)
    assert (call.id, call.source, call.output_tokens, call.flags) == ("m", "WIRE", 50, 0)
    assert (call.feature, call.conversation, call.cache_write_1h_tokens) == ("agent", "c7", 300)


def test_merge_recovers_cache_writes_omitted_by_inner_layer():
    inner = make_record(SourceLayer.SDK_WRAPPER, uncached_tokens=2000, cache_write_tokens=0)
    (call,) = deduplicate_records(inner, make_record(SourceLayer.FRAMEWORK))
    assert (call.uncached_tokens, call.cache_write_tokens) == (1000, 1000)


def test_record_without_usage_merges_with_enclosed_call():
    flags = CallFlag.LOCAL_ID | CallFlag.ATTRIBUTES_DROPPED
    for usage in (NO_USAGE, NO_USAGE | {"unreported_input_tokens": 1000}):
        (call,) = deduplicate_records(
            make_record(SourceLayer.SDK, 5),
            make_record(SourceLayer.FRAMEWORK, flags=flags, **usage),
        )
        assert (call.input_tokens, call.flags) == (10_000, CallFlag.LOCAL_ID)


def test_retry_under_one_framework_span_counts_as_two_calls():
    failed = make_record(SourceLayer.WIRE, 5, 100, status="error", **NO_USAGE)
    calls = deduplicate_records(
        failed,
        make_record(SourceLayer.WIRE, 200, 890),
        make_record(SourceLayer.FRAMEWORK, conversation="c"),
    )
    assert {(call.status, call.conversation) for call in calls} == {("error", None), ("ok", "c")}


def test_distinct_calls_are_not_merged():
    inner = make_record(SourceLayer.SDK, flags=0)
    for other in (
        make_record(SourceLayer.SDK),
        make_record(SourceLayer.FRAMEWORK, flags=0),
        make_record(SourceLayer.FRAMEWORK, trace_key=2),
        make_record(SourceLayer.FRAMEWORK, trace_key=None),
        make_record(SourceLayer.FRAMEWORK, service="other"),
        make_record(SourceLayer.FRAMEWORK, 901, 1800),
        make_record(SourceLayer.FRAMEWORK, uncached_tokens=1001),
        make_record(SourceLayer.FRAMEWORK, model="gpt-5", **NO_USAGE),
        make_record(SourceLayer.FRAMEWORK, 500, **NO_USAGE),
    ):
        assert len(deduplicate_records(inner, other)) == 2, other


def test_reused_response_id_is_split_by_start_time():
    wire_records = [
        make_record(SourceLayer.WIRE, start_ms, start_ms + 9, id="same", flags=0)
        for start_ms in (10, 50, 90)
    ]
    calls = deduplicate_records(
        *wire_records, make_record(SourceLayer.SDK, 49, 60, id="same", flags=0, conversation="c")
    )
    assert sorted((call.start_us - NOON_US, call.conversation or "") for call in calls) == [
        (10_000, ""),
        (50_000, "c"),
        (90_000, ""),
    ]


def test_thousands_of_parallel_calls_in_one_trace_are_matched():
    records = []
    for index in range(2000):
        end_ms = 3000 + index * 7919 % 5000
        records += [
            make_record(SourceLayer.SDK, 100 + index, end_ms),
            make_record(SourceLayer.FRAMEWORK, 0, end_ms + 3),
        ]
    assert len(deduplicate_records(*records)) == 2000


CALL_PARAMETERS = st.tuples(
    st.integers(0, 300), st.integers(20, 300), st.integers(1, 2), st.booleans()
)


@given(st.lists(CALL_PARAMETERS, min_size=1, max_size=6), st.randoms(use_true_random=False))
def test_overlapping_calls_recorded_by_three_layers_count_once(calls, rng):
    records = []
    for start_ms, duration_ms, uncached_tokens, has_wrapper_usage in calls:
        end_ms, usage = start_ms + duration_ms, {"uncached_tokens": uncached_tokens}
        wrapper_usage = usage if has_wrapper_usage else NO_USAGE
        records += [
            make_record(SourceLayer.SDK, start_ms, end_ms, flags=0, **usage),
            make_record(SourceLayer.SDK_WRAPPER, start_ms - 1, end_ms + 1, **wrapper_usage),
            make_record(SourceLayer.FRAMEWORK, start_ms - 3, end_ms + 2, **usage),
        ]
    rng.shuffle(records)
    result = deduplicate_records(*records, *records[:2])
    assert sorted(call.uncached_tokens for call in result) == sorted(call[2] for call in calls)
