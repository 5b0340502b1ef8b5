"""Fuzz and limit tests: parsing any file returns calls and errors, and never raises."""

import gzip
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachewatch_ingest.files.call_log_line import CallLogLine
from cachewatch_ingest.files.parsed_batch import (
    MAX_LISTED_ERRORS,
    MAX_RECORD_BYTES,
    MAX_RECORD_VALUES,
)
from cachewatch_ingest.files.record_splitting import split_json_documents, split_json_lines
from tests.ingest.test_agent_logs import (
    make_claude_code_transcript,
    make_codex_rollout,
    make_pi_session,
)
from tests.ingest.test_csv_logs import CSV_LOG
from tests.support.calls import make_log_line
from tests.support.file_imports import (
    encode_jsonl,
    get_error_causes,
    read_call_log,
    read_files,
    write_file,
)

VALID_LINE = encode_jsonl(make_log_line())
SAMPLE_LOGS = [
    [make_log_line(), make_log_line(id=None) | {"cachewatch_source": "hook"}],
    list(make_claude_code_transcript("s", 0)),
    list(make_codex_rollout("root", None, 0, 1)),
    list(make_pi_session("s", 4)),
]
SAMPLE_FILES = [
    *(encode_jsonl(*lines) for lines in SAMPLE_LOGS),
    json.dumps(SAMPLE_LOGS[0], indent=1).encode(),
    gzip.compress(VALID_LINE * 3),
    CSV_LOG.encode(),
    CSV_LOG.replace(",", ";").encode("utf-16"),
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text() | st.integers(-(2**70), 2**70),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.text(), children, max_size=2)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "log"


def assert_readable(log_path, content):
    calls, summary = read_files(write_file(log_path, content))
    assert calls or summary.errors or summary.file_count_by_format
    msgspec.msgpack.encode(calls)  # The calls must be encodable for a request to a server.
    assert all(call.id for call in calls + read_call_log(content).calls)


@settings(max_examples=300)
@given(
    st.sampled_from(SAMPLE_FILES), st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=3)))
)
def test_corrupt_bytes_raise_no_exception(log_path, content, edits):
    for position_permille, replacement in edits:
        offset = position_permille * len(content) // 1000
        content = content[:offset] + replacement + content[offset + 1 :]
    assert_readable(log_path, content)


@settings(max_examples=300)
@given(st.sampled_from(SAMPLE_LOGS), st.data(), JSON_VALUES)
def test_arbitrary_field_value_raises_no_exception(log_path, lines, data, value):
    lines = json.loads(json.dumps(lines))
    parent = data.draw(st.sampled_from(lines))
    key = data.draw(
        st.sampled_from([*parent, *(CallLogLine.__struct_fields__ * ("usage" in parent))])
    )
    while isinstance(parent.get(key), dict) and parent[key] and data.draw(st.booleans()):
        parent, key = parent[key], data.draw(st.sampled_from(list(parent[key])))
    parent[key] = value
    assert_readable(log_path, encode_jsonl(*lines))


@given(
    st.lists(st.dictionaries(st.text(), JSON_VALUES, max_size=2), max_size=4), st.integers(1, 40)
)
def test_splitting_is_independent_of_block_size(objects, block_bytes):
    def split_records(splitter, content):
        blocks = [
            content[offset : offset + block_bytes] for offset in range(0, len(content), block_bytes)
        ]
        return [record for chunk in splitter(blocks) for record in chunk]

    encoded_objects = [json.dumps(value, ensure_ascii=False).encode() for value in objects]
    assert split_records(split_json_lines, b"\r\n".join(encoded_objects)) == list(
        enumerate(encoded_objects, 1)
    )
    assert split_records(
        split_json_documents, b"[\n" + b",\n".join(encoded_objects) + b"]"
    ) == list(enumerate(encoded_objects, 2))


@pytest.mark.parametrize(
    ("make_value", "expected_cause"),
    [
        (lambda: b'"' + b"x" * MAX_RECORD_BYTES + b'"', "exceeds the limit"),
        (lambda: b"[" + b"{}," * MAX_RECORD_VALUES + b"{}]", "exceeds the limit"),
        (lambda: b"[" * 100_000 + b"]" * 100_000, "nested too deeply"),
    ],
    ids=["long", "many values", "deep"],
)
def test_line_exceeding_limit_is_rejected_and_other_lines_are_read(
    tmp_path, make_value, expected_cause
):
    line = b'{"time": "2026-12-07", "model": "m", "usage": %s}\n' % make_value()
    calls, summary = read_files(
        write_file(tmp_path / "log", gzip.compress(VALID_LINE + line + VALID_LINE + b"?\n", 1))
    )
    assert (len(calls), list(get_error_causes(summary))) == (2, [2, 4])
    assert expected_cause in get_error_causes(summary)[2]


def test_parsing_stops_at_invalid_line_limit():
    batch = read_call_log(VALID_LINE + b"garbage\n" * 1_000_000)
    assert (len(batch.calls), len(batch.errors)) == (1, MAX_LISTED_ERRORS)
    assert batch.error_count < 200_000
    assert "the rest was not read" in batch.errors[-1].cause


def test_line_with_too_many_fields_is_rejected_before_decoding():
    keys = b",".join(b'"k%d":1' % number for number in range(200_000))
    batch = read_call_log(b'{"a": NaN, %b, never decoded}\n' % keys + VALID_LINE)
    assert len(batch.calls) == 1
    assert "16,384 fields" in get_error_causes(batch)[1]


def test_request_with_too_many_values_is_imported_without_fingerprint():
    batch = read_call_log(encode_jsonl(make_log_line(request={"messages": [{}] * 600_000})))
    assert [call.fingerprint for call in batch.calls] == [None]
    assert "too many JSON values" in get_error_causes(batch)[1]


@pytest.mark.parametrize("separator", [b",", b" ,\n", b"\n", b""])
@pytest.mark.parametrize("value", [b"1", b"NaN", '"\u00e9\\ud800"'.encode()])
def test_large_documents_are_split_at_their_boundaries(separator, value):
    document = b'{"a": [%b]}' % b", ".join([value] * 100_000)
    content = separator.join([document] * 3)
    *complete_records, (_, error) = [
        record for chunk in split_json_documents([content[:-2]]) for record in chunk
    ]
    assert [record == document for _, record in complete_records] == [True, True]
    assert "truncated" in str(error)
    records = [record for chunk in split_json_documents([document + b"\n"]) for _, record in chunk]
    assert records == [document]
