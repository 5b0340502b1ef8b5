"""Parser for call logs in CSV, including the dialects that spreadsheets write."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final, NamedTuple

lazy from bs4 import UnicodeDammit

from cachewatch.call import DAY_US, BadRecordError
from cachewatch_ingest.files.call_log_line import add_call_from_line
from cachewatch_ingest.files.column_mapping import ColumnMapping, has_call_log_fields
from cachewatch_ingest.files.line_ids import LineIdGenerator
from cachewatch_ingest.files.parsed_batch import MAX_RECORD_VALUES, SIZE_LIMIT_MESSAGE, ParsedBatch
from cachewatch_ingest.files.record_splitting import BLOCK_BYTES, align_blocks_to_lines
from cachewatch_ingest.timestamps import TimestampParser, format_time

MAX_LINES_ABOVE_HEADER: Final = 100
MAX_CELL_CHARS: Final = 16_000_000  # The csv module buffers four bytes per character.

# Excel's default CSV encoding is Windows-1252. Latin-1 covers its five undefined bytes.
_ENCODINGS: Final = ["utf-8", "cp1252", "latin-1"]
_DELIMITERS: Final = ",;\t|"
_MAX_HEADER_CHARS: Final = 64 * 1024
_NULL_LITERALS: Final = frozenset(
    spelling
    for literal in ("null", "None", "NaN", "N/A", "n/a", "NA", "#N/A", "\\N", "-")
    for spelling in (literal, literal.upper(), literal.lower())
)
_SERIAL_DATE_PATTERN: Final = re.compile(r"[3-6]\d{4}([.,]\d+)?")  # Days since 1899-12-30.
_UNIX_EPOCH_SERIAL_DATE: Final = 25_569
_COMMENT_OR_TOTAL_PATTERN: Final = re.compile(
    r"#( |$)|```|(grand )?totals?:?$|sum:?$", re.IGNORECASE
)
_OVERSIZED_LINE_SENTINEL: Final = "\0"


class CsvHeader(NamedTuple):
    line_number: int
    delimiter: str
    column_names: list[str]


def escape_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if it would be run as a formula, trimmed or read as null."""
    if text.startswith(("=", "+", "-", "@", "'")) or text != text.strip() or text in _NULL_LITERALS:
        return "'" + text
    return text


def _normalize_cell(cell: str) -> str:
    """Reverse `escape_cell`, or else trim `cell` and convert a null literal to an empty string."""
    if cell.startswith("'") and escape_cell(cell[1:]) == cell:
        return cell[1:]
    cell = cell.strip()
    return "" if cell in _NULL_LITERALS else cell


def find_header(head: bytes) -> CsvHeader | None:
    """Return the first line of `head`, the start of a file, that names call log columns."""
    for index, line in enumerate(head[:BLOCK_BYTES].splitlines()[: MAX_LINES_ABOVE_HEADER + 1]):
        text = line.decode(errors="replace").replace("\0", "")
        if len(text) > _MAX_HEADER_CHARS or text.lstrip().startswith(("{", "[")):
            continue
        for delimiter in sorted(_DELIMITERS, key=text.count, reverse=True):
            names = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            if has_call_log_fields(names):
                return CsvHeader(index + 1, delimiter, names)
    return None


def parse_csv(
    header: CsvHeader, blocks: Iterable[bytes], timestamp_parser: TimestampParser
) -> Iterator[ParsedBatch]:
    """Parse the rows below `header` into about one batch per block. `blocks` is the whole file."""
    batch = ParsedBatch()
    try:
        row_parser = _CsvRowParser(header, timestamp_parser)
    except BadRecordError as error:
        batch.add_error(header.line_number, f"in the header, {error}")
        yield batch
        return
    csv.field_size_limit(MAX_CELL_CHARS)
    decoder = _CsvLineDecoder(blocks, header)
    data_lines = islice(decoder.lines, header.line_number, None)
    reader = csv.reader(data_lines, delimiter=header.delimiter, skipinitialspace=True)
    parsed_block_count = 0
    while True:
        line_number = header.line_number + reader.line_num + 1
        try:
            cells = next(reader, None)
            if cells is None:
                break
            extra_line_count = header.line_number + reader.line_num - line_number
            row_parser.parse_row(line_number, cells, extra_line_count, batch)
        except csv.Error:
            batch.add_error(
                line_number,
                f"a cell is longer than {MAX_CELL_CHARS:,} characters; check for an unclosed quote",
            )
        except BadRecordError as error:
            batch.add_error(line_number, error)
        if decoder.block_count > parsed_block_count:
            row_parser.id_generator.assign_ids()
            yield batch
            batch = ParsedBatch()
            parsed_block_count, decoder.pending_cell_count = decoder.block_count, 0
    row_parser.id_generator.assign_ids()
    if decoder.encodings - {"utf-8"}:
        batch.notes["CSV files that are not UTF-8, read as Windows-1252"] += 1
    yield batch


