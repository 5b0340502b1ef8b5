"""A mock of the Anthropic, OpenAI, Gemini and Bedrock APIs on loopback, with streaming.

Every response reports 1,000 uncached, 8,000 cache read, 1,000 cache write and 50 output tokens.
Gemini reports no cache writes, so its responses count those tokens as uncached.
"""

import base64
import gzip
import itertools
import json
import struct
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

RESPONSE_WORDS = ["Hello", " there"]
ANTHROPIC_USAGE = {
    "input_tokens": 1000,
    "cache_read_input_tokens": 8000,
    "cache_creation_input_tokens": 1000,
    "output_tokens": 50,
}
CHAT_USAGE = {
    "prompt_tokens": 10000,
    "completion_tokens": 50,
    "total_tokens": 10050,
    "prompt_tokens_details": {"cached_tokens": 8000, "cache_write_tokens": 1000},
}
RESPONSES_USAGE = {
    "input_tokens": 10000,
    "output_tokens": 50,
    "total_tokens": 10050,
    "input_tokens_details": {"cached_tokens": 8000, "cache_write_tokens": 1000},
    "output_tokens_details": {"reasoning_tokens": 0},
}
GEMINI_USAGE = {
    "promptTokenCount": 10000,
    "cachedContentTokenCount": 8000,
    "candidatesTokenCount": 50,
    "totalTokenCount": 10050,
}
CONVERSE_USAGE = {
    "inputTokens": 1000,
    "cacheReadInputTokens": 8000,
    "cacheWriteInputTokens": 1000,
    "outputTokens": 50,
    "totalTokens": 10050,
}


