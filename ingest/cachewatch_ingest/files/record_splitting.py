"""Splitting and decoding of JSON records, with at most one block and one record in memory."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from typing import Final

import msgspec

from cachewatch.call import BadRecordError
from cachewatch_ingest.files.parsed_batch import (
    MAX_FIELDS,
    MAX_RECORD_BYTES,
    MAX_RECORD_VALUES,
    SIZE_LIMIT_MESSAGE,
    NumberedRecord,
    RecordChunk,
)

BLOCK_BYTES: Final = 256 * 1024
NESTING_LIMIT_MESSAGE: Final = "the JSON is nested too deeply"
STRING_DECODER: Final = msgspec.json.Decoder(str)

_DOCUMENT_SEPARATOR_PATTERN: Final = re.compile(r"[\s,\[\]]*")
_TRAILING_CHARACTERS_PATTERN: Final = re.compile(r"trailing characters \(byte (\d+)\)")
_MAX_TOKEN_CHARS: Final = 16
_INITIAL_WINDOW_CHARS: Final = 2048
_MAX_UNCHECKED_BYTES: Final = 1024 * 1024  # A record of this size always decodes quickly.


def transcode_to_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Remove a byte-order mark, and transcode UTF-16 (written by Windows tools) or UTF-32."""
    first_block = next(blocks, b"")
    encoding = json.detect_encoding(first_block)
    if encoding.startswith("utf-8"):
        return chain([first_block.removeprefix(codecs.BOM_UTF8)], blocks)
    return map(str.encode, codecs.iterdecode(chain([first_block], blocks), encoding, "replace"))


def align_blocks_to_lines(blocks: Iterable[bytes]) -> Iterator[bytes | None]:
    """Yield blocks that end at a line boundary, and None for each line that exceeds a limit."""
    parts: list[bytes] = []
    size_bytes = 0
    for block in blocks:
        # A carriage return at the end of the block can be the first half of a CRLF.
        end = (block.rfind(b"\n") + 1) or (block.rfind(b"\r", 0, -1) + 1)
        if not end:
            size_bytes += len(block)
            if size_bytes <= MAX_RECORD_BYTES:
                parts.append(block)
            continue
        line_end = len(block[: block.find(b"\n") + 1 or end].splitlines(keepends=True)[0])
        if _exceeds_limits(parts, size_bytes + line_end):
            yield None
            yield block[line_end:end]
        else:
            yield b"".join([*parts, memoryview(block)[:end]])
        parts, size_bytes = [block[end:]], len(block) - end
    if size_bytes:
        yield None if _exceeds_limits(parts, size_bytes) else b"".join(parts)


def _exceeds_limits(parts: list[bytes], size_bytes: int) -> bool:
    if size_bytes <= _MAX_UNCHECKED_BYTES or size_bytes > MAX_RECORD_BYTES:
        return size_bytes > MAX_RECORD_BYTES
    value_count = sum(len(part) - len(part.translate(None, b",[{")) for part in parts)
    return value_count > MAX_RECORD_VALUES or (
        value_count > MAX_FIELDS and _has_too_many_fields(parts)
    )


class _KeyPlaceholder:
    """A custom key type, so that the decoder passes each key to `dec_hook` and stores none."""


def _has_too_many_fields(parts: list[bytes]) -> bool:
    """Count top-level keys only until they exceed `MAX_FIELDS`, so `parts` can be incomplete."""
    key_counter, placeholder = count(1), _KeyPlaceholder()

    def count_key(_type: type, _key: object) -> _KeyPlaceholder:
        if next(key_counter) > MAX_FIELDS:
            raise ValueError
        return placeholder

    strict_json = b"".join(parts).replace(b"NaN", b"0")
    with suppress(ValueError, RecursionError):
        msgspec.json.decode(
            strict_json, type=dict[_KeyPlaceholder, msgspec.Raw], dec_hook=count_key
        )
    return next(key_counter) > MAX_FIELDS + 1


def split_json_lines(blocks: Iterable[bytes]) -> Iterator[RecordChunk]:
    line_number = 1
    for text in align_blocks_to_lines(blocks):
        if text is None:
            yield [(line_number, BadRecordError(f"the line {SIZE_LIMIT_MESSAGE}"))]
            line_number += 1
        elif not text.strip(b"\n"):
            line_number += len(text)
        else:
            lines = text.splitlines() if b"\r" in text else text.removesuffix(b"\n").split(b"\n")
            yield enumerate(lines, line_number)
            line_number += len(lines)


def split_json_documents(blocks: Iterable[bytes]) -> Iterator[RecordChunk]:
    """Split a JSON array into its objects, or a stream of indented objects into documents."""
    splitter = _DocumentSplitter()
    pending_blocks: list[bytes] = []
    size_bytes = 0
    for block in blocks:
        pending_blocks.append(block)
        size_bytes += len(block)
        # An incomplete document is parsed again from its start, so wait until its size doubles.
        if size_bytes >= min(len(splitter.buffer), MAX_RECORD_BYTES - len(splitter.buffer)):
            yield splitter.split_documents(b"".join(pending_blocks), is_final=False)
            pending_blocks, size_bytes = [], 0
        if splitter.is_aborted:
            return
    yield splitter.split_documents(b"".join(pending_blocks), is_final=True)


