"""The open store and the services that use it, in the process that locks the data directory."""

from functools import cached_property
from pathlib import Path
from typing import cast

from cachewatch.cache_rules import CacheRules
from cachewatch.paths import get_spool_directory
from cachewatch_analysis.prices import PriceResolver
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_app.errors import UserError
from cachewatch_app.settings import AppSettings, reveal_secret
from cachewatch_ingest.spool_consumer import consume_spool
from cachewatch_ingest.store import CallStore
from cachewatch_ingest.store.hash_key import HASH_KEY_FILE, load_or_create_secret
from cachewatch_ingest.store.transfer import is_transfer_incomplete

# Lazy, because most commands need neither.
lazy from cachewatch_alerts.service import AlertService
lazy from cachewatch_ingest.store.clickhouse.call_store import ClickHouseCallStore


def open_store(settings: AppSettings, server_url: str | None = None) -> CallStore:
    """Open the store that `settings` configures. The caller must hold the data directory lock."""
    hash_key, database_url = reveal_secret(settings.hash_key), reveal_secret(settings.database_url)
    if not database_url:
        return CallStore.open(settings.data, hash_key)
    hash_key = hash_key or load_or_create_secret(settings.data / HASH_KEY_FILE)
    return ClickHouseCallStore(database_url, hash_key, server_url)


class AppContext:
    def __init__(self, settings: AppSettings, server_url: str | None = None) -> None:
        self.settings = settings
        self.dashboard_url = (
            settings.public_url or server_url or f"http://127.0.0.1:{settings.port}"
        )
        self.spool_directory: Path = get_spool_directory(settings.data)
        self.store = open_store(settings, self.dashboard_url if server_url else None)
        # `store` if it is on ClickHouse, which adds a lease and a queue of calls from receivers.
        self.clickhouse_store = (
            cast("ClickHouseCallStore", self.store) if settings.database_url else None
        )
        if self.clickhouse_store and is_transfer_incomplete(self.store):
            self.store.close()
            raise UserError("A move to this database was interrupted. Run `cachewatch move` again.")
        self.analysis_context = AnalysisContext(
            self.store,
            PriceResolver(settings.prices, settings.aliases),
            CacheRules(settings.cache_rules),
        )

    @cached_property
    def alert_service(self) -> AlertService:
        return AlertService(self.analysis_context, self.settings.alerts, self.dashboard_url)

    def ingest_pending_calls(self) -> None:
        consume_spool(self.store, self.spool_directory)
        if self.clickhouse_store:
            self.clickhouse_store.queue_consumer.consume_pending()

    def close(self) -> None:
        try:
            if "alert_service" in vars(self):
                self.alert_service.close()
        finally:
            self.store.close()
