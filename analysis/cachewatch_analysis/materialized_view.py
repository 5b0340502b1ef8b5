"""Tables derived from the calls, which are updated incrementally and can be rebuilt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from sqlalchemy import Table

from cachewatch_analysis.query_context import AnalysisContext


class MaterializedViewState(
    msgspec.Struct, rename={"cache_key": "recipe", "encoded_cursor": "note"}
):
    """The progress of a materialized view: its tables reflect the calls up to `seq`."""

    cache_key: str
    seq: int = 0
    encoded_cursor: bytes = b""  # The view's own state, committed together with its rows.


@contextmanager
def update_materialized_view(
    analysis_context: AnalysisContext, name: str, cache_key: str, tables: Sequence[Table]
) -> Iterator[MaterializedViewState]:
    """Open a transaction on the view `name`, yield its state, and save that state on exit.

    `cache_key` identifies everything that the rows depend on besides the calls: the code revision,
    prices and cache rules. If it or a column name of `tables` changes, they are recreated empty.
    """
    cache_key += "/" + ",".join(column.name for table in tables for column in table.columns)
    store, state_name = analysis_context.store, f"derived/{name}"
    with analysis_context.locks[name]:
        stored_state = store.get_state(state_name)
        state = (
            msgspec.msgpack.decode(stored_state, type=MaterializedViewState)
            if stored_state
            else None
        )
        if state is None or state.cache_key != cache_key:
            if state:  # Committed first, because ClickHouse cannot roll back a DROP.
                store.put_state(state_name, b"")
            state = MaterializedViewState(cache_key)
            for table in tables:
                store.db.drop_table(table)
                store.db.create_table(table)
        with store.db.transaction():
            yield state
            if (encoded_state := msgspec.msgpack.encode(state)) != stored_state:
                store.put_state(state_name, encoded_state)