class _CsvLineDecoder:
    """Decodes blocks into `lines`. An oversized line becomes `_OVERSIZED_LINE_SENTINEL`."""

    def __init__(self, blocks: Iterable[bytes], header: CsvHeader) -> None:
        self.block_count = 0
        self.pending_cell_count = 0  # Cells in the blocks decoded since a row last ended.
        self.encodings: set[str | None] = set()
        self.lines = self._decode_blocks(blocks, header)

    def _decode_blocks(self, blocks: Iterable[bytes], header: CsvHeader) -> Iterator[str]:
        for block in align_blocks_to_lines(blocks):
            data = _OVERSIZED_LINE_SENTINEL.encode() if block is None else block
            self.pending_cell_count += data.count(header.delimiter.encode())
            if self.pending_cell_count > MAX_RECORD_VALUES:
                raise BadRecordError(f"the row {SIZE_LIMIT_MESSAGE}, so the rest was not read")
            for line in data.splitlines(keepends=True):
                yield line.decode() if line.isascii() else self._decode_line(line)
            self.block_count += 1

    def _decode_line(self, line: bytes) -> str:
        """Detect the encoding per line, so that one corrupt byte cannot garble the whole file."""
        decoded = UnicodeDammit(line, _ENCODINGS)
        self.encodings.add(decoded.original_encoding)
        return decoded.unicode_markup or ""


class _CsvRowParser:
    def __init__(self, header: CsvHeader, timestamp_parser: TimestampParser) -> None:
        self._column_names = [name.strip() for name in header.column_names]
        # Excludes trailing columns that have no name.
        self._column_count = max(index for index, name in enumerate(self._column_names, 1) if name)
        self._mapping = ColumnMapping(self._column_names, "," if header.delimiter == ";" else ".")
        self._timestamp_parser = timestamp_parser
        self.id_generator = LineIdGenerator()

    def parse_row(
        self, line_number: int, cells: list[str], extra_line_count: int, batch: ParsedBatch
    ) -> None:
        """Add the row's call to `batch`. The row spans `extra_line_count` lines after its first."""
        if cells == [_OVERSIZED_LINE_SENTINEL]:
            raise BadRecordError(f"the line {SIZE_LIMIT_MESSAGE}")
        trimmed_cells = list(map(str.strip, cells))
        is_normalized = "'" not in "".join(cells) and _NULL_LITERALS.isdisjoint(trimmed_cells)
        cells = trimmed_cells if is_normalized else list(map(_normalize_cell, cells))
        if not any(cells) or self._is_comment_or_total(cells) or self._is_header(cells):
            return
        self._check_cell_count(cells, extra_line_count)
        line = self._mapping.parse_cells(cells)
        if isinstance(line.time, str) and _SERIAL_DATE_PATTERN.fullmatch(line.time):
            epoch_days = float(line.time.replace(",", ".")) - _UNIX_EPOCH_SERIAL_DATE
            line.time = format_time(round(round(epoch_days * DAY_US), -3)).removesuffix("+00:00")
        call = add_call_from_line(line, line_number, self._timestamp_parser, batch)
        if not call.id:
            # The id must not depend on the order or the names of the columns.
            self.id_generator.enqueue_call(call, "\0".join(sorted(filter(None, cells))).encode())

    def _is_comment_or_total(self, cells: list[str]) -> bool:
        """Detect a comment or a totals row. A complete row with a time and a model is a call."""
        if not _COMMENT_OR_TOTAL_PATTERN.match(cells[0]):
            return False
        required_indexes = (self._mapping.index_by_field[field] for field in ("time", "model"))
        return len(cells) < self._column_count or not all(cells[i] for i in required_indexes)

    def _is_header(self, cells: list[str]) -> bool:
        """Detect a repeated header, as in concatenated files."""
        return cells == self._column_names

    def _check_cell_count(self, cells: list[str], extra_line_count: int) -> None:
        if len(cells) < self._column_count or any(cells[len(self._column_names) :]):
            cause = f"the row has {len(cells)} cells but the header has {self._column_count}"
            if extra_line_count:
                cause += f"; a quotation mark joins the row with the next {extra_line_count} lines"
            raise BadRecordError(cause)
