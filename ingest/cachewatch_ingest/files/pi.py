"""Parser for the session logs of the pi coding agent."""

from pathlib import PurePath
from typing import Final

from msgspec import Struct, field, json
from xxhash import xxh3_64_hexdigest

from cachewatch.call import HOUR_US, UNTAGGED, BadRecordError, Call, CallStatus, TokenCount
from cachewatch.token_counts import set_input_tokens
from cachewatch_ingest.files.agent_line_types import PI, check_line_type
from cachewatch_ingest.files.call_log_line import infer_provider
from cachewatch_ingest.files.parsed_batch import ParsedBatch
from cachewatch_ingest.files.project_names import (
    get_log_directory_name,
    infer_project_from_cwd,
    infer_project_from_log_directory,
    is_encoded_path,
)
from cachewatch_ingest.files.record_splitting import decode_record
from cachewatch_ingest.timestamps import TimestampParser

_STATUS_BY_STOP_REASON: Final[dict[str | None, CallStatus]] = {
    "aborted": "aborted",
    "error": "error",
}


class _PiUsage(Struct, gc=False, rename="camel"):
    """Omits `cost`, because the client computes it and the provider does not report it."""

    input: TokenCount = 0
    output: TokenCount | None = None
    cache_read: TokenCount | None = None
    cache_write: TokenCount | None = None
    cache_write_1h: TokenCount | None = field(default=None, name="cacheWrite1h")


class _PiMessage(Struct, gc=False, rename="camel"):
    role: str | None = None
    provider: str | None = None
    model: str | None = None
    response_id: str | None = None
    stop_reason: str | None = None
    timestamp: str | int | float | None = None
    usage: _PiUsage | None = None


class _PiEntry(Struct, gc=False):
    type: str
    id: str | None = None
    timestamp: str | int | float | None = None
    cwd: str | None = None
    message: _PiMessage | str | None = None


_ENTRY_DECODER: Final = json.Decoder(_PiEntry)


class PiParser:
    """Calls get no `version` label, because the header's `version` is that of the file format."""

    def __init__(self, timestamp_parser: TimestampParser, log_path: PurePath | None) -> None:
        self._timestamp_parser = timestamp_parser
        directory_name = get_log_directory_name(log_path)
        self._project = (
            infer_project_from_log_directory(directory_name)
            if is_encoded_path(directory_name)
            else None
        )
        self._session_id: str | None = None

    def parse_record(self, line_number: int, record: bytes, batch: ParsedBatch) -> None:
        entry = decode_record(_ENTRY_DECODER, record)
        check_line_type(entry.type, PI)
        if entry.type == "session":
            self._session_id = entry.id or f"session-{entry.timestamp}"
            self._project = infer_project_from_cwd(entry.cwd) if entry.cwd else self._project
        message = entry.message
        if entry.type != "message" or not isinstance(message, _PiMessage):
            return
        if message.role == "assistant":
            usage = message.usage
            if usage and (usage.input or usage.cache_read or usage.cache_write):
                batch.add_call(line_number, self._build_call(entry, message, usage))
            else:
                batch.notes["Messages of pi that ended before any input was counted, left out"] += 1

    def finish_batch(self, batch: ParsedBatch) -> None:
        """Do nothing: `parse_record` adds complete calls."""

    def _build_call(self, entry: _PiEntry, message: _PiMessage, usage: _PiUsage) -> Call:
        start_time = message.timestamp or entry.timestamp
        if start_time is None or not message.model:
            raise BadRecordError("an assistant message needs a model and a timestamp")
        start_us = self._timestamp_parser.parse_us(start_time)
        end_us = self._timestamp_parser.parse_us(entry.timestamp or start_time)
        # A fork copies `message` unchanged, including its timestamp, but `entry` can differ.
        id_fields = (message.timestamp or entry.id or start_time, message.model, usage.input)
        token_counts = (usage.cache_read, usage.cache_write, usage.output)
        call = Call(
            message.response_id or xxh3_64_hexdigest(json.encode((*id_fields, *token_counts))),
            start_us,
            service=PI,
            feature=self._project or UNTAGGED,
            conversation=self._session_id,
            provider=infer_provider(message.provider, message.model),
            model=message.model,
            status=_STATUS_BY_STOP_REASON.get(message.stop_reason, "ok"),
            duration_ms=(end_us - start_us) / 1000 if 0 < end_us - start_us < HOUR_US else None,
            output_tokens=usage.output,
            source=PI,
        )
        set_input_tokens(
            call, usage.input, usage.cache_read, usage.cache_write, False, usage.cache_write_1h
        )
        return call
