"""A queue in the `inbox` table, from the receivers to the process that holds the writer lease."""

import logging
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

import msgspec
import pyarrow as pa

from cachewatch.call import Call, DroppedCalls, get_now_us
from cachewatch_ingest.store.arrow_rows import to_calls
from cachewatch_ingest.store.call_store import CallStore
from cachewatch_ingest.store.clickhouse.connection import ClickHouseConnection
from cachewatch_ingest.store.clickhouse.connection_config import parse_database_url
from cachewatch_ingest.store.clickhouse.sql_compiler import quote_string
from cachewatch_ingest.store.hash_key import compute_key_checksum
from cachewatch_ingest.store.validation import CallValidator, ValidatedBatch, to_dropped_calls

_QUEUE_TABLE: Final = "inbox"
# `calls` is a message's call count, and `parcel` is the encoded `_QueueMessage`.
_COLUMNS_SQL: Final = "id String, calls Int64, parcel String CODEC(ZSTD(1))"
_BATCH_CALL_COUNT: Final = 20_000
_DELETE_INTERVAL_S: Final = 60

_log: Final = logging.getLogger(__name__)


class _QueueMessage(
    msgspec.Struct,
    rename={"key_checksum": "key_check", "dropped_calls": "losses", "is_backfill": "any_time"},
):
    key_checksum: bytes
    calls: list[Call] = []
    dropped_calls: list[DroppedCalls] = []
    is_backfill: bool = False


class IngestQueue:
    """The producer, used by a receiver. It is stateless, so any number of receivers can run."""

    def __init__(self, url: str, hash_key: str) -> None:
        self._connection = ClickHouseConnection(parse_database_url(url))
        self.validator = CallValidator(hash_key.encode())
        self._key_checksum = compute_key_checksum(hash_key)
        _create_queue_table(self._connection)

    def add_validated_batches(
        self, batches: Sequence[ValidatedBatch], *, is_backfill: bool = False
    ) -> int:
        """Enqueue `batches` durably and return their call count.

        Cardinality limits are enforced later, by the consumer's store.
        """
        calls = [*to_calls(batch.rows) for batch in batches]
        dropped_calls = [*batch.dropped_calls for batch in batches]
        self._enqueue_message(_QueueMessage(self._key_checksum, calls, dropped_calls, is_backfill))
        return len(calls)

    def check_connection(self) -> None:
        qualified_table = self._connection.ddl.qualify_table_name(_QUEUE_TABLE)
        self._connection.fetch_rows(f"SELECT id FROM {qualified_table} LIMIT 1")

    def close(self) -> None:
        self._connection.close()

    def _enqueue_message(self, message: _QueueMessage) -> None:
        if not (message.calls or message.dropped_calls):
            return
        row = {
            "id": [f"{get_now_us()}-{secrets.token_hex(8)}"],
            "calls": [len(message.calls)],
            "parcel": [msgspec.msgpack.encode(message)],
        }
        is_cluster = self._connection.config.cluster is not None
        self._connection.insert_rows(
            _QUEUE_TABLE, pa.table(row), {"insert_quorum_parallel": 1} if is_cluster else None
        )


class IngestQueueConsumer:
    """Delivers at least once: a message is deleted after its commit, which is idempotent."""

    def __init__(self, connection: ClickHouseConnection, store: CallStore, hash_key: str) -> None:
        _create_queue_table(connection)
        self._connection = connection
        self._qualified_table = connection.ddl.qualify_table_name(_QUEUE_TABLE)
        self._store = store
        self._observed_key_checksums = {compute_key_checksum(hash_key)}
        self._consumed_ids: set[str] = set()  # Stored, but not yet deleted from the queue.
        self._next_delete_s = 0.0
        self._consume_lock = threading.Lock()
        #: The number of calls that were not yet stored at the last poll.
        self.pending_call_count = 0

    def consume_pending(self) -> None:
        with self._consume_lock:
            pending_rows = self._connection.fetch_rows(
                f"SELECT id, calls FROM {self._qualified_table} "
                f"WHERE id NOT IN {_build_array_sql(self._consumed_ids)} ORDER BY id"
            )
            self.pending_call_count = sum(call_count for _, call_count in pending_rows)
            for message_ids, call_count in _group_into_batches(pending_rows):
                self._store_messages(message_ids)
                self._consumed_ids.update(message_ids)
                self.pending_call_count -= call_count
                self._delete_consumed_if_due()
            self._delete_consumed_if_due()

    def _store_messages(self, message_ids: list[str]) -> None:
        rows = self._connection.fetch_rows(
            f"SELECT id, parcel FROM {self._qualified_table} "
            f"WHERE id IN {_build_array_sql(message_ids)} ORDER BY id",
            {"parcel": "bytes"},
        )
        messages = [self._decode_message(*row) for row in rows]
        dropped_calls = [*message.dropped_calls for message in messages]
        for is_backfill in (False, True):
            calls = [*message.calls for message in messages if message.is_backfill is is_backfill]
            rejections = self._store.add_calls(calls, is_backfill=is_backfill).rejections
            if is_backfill:  # The client already has its response, so count these as dropped.
                dropped_calls += to_dropped_calls(calls, rejections)
        self._store.add_dropped_calls(dropped_calls)

    def _decode_message(self, message_id: str, data: bytes) -> _QueueMessage:
        try:
            message = msgspec.msgpack.decode(data, type=_QueueMessage)
        except msgspec.DecodeError:
            reason = "unreadable batch from a receiver"
            record = DroppedCalls(message_id, get_now_us(), "unknown", reason, 1)
            return _QueueMessage(b"", dropped_calls=[record])
        if message.key_checksum not in self._observed_key_checksums:
            self._observed_key_checksums.add(message.key_checksum)
            _log.warning(
                "A receiver has a different CACHEWATCH_HASH_KEY from this process. Prompts hashed "
                "with different keys never match, so set the same key for every process."
            )
        return message

    def _delete_consumed_if_due(self) -> None:
        """Delete consumed messages at most once per `_DELETE_INTERVAL_S`: a DELETE is expensive."""
        if self._consumed_ids and time.monotonic() >= self._next_delete_s:
            self._next_delete_s = time.monotonic() + _DELETE_INTERVAL_S
            condition = f"id IN {_build_array_sql(self._consumed_ids)}"
            delete_sql = self._connection.ddl.build_delete_sql(_QUEUE_TABLE, condition)
            self._connection.execute_sql(delete_sql)
            self._consumed_ids.clear()


def _create_queue_table(connection: ClickHouseConnection) -> None:
    create_sql = connection.ddl.build_merge_tree_sql(_QUEUE_TABLE, _COLUMNS_SQL, "ORDER BY id")
    connection.create_table(_QUEUE_TABLE, [create_sql])


def _build_array_sql(message_ids: Iterable[str]) -> str:
    return f"[{', '.join(map(quote_string, message_ids))}]"


def _group_into_batches(rows: list[tuple[str, int]]) -> Iterator[tuple[list[str], int]]:
    """Group `(message_id, call_count)` rows, and yield each batch's ids and total call count."""
    message_ids: list[str] = []
    batch_call_count = 0
    for message_id, call_count in rows:
        message_ids.append(message_id)
        batch_call_count += call_count
        if batch_call_count >= _BATCH_CALL_COUNT:
            yield message_ids, batch_call_count
            message_ids, batch_call_count = [], 0
    if message_ids:
        yield message_ids, batch_call_count
