"""Parser for call logs in JSON: one call per line, or an array of calls."""

from functools import lru_cache
from typing import Final

from msgspec import DecodeError, Raw, json

from cachewatch.call import BadRecordError
from cachewatch_ingest.files.call_log_line import CallLogLine, add_call_from_line
from cachewatch_ingest.files.column_mapping import NESTED_FIELDS, ColumnMapping
from cachewatch_ingest.files.line_ids import LineIdGenerator
from cachewatch_ingest.files.parsed_batch import ParsedBatch
from cachewatch_ingest.files.record_splitting import STRING_DECODER, decode_record
from cachewatch_ingest.timestamps import TimestampParser

RAW_OBJECT_DECODER: Final = json.Decoder(dict[str, Raw])

_MAX_CACHED_KEY_CHARS: Final = 4096
_decode_canonical_line: Final = json.Decoder(CallLogLine).decode
_get_cached_mapping: Final = lru_cache(maxsize=64)(ColumnMapping)


class CallLogParser:
    def __init__(self, timestamp_parser: TimestampParser) -> None:
        self._timestamp_parser = timestamp_parser
        self._id_generator = LineIdGenerator()

    def parse_record(self, line_number: int, record: bytes, batch: ParsedBatch) -> None:
        try:
            line = _decode_canonical_line(record)
        except DecodeError, UnicodeDecodeError, RecursionError:
            line = _decode_noncanonical_line(record)
        call = add_call_from_line(line, line_number, self._timestamp_parser, batch)
        if not call.id:
            # The id must not depend on indentation or line endings.
            self._id_generator.enqueue_call(call, record.translate(None, b" \t\r\n"))

    def finish_batch(self, batch: ParsedBatch) -> None:
        self._id_generator.assign_ids()


def _decode_noncanonical_line(record: bytes) -> CallLogLine:
    """Decode a line with numeric labels, key aliases such as `Timestamp` or flat token counts."""
    try:
        value_by_key = decode_record(RAW_OBJECT_DECODER, record)
    except BadRecordError as error:
        if record.lstrip().startswith(b"{"):
            raise
        raise BadRecordError("not a JSON object") from error
    keys = tuple(value_by_key)
    is_cacheable = len("".join(keys)) < _MAX_CACHED_KEY_CHARS
    mapping = _get_cached_mapping(keys) if is_cacheable else ColumnMapping(keys)
    raw_values = [bytes(value) for value in value_by_key.values()]
    cells = [""] * len(raw_values)
    for field, index in mapping.index_by_field.items():
        cells[index] = _convert_to_cell(field, raw_values[index])
    return mapping.parse_cells(cells)


def _convert_to_cell(field: str, raw_value: bytes) -> str:
    if raw_value.startswith(b'"'):
        return decode_record(STRING_DECODER, raw_value)
    if raw_value[:1] in b"{[tf" and field not in NESTED_FIELDS:
        raise BadRecordError(f"{field} must be a string or a number")
    return "" if raw_value == b"null" else raw_value.decode(errors="replace")
