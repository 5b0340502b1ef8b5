"""Claude Code's transcripts."""

from pathlib import PurePath
from typing import Any, Final

from msgspec import Raw, Struct, field, json

from cachewatch.call import MINUTE_US, UNTAGGED, BadRecordError, Call, CallFlag
from cachewatch.usage import fill_usage
from cachewatch_ingest.files.agent_line_types import CLAUDE_CODE, check_line_type
from cachewatch_ingest.files.call_log_line import infer_provider
from cachewatch_ingest.files.parsed_batch import ParsedBatch
from cachewatch_ingest.files.project_names import (
    get_log_directory_name,
    infer_project_from_cwd,
    infer_project_from_log_directory,
)
from cachewatch_ingest.files.record_splitting import decode_record
from cachewatch_ingest.timestamps import TimestampParser

# A reply this long after the line that it answers was retried or resumed in between.
_LONGEST_WAIT_US: Final = 15 * MINUTE_US
_REMEMBERED_LINES: Final = 1_000


class _Entry(Struct, gc=False, rename="camel"):
    type: str
    timestamp: str | int | float | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    is_sidechain: bool | None = None
    request_id: str | None = None
    version: str | int | None = None
    cwd: str | None = None
    message: Raw = field(default_factory=Raw)


class _Reply(Struct, gc=False):
    model: str
    id: str | None = None
    usage: dict[str, Any] | None = None


_ENTRY: Final = json.Decoder(_Entry)
_REPLY: Final = json.Decoder(_Reply)


class ClaudeCodeParser:
    def __init__(self, timestamp_parser: TimestampParser, log_path: PurePath | None) -> None:
        self._times = timestamp_parser
        self._folder = get_log_directory_name(log_path)
        self._first_cwds: dict[str | None, str] = {}
        self._prompt_times: dict[str | None, str | float] = {}
        self._last: Call | None = None

    def parse_record(self, line_number: int, record: bytes, batch: ParsedBatch) -> None:
        entry = decode_record(_ENTRY, record)
        if entry.cwd:
            self._first_cwds.setdefault(entry.session_id, entry.cwd)
        if entry.type != "assistant":
            check_line_type(entry.type, CLAUDE_CODE)
            self._remember(entry)
            return
        if not entry.message or entry.timestamp is None:
            raise BadRecordError("an assistant line needs a message and a timestamp")
        reply = decode_record(_REPLY, bytes(entry.message))
        if reply.model == "<synthetic>":  # The client wrote it, and no provider was called.
            return
        call = self._call_of(entry, reply, self._times.parse_us(entry.timestamp))
        # Each content block has a line of its own. Passing on only the best saves a merge.
        last = self._last
        if last is not None and last.id == call.id:
            if (call.output_tokens or 0) < (last.output_tokens or 0) or call.input_tokens is None:
                return
            if batch.calls and batch.calls[-1] is last:
                del batch.calls[-1], batch.line_numbers[-1]
        self._last = call
        batch.add_call(line_number, call)

    def finish_batch(self, batch: ParsedBatch) -> None:
        """Every call is complete when it is added."""

    def _remember(self, entry: _Entry) -> None:
        if entry.uuid and entry.timestamp is not None:
            if len(self._prompt_times) >= _REMEMBERED_LINES:
                del self._prompt_times[next(iter(self._prompt_times))]
            self._prompt_times[entry.uuid] = entry.timestamp

    def _call_of(self, entry: _Entry, reply: _Reply, written_us: int) -> Call:
        # A resumed session repeats these ids, under other times and another session id.
        call_id = ":".join(filter(None, (reply.id, entry.request_id))) or entry.uuid
        if not call_id:
            raise BadRecordError("an assistant line needs message.id, requestId or uuid")
        start_us = self._start_us(entry, call_id, written_us)
        conversation = entry.session_id
        if conversation and (entry.agent_id or entry.is_sidechain):
            conversation += f"/{entry.agent_id or 'sidechain'}"  # It has a history of its own.
        cwd = self._first_cwds.get(entry.session_id)
        project = (
            infer_project_from_cwd(cwd, self._folder)
            if cwd
            else infer_project_from_log_directory(self._folder)
        )
        on_vertex = call_id.startswith("msg_vrtx_")
        call = Call(
            call_id,
            start_us,
            service=CLAUDE_CODE,
            feature=project or UNTAGGED,
            version=None if entry.version is None else str(entry.version),
            conversation=conversation,
            provider=infer_provider(
                "bedrock" if call_id.startswith("msg_bdrk_") else "vertex" if on_vertex else None,
                reply.model,
            ),
            model=reply.model,
            duration_ms=(written_us - start_us) / 1000 if written_us > start_us else None,
            source=CLAUDE_CODE,
            flags=0 if cwd else CallFlag.FEATURE_INFERRED,
        )
        fill_usage(call, reply.usage)
        return call

    def _start_us(self, entry: _Entry, call_id: str, written_us: int) -> int:
        """A reply is logged as it arrives. The request left when the line above it was written."""
        if self._last is not None and self._last.id == call_id:
            return self._last.start_us
        asked = self._prompt_times.get(entry.parent_uuid)
        try:
            asked_us = written_us if asked is None else self._times.parse_us(asked)
        except BadRecordError:
            return written_us
        return asked_us if 0 <= written_us - asked_us <= _LONGEST_WAIT_US else written_us
