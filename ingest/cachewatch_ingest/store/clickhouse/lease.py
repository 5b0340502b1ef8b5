"""The writer lease, which allows one process at a time to write to a ClickHouse store.

Each lease has a term number. If several processes claim the next term, ClickHouse keeps only the
first insert, because all have the same deduplication token. Expiry uses the database's clock.
"""

import logging
import secrets
import socket
import threading
import time
from typing import Final, NamedTuple

from cachewatch_ingest.errors import StoreError
from cachewatch_ingest.store.clickhouse.connection import ClickHouseConnection
from cachewatch_ingest.store.clickhouse.sql_compiler import quote_string

LEASE_DURATION_S: Final = 30.0
_RENEWALS_PER_LEASE: Final = 10
_SAFE_FRACTION: Final = 2 / 3  # The rest of the lease duration is a margin for in-flight writes.
_LEASES_TABLE: Final = "leases"
_COLUMNS_SQL: Final = "term Int64, holder String, server_url String, turn Int64, expires_us Int64"
_NOW_US_SQL: Final = "toUnixTimestamp64Micro(now64(6))"
_PROCESS_ID: Final = f"{socket.gethostname()}/{secrets.token_hex(8)}"

_log: Final = logging.getLogger(__name__)


class _LeaseRecord(NamedTuple):
    term: int = 0
    holder: str = ""
    server_url: str = ""
    write_count: int = 0  # The column `turn`. It increases with each write of the holder.
    is_unexpired: bool = False


class WriterLease:
    """Acquires the lease on construction, and renews it in a background thread.

    The constructor waits for a running command to finish or a dead holder's lease to expire. It
    raises `StoreError` if a running server holds the lease.
    """

    def __init__(
        self, connection: ClickHouseConnection, server_url: str | None, lease_duration_s: float
    ) -> None:
        self._connection = connection
        self._qualified_table = connection.ddl.qualify_table_name(_LEASES_TABLE)
        self._server_url = server_url or ""
        self._duration_s = lease_duration_s
        self._holder_id = f"{_PROCESS_ID}/{secrets.token_hex(8)}"
        self._term = self._write_count = 0
        self._valid_until_s = 0.0
        self._stop_event = threading.Event()
        #: True once another process has taken the lease, so this one's cached state is stale.
        self.is_lost = False
        create_sql = connection.ddl.build_merge_tree_sql(
            _LEASES_TABLE, _COLUMNS_SQL, "ORDER BY (term, holder)", "turn"
        )
        connection.create_table(_LEASES_TABLE, [create_sql])
        self._acquire_lease()
        self._renewal_thread = threading.Thread(
            target=self._run_renewal_loop, name="lease", daemon=True
        )
        self._renewal_thread.start()

    def check_held(self) -> None:
        if not self._is_valid():
            database_name = self._connection.config.display_name
            raise StoreError(f"This process's writer lease on {database_name} has expired.")

    def close(self) -> None:
        self._stop_event.set()
        self._renewal_thread.join()
        try:
            if self._is_valid():
                self._insert_record(self._term, 0)
        except StoreError as error:
            _log.warning("The writer lease could not be released and will expire. %s", error)
        self._valid_until_s = 0

    def _acquire_lease(self) -> None:
        initial_record: _LeaseRecord | None = None
        while True:
            record = self._fetch_latest_record()
            if not self._is_held(record):
                if self._claim_term(record.term + 1):
                    return
            elif initial_record is None or initial_record.holder != record.holder:
                initial_record = record
                _log.warning(
                    "Waiting for cachewatch on %s to release the writer lease on %s",
                    record.holder.partition("/")[0],
                    self._connection.config.display_name,
                )
            elif record.server_url and record.write_count > initial_record.write_count:
                raise StoreError(self._format_conflict_message(record))
            time.sleep(self._duration_s / _RENEWALS_PER_LEASE / 10)

    def _is_held(self, record: _LeaseRecord) -> bool:
        # Only one process can open chdb, so there a holder in any other process must be dead.
        is_embedded = self._connection.config.directory is not None
        return record.is_unexpired and (record.holder.startswith(_PROCESS_ID) or not is_embedded)

    def _format_conflict_message(self, record: _LeaseRecord) -> str:
        advice = (
            "Start this server with --receiver-only, or stop the other one first."
            if self._server_url
            else "To use that server, set CACHEWATCH_ENDPOINT to its URL and set CACHEWATCH_TOKEN."
        )
        return (
            f"The cachewatch server at {record.server_url} on {record.holder.partition('/')[0]} "
            f"already holds the writer lease on {self._connection.config.display_name}. {advice}"
        )

    def _run_renewal_loop(self) -> None:
        interval_s = self._duration_s / _RENEWALS_PER_LEASE
        while not (self.is_lost or self._stop_event.wait(interval_s)):
            try:
                self._renew_lease()
            except StoreError as error:
                _log.debug("The writer lease could not be renewed. %s", error)

    def _renew_lease(self) -> None:
        start_s = time.monotonic()
        if self._is_valid():
            self._insert_record(self._term, self._duration_s)
            if self._is_valid():
                self._extend_validity(start_s)
        elif (record := self._fetch_latest_record()).holder == self._holder_id:
            # Another process may be about to claim the next term, and only one claim succeeds.
            self._claim_term(record.term + 1)
        else:
            self.is_lost = True

    def _claim_term(self, term: int) -> bool:
        start_s = time.monotonic()
        dedup_settings = (
            f"SETTINGS insert_deduplicate = 1, insert_deduplication_token = 'term-{term}'"
        )
        self._insert_record(term, self._duration_s, dedup_settings)
        record = self._fetch_latest_record()
        if (record.term, record.holder) != (term, self._holder_id):
            return False
        self._term = term
        self._extend_validity(start_s)
        return True

    def _insert_record(self, term: int, duration_s: float, settings: str = "") -> None:
        self._write_count += 1
        self._connection.execute_sql(
            f"INSERT INTO {self._qualified_table} {settings} VALUES ({term}, "
            f"{quote_string(self._holder_id)}, {quote_string(self._server_url)}, "
            f"{self._write_count}, {_NOW_US_SQL} + {round(duration_s * 1e6)})"
        )

    def _fetch_latest_record(self) -> _LeaseRecord:
        rows = self._connection.fetch_rows(
            f"SELECT term, holder, server_url, turn, expires_us > {_NOW_US_SQL} "
            f"FROM {self._qualified_table} ORDER BY term DESC, turn DESC LIMIT 1"
        )
        return _LeaseRecord(*rows[0]) if rows else _LeaseRecord()

    def _extend_validity(self, start_s: float) -> None:
        self._valid_until_s = start_s + self._duration_s * _SAFE_FRACTION

    def _is_valid(self) -> bool:
        return time.monotonic() < self._valid_until_s
