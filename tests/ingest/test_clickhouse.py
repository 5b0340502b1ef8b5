"""ClickHouse-specific parts: transactions, writer lease, ingest queue, DDL, URLs and transfer."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from itertools import count

import pytest
from msgspec.structs import replace

from cachewatch.call import MINUTE_US, DroppedCalls
from cachewatch_ingest.store import CallStore, StoreError, schema
from cachewatch_ingest.store.clickhouse import connection as connection_module
from cachewatch_ingest.store.clickhouse.call_store import ClickHouseCallStore
from cachewatch_ingest.store.clickhouse.connection import ClickHouseConnection
from cachewatch_ingest.store.clickhouse.connection_config import parse_database_url
from cachewatch_ingest.store.clickhouse.database import ClickHouseDatabase
from cachewatch_ingest.store.clickhouse.ddl import DdlBuilder
from cachewatch_ingest.store.clickhouse.ingest_queue import IngestQueue
from cachewatch_ingest.store.clickhouse.lease import WriterLease
from cachewatch_ingest.store.clickhouse.sql_compiler import quote_string
from cachewatch_ingest.store.transfer import is_transfer_incomplete, transfer_store
from tests.support.calls import NOON_US, make_call
from tests.support.file_imports import read_stored_calls
from tests.support.processes import wait_until

HASH_KEY = "a key for tests"


def open_store(url):
    return closing(ClickHouseCallStore(url, HASH_KEY))


def count_physical_rows(store, table):
    connection = store.db.connection
    qualified_table = connection.ddl.qualify_table_name(table)
    ((row_count,),) = connection.fetch_rows(f"SELECT count() FROM {qualified_table}")
    return row_count


def fail_inserts(connection, monkeypatch, successful_insert_count):
    """Simulate a crash: every insert after the first `successful_insert_count` fails."""
    insert_rows, insert_counter = connection.insert_rows, count()

    def insert_or_fail(*arguments):
        if next(insert_counter) >= successful_insert_count:
            raise StoreError("simulated crash")
        insert_rows(*arguments)

    monkeypatch.setattr(connection, "insert_rows", insert_or_fail)


@pytest.mark.parametrize("successful_insert_count", [1, 2])
def test_interrupted_merge_is_rolled_back(clickhouse_url, monkeypatch, successful_insert_count):
    original, other_call = make_call(version=None), make_call(start_us=NOON_US + MINUTE_US)
    duplicate = replace(original, version="v1")
    with open_store(clickhouse_url) as store:
        store.add_calls([original])
        fail_inserts(store.db.connection, monkeypatch, successful_insert_count)
        with pytest.raises(StoreError, match="simulated crash"):
            store.add_calls([duplicate])
        assert read_stored_calls(store) == [original]
    with open_store(clickhouse_url) as store:
        store.add_calls([other_call])
        assert read_stored_calls(store) == [original, other_call]
        assert store.get_changes(0, store.seq).removed_hours_us == []
        store.add_calls([duplicate])
        assert read_stored_calls(store) == [duplicate, other_call]


def test_deleted_rows_are_purged_from_disk(clickhouse_url):
    with open_store(clickhouse_url) as store:
        for number in range(20):
            store.put_state("name", b"%d" % number)
        wait_until(lambda: count_physical_rows(store, "state") < 10)
        batch = [make_call(version=None) for _ in range(2000)]
        store.add_calls(batch)
        store.add_calls([replace(call, version="v1") for call in batch])
        wait_until(
            lambda: store.put_state("other", b"") or count_physical_rows(store, "calls") == 2000
        )
    with open_store(clickhouse_url) as store:
        assert store.get_state("name") == b"19"
        assert [call.version for call in read_stored_calls(store)] == ["v1"] * 2000


def test_drop_table_waits_for_running_purge(clickhouse_url, monkeypatch, caplog):
    purge_started, purge_allowed = threading.Event(), threading.Event()
    with open_store(clickhouse_url) as store, ThreadPoolExecutor(1) as executor:
        execute_sql = store.db.connection.execute_sql

        def execute_after_pause(sql):
            if sql.startswith("DELETE"):
                purge_started.set()
                assert purge_allowed.wait(30)
            execute_sql(sql)

        monkeypatch.setattr(store.db.connection, "execute_sql", execute_after_pause)
        wait_until(lambda: store.put_state("name", b"") or purge_started.is_set())
        drop_future = executor.submit(store.db.drop_table, schema.state)
        wait([drop_future], timeout=0.5)
        purge_allowed.set()
        drop_future.result()
    assert not caplog.records


def test_call_sent_to_two_receivers_is_stored_once(clickhouse_url, caplog):
    call, dropped_calls = (
        make_call(version=None),
        DroppedCalls("l", NOON_US, "shop", "queue full", 3),
    )
    with open_store(clickhouse_url) as store:
        for duplicate in (call, replace(call, version="v1")):
            with closing(IngestQueue(clickhouse_url, HASH_KEY)) as queue:
                batch = queue.validator([duplicate, make_call(id="bad", start_us=0)])
                batch.dropped_calls.append(dropped_calls)
                queue.add_validated_batches([batch])
            assert [rejection.index for rejection in batch.rejections] == [1]
        store.queue_consumer.consume_pending()
        assert read_stored_calls(store) == [replace(call, version="v1")]
        assert sorted(call_count for *_, call_count in store.count_dropped_calls()) == [1, 3]
        assert (count_physical_rows(store, "inbox"), caplog.text) == (0, "")
        with closing(IngestQueue(clickhouse_url, "another key")) as queue:
            backfill_batch = queue.validator([replace(call, start_us=NOON_US + 90 * MINUTE_US)])
            queue.add_validated_batches([backfill_batch], is_backfill=True)
        store.queue_consumer.consume_pending()
        assert len(read_stored_calls(store)) == 1
        assert "a different CACHEWATCH_HASH_KEY" in caplog.text


def test_store_warns_when_hash_key_differs(clickhouse_url, caplog):
    for key, expected_warning_count in ((HASH_KEY, 0), ("new", 1), ("new", 2), (HASH_KEY, 2)):
        ClickHouseCallStore(clickhouse_url, key).close()
        assert caplog.text.count("hashed with a different key") == expected_warning_count


@pytest.mark.parametrize(
    ("server_url", "expected_advice"),
    [("http://second", "--receiver-only"), (None, "CACHEWATCH_ENDPOINT")],
)
def test_lease_is_denied_while_server_holds_it(clickhouse_url, server_url, expected_advice):
    first_db = ClickHouseDatabase(clickhouse_url, "http://first", lease_duration_s=10)
    with closing(first_db), pytest.raises(StoreError, match=f"http://first .*{expected_advice}"):
        ClickHouseDatabase(clickhouse_url, server_url)
    ClickHouseDatabase(clickhouse_url, server_url).close()


def test_command_waits_for_lease_and_reads_previous_holder_writes(clickhouse_url, caplog):
    def read_calls():
        with open_store(clickhouse_url) as store:
            return read_stored_calls(store)

    call = make_call()
    with ThreadPoolExecutor(1) as executor, closing(ClickHouseDatabase(clickhouse_url)) as db:
        future = executor.submit(read_calls)
        wait_until(lambda: "Waiting for cachewatch" in caplog.text)
        CallStore(db, HASH_KEY).add_calls([call])
    assert future.result() == [call]


def test_only_one_concurrent_server_acquires_lease(clickhouse_url):
    ClickHouseDatabase(clickhouse_url).close()
    with ExitStack() as stack, ThreadPoolExecutor(4) as executor:
        connection = stack.enter_context(
            closing(ClickHouseConnection(parse_database_url(clickhouse_url)))
        )

        def try_acquire_lease(number):
            with suppress(StoreError):
                return stack.enter_context(closing(WriterLease(connection, f"http://{number}", 10)))

        assert sum(lease is not None for lease in executor.map(try_acquire_lease, range(4))) == 1


def test_expired_lease_is_reacquired_unless_another_process_took_it(clickhouse_url, monkeypatch):
    def is_writable():
        with suppress(StoreError):
            return first_db.lease.check_held() is None

    def fail_statement(sql):
        raise StoreError("stalled")

    with closing(
        ClickHouseDatabase(clickhouse_url, "http://first", lease_duration_s=1.5)
    ) as first_db:
        with monkeypatch.context() as patch:
            patch.setattr(first_db.connection, "execute_sql", fail_statement)
            wait_until(lambda: not is_writable())
        wait_until(is_writable)
        monkeypatch.setattr(first_db.connection, "execute_sql", fail_statement)
        with open_store(clickhouse_url) as second_store:
            wait_until(lambda: first_db.lease.is_lost)
            with pytest.raises(StoreError, match="lease"):
                first_db.delete_rows(schema.state, schema.state.c.name == "name")
            assert second_store.add_calls([make_call()]).new_call_count == 1


def test_transfer_resumes_and_restarts_if_source_changed(store, clickhouse_url, monkeypatch):
    store.add_calls([make_call(start_us=NOON_US + minute * MINUTE_US) for minute in range(6)])
    store.add_dropped_calls([DroppedCalls("l", NOON_US, "shop", "queue full", 3)])
    store.put_state("copied", b"yes")
    store.put_state("derived/rollup", b"rebuilt instead")
    with open_store(clickhouse_url) as target:
        assert next(transfer_store(store, target, (), 2)) == 2
    store.add_calls([make_call(start_us=NOON_US - MINUTE_US)])
    with open_store(clickhouse_url) as target:
        fail_inserts(target.db.connection, monkeypatch, successful_insert_count=7)
        with pytest.raises(StoreError, match="simulated crash"):
            list(transfer_store(store, target, (), 2))
    with open_store(clickhouse_url) as target:
        assert is_transfer_incomplete(target)
        assert list(transfer_store(store, target, (), 2)) == [4, 6, 7]
        assert list(transfer_store(store, target, (), 2)) == []
    with open_store(clickhouse_url) as target:
        assert not is_transfer_incomplete(target)
        assert (read_stored_calls(target), target.seq) == (read_stored_calls(store), store.seq)
        assert target.count_dropped_calls() == store.count_dropped_calls()
        assert (target.get_state("copied"), target.get_state("derived/rollup")) == (b"yes", None)


def test_transfer_rejects_target_that_contains_calls(store, clickhouse_url):
    with open_store(clickhouse_url) as target:
        target.add_calls([make_call()])
        with pytest.raises(StoreError, match="already contains calls"):
            list(transfer_store(store, target, ()))


def test_cluster_ddl_is_valid_sql(clickhouse_url):
    config = parse_database_url("clickhouse://host/cw?cluster=main")
    ddl = DdlBuilder(config.database, config.cluster)
    local_sql, distributed_sql = ddl.build_create_table_sql(schema.calls)
    (replicated_sql,) = ddl.build_create_table_sql(schema.state)
    assert "ReplicatedMergeTree('/clickhouse/tables/{shard}/cw/calls_local'" in local_sql
    assert "Distributed('main', 'cw', 'calls_local', key)" in distributed_sql
    assert "ReplicatedMergeTree('/clickhouse/tables/all/cw/state'" in replicated_sql
    other_statements = (
        ddl.build_create_database_sql(),
        ddl.build_delete_sql("calls", "1"),
        ddl.build_drop_table_sql("state"),
    )
    alter_statements = ddl.build_add_column_sql("calls", schema.calls.c.version)
    assert [statement.split()[2] for statement in alter_statements] == [
        "`cw`.`calls_local`",
        "`cw`.`calls`",
    ]
    with closing(ClickHouseConnection(parse_database_url(clickhouse_url))) as connection:
        for statement in (
            local_sql,
            distributed_sql,
            replicated_sql,
            *other_statements,
            *alter_statements,
        ):
            rows = connection.fetch_rows(f"SELECT formatQuery({quote_string(statement)})")
            assert "ON CLUSTER main" in rows[0][0]


@pytest.mark.parametrize(
    ("url", "expected_cause"),
    [
        ("postgres://me:hunter2@host/db", "must start with clickhouse"),
        ("me:hunter2@host", "must start with clickhouse"),
        ("clickhouse://me:hunter2/x@host/db", "percent-encode"),
        ("clickhouse://me:12#hunter2@host/db", "percent-encode"),
        ("clickhouse://me:hunter2@/db", "no host"),
        ("clickhouse://me:hunter2@host:9000", "native port"),
        ("clickhouse://host/db?password=hunter2", "an option other than"),
        ("clickhouse://me:hunter2@host/a`b", "database name"),
        ("clickhouse://me:hunter2@host?secure=perhaps", "true or false"),
        ("chdb://relative/hunter2", "three slashes"),
    ],
)
def test_invalid_url_error_states_cause_and_omits_password(url, expected_cause):
    with pytest.raises(StoreError, match=expected_cause) as error_info:
        parse_database_url(url)
    assert "hunter2" not in str(error_info.value)


def test_connection_error_names_server_and_omits_password():
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        host_and_port = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        with pytest.raises(
            StoreError, match=f"ClickHouse at {host_and_port} cannot be used"
        ) as error_info:
            ClickHouseDatabase(f"clickhouse://me:hunter2@{host_and_port}/db")
    assert "hunter2" not in str(error_info.value)


def test_missing_package_error_names_extra(monkeypatch, tmp_path):
    monkeypatch.setattr(connection_module, "find_spec", lambda name: name != "chdb")
    with pytest.raises(StoreError, match=r'pip install "\.\[chdb\]"'):
        ClickHouseDatabase(f"chdb://{tmp_path}")
