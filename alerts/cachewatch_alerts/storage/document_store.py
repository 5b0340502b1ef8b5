"""The tables of the alerts layer, which hold small MessagePack documents, and their cache."""

from collections.abc import Iterator, Mapping
from typing import Final

import msgspec
from sqlalchemy import Column, LargeBinary, MetaData, String, Table

from cachewatch_ingest.store import Database
from cachewatch_ingest.store.database import to_arrow

_metadata = MetaData()


def _define_table(name: str) -> Table:
    return Table(
        name,
        _metadata,
        Column("id", String, nullable=False),
        Column("document", LargeBinary, nullable=False),
    )


ALERTS_TABLE: Final = _define_table("alerts")
DELIVERIES_TABLE: Final = _define_table("alert_deliveries")
MUTES_TABLE: Final = _define_table("alert_mutes")
DETECTORS_TABLE: Final = _define_table("alert_detectors")
TABLES: Final = (ALERTS_TABLE, DELIVERIES_TABLE, MUTES_TABLE, DETECTORS_TABLE)


def _m001_create_tables(db: Database) -> None:
    for name in ("alerts", "alert_deliveries", "alert_mutes", "alert_detectors"):
        id_column = Column("id", String, nullable=False)
        document_column = Column("document", LargeBinary, nullable=False)
        db.create_table(Table(name, MetaData(), id_column, document_column))


MIGRATIONS: Final = (_m001_create_tables,)


class DocumentStore[Document]:
    """One table in memory. It tracks changes, so that several tables can share a transaction."""

    def __init__(self, db: Database, table: Table, document_type: type[Document]) -> None:
        self._db = db
        self._table = table
        decode = msgspec.msgpack.Decoder(document_type).decode
        rows = db.fetch_rows(table.select())
        self._document_by_id = {document_id: decode(data) for document_id, data in rows}
        self._unsaved_ids: set[str] = set()

    def __iter__(self) -> Iterator[Document]:
        return iter(list(self._document_by_id.values()))

    def get_document(self, document_id: str) -> Document | None:
        return self._document_by_id.get(document_id)

    def put_document(self, document_id: str, document: Document) -> None:
        self._document_by_id[document_id] = document
        self._unsaved_ids.add(document_id)

    def remove_document(self, document_id: str) -> None:
        del self._document_by_id[document_id]
        self._unsaved_ids.add(document_id)

    @property
    def has_changes(self) -> bool:
        return bool(self._unsaved_ids)

    def write_changes(self) -> None:
        """Write the changed documents. They remain unsaved until `mark_committed` is called."""
        changes = {document_id: self.get_document(document_id) for document_id in self._unsaved_ids}
        write_documents(self._db, self._table, changes)

    def mark_committed(self) -> None:
        self._unsaved_ids.clear()


def write_documents(db: Database, table: Table, document_by_id: Mapping[str, object]) -> None:
    """Upsert the documents by id, and delete those whose value is None."""
    if not document_by_id:
        return
    rows = [
        (document_id, msgspec.msgpack.encode(document))
        for document_id, document in document_by_id.items()
        if document is not None
    ]
    with db.transaction():
        db.delete_rows(table, table.c.id.in_(document_by_id))
        db.insert_rows(table, to_arrow(table, rows))
