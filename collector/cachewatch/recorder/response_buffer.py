"""Buffers the parts of a response that can contain usage. Runs on the app's threads."""

import re
from collections import deque
from typing import Final

import msgspec

from cachewatch.limits import MAX_BODY_BYTES

# Every API reports usage in the first or the last few events of a stream.
_HEAD_EVENT_COUNT: Final = 4
_TAIL_EVENT_COUNT: Final = 12

# A quote inside a JSON string is escaped, so the model's own text cannot match these.
_OUTPUT_PATTERN: Final = re.compile(
    rb'"(?:text|content|delta|thinking|reasoning|reasoning_content|refusal|partial_json|arguments'
    rb'|input|generation|outputText)"\s*:\s*"[^"]'
    rb'|"(?:functionCall|inlineData|toolUse)"\s*:\s*\{|"tool_calls"\s*:\s*\[\s*\{'
)
_REQUEST_ECHO_PATTERN: Final = re.compile(rb'"response\.(?:created|queued|in_progress)"')

_FRAME_PRELUDE_BYTES: Final = 12
_FRAME_CHECKSUM_BYTES: Final = 4
_ERROR_EVENT: Final = b'{"type":"error"}'


class _BedrockChunk(msgspec.Struct):
    model_event: bytes | None = msgspec.field(default=None, name="bytes")


_bedrock_chunk_decoder: Final = msgspec.json.Decoder(_BedrockChunk)


class ResponseBuffer:
    """Accepts JSON, server-sent events or an AWS event stream, in chunks of any size."""

    def __init__(self) -> None:
        self.is_stream = False
        self.has_output = False
        self._first_byte = b""  # Identifies the format, because gateways send wrong Content-Types.
        self._unparsed = bytearray()
        self._data_lines: list[bytes] = []
        self._data_bytes = 0
        self._head_events: list[bytes] = []
        self._tail_events: deque[bytes] = deque(maxlen=_TAIL_EVENT_COUNT)
        self._is_too_large = False

    def add_chunk(self, chunk: bytes) -> None:
        if not self._first_byte:
            self._first_byte = chunk.lstrip()[:1]
            self.is_stream = self._first_byte not in b"{["
        if (
            self._is_too_large
            or len(self._unparsed) + self._data_bytes + len(chunk) > MAX_BODY_BYTES
        ):
            self._is_too_large = True
            self._unparsed.clear()
            self._data_lines.clear()
            return
        self._unparsed += chunk
        if self._first_byte == b"\0":
            self._parse_aws_frames()
        elif self.is_stream and b"\n" in chunk:
            self._parse_sse_lines()

    def add_event(self, event: bytes) -> None:
        self.is_stream = True
        (
            self._head_events if len(self._head_events) < _HEAD_EVENT_COUNT else self._tail_events
        ).append(event)
        if not self.has_output and _OUTPUT_PATTERN.search(event):
            self.has_output = not _REQUEST_ECHO_PATTERN.search(event)

    def get_documents(self) -> list[bytes]:
        """Return the body, or the retained events of a stream, after the response has ended."""
        if not self.is_stream:
            return [bytes(self._unparsed)]
        if self._first_byte != b"\0":
            self.add_chunk(b"\n\n")  # Some servers leave the last event unterminated.
        return [*self._head_events, *self._tail_events]

    def get_size_bytes(self) -> int:
        return (
            len(self._unparsed)
            + sum(map(len, self._head_events))
            + sum(map(len, self._tail_events))
        )

    def _parse_sse_lines(self) -> None:
        *lines, partial_line = bytes(self._unparsed).split(b"\n")
        self._unparsed = bytearray(partial_line)
        for line in lines:
            if line.startswith(b"data:"):
                self._data_lines.append(line[5:])
                self._data_bytes += len(line)
            elif self._data_lines and line in (b"", b"\r"):
                self.add_event(b"\n".join(self._data_lines))
                self._data_lines.clear()
                self._data_bytes = 0

    def _parse_aws_frames(self) -> None:
        unparsed = self._unparsed
        while len(unparsed) >= _FRAME_PRELUDE_BYTES:
            frame_bytes = max(int.from_bytes(unparsed[:4]), _FRAME_PRELUDE_BYTES)
            if len(unparsed) < frame_bytes:
                return
            payload_offset = _FRAME_PRELUDE_BYTES + int.from_bytes(unparsed[4:8])
            headers = unparsed[_FRAME_PRELUDE_BYTES:payload_offset]
            payload = bytes(unparsed[payload_offset : frame_bytes - _FRAME_CHECKSUM_BYTES])
            del unparsed[:frame_bytes]
            is_error = b":exception-type" in headers or b":error-code" in headers
            self.add_event(_ERROR_EVENT if is_error else _unwrap_bedrock_event(payload))


def _unwrap_bedrock_event(payload: bytes) -> bytes:
    """Return the model's event, which InvokeModel wraps in base64 and Converse does not."""
    try:
        return _bedrock_chunk_decoder.decode(payload).model_event or payload
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return payload
