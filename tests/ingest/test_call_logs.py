"""Parsing and import of call logs in JSON."""

import gzip
import json

import pytest

from cachewatch_ingest.files.record_splitting import BLOCK_BYTES
from tests.support.calls import NOON_US, make_log_line
from tests.support.file_imports import (
    encode_jsonl,
    get_error_causes,
    get_token_counts,
    import_into_store,
    read_call_log,
    read_files,
    read_stored_calls,
    write_file,
)

EXPECTED_TOKEN_COUNTS = (1000, 1000, 8000, 50)  # Uncached, cache write, cache read, output.
REQUEST = {"system": "Answer as the ferry desk.", "messages": [{"role": "user", "content": "Hi"}]}


def parse_single_call(line):
    batch = read_call_log(encode_jsonl(line))
    assert batch.errors == []
    (call,) = batch.calls
    return call


def test_parser_reads_every_field():
    labels = {"version": "v41", "environment": "prod", "conversation": "c7", "prompt_hash": "9f2c"}
    fields = labels | {"id": "msg_01", "duration_ms": 2400, "ttft_ms": 410, "status": "aborted"}
    call = parse_single_call(make_log_line(**fields, request=REQUEST))
    assert {name: getattr(call, name) for name in fields} == fields
    assert (call.start_us, get_token_counts(call)) == (NOON_US, EXPECTED_TOKEN_COUNTS)
    assert call.fingerprint and b"ferry" not in call.fingerprint


def test_null_usage_is_unreported_and_missing_usage_is_an_error():
    assert get_token_counts(parse_single_call(make_log_line(usage=None))) == (None,) * 4
    batch = read_call_log(encode_jsonl({"time": "2026-12-07", "model": "m"}))
    assert "usage is missing" in batch.errors[0].cause


def test_numeric_labels_keep_their_literal_text():
    content = encode_jsonl(make_log_line(version=41, id=7), make_log_line(version="N"))
    calls = read_call_log(content.replace(b'"N"', b"1.10")).calls
    assert [call.version for call in calls] == ["41", "1.10"]
    assert calls[0].id == "7"


def test_parser_accepts_key_aliases_and_other_value_types():
    line = make_log_line(request=json.dumps(REQUEST), duration_ms="2400", status=429)
    del line["time"]
    line = {"Timestamp": NOON_US // 1000} | {key.title(): value for key, value in line.items()}
    call = parse_single_call(line)
    assert (call.start_us, call.duration_ms, call.status) == (NOON_US, 2400, "error")
    assert call.fingerprint == parse_single_call(make_log_line(request=REQUEST)).fingerprint


@pytest.mark.parametrize(
    ("model", "expected_provider"),
    [
        ("claude-sonnet-4-5", "anthropic"),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "bedrock"),
        ("claude-sonnet-4-5@20250929", "vertex"),
        ("gpt-5", "openai"),
        ("models/gemini-2.5-pro", "gemini"),
        ("gpt-oss-120b", "unknown"),
    ],
)
def test_provider_is_inferred_from_model(model, expected_provider):
    assert (
        parse_single_call(make_log_line(model=model, provider=None)).provider == expected_provider
    )


def test_invalid_request_is_an_error_but_call_is_imported():
    batch = read_call_log(encode_jsonl(make_log_line(request="the secret plan")))
    assert get_token_counts(batch.calls[0]) == EXPECTED_TOKEN_COUNTS
    assert "imported without a fingerprint" in batch.errors[0].cause
    assert "secret" not in batch.errors[0].cause


def test_identical_lines_get_distinct_ids_that_are_stable_across_imports(store, tmp_path):
    line = encode_jsonl(make_log_line(id=None))
    line_count = 2 * BLOCK_BYTES // len(line)
    path = write_file(tmp_path / "calls", line * line_count)
    assert import_into_store(store, path).new_call_count == line_count
    write_file(path, (line * (line_count + 2)).replace(b"\n", b"\r\n").replace(b", ", b","))
    assert import_into_store(store, path).new_call_count == 2
    assert store.add_calls(read_call_log(line * 3).calls, is_backfill=True).new_call_count == 0


