"""Encoding, decoding and splitting of spool records."""

from hypothesis import given
from hypothesis import strategies as st

from cachewatch.call import Call, DroppedCalls
from cachewatch.spool_format import (
    decode_records,
    encode_as_dropped_calls,
    encode_record,
    split_records,
)

CALLS = [
    Call(f"id{index}", index, feature="line\nbreak\x1e", fingerprint=b"\n\x1e")
    for index in range(5)
]
ENCODED_CALLS = b"".join(map(encode_record, CALLS))


def test_records_round_trip():
    dropped = DroppedCalls("l1", 1, "shop", "queue full", 3)
    records = decode_records(ENCODED_CALLS + encode_record(dropped))
    assert (records.calls, records.dropped_calls) == (CALLS, [dropped])


@given(st.integers(0, len(ENCODED_CALLS) - 1), st.integers(0, 255))
def test_corrupt_byte_drops_and_counts_at_most_one_record(offset, byte):
    records = decode_records(ENCODED_CALLS[:offset] + bytes([byte]) + ENCODED_CALLS[offset + 1 :])
    assert all(call in CALLS for call in records.calls)
    assert len(records.calls) >= 4
    assert len(records.calls) == 5 or [dropped.call_count for dropped in records.dropped_calls] == [
        1
    ]


@given(st.integers(2, len(encode_record(CALLS[0])) - 2))
def test_truncated_record_does_not_affect_next_record(length):
    data = encode_record(CALLS[0])[:length] + ENCODED_CALLS
    first_records, second_records = decode_records(data), decode_records(data)
    assert first_records.calls == CALLS
    assert [(dropped.id, dropped.call_count) for dropped in first_records.dropped_calls] == [
        (second_records.dropped_calls[0].id, 1)
    ]


@given(st.binary())
def test_arbitrary_bytes_between_records_drop_no_call(noise):
    assert decode_records(ENCODED_CALLS + noise + ENCODED_CALLS).calls == CALLS * 2


@given(st.integers(1, 2 * len(ENCODED_CALLS)))
def test_split_records_splits_only_between_records(max_bytes):
    chunks = split_records(ENCODED_CALLS, max_bytes)
    assert [call for chunk in chunks for call in decode_records(chunk).calls] == CALLS


def test_encode_as_dropped_calls_adds_existing_drop_counts():
    dropped_call_records = encode_as_dropped_calls(ENCODED_CALLS, "spool full")
    records = decode_records(
        encode_as_dropped_calls(dropped_call_records + ENCODED_CALLS, "spool full")
    )
    assert [(dropped.reason, dropped.call_count) for dropped in records.dropped_calls] == [
        ("spool full", 10)
    ]
