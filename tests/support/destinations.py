"""Mock notification destinations on loopback: Slack and a Standard Webhooks endpoint.

with SlackMock() as slack, WebhookMock() as webhook:
    ...  # configure slack.url, webhook.url and webhook.secret
    [message] = slack.wait_for_messages(1)
    assert "v2" in message.text
"""

import base64
import json
import re
import threading
import time
from collections import deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.processes import wait_until

WEBHOOK_SECRET = "whsec_" + base64.b64encode(b"a key for tests, 32 bytes long..").decode()


@dataclass
class ReceivedRequest:
    headers: dict
    body: bytes
    time_s: float

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def text(self):
        """The JSON body as text, with non-ASCII characters unescaped."""
        return json.dumps(self.json, ensure_ascii=False)


class _DestinationMock:
    """An HTTP server. `requests` holds every request, and `messages` those that it accepted.

    A subclass defines `path`, and `_find_rejection_reason`, whose result is the body of a 400.
    """

    path: str

    def __init__(self, port=0):
        self.requests = []
        self.messages = []
        self.response_enabled = threading.Event()  # While it is clear, requests block.
        self.response_enabled.set()
        self._queued_responses = deque()
        mock = self

        class DestinationRequestHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = ReceivedRequest(headers, body, time.time())
                status, text, extra_headers = mock._handle_request(request)
                self.send_response(status)
                for name, value in {"content-length": str(len(text)), **extra_headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), DestinationRequestHandler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}{self.path}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def queue_response(self, status, text="", headers=None, repeat_count=1):
        """Send this response to the next `repeat_count` requests, without accepting them."""
        self._queued_responses.extend([(status, text, headers or {})] * repeat_count)

    def clear_queued_responses(self):
        self._queued_responses.clear()

    def wait_for_messages(self, min_count, timeout_s=60):
        wait_until(lambda: len(self.messages) >= min_count, timeout_s)
        return list(self.messages)

    def close(self):
        self.response_enabled.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def _handle_request(self, request):
        """Record `request`, and return the status, body and headers of its response."""
        queued_response = self._queued_responses.popleft() if self._queued_responses else None
        self.requests.append(request)
        self.response_enabled.wait()
        if queued_response:
            return queued_response
        if rejection_reason := self._find_rejection_reason(request):
            return 400, rejection_reason, {}
        self.messages.append(request)
        return 200, "ok", {}


class SlackMock(_DestinationMock):
    """Rejects a payload that violates Slack's limits or escaping rules."""

    path = "/services/T000/B000/slackSecretPath"

    def _find_rejection_reason(self, request):
        return "invalid_blocks" if find_slack_violations(request.json) else None


class WebhookMock(_DestinationMock):
    """Rejects a request with an invalid signature, unless `secret` is None."""

    path = "/hooks/webhookSecretPath"

    def __init__(self, port=0, secret=WEBHOOK_SECRET):
        self.secret = secret
        super().__init__(port)

    def _find_rejection_reason(self, request):
        try:
            if self.secret:
                Webhook(self.secret).verify(request.body, request.headers)
        except WebhookVerificationError as error:
            return str(error)
        return None


def find_slack_violations(payload):
    """Return a description of each violation of Slack's limits or escaping rules in `payload`."""
    blocks = payload.get("blocks", [])
    violations = ["more than 50 blocks"] if len(blocks) > 50 else []
    texts_with_limits = [(payload["text"], 4000)]
    for block in blocks:
        parts = block.get("fields", []) + block.get("elements", [])
        if len(parts) > 10:
            violations.append("more than 10 fields or elements")
        texts_with_limits += [(part["text"], 2000) for part in parts]
        if "text" in block:
            texts_with_limits.append(
                (block["text"]["text"], 150 if block["type"] == "header" else 3000)
            )
    for text, max_length in texts_with_limits:
        if not 0 < len(text.encode("utf-16-le")) // 2 <= max_length:
            violations.append(f"text has {len(text)} characters, expected 1 to {max_length}")
        if re.search(r"&(?!amp;|lt;|gt;)", text):
            violations.append("unescaped ampersand or truncated entity")
    return violations
