"""The import loop: parses files, stores their calls and builds the summary."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Final

from cachewatch_ingest.files.codex_sessions import ParentBySession
from cachewatch_ingest.files.import_batches import (
    CallTuple,
    ImportBatch,
    ImportBatchReader,
    build_fork_batches,
)
from cachewatch_ingest.files.import_summary import ImportSummary
from cachewatch_ingest.files.import_worker import read_batches_in_worker
from cachewatch_ingest.files.input_files import InputFile
from cachewatch_ingest.timestamps import TimestampParser
lazy from cachewatch_ingest.store import AddCallsResult

# For a smaller input, starting the worker process takes more time than it saves.
MIN_WORKER_INPUT_BYTES: Final = 16 * 1024 * 1024


def import_files(
    files: list[InputFile],
    timestamp_parser: TimestampParser,
    add_rows: Callable[[list[CallTuple]], AddCallsResult],
    link_sessions: Callable[[ParentBySession], ParentBySession],
    report_progress: Callable[[int, int], None],
) -> ImportSummary:
    """Parse `files` and store their calls through `add_rows`.

    `link_sessions` stores the parents of Codex sessions and returns all stored parents.
    `report_progress` receives the number of bytes read and the number of records stored.
    """
    summary = ImportSummary()

    def store_batch(batch: ImportBatch) -> None:
        summary.extend(batch.summary)
        result = add_rows(batch.rows)
        summary.record_count += len(batch.rows) - len(result.rejections)
        summary.new_call_count += result.new_call_count
        for rejection in result.rejections:
            summary.add_error(*batch.get_location(rejection.index), rejection.reason)

    batch_reader = ImportBatchReader(files, timestamp_parser)
    is_large = sum(file.size_bytes for file in files) >= MIN_WORKER_INPUT_BYTES
    should_use_worker = is_large and all(file.is_regular_file for file in files)
    with (
        read_batches_in_worker(batch_reader)
        if should_use_worker
        else nullcontext(iter(batch_reader)) as batches
    ):
        add_rows([])  # Connects to the store while the worker starts.
        for batch in batches:
            store_batch(batch)
            report_progress(batch.processed_bytes, summary.record_count)
            if batch.session_tree and batch.session_tree.parent_by_session:
                parent_by_session = link_sessions(batch.session_tree.parent_by_session)
                for fork_batch in build_fork_batches(batch.session_tree, parent_by_session):
                    store_batch(fork_batch)
    summary.errors.sort(key=lambda error: (bool(error.line), error.file, error.line))
    return summary
