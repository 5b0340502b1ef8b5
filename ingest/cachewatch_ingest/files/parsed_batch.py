"""The parser protocol, the batch of calls and errors that it fills, and the input limits."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Protocol

from cachewatch.call import BadRecordError, Call
from cachewatch.limits import MAX_BODY_BYTES

MAX_RECORD_BYTES: Final = MAX_BODY_BYTES
MAX_RECORD_VALUES: Final = 4_000_000  # A 2-byte value can take 60 bytes when decoded.
MAX_FIELDS: Final = 16_384  # The column limit of a spreadsheet.
# A trade-off: each batch costs one search for duplicates, and is held in memory.
IMPORT_BATCH_CALL_COUNT: Final = 50_000
MAX_LISTED_ERRORS: Final = 1_000
MAX_INVALID_LINES: Final = 100_000
ERROR_LIMIT_MESSAGE: Final = f"{MAX_INVALID_LINES:,} lines are invalid, so the rest was not read"
SIZE_LIMIT_MESSAGE: Final = (
    f"exceeds the limit of {MAX_RECORD_BYTES >> 20} MiB, {MAX_RECORD_VALUES:,} values "
    f"or {MAX_FIELDS:,} fields"
)


class LineErrorEntry(NamedTuple):
    line: int
    cause: str


@dataclass
class ParsedBatch:
    """Parsed calls with their line numbers, and the errors of invalid lines."""

    calls: list[Call] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)
    errors: list[LineErrorEntry] = field(default_factory=list)  # At most `MAX_LISTED_ERRORS`.
    error_count: int = 0
    notes: Counter[str] = field(default_factory=Counter)  # Informational messages, not errors.
    is_aborted: bool = False  # The input after this batch was not read.

    def add_call(self, line_number: int, call: Call) -> None:
        self.calls.append(call)
        self.line_numbers.append(line_number)

    def add_error(self, line_number: int, cause: object) -> None:
        self.error_count += 1
        if len(self.errors) < MAX_LISTED_ERRORS:
            self.errors.append(LineErrorEntry(line_number, str(cause)))

    def extend(self, other: ParsedBatch) -> None:
        self.calls += other.calls
        self.line_numbers += other.line_numbers
        self.merge_errors(other)
        self.notes += other.notes

    def merge_errors(self, other: ParsedBatch) -> None:
        self.errors += other.errors[: MAX_LISTED_ERRORS - len(self.errors)]
        self.error_count += other.error_count
        if other.is_aborted:
            self.is_aborted = True
            self.errors[-1] = LineErrorEntry(other.errors[-1].line, ERROR_LIMIT_MESSAGE)


# A line number, and the line or JSON document there or the error that prevented splitting it.
type NumberedRecord = tuple[int, bytes | BadRecordError]
type RecordChunk = Iterable[NumberedRecord]


class RecordParser(Protocol):
    """Parses one format. An instance receives the records of one file, in order."""

    def parse_record(self, line_number: int, record: bytes, batch: ParsedBatch) -> None:
        """Add the calls in `record` to `batch`, or raise `BadRecordError`."""

    def finish_batch(self, batch: ParsedBatch) -> None:
        """Complete the calls in `batch` before it is stored."""


def parse_chunks(parser: RecordParser, chunks: Iterable[RecordChunk]) -> Iterator[ParsedBatch]:
    parse_record = parser.parse_record
    for chunk in chunks:
        batch = ParsedBatch()
        for line_number, record in chunk:
            if not isinstance(record, bytes):
                batch.add_error(line_number, record)
            elif record and not record.isspace():
                try:
                    parse_record(line_number, record, batch)
                except BadRecordError as error:
                    batch.add_error(line_number, error)
        parser.finish_batch(batch)
        yield batch


def stop_at_error_limit(
    batches: Iterable[ParsedBatch], *, is_consecutive: bool
) -> Iterator[ParsedBatch]:
    """Yield `batches` until `MAX_INVALID_LINES` lines are invalid, and mark the last as aborted.

    If `is_consecutive` is true, a batch that contains a call resets the count.
    """
    invalid_line_count = 0
    for batch in batches:
        if is_consecutive and batch.calls:
            invalid_line_count = 0
        else:
            invalid_line_count += batch.error_count
        if invalid_line_count >= MAX_INVALID_LINES:
            batch.is_aborted = True
            yield batch
            return
        yield batch
