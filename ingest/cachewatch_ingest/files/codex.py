"""Parser for Codex rollout files."""

from typing import Annotated, Final

from msgspec import Meta, Raw, Struct, field, json

from cachewatch.call import HOUR_US, UNKNOWN, UNTAGGED, BadRecordError, Call
from cachewatch.token_counts import set_input_tokens
from cachewatch_ingest.files.agent_line_types import CODEX, check_line_type
from cachewatch_ingest.files.call_log_line import infer_provider
from cachewatch_ingest.files.codex_sessions import SessionTree
from cachewatch_ingest.files.parsed_batch import ParsedBatch
from cachewatch_ingest.files.project_names import infer_project_from_cwd
from cachewatch_ingest.files.record_splitting import decode_record
from cachewatch_ingest.timestamps import TimestampParser

type _Timestamp = str | int | float
type _TokenTotal = Annotated[int, Meta(ge=0, le=2**53)]


class _CodexEntry(Struct, gc=False):
    type: str
    timestamp: _Timestamp | None = None
    payload: Raw = field(default_factory=Raw)


class _CodexContext(Struct, gc=False):
    """The payload of a `session_meta` or `turn_context` line."""

    id: str | None = None
    forked_from_id: str | None = None
    cwd: str | None = None
    cli_version: str | None = None
    model_provider: str | None = None
    model: str | None = None


class _CodexUsage(Struct, gc=False):
    input_tokens: _TokenTotal = 0
    cached_input_tokens: _TokenTotal | None = None
    cache_write_input_tokens: _TokenTotal = 0
    output_tokens: _TokenTotal = 0

    def subtract_usage(self, earlier: _CodexUsage) -> _CodexUsage:
        cache_read_tokens = self.cached_input_tokens
        if cache_read_tokens is not None:
            cache_read_tokens -= earlier.cached_input_tokens or 0
        return _CodexUsage(
            self.input_tokens - earlier.input_tokens,
            cache_read_tokens,
            self.cache_write_input_tokens - earlier.cache_write_input_tokens,
            self.output_tokens - earlier.output_tokens,
        )


class _CodexTokenInfo(Struct, gc=False):
    total_token_usage: _CodexUsage | None = None
    last_token_usage: _CodexUsage | None = None


class _CodexItem(Struct, gc=False):
    type: str = ""
    role: str | None = None
    info: Raw = field(default_factory=Raw)


_ENTRY_DECODER: Final = json.Decoder(_CodexEntry)
_CONTEXT_DECODER: Final = json.Decoder(_CodexContext)
_ITEM_DECODER: Final = json.Decoder(_CodexItem)
_TOKEN_INFO_DECODER: Final = json.Decoder[_CodexTokenInfo | None](_CodexTokenInfo | None)


