"""`cachewatch import` and `cachewatch export`."""

import csv
import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from cachewatch.call import Call, CallFlag, SourceLayer
from cachewatch_app.operations.exporting import PAGE_CALL_COUNT
from cachewatch_ingest.export import open_atomic_output, write_calls
from cachewatch_ingest.files.importer import MIN_WORKER_INPUT_BYTES
from cachewatch_ingest.store import CallStore
from cachewatch_ingest.timestamps import format_time
from tests.ingest.test_agent_logs import make_codex_rollout
from tests.support.calls import NOON_US, make_call, make_log_line
from tests.support.environment import require_shared_data
from tests.support.file_imports import (
    encode_jsonl,
    import_into_store,
    read_call_log,
    read_stored_calls,
    write_file,
)
from tests.support.processes import remove_progress_lines

LABELS = st.text(min_size=1) | st.sampled_from(["=1+1", "'", " a ", "NULL", "# a", "Total", "-"])
CALLS = st.builds(
    make_call,
    id=LABELS,
    feature=LABELS,
    model=LABELS,
    version=st.none() | LABELS,
    provider=st.sampled_from(["unknown", "openai"]),
    start_us=st.integers(NOON_US, NOON_US + 10**12),
    duration_ms=st.none() | st.floats(0, 1e9),
    unreported_input_tokens=st.none() | st.integers(1, 1000),
    cache_write_12h_tokens=st.none() | st.integers(0, 1000),
    reported_cost_usd=st.none() | st.floats(0, 1000),
    price_variant=st.none() | st.just("processing=batch,speed=fast"),
    fingerprint=st.none() | st.binary(min_size=1),
    trace_key=st.none() | st.integers(0, 2**63 - 1),
    distance=st.sampled_from(SourceLayer).map(int),
    flags=st.sampled_from([0, CallFlag.SAMPLED]),
)
UNREPORTED_CALLS = [
    Call("a", NOON_US, status="error"),
    Call("b", NOON_US, output_tokens=5),
    Call("c", NOON_US, unreported_input_tokens=900),
]


@pytest.mark.parametrize("export_format", ["jsonl", "json", "csv"])
@given(calls=st.lists(CALLS, max_size=3))
def test_export_round_trips_every_field(tmp_path, export_format, calls):
    with (tmp_path / "out").open("wb") as file:
        write_calls([calls, UNREPORTED_CALLS], file, export_format)
    batch = read_call_log((tmp_path / "out").read_bytes())
    assert (batch.calls, batch.errors) == (calls + UNREPORTED_CALLS, [])


def test_failed_export_keeps_existing_file_and_removes_temporary_file(tmp_path):
    def generate_pages():
        yield [make_call()]
        raise OSError("disk full")

    output_path = write_file(tmp_path / "calls.csv", "old")
    with pytest.raises(OSError, match="disk full"), open_atomic_output(output_path) as file:
        write_calls(generate_pages(), file, "csv")
    assert (list(tmp_path.iterdir()), output_path.read_text()) == ([output_path], "old")


def make_timestamped_prompt_lines():
    for minute in range(12):
        time = format_time(NOON_US + minute * 60_000_000)
        system = [{"type": "text", "text": f"{time} " + "Rule. " * 3000}]
        system[0]["cache_control"] = {"type": "ephemeral"}
        request = {"system": system, "messages": [{"role": "user", "content": "Hi"}]}
        usage = {
            "input_tokens": 9,
            "cache_creation_input_tokens": 5000,
            "cache_read_input_tokens": 0,
        }
        yield make_log_line(time=time, feature="=SUM(A1)", request=request, usage=usage)


