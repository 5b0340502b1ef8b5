"""A `CallStore` on ClickHouse, with the consumer of the receivers' ingest queue."""

import logging
from typing import Final

from cachewatch_ingest.store.call_store import CallStore
from cachewatch_ingest.store.clickhouse.database import ClickHouseDatabase
from cachewatch_ingest.store.clickhouse.ingest_queue import IngestQueueConsumer
from cachewatch_ingest.store.hash_key import compute_key_checksum

_KEY_CHECKSUM_STATE_NAME: Final = "key check"

_log: Final = logging.getLogger(__name__)


class ClickHouseCallStore(CallStore):
    def __init__(self, url: str, hash_key: str, server_url: str | None = None) -> None:
        """A server passes its `server_url`, which other processes report in their lease error."""
        db = ClickHouseDatabase(url, server_url)
        self.lease = db.lease
        try:
            super().__init__(db, hash_key)
            self.queue_consumer = IngestQueueConsumer(db.connection, self, hash_key)
            self._check_hash_key(hash_key, is_server=server_url is not None)
        except BaseException:
            db.close()
            raise

    def _check_hash_key(self, hash_key: str, *, is_server: bool) -> None:
        """Warn if `hash_key` has changed. It is not in the database, so a new host can lack it."""
        stored_checksum = self.get_state(_KEY_CHECKSUM_STATE_NAME)
        checksum = compute_key_checksum(hash_key)
        if stored_checksum == checksum:
            return
        if stored_checksum:
            _log.warning(
                "The stored prompts were hashed with a different key, so new prompts cannot be "
                "compared with them. Set CACHEWATCH_HASH_KEY to the original key on every host."
            )
        if is_server or not stored_checksum:
            self.put_state(_KEY_CHECKSUM_STATE_NAME, checksum)
