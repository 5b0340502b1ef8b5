"""The contract of the `Database` protocol, tested on each engine."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import sqlalchemy as sql
from sqlalchemy import func, select

from cachewatch_ingest.store.database import to_arrow

samples = sql.Table(
    "samples",
    sql.MetaData(),
    sql.Column("number", sql.BigInteger),
    sql.Column("text", sql.String),
    sql.Column("data", sql.LargeBinary),
    sql.Column("is_set", sql.Boolean),
)
SPECIAL_TEXTS = [
    "",
    "o'k\\",
    "'); DROP TABLE samples; --",
    "@_stamp %s {a:b} $x$",
    "é\n☃",
    "x LIMIT 0",
]


@pytest.fixture
def db(store):
    store.db.create_table(samples)
    return store.db


def insert_numbers(db, *values):
    db.insert_rows(samples, to_arrow(samples, [(value, None, None, None) for value in values]))


def fetch_numbers(db):
    rows = db.fetch_rows(select(samples.c.number).order_by(samples.c.number))
    return [number for (number,) in rows]


def run_in_other_thread(function, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def test_aggregates_and_deletes_follow_sql_null_semantics(db):
    number = samples.c.number
    aggregates = select(func.sum(number), func.min(number), func.max(number), func.count())
    assert db.fetch_rows(aggregates) == [(None, None, None, 0)]
    insert_numbers(db, -(2**62), 2**62, None)
    statement = select(func.coalesce(number, 2**40) - 2**41).where(number.is_(None))
    assert db.fetch_rows(statement) == [(-(2**40),)]
    db.delete_rows(samples, number.in_([]))
    db.delete_rows(samples, number.not_in([2**62]))
    assert fetch_numbers(db) == [2**62, None]


def test_text_and_bytes_round_trip_unchanged(db):
    rows = [
        (index, text, b"\xff" * index + b"a", index > 2) for index, text in enumerate(SPECIAL_TEXTS)
    ]
    db.insert_rows(samples, to_arrow(samples, rows))
    statement = select(samples).order_by(samples.c.number)
    assert db.fetch_rows(statement) == rows
    assert list(db.stream_batches(statement, 4)) == [rows[:4], rows[4:]]
    assert [tuple(row.values()) for row in db.fetch_arrow(statement).to_pylist()] == rows
    for index, text in enumerate(SPECIAL_TEXTS):
        assert db.fetch_rows(select(samples.c.number).where(samples.c.text == text)) == [(index,)]
        db.delete_rows(samples, samples.c.text == text)
    assert fetch_numbers(db) == []


def test_added_column_is_null_in_old_rows_and_inserts_match_columns_by_name(db):
    insert_numbers(db, 1)
    type_by_new_column = {"size": sql.BigInteger, "ratio": sql.Double, "blob": sql.LargeBinary}
    type_by_new_column |= {"label": sql.String, "is_new": sql.Boolean}
    for name, column_type in [
        *type_by_new_column.items()
    ] * 2:  # A migration may run again after a crash.
        db.add_column("samples", name, column_type)
    columns = [sql.Column(name, column_type) for name, column_type in type_by_new_column.items()]
    extended_table = sql.Table(
        "samples", sql.MetaData(), *columns, sql.Column("number", sql.BigInteger)
    )
    values = (7, 0.5, b"\xff", "a", True)
    db.insert_rows(extended_table, to_arrow(extended_table, [(*values, 2)]))
    copy_statement = select(*columns, (extended_table.c.number + 1).label("next")).where(
        extended_table.c.number == 2
    )
    db.insert_from_select(extended_table, copy_statement)
    rows = db.fetch_rows(select(extended_table).order_by(extended_table.c.number))
    assert rows == [(*[None] * len(values), 1), (*values, 2), (*values, 3)]


def test_statement_filters_by_large_input_table(db):
    insert_numbers(db, 1, 2, None)
    requested_numbers = select(sql.table("requested", sql.column("number")))
    inputs = {"requested": pa.table({"number": [None, *range(2, 60_000)]})}
    statement = select(samples.c.number).where(samples.c.number.in_(requested_numbers))
    assert db.fetch_rows(statement, inputs) == [(2,)]


def test_transaction_is_atomic_and_isolated_from_other_threads(db):
    insert_numbers(db, 1)
    with pytest.raises(ZeroDivisionError), db.transaction():
        db.delete_rows(samples, samples.c.number == 1)
        insert_numbers(db, 1, 2)
        run_in_other_thread(insert_numbers, db, 3)
        assert (fetch_numbers(db), run_in_other_thread(fetch_numbers, db)) == ([1, 2], [1, 3])
        raise ZeroDivisionError
    with db.transaction():
        insert_numbers(db, 4)
        db.delete_rows(samples, samples.c.number == 3)
        run_in_other_thread(insert_numbers, db, 5)
    assert fetch_numbers(db) == [1, 4, 5]


def test_transaction_snapshot_is_unaffected_by_concurrent_deletes(db):
    insert_numbers(db, *range(20))
    with db.transaction():
        assert len(fetch_numbers(db)) == 20
        for number in range(20):
            run_in_other_thread(db.delete_rows, samples, samples.c.number == number)
        assert len(fetch_numbers(db)) == 20
    assert fetch_numbers(db) == []
