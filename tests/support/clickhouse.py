"""Temporary ClickHouse databases, in chdb or on the server at CACHEWATCH_TEST_CLICKHOUSE_URL."""

import os
import secrets
from contextlib import contextmanager
from importlib.util import find_spec
from urllib.parse import urlsplit

from cachewatch_ingest.store.clickhouse.connection import ClickHouseConnection
from cachewatch_ingest.store.clickhouse.connection_config import parse_database_url
from tests.support.environment import require_dependency

SERVER_URL = os.environ.get("CACHEWATCH_TEST_CLICKHOUSE_URL")


class ClickHouseDatabaseFactory:
    """Create one instance per test process, because a process can run only one chdb engine."""

    def __init__(self, chdb_directory):
        require_dependency(SERVER_URL or find_spec("chdb"), "chdb is not installed")
        self._chdb_directory = chdb_directory
        # This connection keeps the engine running between tests.
        self._connection = ClickHouseConnection(
            parse_database_url(SERVER_URL or self._build_url("default"))
        )

    @contextmanager
    def create_empty_database(self):
        """Yield the URL of a new database, and drop the database on exit."""
        name = f"cachewatch_test_{secrets.token_hex(6)}"
        try:
            yield self._build_url(name)
        finally:
            cluster = self._connection.config.cluster
            cluster_clause = f" ON CLUSTER `{cluster}`" if cluster else ""
            self._connection.execute_sql(f"DROP DATABASE IF EXISTS {name}{cluster_clause} SYNC")

    def close(self):
        self._connection.close()

    def _build_url(self, database):
        if SERVER_URL:
            return urlsplit(SERVER_URL)._replace(path=f"/{database}").geturl()
        return f"chdb://{self._chdb_directory}?database={database}"