class MockProvider(ThreadingHTTPServer):
    """A server that runs inside a `with` block. Set its attributes to configure the responses."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _ProviderRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (path, headers, body)
        self.failure_statuses = []  # The HTTP error status of each of the next responses.
        self.extra_fields = []  # A dict of field overrides for each of the next responses.
        self.fixed_response_id = None
        self.should_compress = False
        self.response_words = RESPONSE_WORDS
        self.output_delay_s = 0
        self.disconnect_after_event_count = None
        self.response_counter = itertools.count(1)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _ProviderRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = unquote(urlsplit(self.path).path)
        server.requests.append((path, dict(self.headers), body))
        if server.failure_statuses:
            error = {
                "type": "api_error",
                "code": server.failure_statuses[0],
                "message": "mock failure",
            }
            self._send_json(
                {"error": error}, server.failure_statuses.pop(0), {"retry-after-ms": "1"}
            )
            return
        request = json.loads(body)
        build_response = next(
            (
                builder
                for substring, builder in _RESPONSE_BUILDER_BY_PATH_SUBSTRING.items()
                if substring in path
            ),
            _build_generic_response,
        )
        fields = server.extra_fields.pop(0) if server.extra_fields else {}
        response_id = (
            server.fixed_response_id
            or f"reply_{server.server_port}_{next(server.response_counter)}"
        )
        response, events = build_response(request, response_id, server.response_words, fields)
        if path.endswith("converse-stream"):
            self._send_stream(
                (_encode_aws_event(*event) for event in events), _AWS_EVENT_STREAM_MEDIA_TYPE
            )
        elif path.endswith("response-stream"):
            self._send_stream(map(_encode_invoke_event, events), _AWS_EVENT_STREAM_MEDIA_TYPE)
        elif request.get("stream") or ":stream" in path:
            self._send_stream(map(_encode_server_sent_event, events), "text/event-stream")
        else:
            self._send_json(response, 200, _BEDROCK_HEADERS if path.endswith("/invoke") else {})

    def _send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if self.server.should_compress:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()

    def _send_json(self, payload, status, headers):
        data = json.dumps(payload).encode()
        data = gzip.compress(data) if self.server.should_compress else data
        self._send_headers(
            status, {"Content-Type": "application/json", "Content-Length": len(data), **headers}
        )
        self.wfile.write(data)

    def _send_stream(self, chunks, content_type):
        self._send_headers(200, {"Content-Type": content_type, "Transfer-Encoding": "chunked"})
        compressor = zlib.compressobj(wbits=31)
        for index, chunk in enumerate(chunks):
            if index == self.server.disconnect_after_event_count:
                self.close_connection = True
                return
            if index == 1:
                time.sleep(self.server.output_delay_s)
            if self.server.should_compress:
                chunk = compressor.compress(chunk) + compressor.flush(zlib.Z_SYNC_FLUSH)
            self._send_chunk(chunk)
        if self.server.should_compress:
            self._send_chunk(compressor.flush())
        self._send_chunk(b"")

    def _send_chunk(self, chunk):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))


def _build_anthropic_response(request, response_id, words, fields):
    message = {
        "id": response_id,
        "type": "message",
        "role": "assistant",
        "model": request.get("model", "claude-sonnet-4-5-20250929"),
        "content": [{"type": "text", "text": "".join(words)}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": ANTHROPIC_USAGE,
    } | fields
    initial_fields = {
        "content": [],
        "stop_reason": None,
        "usage": message["usage"] | {"output_tokens": 1},
    }
    deltas = [{"type": "text_delta", "text": word} for word in words]
    return message, [
        {"type": "message_start", "message": message | initial_fields},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn", "stop_sequence": None},
            "usage": {"output_tokens": 50},
        },
        {"type": "message_stop"},
    ]


def _build_chat_completion(request, response_id, words, fields):
    common_fields = {"id": response_id, "created": 1, "model": request.get("model")} | fields

    def make_chunk(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return common_fields | {"object": "chat.completion.chunk", "choices": [choice]}

    events = [make_chunk({"role": "assistant", "content": ""})]
    events += [*(make_chunk({"content": word}) for word in words), make_chunk({}, "stop")]
    if request.get("stream_options", {}).get("include_usage"):
        events.append(make_chunk({}) | {"choices": [], "usage": CHAT_USAGE})
    message = {"role": "assistant", "content": "".join(words)}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    response = {
        "object": "chat.completion",
        "choices": choices,
        "usage": CHAT_USAGE,
    } | common_fields
    return response, [*events, "[DONE]"]


def _build_responses_api_response(request, response_id, words, fields):
    part = {"type": "output_text", "text": "".join(words), "annotations": []}
    item = {"id": "item_1", "type": "message", "role": "assistant", "status": "completed"}
    response = {
        "id": response_id,
        "object": "response",
        "created_at": 1,
        "model": request["model"],
        "status": "completed",
        "output": [item | {"content": [part]}],
        "usage": RESPONSES_USAGE,
    } | fields
    initial_response = response | {"status": "in_progress", "output": [], "usage": None}
    part_location = {"item_id": "item_1", "output_index": 0, "content_index": 0, "logprobs": []}
    events = [
        {"type": "response.created", "response": initial_response},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
        {"type": "response.content_part.added", "part": part | {"text": ""}} | part_location,
        *({"type": "response.output_text.delta", "delta": word} | part_location for word in words),
        {"type": "response.completed", "response": response},
    ]
    return response, [event | {"sequence_number": index} for index, event in enumerate(events)]


def _build_gemini_response(_request, response_id, words, fields):
    def make_chunk(text, **final_fields):
        candidate = {"content": {"role": "model", "parts": [{"text": text}]}} | final_fields
        common_fields = {"responseId": response_id, "modelVersion": "gemini-2.5-flash"}
        usage = GEMINI_USAGE if final_fields else {"promptTokenCount": 10000}
        return common_fields | {"candidates": [candidate], "usageMetadata": usage} | fields

    response = make_chunk("".join(words), finishReason="STOP")
    return response, [*map(make_chunk, words), make_chunk("", finishReason="STOP")]


def _build_interactions_response(request, response_id, _words, fields):
    usage = {"total_input_tokens": 10000, "total_cached_tokens": 8000, "total_output_tokens": 50}
    response = {"id": response_id, "model": request["model"], "status": "completed", "usage": usage}
    return response | fields, []


def _build_converse_response(_request, _response_id, words, fields):
    metadata = {"usage": CONVERSE_USAGE, "metrics": {"latencyMs": 1}} | fields
    message = {"role": "assistant", "content": [{"text": "".join(words)}]}
    return {"output": {"message": message}, "stopReason": "end_turn"} | metadata, [
        ("messageStart", {"role": "assistant"}),
        *(
            ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": word}})
            for word in words
        ),
        ("contentBlockStop", {"contentBlockIndex": 0}),
        ("messageStop", {"stopReason": "end_turn"}),
        ("metadata", metadata),
    ]


def _build_generic_response(*_):
    """Build one body that is valid for the token counting and embedding endpoints."""
    return {"input_tokens": 10, "data": [{"embedding": [0.0], "index": 0}], "totalTokens": 10}, []


def _encode_server_sent_event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    event_line = f"event: {event['type']}\n" if "type" in event else ""
    return f"{event_line}data: {json.dumps(event)}\n\n".encode()


def _encode_invoke_event(event):
    return _encode_aws_event(
        "chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
    )


def _encode_aws_event(event_type, payload):
    """Encode `payload` as one message of the binary AWS event stream format."""
    header_values = {
        ":event-type": event_type,
        ":content-type": "application/json",
        ":message-type": "event",
    }
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in header_values.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + data
    return frame + struct.pack(">I", zlib.crc32(frame))


_AWS_EVENT_STREAM_MEDIA_TYPE = "application/vnd.amazon.eventstream"
_BEDROCK_HEADERS = {
    "X-Amzn-Bedrock-Input-Token-Count": 1000,
    "X-Amzn-Bedrock-Cache-Read-Input-Token-Count": 8000,
    "X-Amzn-Bedrock-Cache-Write-Input-Token-Count": 1000,
    "X-Amzn-Bedrock-Output-Token-Count": 50,
}
# The first key that occurs in the request path selects the builder, which returns the complete
# response and its stream events. Keys without a first letter also match the streaming methods.
_RESPONSE_BUILDER_BY_PATH_SUBSTRING = {
    "count": _build_generic_response,
    "/messages": _build_anthropic_response,
    "awPredict": _build_anthropic_response,
    "/invoke": _build_anthropic_response,
    "/chat/completions": _build_chat_completion,
    "/responses": _build_responses_api_response,
    "enerateContent": _build_gemini_response,
    "/interactions": _build_interactions_response,
    "/converse": _build_converse_response,
}