class CodexParser:
    def __init__(
        self, timestamp_parser: TimestampParser, session_tree: SessionTree, file_name: str
    ) -> None:
        self._timestamp_parser = timestamp_parser
        self._session_tree = session_tree
        self._file_name = file_name
        self._session = _CodexContext()
        self._parent_session_id: str | None = None
        self._model = UNKNOWN
        self._total_usage = _CodexUsage()
        self._request_time: _Timestamp | None = None  # When the latest input was logged.
        # From that input to the latest output.
        self._call_interval: tuple[_Timestamp, _Timestamp] | None = None

    def parse_record(self, line_number: int, record: bytes, batch: ParsedBatch) -> None:
        entry = decode_record(_ENTRY_DECODER, record)
        if entry.type == "event_msg":
            item = decode_record(_ITEM_DECODER, _get_payload(entry))
            if item.type == "token_count" and item.info:
                info = decode_record(_TOKEN_INFO_DECODER, bytes(item.info))
                self._parse_token_count(line_number, entry, info, batch)
        elif entry.type == "response_item":
            item = decode_record(_ITEM_DECODER, _get_payload(entry))
            self._track_call_interval(entry.timestamp, item)
        elif entry.type == "turn_context":
            turn = decode_record(_CONTEXT_DECODER, _get_payload(entry))
            self._model = turn.model or self._model
            self._session.cwd = self._session.cwd or turn.cwd
        elif entry.type == "session_meta":
            self._start_session(decode_record(_CONTEXT_DECODER, _get_payload(entry)))
        else:
            check_line_type(entry.type, CODEX)

    def finish_batch(self, batch: ParsedBatch) -> None:
        """Do nothing: `parse_record` adds complete calls."""

    def _start_session(self, session: _CodexContext) -> None:
        if session.id:
            self._session_tree.add_session(session.id, session.forked_from_id)
        # A fork repeats its ancestors' `session_meta` lines, and a resumed session repeats its own.
        if session.id is None or session.id not in (self._parent_session_id, self._session.id):
            self._session, self._total_usage = session, _CodexUsage()
        self._parent_session_id = session.forked_from_id

    def _track_call_interval(self, timestamp: _Timestamp | None, item: _CodexItem) -> None:
        if timestamp is None:
            return
        if item.role not in (None, "assistant") or item.type.endswith("_output"):
            self._request_time = timestamp
            if item.role == "user":  # A response with no token count was interrupted.
                self._call_interval = None
        elif request_time := self._call_interval[0] if self._call_interval else self._request_time:
            self._call_interval = (request_time, timestamp)

    def _parse_token_count(
        self, line_number: int, entry: _CodexEntry, info: _CodexTokenInfo | None, batch: ParsedBatch
    ) -> None:
        if info is None or info.total_token_usage == self._total_usage:
            return  # Only the rate limits have changed.
        total_usage = info.total_token_usage
        usage = info.last_token_usage or (
            total_usage and total_usage.subtract_usage(self._total_usage)
        )
        self._total_usage = total_usage or self._total_usage
        if usage is None or not (usage.input_tokens or usage.output_tokens):
            return
        if entry.timestamp is None:
            raise BadRecordError("a token_count line needs a timestamp")
        call_interval, self._call_interval = self._call_interval, None
        start_us, duration_ms = self._compute_timing(entry.timestamp, call_interval)
        session = self._session
        id_usage = total_usage or usage
        call = Call(
            f"{id_usage.input_tokens} {id_usage.cached_input_tokens} {id_usage.output_tokens}"
            + ("" if total_usage else f" {entry.timestamp}"),
            start_us,
            service=CODEX,
            feature=(session.cwd and infer_project_from_cwd(session.cwd)) or UNTAGGED,
            version=session.cli_version,
            conversation=session.id,
            provider=infer_provider(session.model_provider or "openai", self._model),
            model=self._model,
            duration_ms=duration_ms,
            output_tokens=usage.output_tokens,
            source=CODEX,
        )
        set_input_tokens(
            call,
            usage.input_tokens,
            usage.cached_input_tokens,
            usage.cache_write_input_tokens,
            includes_cached_tokens=True,
        )
        if self._session_tree.try_assign_call_id(
            call, session.id or "", self._file_name, line_number
        ):
            batch.add_call(line_number, call)

    def _compute_timing(
        self, count_time: _Timestamp, call_interval: tuple[_Timestamp, _Timestamp] | None
    ) -> tuple[int, float | None]:
        """Return the call's `start_us` and `duration_ms`, from `call_interval` if it is plausible.

        `count_time` is only a fallback: Codex logs token counts after the response, and sometimes
        after its tool calls.
        """
        count_time_us = self._timestamp_parser.parse_us(count_time)
        if call_interval:
            start_us, end_us = map(self._timestamp_parser.parse_us, call_interval)
            if 0 <= end_us - start_us < HOUR_US and end_us <= count_time_us:
                return start_us, (end_us - start_us) / 1000
        return count_time_us, None


def _get_payload(entry: _CodexEntry) -> bytes:
    if not entry.payload:
        raise BadRecordError("payload is missing")
    return bytes(entry.payload)
