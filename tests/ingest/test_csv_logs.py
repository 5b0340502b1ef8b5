"""Parsing of call logs in CSV."""

import pytest

from cachewatch_ingest.files.record_splitting import BLOCK_BYTES
from tests.support.calls import NOON_US
from tests.support.file_imports import get_token_counts, read_call_log

EXPECTED_TOKEN_COUNTS = (1000, 1000, 8000, 50)  # Uncached, cache write, cache read, output.
HEADER = "time,feature,model,uncached_tokens,cache_write_tokens,cache_read_tokens,output_tokens"
ROW = "2026-12-07T12:00:00Z,réponse,claude-sonnet-4-5,1000,1000,8000,50"
CSV_LOG = f"{HEADER}\n{ROW}\n"
WINDOWS_1252_NOTE = {"CSV files that are not UTF-8, read as Windows-1252": 1}


def read_csv(content):
    return read_call_log(content.encode() if isinstance(content, str) else content, "text/csv")


def make_csv(features, newline="\n"):
    rows = (f"2026-12-07,m,5,{feature}" for feature in features)
    return newline.join(["time,model,prompt_tokens,feature", *rows, ""])


def get_features(batch):
    return [call.feature for call in batch.calls]


def read_csv_with_columns(column_names, cells):
    return read_csv(f"time,model,{column_names}\n2026-12-07,m,{cells}\n")


@pytest.mark.parametrize(
    "content",
    [
        CSV_LOG.encode("utf-8-sig"),
        CSV_LOG.encode("cp1252"),
        CSV_LOG.replace(",", "\t").encode("utf-16"),
        "sep=;\r\n" + CSV_LOG.replace(",", ";").replace("\n", "\r\n"),
        f"Calls, December\n\n{HEADER.replace('_', ' ').title()},,\n,,,\n{ROW},,\nTotal,,,1,1,8,5\n",
        f"{HEADER}\n# checked, by ops\n{ROW.replace(',', ' , ')}\n{HEADER}\n",
        CSV_LOG.replace("8000", '"8,000"').replace(",1000,", ",1000.0,", 1),
        CSV_LOG.replace("2026-12-07T12:00:00Z", "46363.5"),
        CSV_LOG.replace("time", "Date,Time").replace("2026-12-07T12:00:00Z", "07.12.2026,12:00"),
    ],
)
def test_parser_accepts_spreadsheet_dialects(content):
    batch = read_csv(content)
    assert batch.errors == []
    assert [(call.start_us, call.feature, get_token_counts(call)) for call in batch.calls] == [
        (NOON_US, "réponse", EXPECTED_TOKEN_COUNTS)
    ]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("features", [["é"], ["größe", "Ã©"] * 50, ["要約", "한국어"], ["🙂"]])
