"""Detection of a file's format from its content, and dispatch to the format's parser."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import PurePath
from typing import Final, NamedTuple

from cachewatch.call import BadRecordError
from cachewatch_ingest.files.agent_line_types import (
    AGENT_AND_KEYS_BY_LINE_TYPE,
    CLAUDE_CODE,
    CODEX,
    PI,
)
from cachewatch_ingest.files.call_log_csv import CsvHeader, find_header, parse_csv
from cachewatch_ingest.files.call_log_json import RAW_OBJECT_DECODER, CallLogParser
from cachewatch_ingest.files.claude_code import ClaudeCodeParser
from cachewatch_ingest.files.codex import CodexParser
from cachewatch_ingest.files.codex_sessions import SessionTree
from cachewatch_ingest.files.column_mapping import has_call_log_fields
from cachewatch_ingest.files.parsed_batch import (
    IMPORT_BATCH_CALL_COUNT,
    MAX_INVALID_LINES,
    MAX_RECORD_BYTES,
    ParsedBatch,
    RecordChunk,
    RecordParser,
    parse_chunks,
    stop_at_error_limit,
)
from cachewatch_ingest.files.pi import PiParser
from cachewatch_ingest.files.record_splitting import (
    BLOCK_BYTES,
    decode_record,
    split_json_documents,
    split_json_lines,
    transcode_to_utf8,
)
from cachewatch_ingest.timestamps import TimestampParser
lazy from cachewatch_ingest.files.otlp_file import OtlpFileParser

CALL_LOG_FORMAT: Final = "call log"
CSV_FORMAT: Final = "CSV"
OTLP_FORMAT: Final = "OTLP"
EMPTY_FORMAT: Final = "empty"

_BODY_FORMATS: Final = (CALL_LOG_FORMAT, CSV_FORMAT, EMPTY_FORMAT)
_MAX_VOTE_COUNT: Final = 9
_ARRAY_START_PATTERN: Final = re.compile(rb"\s*\[\s*[{\]]")
_EMPTY_CONTENT_PATTERN: Final = re.compile(rb"\s*+(\[\s*+\])?\s*+")
# Identifies an OTLP file whose only record is invalid, so that it is reported and not skipped.
_OTLP_START_PATTERN: Final = re.compile(rb'\s*\{\s*"resource_?[sS]pans"')

type _RecordSplitter = Callable[[Iterable[bytes]], Iterator[RecordChunk]]


class DetectedFormat(NamedTuple):
    name: str
    splitter: _RecordSplitter = split_json_lines
    header: CsvHeader | None = None


def detect_format(blocks: Iterator[bytes]) -> tuple[DetectedFormat | None, Iterator[bytes]]:
    """Return the format, or None, and all of `blocks`, transcoded from UTF-16 or UTF-32."""
    blocks = transcode_to_utf8(blocks)
    head_blocks: list[bytes] = []
    while True:
        # Sample more blocks in each round, because the first lines can be long or invalid.
        requested_count = 1 + 15 * len(head_blocks)
        remaining_bytes = MAX_RECORD_BYTES - sum(map(len, head_blocks))
        block_count = (
            min(requested_count, remaining_bytes // BLOCK_BYTES + 2) if remaining_bytes >= 0 else 0
        )
        new_blocks = list(islice(blocks, block_count))
        head_blocks += new_blocks
        detected_format = _detect_head_format(head_blocks)
        is_final = not new_blocks or (
            len(new_blocks) < requested_count and remaining_bytes > requested_count * BLOCK_BYTES
        )
        is_detected = detected_format is not None and detected_format.name != EMPTY_FORMAT
        # Consecutive NUL bytes indicate a binary file.
        if is_final or is_detected or b"\0\0" in head_blocks[0].lstrip(b"\0"):
            return detected_format, chain(head_blocks, blocks)


def parse_blocks(
    detected_format: DetectedFormat,
    blocks: Iterable[bytes],
    timestamp_parser: TimestampParser,
    session_tree: SessionTree,
    file_name: str = "",
    path: PurePath | None = None,
) -> Iterator[ParsedBatch]:
    if detected_format.name == EMPTY_FORMAT:
        return iter(())
    if detected_format.header:
        return parse_csv(detected_format.header, blocks, timestamp_parser)
    parser_factory_by_format: dict[str, Callable[[], RecordParser]] = {
        CALL_LOG_FORMAT: lambda: CallLogParser(timestamp_parser),
        OTLP_FORMAT: lambda: OtlpFileParser(),  # The lambda defers its slow import.
        CLAUDE_CODE: lambda: ClaudeCodeParser(timestamp_parser, path),
        CODEX: lambda: CodexParser(timestamp_parser, session_tree, file_name),
        PI: lambda: PiParser(timestamp_parser, path),
    }
    parser = parser_factory_by_format[detected_format.name]()
    return parse_chunks(parser, detected_format.splitter(blocks))


def parse_call_log_body(body: bytes, content_type: str = "") -> Iterator[ParsedBatch]:
    """Parse `body` in batches. It is JSON Lines, one JSON call, a JSON array of calls or CSV.

    Lines get the same ids as in a file, so sending `body` again is idempotent.
    """
    offsets = range(0, len(body), BLOCK_BYTES)
    detected_format, blocks = detect_format(
        body[offset : offset + BLOCK_BYTES] for offset in offsets
    )
    merged_batch = ParsedBatch()
    if detected_format is None and "csv" in content_type.lower():
        merged_batch.add_error(
            1, "the CSV has no header row with the columns time, model and usage"
        )
        yield merged_batch
        return
    if detected_format is None or detected_format.name not in _BODY_FORMATS:
        has_documents = re.match(rb"\s*(\[\s*\{|\{\s*\n)", body)  # An array or indented JSON.
        detected_format = DetectedFormat(
            CALL_LOG_FORMAT, split_json_documents if has_documents else split_json_lines
        )
    batches = parse_blocks(detected_format, blocks, TimestampParser(), SessionTree())
    for batch in stop_at_error_limit(batches, is_consecutive=False):
        merged_batch.extend(batch)
        if len(merged_batch.calls) >= IMPORT_BATCH_CALL_COUNT:
            yield merged_batch
            merged_batch = ParsedBatch()
    yield merged_batch


def _detect_head_format(head_blocks: list[bytes]) -> DetectedFormat | None:
    text = b"".join(head_blocks)
    if _EMPTY_CONTENT_PATTERN.fullmatch(text):
        return DetectedFormat(EMPTY_FORMAT)
    if _ARRAY_START_PATTERN.match(text) and (
        detected_format := _vote_on_format(split_json_documents, head_blocks)
    ):
        return detected_format
    if detected_format := _vote_on_format(split_json_lines, head_blocks):
        return detected_format
    if header := find_header(text):
        return DetectedFormat(CSV_FORMAT, header=header)
    if _OTLP_START_PATTERN.match(text):
        return DetectedFormat(OTLP_FORMAT, split_json_documents)
    if text.lstrip().startswith(b"{"):
        return _vote_on_format(split_json_documents, head_blocks)
    return None


def _vote_on_format(splitter: _RecordSplitter, head_blocks: list[bytes]) -> DetectedFormat | None:
    """Return the most common format among the first `_MAX_VOTE_COUNT` recognised records."""
    records = islice(chain.from_iterable(splitter(head_blocks)), MAX_INVALID_LINES)
    format_names = (
        _detect_record_format(record) for _, record in records if isinstance(record, bytes)
    )
    vote_counts = Counter(islice(filter(None, format_names), _MAX_VOTE_COUNT))
    return DetectedFormat(vote_counts.most_common(1)[0][0], splitter) if vote_counts else None


def _detect_record_format(record: bytes) -> str | None:
    if b"{" not in record:
        return None
    try:
        fields = decode_record(RAW_OBJECT_DECODER, record)
    except BadRecordError:
        return None
    if "resourceSpans" in fields or "resource_spans" in fields:
        return OTLP_FORMAT
    if "usage" not in fields and "type" in fields:
        line_type = bytes(fields["type"]).decode("latin-1").strip('"')
        agent, required_keys = AGENT_AND_KEYS_BY_LINE_TYPE.get(line_type, ("", ()))
        if agent and all(key in fields for key in required_keys):
            return agent
    return CALL_LOG_FORMAT if has_call_log_fields(list(fields)) else None
