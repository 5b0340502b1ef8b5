"""Import of Claude Code, Codex and pi logs, and of OTLP JSON files."""

import json
import tarfile
from contextlib import closing
from itertools import permutations

import pytest

from cachewatch.call import SECOND_US
from cachewatch_ingest.store import CallStore
from cachewatch_ingest.timestamps import format_time
from tests.support.calls import NOON_US
from tests.support.environment import require_shared_data
from tests.support.file_imports import (
    compute_call_totals,
    encode_jsonl,
    get_error_causes,
    import_into_store,
    read_files,
    read_stored_calls,
    write_file,
)


def format_offset_time(offset_s):
    return format_time(NOON_US + offset_s * SECOND_US)


@pytest.mark.parametrize(
    ("file_name", "expected_totals"),
    [
        ("claude_code_transcripts.tar.gz", (878, 60_832, 2_465_217, 36_970_931, 181_363)),
        ("pi_1.jsonl.gz", (439, 1_049, 4_296_232, 43_229_469, 83_156)),
        ("pi_2.jsonl.gz", (471, 3_689, 1_685_320, 54_693_675, 187_895)),
    ],
)
def test_real_agent_logs_match_reference_totals(store, file_name, expected_totals):
    path = require_shared_data(f"traces/{file_name}")
    assert import_into_store(store, path).errors == []
    assert import_into_store(store, path).new_call_count == 0
    assert compute_call_totals(read_stored_calls(store)) == expected_totals


@pytest.mark.parametrize("import_order", [("parent", "child"), ("child", "parent")])
@pytest.mark.parametrize(
    ("fork", "expected_totals"),
    [
        ("fork-a", (155, 1_703_587, 0, 13_549_696, 55_895)),
        ("fork-b", (194, 1_308_338, 0, 25_383_936, 109_637)),
    ],
)
def test_real_codex_forks_match_reference_totals(
    store, tmp_path, import_order, fork, expected_totals
):
    with tarfile.open(require_shared_data("traces/codex_rollouts.tar.gz")) as archive:
        archive.extractall(tmp_path / "logs", filter="data")
    for name in import_order:
        assert import_into_store(store, tmp_path / f"logs/{fork}/{name}.jsonl").errors == []
    assert compute_call_totals(read_stored_calls(store)) == expected_totals


def make_claude_code_transcript(session_id, start_s, cwd="/home/ada/my-shop", **message_fields):
    common_fields = {"sessionId": session_id, "cwd": cwd, "version": "2.1.0"}
    yield {
        "type": "user",
        "uuid": "u",
        "timestamp": format_offset_time(start_s),
        "message": {},
    } | common_fields
    for offset_s, output_tokens in ((3, 4), (5, 220)):
        usage = {"input_tokens": 6, "cache_read_input_tokens": 900, "output_tokens": output_tokens}
        response = {"id": "msg_1", "model": "claude-opus-4-5", "usage": usage} | message_fields
        line = {"type": "assistant", "parentUuid": "u", "requestId": "req_1", "message": response}
        yield line | common_fields | {"timestamp": format_offset_time(start_s + offset_s)}


def test_resumed_claude_code_session_is_deduplicated(store, tmp_path):
    log_directory = tmp_path / "-home-ada-my-shop"
    resumed_path = write_file(
        log_directory / "a.jsonl", encode_jsonl(*make_claude_code_transcript("resumed", 86_400))
    )
    original_path = write_file(
        log_directory / "b.jsonl",
        encode_jsonl(*make_claude_code_transcript("first", 0, "/home/ada/my-shop/src")),
    )
    assert import_into_store(store, resumed_path).new_call_count == 1
    assert import_into_store(store, original_path).new_call_count == 0
    (call,) = read_stored_calls(store)
    assert (call.feature, call.version, call.conversation) == ("my-shop", "2.1.0", "first")
    assert (call.start_us, call.duration_ms, call.output_tokens) == (NOON_US, 5000, 220)


def test_synthetic_claude_code_message_is_ignored(tmp_path):
    lines = make_claude_code_transcript("s", 0, model="<synthetic>", content="half an emoji \ud83d")
    calls, summary = read_files(write_file(tmp_path / "log", encode_jsonl(*lines)))
    assert (calls, summary.errors) == ([], [])


@pytest.mark.parametrize("cwd", [None, "C:\\Users\\ada\\shop"])
def test_feature_is_project_name_without_path(tmp_path, cwd):
    log_path = tmp_path / "-home-ada-shop/s/subagents/agent-1.jsonl"
    lines = (line | {"agentId": "1"} for line in make_claude_code_transcript("s", 0, cwd))
    (call,), _ = read_files(write_file(log_path, encode_jsonl(*lines)))
    assert (call.feature, call.conversation) == ("shop", "s/1")


