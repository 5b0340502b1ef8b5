"""The operations of `cachewatch import`. The command parses the files, and these store the rows."""

from typing import Final

import msgspec

from cachewatch.call import CALL_FIELDS, Call
from cachewatch_app.app_context import AppContext
from cachewatch_app.errors import UserError
from cachewatch_app.operations import VERSION_MISMATCH_MESSAGE, operation
from cachewatch_ingest.files.codex_sessions import ParentBySession
from cachewatch_ingest.files.import_batches import CallTuple
from cachewatch_ingest.store import AddCallsResult

_PARENTS_STATE_KEY: Final = "codex_parents"


@operation
def add_rows(app_context: AppContext, rows: list[CallTuple]) -> AddCallsResult:
    if set(map(len, rows)) - {len(CALL_FIELDS)}:
        raise UserError(VERSION_MISMATCH_MESSAGE)
    return app_context.store.add_calls(Call.from_rows(rows), is_backfill=True)


@operation
def link_sessions(app_context: AppContext, new_parents: ParentBySession) -> ParentBySession:
    """Store the parent of each forked Codex session, and return all stored parents."""
    state = app_context.store.get_state(_PARENTS_STATE_KEY)
    stored_parents: ParentBySession = (
        msgspec.msgpack.decode(state, type=ParentBySession) if state else {}
    )
    parents = stored_parents | new_parents
    if parents != stored_parents:
        app_context.store.put_state(_PARENTS_STATE_KEY, msgspec.msgpack.encode(parents))
    return parents
