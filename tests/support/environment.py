"""Project paths, and checks for the external programs and data that tests depend on."""

import os
from pathlib import Path

import pytest

PROJECT_DIRECTORY = Path(__file__).parents[2]
SHARED_DIRECTORY = PROJECT_DIRECTORY.parent / "shared"


def require_dependency(dependency, reason):
    """Return `dependency` if it is truthy. Otherwise skip the test with `reason`; in CI, fail."""
    if dependency:
        return dependency
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require_shared_data(name):
    path = SHARED_DIRECTORY / "data" / name
    require_dependency(path.exists(), f"the reference data ../shared/data/{name} is missing")
    return path