def test_unicode_encodings_are_decoded(encoding, features):
    batch = read_csv(make_csv(features).encode(encoding))
    assert (get_features(batch), batch.errors, batch.notes) == (features, [], {})


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("features", [["café"], ["5 €", "“œuvre”", "aquí", "VOILÀ"] * 50])
def test_windows_1252_is_decoded_and_noted_once(features, newline):
    batch = read_csv(make_csv(features, newline).encode("cp1252"))
    assert (get_features(batch), batch.errors, batch.notes) == (features, [], WINDOWS_1252_NOTE)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_non_ascii_text_after_first_block_is_decoded(encoding):
    features = ["x" * 100] * (BLOCK_BYTES // 100) + ["réponse"]
    assert get_features(read_csv(make_csv(features).encode(encoding))) == features


def test_character_split_by_block_boundary_is_decoded():
    padding = "\n" * (BLOCK_BYTES - len(make_csv([""])))
    content = make_csv(["要約"]).replace("\n", "\n" + padding, 1).encode()
    assert content.index("要".encode()) == BLOCK_BYTES - 1
    assert get_features(read_csv(content)) == ["要約"]


@pytest.mark.parametrize("row_index", [0, 1])
@pytest.mark.parametrize(("byte", "character"), [(b"\xe9", "é"), (b"\x81", "\x81")])
def test_non_utf8_row_is_noted_and_does_not_affect_other_rows(byte, character, row_index):
    features = ["réponse", "要約"]
    features.insert(row_index, "caf?")
    batch = read_csv(make_csv(features).encode().replace(b"?", byte))
    assert get_features(batch) == [feature.replace("?", character) for feature in features]
    assert (batch.errors, batch.notes) == ([], WINDOWS_1252_NOTE)


def test_concatenated_files_can_each_have_a_byte_order_mark():
    batch = read_csv(CSV_LOG.encode("utf-8-sig") * 2)
    assert (get_features(batch), batch.errors) == (["réponse"] * 2, [])


@pytest.mark.parametrize(
    ("column_names", "cells"),
    [
        ("input_tokens,cache_creation_input_tokens,cache_read_input_tokens", "1000,1000,8000"),
        (
            "usage.inputTokens,usage.cacheWriteInputTokens,usage.cacheReadInputTokens",
            "1000,1000,8000",
        ),
        ("prompt_tokens,cache_write_tokens,cached_tokens", "10000,1000,8000"),
        ("input_tokens,cache_write_tokens,input_tokens_details.cached_tokens", "10000,1000,8000"),
        ("input_tokens,cache_write_tokens,cache_read_tokens,total_tokens", "1000,1000,8000,10050"),
        ("input_tokens,cache_write_tokens,cache_read_tokens,total_tokens", "10000,1000,8000,10050"),
    ],
)
def test_other_columns_determine_whether_input_includes_cache_tokens(column_names, cells):
    batch = read_csv_with_columns(f"{column_names},output_tokens", f"{cells},50")
    assert get_token_counts(batch.calls[0]) == EXPECTED_TOKEN_COUNTS


def test_usage_cell_is_parsed_as_provider_usage_object():
    cell = '"{""prompt_tokens"": 9,\n""prompt_tokens_details"": {""cached_tokens"": 4}}"'
    batch = read_csv_with_columns("usage", f"{cell}\n2026-12-07,m,\n2026-12-07,m,{{oops")
    assert [get_token_counts(call) for call in batch.calls] == [(5, 0, 4, None), (None,) * 4]
    assert [error.line for error in batch.errors] == [5]


def test_null_cache_cell_is_unreported_and_not_a_cache_miss():
    (call,) = read_csv_with_columns("prompt_tokens,cached_tokens", "900,N/A").calls
    assert (call.cache_read_tokens, call.unreported_input_tokens) == (None, 900)


def test_rows_with_null_id_get_distinct_ids():
    batch = read_csv_with_columns("id,prompt_tokens", "NULL,5\n2026-12-07,m,NULL,5")
    assert len({call.id for call in batch.calls}) == 2


@pytest.mark.parametrize(
    ("column_names", "cells", "expected_line", "expected_cause"),
    [
        ("input_tokens,cache_read_tokens", "9000,8000", 1, "may or may not include"),
        ("prompt_tokens,cached_tokens", "1000,8000", 2, "less than the cache read and cache write"),
        ("prompt_tokens", "20.000", 2, "decimal mark or a thousands separator"),
        ("prompt_tokens", "1.2E+05", 2, "must be an integer"),
        ("prompt_tokens", "-5", 2, "negative"),
        ("prompt_tokens", "1,000", 2, "4 cells but the header has 3"),
        ("prompt_tokens,output_tokens", "10", 2, "3 cells but the header has 4"),
        ("prompt_tokens,Model", "1,n", 1, "twice"),
    ],
)
def test_parser_rejects_ambiguous_or_malformed_input(
    column_names, cells, expected_line, expected_cause
):
    batch = read_csv_with_columns(column_names, cells)
    assert (batch.calls, batch.errors[0].line) == ([], expected_line)
    assert expected_cause in batch.errors[0].cause
