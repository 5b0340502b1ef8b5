"""`cachewatch whatif`."""

import json

from tests.support.calls import make_log_line


def test_whatif_recommends_ttl_for_imported_calls(cli_runner, tmp_path):
    usage = {
        "input_tokens": 500,
        "cache_read_input_tokens": 0,
        "cache_creation_input_tokens": 20_000,
    }
    lines = [
        make_log_line(
            time=f"2026-12-07T{index // 5:02}:{index % 5 * 12:02}:00Z",
            prompt_hash="9f2c",
            usage=usage,
        )
        for index in range(50)
    ]
    (tmp_path / "calls.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert cli_runner.run("import", "calls.jsonl").returncode == 0

    (result,) = cli_runner.run_json("whatif", "--latest", 40)["features"]
    assert (result["feature"], result["recommended"], result["calls"]) == ("reply", "1h", 40)
    assert result["first_call_at"].startswith("2026-12-07T02:00:00")
    assert "reused within 1h in 98% of calls" in cli_runner.run("whatif").stdout


def test_whatif_replays_trace_file(cli_runner, tmp_path):
    lines = [
        {"timestamp": time_ms, "input_length": 600, "hash_ids": [1, 2]} for time_ms in (0, 600_000)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = cli_runner.run_json("whatif", "--trace", "trace.jsonl")
    assert [row["hit_tokens"] for row in result["lifetimes"]] == [0, 600, 600, 600, 600]