def test_reimported_export_has_same_totals_and_findings(cli_runner, tmp_path):
    result = cli_runner.run(
        "import", "-", input=encode_jsonl(*make_timestamped_prompt_lines()).decode()
    )
    assert (result.returncode, remove_progress_lines(result.stderr)) == (0, "")
    expected_outputs = cli_runner.run_json("report"), cli_runner.run_json("why")
    assert "prefix_changed" in [finding["cause"] for finding in expected_outputs[1]["findings"]]
    export_paths = [tmp_path / "out.jsonl.gz", tmp_path / "out.csv"]
    for path in export_paths:
        assert cli_runner.run_json("export", path)["calls"] == 12
    other_environment = {"CACHEWATCH_DATA": str(tmp_path / "elsewhere")}
    assert cli_runner.run_json("import", export_paths[0], **other_environment)["new_calls"] == 12
    assert (
        cli_runner.run_json("report", **other_environment),
        cli_runner.run_json("why", **other_environment),
    ) == expected_outputs
    with closing(CallStore.open(cli_runner.data_directory)) as store:
        original_calls = read_stored_calls(store)
        assert import_into_store(store, *export_paths).new_call_count == 0
        assert read_stored_calls(store) == original_calls
    rows = list(csv.DictReader(export_paths[1].read_text().splitlines()))
    assert rows[0]["feature"] == "'=SUM(A1)"


def test_large_file_is_imported_and_exported_through_server(cli_runner, tmp_path):
    """The file is parsed in a worker process, and calls with one timestamp span two pages."""
    call_count = PAGE_CALL_COUNT + 500
    lines = [
        make_log_line(note="x" * (MIN_WORKER_INPUT_BYTES // call_count)) for _ in range(call_count)
    ]
    log_path = write_file(
        tmp_path / "calls.jsonl",
        encode_jsonl(*lines, make_log_line(feature="x" * 5000)) + b"oops\n",
    )
    server = cli_runner.start_server()
    result = cli_runner.run("import", log_path, "--json")
    assert (result.returncode, json.loads(result.stdout)["new_calls"]) == (2, call_count)
    assert f"{log_path}:{call_count + 1}: " in result.stderr
    assert f"{log_path}:{call_count + 2}: not a JSON object" in result.stderr
    assert server.get_report()["total"]["cache_read_tokens"] == 8000 * call_count
    cli_runner.run_json("export", tmp_path / "out.parquet")
    table = parquet.read_table(tmp_path / "out.parquet")
    assert sorted(table["id"].to_pylist()) == sorted(line["id"] for line in lines)
    assert table["time"][0].as_py().isoformat() == format_time(NOON_US)


def test_codex_session_parents_persist_between_imports(cli_runner, tmp_path):
    sessions = [("root", None, 0, 1), ("child", "root", 900, 2), ("grandchild", "child", 1800, 3)]
    paths = [
        write_file(tmp_path / session[0], encode_jsonl(*make_codex_rollout(*session)))
        for session in sessions
    ]
    assert cli_runner.run_json("import", *paths[:2])["new_calls"] == 2
    assert cli_runner.run_json("import", paths[2])["new_calls"] == 1


def test_real_pi_sessions_match_reference_savings(cli_runner):
    cli_runner.run_json(
        "import", *(require_shared_data(f"traces/pi_{number}.jsonl.gz") for number in (1, 2))
    )
    rows = cli_runner.run_json("report", "--by", "model")["rows"]
    assert {row["model"]: round(row["saved_usd"], 4) for row in rows} == {
        "claude-sonnet-4-5": 113.4974,
        "claude-opus-4-5": 244.0149,
    }


def test_import_limits_and_escapes_printed_errors(cli_runner, tmp_path):
    log_path = write_file(
        tmp_path / "\x1b[2Jlog", encode_jsonl(make_log_line()) + b"the secret plan\n" * 50
    )
    result = cli_runner.run("import", log_path)
    assert result.returncode == 2
    assert "Imported 1 new call " in result.stdout
    assert result.stdout.endswith("50 errors. All valid records were imported.\n")
    assert "and 30 more" in result.stderr
    assert "secret" not in result.stderr and "\x1b" not in result.stderr


def test_import_without_valid_records_reports_no_calls_imported(cli_runner, tmp_path):
    log_path = write_file(tmp_path / "calls.jsonl", encode_jsonl(make_log_line(time="invalid")))
    result = cli_runner.run("import", log_path)
    assert result.returncode == 2
    assert result.stdout == "1 error. No calls were imported.\n"


def test_import_of_duplicates_and_an_error_reports_valid_records_imported(cli_runner, tmp_path):
    log_path = write_file(tmp_path / "calls.jsonl", encode_jsonl(make_log_line()) + b"invalid\n")
    cli_runner.run("import", log_path)
    result = cli_runner.run("import", log_path)
    assert result.stdout.splitlines()[1:] == [
        "Duplicate records of stored calls: 1",
        "1 error. All valid records were imported.",
    ]
