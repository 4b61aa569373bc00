"""An OpenAI-compatible server on loopback whose answers a test scripts, and which notes what it is asked."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def by_length(material):
    return f"It says {material['reply']!r}.\nScore: {len(material['reply']) % 11}"


class MockJudge(ThreadingHTTPServer):
    """`answer(material)` gives the judge's words, or (status, body, headers)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.models = by_length, ["wise"]
        self.bodies, self.keys, self.times = [], set(), []
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond(200 if self.path == "/v1/models" else 404, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            server.keys.add(self.headers["Authorization"])
            server.times.append(time.monotonic())
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        answer = server.answer(json.loads(body["messages"][1]["content"]))
        with server.lock:
            server.in_flight -= 1
        if isinstance(answer, str):
            answer = 200, {"choices": [{"message": {"content": answer}, "finish_reason": "stop"}]}
        self.respond(*answer if self.path == "/v1/chat/completions" else (404, {}))

    def respond(self, status, body, headers=()):
        with suppress(ConnectionError):  # a worker that has timed out
            self.send_response(status)
            for name, value in dict(headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock_judge():
    with MockJudge() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
