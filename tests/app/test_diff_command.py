"""`cachewatch diff`."""

import json

import pytest


def make_request(time):
    text = f"Café time: {time}\n" + "rule" * 2000
    return {
        "model": "claude-sonnet-4-5",
        "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}],
        "messages": [{"role": "user", "content": "Hello"}],
    }


def test_diff_reports_location_text_and_cost_for_utf8_and_utf16_files(cli_runner, tmp_path):
    first, second = (
        make_request("2026-12-07T09:00:00Z"),
        {"request": make_request("2026-12-07T09:00:41Z")},
    )
    (tmp_path / "a.json").write_text(json.dumps(first, ensure_ascii=False), "utf-8-sig")
    (tmp_path / "b.json").write_text(json.dumps(second, indent=4), "utf-16", newline="\r\n")

    result = cli_runner.run_json("diff", "a.json", "b.json")
    assert (result["where"], result["change"], result["character"]) == ("system", "timestamp", 29)
    assert result["lost_share"] > 0.99
    assert result["lost_usd_per_call"] == pytest.approx(2008 * (3.75 - 0.30) / 1e6)
    assert (
        "B: Café time: 2026-12-07T09:00:41Z\\nrule"
        in cli_runner.run("diff", "a.json", "b.json").stdout
    )
    assert not cli_runner.data_directory.exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b'{\n"messages": [,]}', "line 2, column 14: not valid JSON"),
        (b"[]", "a request body must be a JSON object"),
        (b'{"usage": {}}', "request: has no messages"),
        ('{"input": "café"}'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_diff_error_names_invalid_file_and_cause(cli_runner, tmp_path, content, cause):
    (tmp_path / "a.json").write_text(json.dumps(make_request("noon")))
    if content:
        (tmp_path / "b.json").write_bytes(content)
    result = cli_runner.run("diff", "a.json", "b.json")
    assert result.returncode == 2
    assert result.stderr.startswith(f"b.json: {cause}")
