"""The `cachewatch import` command."""

import sys
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import Annotated, Final
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from typer import Argument, Exit, Option

from cachewatch.text import escape_control_characters
from cachewatch_analysis.formatting import format_quantity
from cachewatch_app import options
from cachewatch_app.errors import UserError
from cachewatch_app.operation_executor import OperationExecutor
from cachewatch_app.operations.importing import add_rows, link_sessions
from cachewatch_app.progress import ProgressReporter
from cachewatch_app.serializers.files import serialize_import_summary
from cachewatch_app.settings import load_settings
from cachewatch_app.terminal import print_json
from cachewatch_ingest.files.import_summary import ImportSummary
from cachewatch_ingest.files.importer import import_files
from cachewatch_ingest.files.input_files import find_files
from cachewatch_ingest.timestamps import DateOrder, TimestampParser
from cachewatch_ingest.worker_process import raise_gc_threshold

_MAX_PRINTED_ERRORS: Final = 20
_MAX_PRINTED_SKIPPED_FILES: Final = 5


def run_command(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="PATH...", readable=False, help="Files, directories, or - for standard input."
        ),
    ],
    timezone: Annotated[
        str | None,
        Option(
            help="The zone of times without an offset, such as Europe/Paris.", show_default="UTC"
        ),
    ] = None,
    date_order: Annotated[
        DateOrder | None, Option(help="The order of ambiguous dates such as 01/02/2027.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Import call logs, OTLP JSON, or Claude Code, Codex and pi logs. Safe to repeat."""
    timestamp_parser = TimestampParser(_load_time_zone(timezone) if timezone else None, date_order)
    files = find_files(paths)
    total_bytes = sum(file.size_bytes for file in files)
    raise_gc_threshold()
    with (
        OperationExecutor(load_settings()) as executor,
        ProgressReporter("Importing", total_bytes) as progress,
    ):
        try:
            summary = import_files(
                files,
                timestamp_parser,
                partial(executor.execute_operation, add_rows),
                partial(executor.execute_operation, link_sessions),
                progress.report_progress,
            )
        except ChildProcessError as error:
            raise UserError(
                f"{error} Repeat the import to resume. No call is counted twice."
            ) from None
    if not summary.file_count_by_format and not summary.error_count:
        summary.add_error(", ".join(map(str, paths)), None, "no log files were found")
    _print_errors(summary)
    if as_json:
        print_json(serialize_import_summary(summary))
    else:
        _print_summary(summary)
    if summary.error_count:
        raise Exit(2)


def _load_time_zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise UserError(f"--timezone: {name!r} is not a time zone such as Europe/Paris") from None


def _print_errors(summary: ImportSummary) -> None:
    for error in summary.errors[:_MAX_PRINTED_ERRORS]:
        location = error.file if error.line is None else f"{error.file}:{error.line}"
        print(escape_control_characters(f"{location}: {error.cause}"), file=sys.stderr)
    if (omitted_count := summary.error_count - _MAX_PRINTED_ERRORS) > 0:
        print(f"... and {omitted_count:,} more. --json lists the first 1,000.", file=sys.stderr)


def _print_summary(summary: ImportSummary) -> None:
    formats = ", ".join(
        f"{count:,} {name}" for name, count in summary.file_count_by_format.most_common()
    )
    file_count = summary.file_count_by_format.total()
    source_text = f" from {format_quantity(file_count, 'file')} ({formats})" if formats else ""
    if summary.record_count or not summary.error_count:
        print(f"Imported {format_quantity(summary.new_call_count, 'new call')}{source_text}.")
    if duplicate_count := summary.record_count - summary.new_call_count:
        print(f"Duplicate records of stored calls: {duplicate_count:,}")
    for note, count in summary.notes.items():
        print(f"{note}: {count:,}")
    if summary.skipped_file_count:
        names = ", ".join(summary.skipped_files[:_MAX_PRINTED_SKIPPED_FILES])
        if summary.skipped_file_count > _MAX_PRINTED_SKIPPED_FILES:
            names += ", ..."
        message = (
            f"Skipped (not a log): {format_quantity(summary.skipped_file_count, 'file')} ({names})"
        )
        print(escape_control_characters(message))
    if summary.error_count:
        outcome = "All valid records were" if summary.record_count else "No calls were"
        print(f"{format_quantity(summary.error_count, 'error')}. {outcome} imported.")
    elif summary.new_call_count:
        print("See them with `cachewatch report`, `cachewatch why` or `cachewatch serve`.")
