"""Pytest configuration and the fixtures that all test directories share.

Fixtures import slow modules locally: pytest's fixture scan would resolve a `lazy import` at once.
"""

import os
import shutil
import socket
import subprocess
from contextlib import closing, suppress

import httpx2
import pytest
from hypothesis import HealthCheck, settings

from tests.support.environment import PROJECT_DIRECTORY, require_dependency
from tests.support.processes import CliRunner, wait_until

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "duckdb_only: too slow or redundant on ClickHouse")


def pytest_generate_tests(metafunc):
    """Run the store, analysis and alert tests on both engines, unless marked `duckdb_only`."""
    is_engine_test = metafunc.definition.path.parent.name in ("analysis", "alerts") or (
        metafunc.definition.path.name in ("test_database.py", "test_store.py", "test_views.py")
    )
    is_duckdb_only = metafunc.definition.get_closest_marker("duckdb_only") is not None
    if "engine" in metafunc.fixturenames and is_engine_test and not is_duckdb_only:
        metafunc.parametrize("engine", ["duckdb", "clickhouse"])


@pytest.fixture
def engine():
    return "duckdb"


@pytest.fixture(scope="session")
def clickhouse_databases(tmp_path_factory):
    from tests.support.clickhouse import ClickHouseDatabaseFactory

    with closing(ClickHouseDatabaseFactory(tmp_path_factory.mktemp("chdb"))) as factory:
        yield factory


@pytest.fixture
def clickhouse_url(clickhouse_databases):
    with clickhouse_databases.create_empty_database() as url:
        yield url


@pytest.fixture
def store(request, engine, tmp_path):
    from cachewatch_ingest.store import CallStore
    from cachewatch_ingest.store.clickhouse.call_store import ClickHouseCallStore

    if engine == "duckdb":
        call_store = CallStore.open(tmp_path / "store")
    else:
        call_store = ClickHouseCallStore(
            request.getfixturevalue("clickhouse_url"), "a key for tests"
        )
    with closing(call_store):
        yield call_store


@pytest.fixture
def analysis_context(store):
    from cachewatch_analysis.query_context import AnalysisContext

    return AnalysisContext(store)


@pytest.fixture
def cli_runner(tmp_path):
    """A runner of commands and servers as subprocesses, on an empty data directory."""
    with closing(CliRunner(tmp_path)) as runner:
        yield runner


@pytest.fixture
def browser():
    """Chromium. Function-scoped, because `asyncio.run` fails while Playwright's loop is running."""
    from playwright.sync_api import sync_playwright

    executable = require_dependency(
        shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium is not on PATH"
    )
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=offline_flags)


@pytest.fixture
def llama_server(tmp_path):
    """The base URL of a real llama-server with an empty prefix cache."""
    tools_directory = PROJECT_DIRECTORY / ".tools"
    model_path = tools_directory / "model.gguf"
    local_executable = shutil.which("llama-server", path=tools_directory / "llama/bin")
    executable = local_executable or shutil.which("llama-server")
    require_dependency(
        executable and model_path.exists(), "llama-server or its model is missing: run `make llama`"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} -c 8192 -np 1 -t 1 --offline --no-webui".split()
    with (tmp_path / "llama.log").open("wb") as log:
        process = subprocess.Popen([executable, "-m", model_path, *options], stdout=log, stderr=log)

    def is_ready():
        assert process.poll() is None, (tmp_path / "llama.log").read_text()
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/health", trust_env=False).is_success

    try:
        wait_until(is_ready)
        yield url
    finally:
        process.kill()
        process.wait()
