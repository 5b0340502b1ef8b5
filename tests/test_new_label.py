"""Follow the steps for a new label in docs/architecture.md, on a copy of the source."""

import csv
import re
import shutil
from importlib.util import find_spec

import pytest

from tests.support.calls import make_log_line
from tests.support.environment import PROJECT_DIRECTORY, require_dependency
from tests.support.file_imports import encode_jsonl, write_file
from tests.support.stored_data import extract_fixture

# Each edit inserts text after the first match of a pattern.
EDITS = (
    # Not the last field, so the order of `Call` differs from that of the stored columns.
    ("cachewatch/call.py", r"    feature: Label.*\n", "    team: Label | None = None\n"),
    (
        "cachewatch/dimensions.py",
        r'    Dimension\("prompt_hash"\),\n',
        '    Dimension("team", 2, is_filter=True),\n',
    ),
    (
        "cachewatch_ingest/store/migrations.py",
        r"STORE_MIGRATIONS: .*\n",
        'STORE_MIGRATIONS += (lambda db: db.add_column("calls", "team", String),)\n',
    ),
    (
        "cachewatch_ingest/files/call_log_line.py",
        r"    feature: str \| None = None\n",
        "    team: str | None = None\n",
    ),
    ("cachewatch_ingest/files/call_log_line.py", r"    call = Call\(\n", "team=line.team,\n"),
)


def copy_source_with_team_label(output_directory):
    for package in ("collector/cachewatch", "ingest/cachewatch_ingest"):
        source = PROJECT_DIRECTORY / package
        shutil.copytree(source, output_directory / source.name)
    for name, pattern, insertion in EDITS:
        path = output_directory / name
        text, match_count = re.subn(pattern, rf"\g<0>{insertion}", path.read_text(), count=1)
        assert match_count, f"{pattern} is not in {name}"
        path.write_text(text)


@pytest.mark.parametrize("engine", ["duckdb", "chdb"])
def test_new_label_is_migrated_limited_filtered_grouped_and_exported(cli_runner, tmp_path, engine):
    extract_fixture(engine, tmp_path)
    if engine == "chdb":
        require_dependency(find_spec("chdb"), "chdb is not installed")
        cli_runner.env["CACHEWATCH_DATABASE_URL"] = f"chdb://{tmp_path}/chdb?database=cachewatch"
    stored_call_count = cli_runner.run_json("report")["total"]["calls"]
    copy_source_with_team_label(tmp_path / "source")
    cli_runner.env["PYTHONPATH"] = str(tmp_path / "source")

    teams = ("search", "search", "support", "past-the-limit")
    usage = {"input_tokens": 5, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 9000}
    lines = (make_log_line(service="new", team=team, usage=usage) for team in teams)
    imported = cli_runner.run("import", write_file(tmp_path / "log.jsonl", encode_jsonl(*lines)))
    assert "`team`" in imported.stdout + imported.stderr

    rows = cli_runner.run_json("report", "--by", "team")["rows"]
    expected = {None: stored_call_count, "search": 2, "support": 1}
    assert {row["team"]: row["calls"] for row in rows} == expected
    findings = cli_runner.run_json("why", "--team", "search")["findings"]
    assert sum(finding["calls"] for finding in findings) == 2
    cli_runner.run_json("export", "calls.csv", "--team", "support")
    (row,) = csv.DictReader((tmp_path / "calls.csv").read_text().splitlines())
    assert (row["team"], row["service"], row["feature"]) == ("support", "new", "reply")
