"""Moving records from the spool into the call store."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock
from sqlalchemy import select

from cachewatch.call import Call, get_now_us
from cachewatch.spool_directory import SpoolDirectory
from cachewatch.spool_format import encode_record
from cachewatch_ingest.spool_consumer import consume_spool
from cachewatch_ingest.store.schema import losses


@pytest.fixture
def spool(tmp_path):
    return SpoolDirectory(tmp_path / "spool")


def make_spool_record(call_id):
    return encode_record(Call(call_id, get_now_us()))


def get_stored_ids(store):
    return sorted(call.id for batch in store.scan_calls() for call in batch)


def test_missing_spool_directory_yields_no_calls(store, spool):
    assert consume_spool(store, spool.path) == 0


def test_consume_with_concurrent_writers_stores_every_call(store, spool):
    call_ids = [f"{index:03}" for index in range(200)]
    call_count = 0
    with ThreadPoolExecutor(4) as pool:
        writes = [
            pool.submit(spool.append_records, make_spool_record(call_id)) for call_id in call_ids
        ]
        while not all(write.done() for write in writes):
            call_count += consume_spool(store, spool.path)
    assert call_count + consume_spool(store, spool.path) == 200
    assert get_stored_ids(store) == call_ids
    assert spool.get_backlog_bytes() == 0


def test_corrupt_record_is_dropped_and_others_are_stored(store, spool):
    spool.append_records(make_spool_record("a") + make_spool_record("torn")[:30])
    spool.append_records(make_spool_record("b"))
    (spool.path / "0-unreadable.spool").mkdir()
    assert consume_spool(store, spool.path) == 2
    assert get_stored_ids(store) == ["a", "b"]
    assert store.db.fetch_rows(select(losses.c.reason, losses.c.calls)) == [
        ("damaged spool record", 1)
    ]


def test_spool_files_are_retained_when_database_write_fails(store, spool, monkeypatch):
    def raise_disk_full(_):
        raise OSError

    spool.append_records(make_spool_record("a"))
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(store, "add_dropped_calls", raise_disk_full)
        consume_spool(store, spool.path)
    assert consume_spool(store, spool.path) == 1
    assert get_stored_ids(store) == ["a"]


def test_sealed_files_are_consumed_while_writer_holds_lock(store, spool):
    spool.append_records(make_spool_record("sealed"))
    spool.seal_and_list_files()
    spool.append_records(make_spool_record("open"))
    with FileLock(spool.path / "lock"):
        consume_spool(store, spool.path)
    assert get_stored_ids(store) == ["sealed"]
