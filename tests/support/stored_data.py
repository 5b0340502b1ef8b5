"""Loaders for the fixtures in `tests/data/format-1-alerts`, and an assertion on their output."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "data" / "format-1-alerts"


def extract_fixture(engine, output_directory):
    """Write `data/`, `cachewatch.toml` and, for chdb, `chdb/` to `output_directory`."""
    with tarfile.open(FIXTURE_DIRECTORY / f"{engine}.tar.zst") as archive:
        archive.extractall(output_directory)
    shutil.copy(FIXTURE_DIRECTORY / "cachewatch.toml", output_directory)


def load_expected(engine):
    """Return the JSON output recorded by the cachewatch version that wrote the fixture."""
    return json.loads((FIXTURE_DIRECTORY / f"{engine}.json").read_text())


def assert_contains(actual, expected, path="$"):
    """Assert equality, except that a dict at any depth of `actual` may have additional keys."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), path
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} is {actual}, expected {expected}"
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        # The order in which a database adds floats is not fixed.
        comparable = pytest.approx(expected, rel=1e-9) if isinstance(expected, float) else expected
        assert actual == comparable, f"{path} is {actual!r}, expected {expected!r}"
