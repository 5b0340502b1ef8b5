"""Grouping of the calls of any number of files into batches, one per write to the store."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, Final

from msgspec.structs import astuple

from cachewatch.call import Call
from cachewatch_ingest.files.codex_sessions import ParentBySession, SessionTree, assign_call_id
from cachewatch_ingest.files.format_detection import detect_format, parse_blocks
from cachewatch_ingest.files.import_summary import ImportSummary
from cachewatch_ingest.files.input_files import InputFile, InputFileReader, InputStream
from cachewatch_ingest.files.parsed_batch import (
    ERROR_LIMIT_MESSAGE,
    IMPORT_BATCH_CALL_COUNT,
    ParsedBatch,
    stop_at_error_limit,
)
from cachewatch_ingest.timestamps import TimestampParser

# The fields of a `Call`, in order. A tuple is not validated when another process decodes it, so
# the store can reject one invalid call instead of the whole batch.
type CallTuple = tuple[Any, ...]

# A batch must fit in one request to a server.
_MAX_BATCH_INPUT_BYTES: Final = 24 * 1024 * 1024
_UNKNOWN_FORMAT_MESSAGE: Final = (
    "not a call log (JSON or CSV, with time, model and usage), an OTLP JSON file, "
    "or a Claude Code, Codex or pi log"
)


@dataclass
class ImportBatch:
    rows: list[CallTuple] = field(default_factory=list)
    # Covers only the input that was parsed since the previous batch.
    summary: ImportSummary = field(default_factory=ImportSummary)
    session_tree: SessionTree | None = None  # Set only on the last batch.
    processed_bytes: int = 0  # Cumulative over all files, before decompression.
    _line_numbers: list[int] = field(default_factory=list)
    _file_names: list[str] = field(default_factory=list)
    _file_start_indexes: list[int] = field(default_factory=list)

    def add_calls(self, file_name: str, calls: list[Call], line_numbers: list[int]) -> None:
        self._file_names.append(file_name)
        self._file_start_indexes.append(len(self.rows))
        self.rows += map(astuple, calls)
        self._line_numbers += line_numbers

    def get_location(self, row_index: int) -> tuple[str, int]:
        """Return the file name and line number of the row at `row_index`."""
        file_index = bisect_right(self._file_start_indexes, row_index) - 1
        return self._file_names[file_index], self._line_numbers[row_index]


def build_fork_batches(
    session_tree: SessionTree, parent_by_session: ParentBySession
) -> Iterator[ImportBatch]:
    """Assign ids to the pending calls of `session_tree`, once `parent_by_session` is complete."""
    for pending_calls in batched(session_tree.pending_calls, IMPORT_BATCH_CALL_COUNT, strict=False):
        batch = ImportBatch()
        for file_name, line_number, session_id, call in pending_calls:
            assign_call_id(call, session_id, parent_by_session)
            batch.add_calls(file_name, [call], [line_number])
        yield batch


class ImportBatchReader:
    def __init__(self, files: list[InputFile], timestamp_parser: TimestampParser) -> None:
        self._files = files
        self._timestamp_parser = timestamp_parser
        self._session_tree = SessionTree()
        self._batch = ImportBatch()
        self._batch_input_bytes = 0

    def __iter__(self) -> Iterator[ImportBatch]:
        processed_bytes = 0
        for input_file in self._files:
            file_reader = InputFileReader(input_file)
            for stream in file_reader.open_streams():
                for parsed_batch in self._parse_stream(stream):
                    self._add_parsed_batch(stream.name, parsed_batch)
                    if (
                        len(self._batch.rows) >= IMPORT_BATCH_CALL_COUNT
                        or self._batch_input_bytes > _MAX_BATCH_INPUT_BYTES
                    ):
                        yield self._flush_batch(processed_bytes + file_reader.bytes_read)
            processed_bytes += input_file.size_bytes
        self._batch.session_tree = self._session_tree
        note = "Times without an offset, taken as UTC (see --timezone)"
        self._batch.summary.notes[note] = self._timestamp_parser.assumed_utc_count
        yield self._flush_batch(processed_bytes)

    def _parse_stream(self, stream: InputStream) -> Iterator[ParsedBatch]:
        detected_format, blocks = detect_format(stream.read_blocks())
        if detected_format:
            parsed_batches = parse_blocks(
                detected_format,
                self._count_input_bytes(blocks),
                self._timestamp_parser,
                self._session_tree,
                stream.name,
                stream.path,
            )
            yield from stop_at_error_limit(parsed_batches, is_consecutive=True)
        summary = self._batch.summary
        if detected_format:
            summary.file_count_by_format[detected_format.name] += 1
        if stream.error_message:
            summary.add_error(stream.name, None, stream.error_message)
        elif stream.is_explicit and not detected_format:
            summary.add_error(stream.name, None, _UNKNOWN_FORMAT_MESSAGE)
        elif not detected_format:
            summary.add_skipped_file(stream.name)

    def _count_input_bytes(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._batch_input_bytes += len(block)
            yield block

    def _add_parsed_batch(self, file_name: str, parsed_batch: ParsedBatch) -> None:
        summary = self._batch.summary
        for line_number, cause in parsed_batch.errors:
            summary.add_error(file_name, line_number, cause)
        summary.error_count += parsed_batch.error_count - len(parsed_batch.errors)
        if parsed_batch.is_aborted:
            summary.add_error(file_name, None, ERROR_LIMIT_MESSAGE)
        summary.notes.update(parsed_batch.notes)
        if parsed_batch.calls:
            self._batch.add_calls(file_name, parsed_batch.calls, parsed_batch.line_numbers)

    def _flush_batch(self, processed_bytes: int) -> ImportBatch:
        batch, self._batch, self._batch_input_bytes = self._batch, ImportBatch(), 0
        batch.processed_bytes = processed_bytes
        return batch
