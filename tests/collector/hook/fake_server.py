"""A fake `/v1/spool` server on loopback, for responses that the real server never sends."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cachewatch.spool_format import decode_records
from tests.collector.hook.instrumented_app import merge_duplicate_calls

ACCEPTED_RESPONSE = (200, {}, b'{"accepted": 1}')
NO_RESPONSE = None


class FakeSpoolServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _SpoolRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.default_response = ACCEPTED_RESPONSE
        self.queued_responses = []
        self.authorization_headers = set()
        self.accepted_records = b""
        self.shutdown_event = threading.Event()
        self.records_lock = threading.Lock()

    def get_calls(self):
        return merge_duplicate_calls(decode_records(self.accepted_records).calls)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()


class _SpoolRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        server.authorization_headers.add(self.headers["Authorization"])
        response = (
            server.queued_responses.pop() if server.queued_responses else server.default_response
        )
        if response is NO_RESPONSE:
            server.shutdown_event.wait()
            return
        if response is ACCEPTED_RESPONSE:
            with server.records_lock:
                server.accepted_records += body
        status, headers, response_body = response
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response_body)
