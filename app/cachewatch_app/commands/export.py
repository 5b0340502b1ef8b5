"""The `cachewatch export` command."""

import signal
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cachewatch.call import Call
from cachewatch.text import escape_control_characters
from cachewatch_analysis.filtering import CallFilter
from cachewatch_analysis.formatting import format_quantity
from cachewatch_app import options
from cachewatch_app.errors import UserError
from cachewatch_app.operation_executor import OperationExecutor
from cachewatch_app.operations.exporting import ExportPageRequest, plan_export, read_export_page
from cachewatch_app.progress import ProgressReporter
from cachewatch_app.serializers.files import serialize_export_summary
from cachewatch_app.settings import load_settings
from cachewatch_app.terminal import print_json
from cachewatch_ingest.export import FORMAT_BY_SUFFIX, ExportFormat, open_atomic_output, write_calls


@options.add_filter_options
def run_command(
    output_path: Annotated[
        Path,
        Argument(
            metavar="file",
            readable=False,
            help="A .jsonl, .json, .csv or .parquet file, optionally .gz. - is standard output.",
        ),
    ],
    export_format: Annotated[
        ExportFormat | None, Option("--format", help="Overrides the file name's suffix.")
    ] = None,
    as_json: options.JsonOption = False,
    call_filter: CallFilter = options.ALL_CALLS,
) -> None:
    """Write stored calls as a call log, CSV or Parquet."""
    is_stdout = str(output_path) == "-"
    export_format = export_format or ("jsonl" if is_stdout else _infer_format(output_path))
    # Raise on SIGTERM, so that the temporary file is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with OperationExecutor(load_settings()) as executor:
        pages = _ExportPages(executor, call_filter)
        try:
            with (
                nullcontext(sys.stdout.buffer)
                if is_stdout
                else open_atomic_output(output_path) as output
            ):
                write_calls(pages, output, export_format)
                output.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            message = f"Cannot write {output_path}: {error.strerror or error}"
            raise UserError(escape_control_characters(message)) from None
    if is_stdout:
        return
    if as_json:
        print_json(serialize_export_summary(output_path, export_format, pages.call_count))
    else:
        message = f"Wrote {format_quantity(pages.call_count, 'call')} to {output_path}."
        print(escape_control_characters(message))


def _infer_format(path: Path) -> ExportFormat:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in FORMAT_BY_SUFFIX:
        message = f"{path}: end the name in .jsonl, .json, .csv or .parquet, or pass --format"
        raise UserError(escape_control_characters(message))
    return FORMAT_BY_SUFFIX[suffix]


class _ExportPages:
    def __init__(self, executor: OperationExecutor, call_filter: CallFilter) -> None:
        self._executor = executor
        self._call_filter = call_filter
        self._intervals = executor.execute_operation(plan_export, call_filter)
        self.call_count = 0

    def __iter__(self) -> Iterator[list[Call]]:
        total_call_count = sum(interval.call_count for interval in self._intervals)
        with ProgressReporter("Exporting", total_call_count) as progress:
            for interval in self._intervals:
                request = ExportPageRequest(self._call_filter, interval)
                while calls := self._executor.execute_operation(read_export_page, request):
                    yield calls
                    self.call_count += len(calls)
                    progress.report_progress(self.call_count, self.call_count)
                    request.cursor = (calls[-1].start_us, calls[-1].service, calls[-1].id)
