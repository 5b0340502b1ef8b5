"""Checks of ingest: no calls, dropped calls, a spool backlog and clock skew."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from sqlalchemy import case, func, select

from cachewatch.call import MINUTE_US, SourceLayer
from cachewatch.spool_directory import SpoolDirectory
from cachewatch_analysis.doctor.recent_calls import select_calls_in_windows
from cachewatch_analysis.doctor.results import DiagnosticProblem
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import format_quantity
from cachewatch_analysis.query_context import AnalysisContext
from cachewatch_ingest.store import schema

_MIN_BACKLOG_AGE_S: Final = 60
_CLOCK_TOLERANCE_US: Final = 5 * MINUTE_US
# An import or a backlog also delivers old calls, but not in this many batches over this long.
_MIN_LATE_BATCH_COUNT: Final = 20
_MIN_LATE_DURATION_US: Final = 15 * MINUTE_US
_MAX_DROPPED_CALL_PROBLEMS: Final = 100

# The first key that is a substring of the stored reason selects the fix.
_FIX_BY_DROP_REASON: Final = {
    "refused": "Correct the records that the app sends. docs/limits.md lists the accepted values.",
    "bad span": "A span had a token count that is negative, too large or not a number. Correct "
    "the instrumentation that sets it.",
    "spool full": "Keep `cachewatch serve` running, and check the app's CACHEWATCH_ENDPOINT and "
    "CACHEWATCH_TOKEN. The spool has a size limit, and fills up while no server receives calls.",
    "damaged": "A process was killed while writing to the spool, or the disk failed. If this "
    "recurs, check the disk that holds the data directory.",
    "full": "The app made calls faster than they could be sent. Check that its data directory is "
    "writable and that the server responds quickly.",
    "": "Look for warnings from cachewatch in the app's log, and check that its data directory is "
    "writable or its endpoint is reachable.",
}


def build_no_calls_problem(call_filter: CallFilter) -> DiagnosticProblem:
    if call_filter != CallFilter():
        return DiagnosticProblem(
            kind="no_calls",
            summary="No calls match the filters and time range.",
            fix="Widen the time range or remove a filter to see which calls have been received.",
        )
    return DiagnosticProblem(
        kind="no_calls",
        summary="No calls have been received.",
        fix="Add these lines to the app, and give it the same CACHEWATCH_DATA as cachewatch or "
        "set CACHEWATCH_ENDPOINT to the server's URL. You can also point an OTLP exporter at "
        "/v1/traces, or load logs with `cachewatch import`.",
        snippet="import cachewatch\ncachewatch.instrument()",
    )


def check_spool_backlog(spool_directory: Path) -> tuple[int, list[DiagnosticProblem]]:
    """Return the spool's size in bytes, and a problem if a file has been pending for too long."""
    spool = SpoolDirectory(spool_directory)
    backlog_bytes, max_age_s = spool.get_backlog_bytes(), 0.0
    for path in [*spool.list_sealed_files()[:1], *spool_directory.glob("*.open")]:
        with suppress(FileNotFoundError):  # The server has just ingested and deleted the file.
            max_age_s = max(max_age_s, time.time() - path.stat().st_mtime)
    if not backlog_bytes or max_age_s < _MIN_BACKLOG_AGE_S:
        return backlog_bytes, []
    problem = DiagnosticProblem(
        kind="spool_backlog",
        summary=f"The spool has a backlog of {backlog_bytes:,} bytes, pending for up to "
        f"{max_age_s / 60:,.0f} min. Those calls are not included in any total yet.",
        fix="Check the server's log, the free space on its disk, and that it has permission to "
        f"read and delete the files in {spool_directory}.",
    )
    return backlog_bytes, [problem]


def check_dropped_calls(
    analysis_context: AnalysisContext, call_filter: CallFilter
) -> Iterator[DiagnosticProblem]:
    table = schema.losses
    # The service is the only label that is recorded for dropped calls.
    service_filter = call_filter.keep_labels("service")
    keys, call_count_sum = (table.c.service, table.c.reason), func.sum(table.c.calls)
    statement = (
        select(*keys, call_count_sum, func.max(table.c.time_us))
        .where(service_filter.build_condition(table, "time_us"))
        .group_by(*keys)
        .order_by(call_count_sum.desc(), *keys)
        .limit(_MAX_DROPPED_CALL_PROBLEMS)
    )
    for service, reason, call_count, last_us in analysis_context.store.db.fetch_rows(statement):
        yield DiagnosticProblem(
            kind="lost_calls",
            service=service,
            call_count=int(call_count),
            last_seen_us=last_us,
            summary=f"{format_quantity(int(call_count), 'call')} dropped: {reason}.",
            fix=next(fix for keyword, fix in _FIX_BY_DROP_REASON.items() if keyword in reason),
        )


def check_clock_skew(
    analysis_context: AnalysisContext, windows: Sequence[CallFilter]
) -> Iterator[DiagnosticProblem]:
    """Compare each call's start with `first_seq`, which is the time at which it was stored."""
    calls = schema.calls.c
    recent = select_calls_in_windows(
        windows, calls.service, calls.start_us, calls.first_seq, calls.distance
    ).c
    delay_us = recent.first_seq - recent.start_us
    statement = select(
        recent.service,
        func.min(delay_us),
        func.sum(case((delay_us < -_CLOCK_TOLERANCE_US, 1), else_=0)),
        func.count(),
        func.count(case((recent.distance < SourceLayer.LOG.value, recent.first_seq)).distinct()),
        func.max(recent.first_seq) - func.min(recent.first_seq),
    ).group_by(recent.service)
    rows = sorted(analysis_context.store.db.fetch_rows(statement))
    for service, min_delay_us, early_count, call_count, batch_count, duration_us in rows:
        skew = f"{abs(min_delay_us) / MINUTE_US:,.0f} min"
        if early_count:
            call_count = int(early_count)
            symptom = f"arrived with a start time up to {skew} in the future, so a clock is ahead"
        elif (
            batch_count >= _MIN_LATE_BATCH_COUNT
            and min(duration_us, min_delay_us) > _MIN_LATE_DURATION_US
        ):
            symptom = f"arrived steadily, but all at least {skew} late, so a clock may be behind"
        else:
            continue
        yield DiagnosticProblem(
            kind="wrong_clock",
            service=service,
            call_count=call_count,
            summary=f"{format_quantity(call_count, 'call')} {symptom}.",
            fix="Synchronise the clocks of the app's host and the cachewatch host. In a call log, "
            "write each time with its UTC offset.",
        )
