"""The operations of `export` and `backup`: pages of calls, and a database snapshot."""

from typing import Final

import msgspec
from sqlalchemy import func, select

from cachewatch.call import HOUR_US, Call
from cachewatch_analysis.filtering import CallFilter
from cachewatch_app.app_context import AppContext
from cachewatch_app.errors import UserError
from cachewatch_app.operations import operation
from cachewatch_ingest.store.duckdb_database import DuckDbDatabase
from cachewatch_ingest.store.schema import calls, floor_time_us

PAGE_CALL_COUNT: Final = 25_000
SNAPSHOT_FILE: Final = "snapshot.duckdb"


class ExportInterval(msgspec.Struct):
    """Whole hours that fit in one page, or a single larger hour. It bounds each page's sort."""

    since_us: int
    until_us: int
    call_count: int


class ExportPageRequest(msgspec.Struct):
    call_filter: CallFilter
    interval: ExportInterval
    cursor: tuple[int, str, str] | None = None  # `start_us`, `service` and `id` of the last call.


@operation
def plan_export(app_context: AppContext, call_filter: CallFilter) -> list[ExportInterval]:
    hour = floor_time_us(calls.c.start_us).label("hour_us")
    hourly_counts = (
        select(hour, func.count())
        .where(call_filter.build_condition(calls))
        .group_by(hour)
        .order_by(hour)
    )
    intervals: list[ExportInterval] = []
    for hour_us, call_count in app_context.store.db.fetch_rows(hourly_counts):
        if not intervals or intervals[-1].call_count + call_count >= PAGE_CALL_COUNT:
            intervals.append(ExportInterval(hour_us, hour_us, 0))
        intervals[-1].until_us = hour_us + HOUR_US
        intervals[-1].call_count += call_count
    return intervals


@operation
def read_export_page(app_context: AppContext, request: ExportPageRequest) -> list[Call]:
    """Return the calls of the interval that follow `request.cursor`, or [] at its end."""
    start, service, call_id = order = (calls.c.start_us, calls.c.service, calls.c.id)
    interval = request.interval
    condition = request.call_filter.build_condition(calls) & start.between(
        interval.since_us, interval.until_us - 1
    )
    if request.cursor:
        last_us, last_service, last_id = request.cursor
        has_later_key = (service > last_service) | ((service == last_service) & (call_id > last_id))
        condition &= (start >= last_us) & ((start > last_us) | has_later_key)
    # Read one batch. The store reduces its size if the fingerprints are large.
    batches = app_context.store.scan_calls(
        condition, order_by=order, limit=PAGE_CALL_COUNT, batch_size=PAGE_CALL_COUNT
    )
    return next(batches, [])


@operation
def write_snapshot(app_context: AppContext, request: None) -> None:
    """Write `SNAPSHOT_FILE` in the data directory. A request must not choose the path."""
    db = app_context.store.db
    if not isinstance(db, DuckDbDatabase):
        raise UserError("Back up a ClickHouse database with ClickHouse's own BACKUP statement.")
    with app_context.analysis_context.locks["snapshot"]:
        for stale_path in app_context.settings.data.glob(f"{SNAPSHOT_FILE}*"):
            stale_path.unlink()
        app_context.ingest_pending_calls()
        db.write_snapshot(app_context.settings.data / SNAPSHOT_FILE)