def make_codex_rollout(session_id, parent_id, start_s, turn_count):
    meta = {
        "id": session_id,
        "forked_from_id": parent_id,
        "cwd": "/src/shop",
        "cli_version": "0.58.0",
    }
    yield {"type": "session_meta", "timestamp": format_offset_time(start_s), "payload": meta}
    yield {
        "type": "turn_context",
        "timestamp": format_offset_time(start_s),
        "payload": {"model": "gpt-5"},
    }
    turn_usage = {"input_tokens": 1000, "cached_input_tokens": 900, "output_tokens": 5}
    for turn in range(1, turn_count + 1):
        turn_start_s = start_s + 60 * turn
        for offset_s, item_type in ((0, "function_call_output"), (2, "function_call")):
            yield {
                "type": "response_item",
                "timestamp": format_offset_time(turn_start_s + offset_s),
                "payload": {"type": item_type},
            }
        total_usage = {name: token_count * turn for name, token_count in turn_usage.items()}
        for info in (
            None,
            *[{"last_token_usage": turn_usage, "total_token_usage": total_usage}] * 2,
        ):
            payload = {"type": "token_count", "info": info}
            yield {
                "type": "event_msg",
                "timestamp": format_offset_time(turn_start_s + 30),
                "payload": payload,
            }


def test_nested_codex_forks_are_deduplicated_in_any_file_order(tmp_path):
    sessions = [("root", None, 0, 1), ("child", "root", 900, 2), ("grandchild", "child", 1800, 3)]
    paths = [
        write_file(tmp_path / session_id, encode_jsonl(*make_codex_rollout(session_id, *arguments)))
        for session_id, *arguments in sessions
    ]
    unrelated_path = write_file(
        tmp_path / "unrelated", encode_jsonl(*make_codex_rollout("unrelated", None, 2700, 1))
    )
    for index, import_order in enumerate(list(permutations(paths))[::2]):
        with closing(CallStore.open(tmp_path / f"store{index}")) as store:
            import_into_store(store, *import_order, unrelated_path)
            calls = read_stored_calls(store)
        assert [(call.conversation, format_time(call.start_us)) for call in calls] == [
            ("root", format_offset_time(60)),
            ("child", format_offset_time(1020)),
            ("grandchild", format_offset_time(1980)),
            ("unrelated", format_offset_time(2760)),
        ]
    assert {
        (call.feature, call.version, call.uncached_tokens, call.duration_ms) for call in calls
    } == {("shop", "0.58.0", 100, 2000)}


def make_pi_session(session_id, logged_s):
    usage = {"input": 3, "output": 9, "cacheRead": 800, "cacheWrite": 50, "cacheWrite1h": 20}
    response = {"role": "assistant", "model": "claude-opus-4-5", "timestamp": NOON_US // 1000}
    yield {
        "type": "session",
        "version": 3,
        "id": session_id,
        "cwd": "/src/shop",
        "timestamp": format_offset_time(0),
    }
    for message_usage in (usage, dict.fromkeys(usage, 0)):
        message_fields = response | {"usage": message_usage, "stopReason": "aborted"}
        yield {
            "type": "message",
            "timestamp": format_offset_time(logged_s),
            "message": message_fields,
        }


def test_pi_fork_is_deduplicated(store, tmp_path):
    log_paths = [
        write_file(tmp_path / session_id, encode_jsonl(*make_pi_session(session_id, logged_s)))
        for session_id, logged_s in (("a", 4), ("b", 9000))
    ]
    assert sum(import_into_store(store, *log_paths).notes.values()) == 2
    (call,) = read_stored_calls(store)
    assert (call.feature, call.version, call.status) == ("shop", None, "aborted")
    assert (call.start_us, call.duration_ms, call.cache_write_1h_tokens) == (NOON_US, 4000, 20)


def test_call_line_of_another_agent_is_an_error(tmp_path):
    lines = [*make_codex_rollout("root", None, 0, 2), *make_claude_code_transcript("s", 0)]
    calls, summary = read_files(write_file(tmp_path / "concatenated", encode_jsonl(*lines)))
    assert len(calls) == 2
    assert list(get_error_causes(summary)) == [len(lines) - 1, len(lines)]


def test_import_reads_indented_and_line_delimited_otlp_files(store, tmp_path):
    capture_path = require_shared_data("otlp/otel-1.3b0-anthropic-warm.json")
    assert import_into_store(store, capture_path).new_call_count >= 1
    request = json.loads(capture_path.read_bytes())
    lines = encode_jsonl({"resourceMetrics": []}, request) + b'{"resourceSpans": 5}\n'
    summary = import_into_store(store, write_file(tmp_path / "collector.json", lines))
    assert (summary.new_call_count, list(get_error_causes(summary))) == (0, [3])
    assert summary.record_count >= 1