def test_lines_with_same_id_and_service_are_merged(store, tmp_path):
    usage = make_log_line()["usage"]
    lines = [make_log_line(id="a", usage=usage | {"output_tokens": tokens}) for tokens in (4, 220)]
    lines.append(make_log_line(id="a", service="other"))
    import_into_store(store, write_file(tmp_path / "calls", encode_jsonl(*lines)))
    assert sorted(call.output_tokens for call in read_stored_calls(store)) == [50, 220]


def test_import_reports_invalid_lines_by_number_and_stores_valid_lines(store, tmp_path):
    content = b"starting up\n" + encode_jsonl({"event": "ready"}) + b"\n"
    content += encode_jsonl(
        make_log_line(usage={"input_tokens": -1}), make_log_line(time="the secret plan")
    )
    content += encode_jsonl(
        make_log_line(), make_log_line(time="1999-01-01"), make_log_line(feature={"secret": 1})
    )
    content += encode_jsonl(make_log_line())[:-40]
    summary = import_into_store(store, write_file(tmp_path / "x.txt", content))
    cause_by_line = get_error_causes(summary)
    assert (list(cause_by_line), summary.new_call_count) == ([1, 2, 4, 5, 7, 8, 9], 1)
    assert "before the year 2000" in cause_by_line[7]
    assert "truncated" in cause_by_line[9]
    assert "secret" not in str(cause_by_line)


LINES = [
    make_log_line(id=None, feature="réponse"),
    make_log_line(),
    make_log_line(ttft_ms=float("nan")),
]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(encode_jsonl(*LINES[:1])) + gzip.compress(encode_jsonl(*LINES[1:])),
        encode_jsonl(*LINES).decode().encode("utf-16"),
        encode_jsonl(*LINES).decode().encode("utf-8-sig").replace(b"\n", b"\r"),
        json.dumps(LINES),
        json.dumps(LINES, indent=2),
        "\n".join(json.dumps(line, indent=4) for line in LINES),
    ],
    ids=["gzip", "utf-16", "bom-cr", "array", "indented-array", "indented"],
)
def test_encoding_and_json_layout_do_not_change_calls(tmp_path, content):
    calls, summary = read_files(write_file(tmp_path / "misnamed.csv", content))
    assert (calls, summary.errors) == (read_call_log(encode_jsonl(*LINES)).calls, [])


def test_array_parsing_resumes_after_invalid_element(tmp_path):
    lines = [make_log_line(id=f"n{number}") for number in range(3000)]
    text = json.dumps(lines, indent=2).replace('"n1500"', "oops")
    calls, summary = read_files(write_file(tmp_path / "calls.json", text))
    assert len(calls) == 2999
    assert list(get_error_causes(summary)) == [text[: text.index("oops")].count("\n")]


def test_truncated_gzip_is_read_up_to_truncation(tmp_path):
    compressed = gzip.compress(encode_jsonl(*(make_log_line() for _ in range(2000))))
    calls, summary = read_files(
        write_file(tmp_path / "calls.gz", compressed[: len(compressed) // 2])
    )
    assert len(calls) > 800
    assert "truncated" in get_error_causes(summary)[None]


def test_unknown_format_is_skipped_in_directory_and_an_error_if_explicit(tmp_path):
    write_file(tmp_path / "a/b/calls", encode_jsonl(make_log_line()))
    write_file(tmp_path / "empty.jsonl", "")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    non_log_paths = [
        write_file(tmp_path / "notes.md", "# Notes"),
        write_file(tmp_path / "x.png", b"\x89PNG\0\0\0"),
    ]
    calls, summary = read_files(tmp_path, tmp_path / "a")
    assert (len(calls), summary.errors, summary.skipped_files) == (
        1,
        [],
        list(map(str, non_log_paths)),
    )
    _, summary = read_files(*non_log_paths, tmp_path / "missing")
    assert [error.cause[:14] for error in summary.errors] == [
        *["not a call log"] * 2,
        "cannot be read",
    ]
