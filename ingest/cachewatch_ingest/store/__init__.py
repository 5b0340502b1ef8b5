"""Storage of calls, dropped-call counts and key-value state, queried with SQLAlchemy Core."""

from cachewatch_ingest.errors import StoreError
from cachewatch_ingest.store.call_store import AddCallsResult, CallStore, StoreChanges
from cachewatch_ingest.store.database import Database
from cachewatch_ingest.store.validation import CallRejection

__all__ = ["AddCallsResult", "CallRejection", "CallStore", "Database", "StoreChanges", "StoreError"]
