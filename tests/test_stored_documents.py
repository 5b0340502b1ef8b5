"""Each stored document survives decoding and encoding with the current types.

msgspec ignores unknown keys, so a renamed optional field would lose its value without an error.
To rename a field, keep its encoded name with `rename=`.
"""

import duckdb
import msgspec
import pytest

from cachewatch.call import Call
from cachewatch.spool_format import decode_records, encode_record
from cachewatch_alerts.evaluation.series_detectors import STATE_FORMAT, SeriesState
from cachewatch_alerts.storage.models import AlertRecord, Delivery, Mute
from cachewatch_analysis.materialized_view import MaterializedViewState
from cachewatch_app.data_directory_lock import ServerAddress
from cachewatch_ingest.store.clickhouse.transactions import TableSnapshot
from tests.support.detector_traffic import make_detector
from tests.support.stored_data import assert_contains, extract_fixture, load_expected


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    extract_fixture("duckdb", directory)
    return directory / "data"


@pytest.fixture(scope="module")
def query_column(data_directory):
    with duckdb.connect(data_directory / "cachewatch.duckdb", read_only=True) as connection:
        yield lambda sql: [value for (value,) in connection.sql(sql).fetchall()]


def assert_round_trip(document, document_type, codec=msgspec.msgpack):
    encoded = codec.encode(codec.decode(document, type=document_type))
    assert_contains(codec.decode(encoded), codec.decode(document))


@pytest.mark.parametrize(
    ("sql", "document_type"),
    [
        pytest.param("SELECT document FROM alerts", AlertRecord, id="alerts"),
        pytest.param("SELECT document FROM alert_deliveries", Delivery, id="deliveries"),
        pytest.param("SELECT document FROM alert_mutes", Mute, id="mutes"),
        pytest.param("SELECT copies FROM calls WHERE id = 'merged'", list[Call], id="copies"),
        pytest.param(
            "SELECT value FROM state WHERE name LIKE 'derived/%'",
            MaterializedViewState,
            id="derived",
        ),
    ],
)
def test_database_documents_round_trip(query_column, sql, document_type):
    documents = query_column(sql)
    assert documents
    for document in documents:
        assert_round_trip(document, document_type)


def test_detector_state_round_trips_unless_its_format_was_incremented(query_column):
    [stored_format] = query_column("SELECT value FROM state WHERE name = 'alerts.format'")
    documents = query_column("SELECT document FROM alert_detectors")
    assert documents and int(stored_format) <= STATE_FORMAT
    if int(stored_format) == STATE_FORMAT:
        for document in documents:
            assert_round_trip(document, tuple[tuple[str, str], SeriesState])
            state = msgspec.msgpack.decode(document)[1]["detector_state"]
            encoded = make_detector(state).encode_state()
            assert_contains(msgspec.msgpack.decode(encoded), msgspec.msgpack.decode(state))


def test_spool_records_round_trip_byte_for_byte(data_directory):
    """No field of the call has its default value, so this checks every field's name and order."""
    [path] = data_directory.glob("spool/*.spool")
    records = decode_records(path.read_bytes())
    [call], [dropped_calls] = records.calls, records.dropped_calls
    assert encode_record(call) + encode_record(dropped_calls) == path.read_bytes()


def test_server_address_round_trips(data_directory):
    assert_round_trip((data_directory / "server.json").read_bytes(), ServerAddress, msgspec.json)


def test_clickhouse_manifest_round_trips():
    manifest = msgspec.json.encode(load_expected("chdb")["manifest"])
    assert_round_trip(manifest, dict[str, TableSnapshot], msgspec.json)
