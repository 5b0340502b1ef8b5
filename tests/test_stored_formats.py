"""Databases and spools from earlier cachewatch versions open without data loss.

The fixture files in `tests/data` must never change.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest

FIXTURE_DIRECTORIES = sorted(
    path.parent for path in Path(__file__).parent.glob("data/format-*/expected.json")
)


def select_expected_keys(rows, expected_rows):
    return [{key: row[key] for key in expected_rows[0]} for row in rows]


@pytest.mark.parametrize("fixture_directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name)
def test_server_reads_stored_calls_findings_alerts_and_dropped_calls(cli_runner, fixture_directory):
    expected = json.loads((fixture_directory / "expected.json").read_text())
    shutil.copytree(fixture_directory / "data", cli_runner.data_directory)
    compressed_path = cli_runner.data_directory / "cachewatch.duckdb.gz"
    compressed_path.with_suffix("").write_bytes(gzip.decompress(compressed_path.read_bytes()))
    shutil.copy(fixture_directory / "cachewatch.toml", cli_runner.working_directory)
    server = cli_runner.start_server()

    rows = server.get_report(by="service,version")["rows"]
    assert select_expected_keys(rows, expected["rows"]) == expected["rows"]
    findings = server.http.get("/api/why").json()["findings"]
    assert select_expected_keys(findings[:1], [expected["finding"]]) == [expected["finding"]]
    alerts = server.http.get("/api/alerts").json()["alerts"]
    assert select_expected_keys(alerts, expected["alerts"]) == expected["alerts"]
    metrics = server.http.get("/metrics").text
    assert all(line in metrics for line in expected["losses"])
    assert server.log_path.read_text().count("\n") == 1, "the server logged a warning or an error"