class _DocumentSplitter:
    def __init__(self) -> None:
        self.buffer = ""  # Unconsumed input, decoded as Latin-1 because that round-trips any byte.
        self.line_number = 1
        self.is_aborted = False
        # Numbers are not converted, because only the end offset of a document is used.
        self._decoder = json.JSONDecoder(parse_int=len, parse_float=len)
        self._indent = ""
        self._is_resynchronizing = False  # True while skipping an invalid document.
        self._window_chars = _INITIAL_WINDOW_CHARS  # Larger while a document is incomplete.

    def split_documents(self, data: bytes, is_final: bool) -> list[NumberedRecord]:
        text = self.buffer + data.decode("latin-1")
        records: list[NumberedRecord] = []
        offset = 0
        while (start := self._find_document_start(text, offset)) < len(text):
            self.line_number += text.count("\n", offset, start)
            offset = start
            if self._is_resynchronizing:
                break
            try:
                end = self._find_document_end(text, start, is_final)
            except BadRecordError as error:
                # Copy the error, so that its traceback and frames are not retained.
                records.append((self.line_number, BadRecordError(*error.args)))
                if self.is_aborted:
                    break
                self._is_resynchronizing = True
                continue
            if end is None:
                break
            records.append((self.line_number, text[start:end].encode("latin-1")))
            self.line_number += text.count("\n", start, end)
            offset = end
        else:
            self.line_number += text.count("\n", offset)
            offset = len(text)
        self.buffer = text[offset:]
        return records

    def _find_document_end(self, text: str, start: int, is_final: bool) -> int | None:
        """Return the end offset of the document at `start`, or None if it needs more input.

        The window grows by doubling, because an error costs time in proportion to the parsed text.
        """
        window_chars, self._window_chars = self._window_chars, _INITIAL_WINDOW_CHARS
        while True:
            window = text[start : start + window_chars]
            if _exceeds_limits([window.encode("latin-1")], len(window)):
                self.is_aborted = True
                raise BadRecordError(
                    f"the JSON document {SIZE_LIMIT_MESSAGE}, so the rest was not read"
                )
            try:
                return start + self._measure_first_document(window)
            except (json.JSONDecodeError, RecursionError) as error:
                is_input_exhausted = len(window) < window_chars
                is_at_eof = is_input_exhausted and is_final
                if is_at_eof or not _is_possibly_incomplete(error, len(window)):
                    raise _convert_decode_error(error) from None
                if is_input_exhausted:
                    self._window_chars = window_chars
                    return None
            window_chars = min(2 * window_chars, MAX_RECORD_BYTES + 1)

    def _measure_first_document(self, window: str) -> int:
        if len(window) > BLOCK_BYTES:
            # msgspec skips values without building them, but reports their end only in an error.
            try:
                return len(msgspec.json.decode(window.encode("latin-1"), type=msgspec.Raw))
            except msgspec.DecodeError as error:
                if trailing := _TRAILING_CHARACTERS_PATTERN.search(str(error)):
                    return len(window[: int(trailing[1]) - 1].rstrip(" \t\r\n"))
                if "truncated" in str(error):
                    raise json.JSONDecodeError("Unterminated string", "", 1) from None
        return self._decoder.raw_decode(window)[1]

    def _find_document_start(self, text: str, offset: int) -> int:
        if self._is_resynchronizing:
            # After an invalid document, resume at the next one with the same indentation.
            document_prefix = f"\n{self._indent}{{"
            prefix_index = text.find(document_prefix, offset)
            self._is_resynchronizing = prefix_index < 0
            if self._is_resynchronizing:
                return max(len(text) - len(document_prefix), offset)
            return prefix_index + len(document_prefix) - 1
        separator = _DOCUMENT_SEPARATOR_PATTERN.match(text, offset)
        start = separator.end() if separator else offset
        _, newline, indent = text[offset:start].rpartition("\n")
        if newline and start < len(text):
            self._indent = indent[:80].strip("[],")
        return start


def _is_possibly_incomplete(error: Exception, window_chars: int) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        window_chars - error.pos < _MAX_TOKEN_CHARS or error.msg.startswith("Unterminated string")
    )


def _convert_decode_error(error: Exception) -> BadRecordError:
    if not isinstance(error, json.JSONDecodeError):
        return BadRecordError(
            NESTING_LIMIT_MESSAGE if isinstance(error, RecursionError) else "not valid JSON"
        )
    if error.pos and (error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")):
        return BadRecordError(
            "the JSON is truncated; if the file is still being written, import it again"
        )
    return BadRecordError(f"not valid JSON: {error.msg.removesuffix(' at').lower()}")


def decode_record[Decoded](decoder: msgspec.json.Decoder[Decoded], record: bytes) -> Decoded:
    """Decode `record`, or raise `BadRecordError`.

    The non-standard JSON that Python and JavaScript write is accepted.
    """
    try:
        try:
            return decoder.decode(record)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return decoder.decode(_convert_to_strict_json(record))
    except msgspec.ValidationError as error:
        raise BadRecordError(f"a field has the wrong type: {error}") from None
    except UnicodeDecodeError:
        raise BadRecordError("the text is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise _convert_decode_error(error) from None


def _convert_to_strict_json(record: bytes) -> bytes:
    """Replace NaN with null, and a lone surrogate (left by truncating a string) with `?`."""
    text = record.decode("utf-8-sig").rstrip().removesuffix(",")
    value = json.loads(text, parse_constant=lambda _: None)
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")
