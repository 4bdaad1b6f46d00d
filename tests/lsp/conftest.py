import contextlib
import http.server
import json
import threading

import pytest

from tests.support.projects import SHAPES, write_files


class Recorder(http.server.BaseHTTPRequestHandler):
    """Notes each request. A POST gets the server's `reply` once its `may_answer`, or `may_idle`, is set.

    The reply is a status and a text, or a function from the request's body to those.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # or each body would wait 40 ms behind its headers

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.posts.append({**body, "url": self.path, "authorization": self.headers["authorization"]})
        (self.server.may_idle if body.get("idle") else self.server.may_answer).wait()
        self._answer(*(reply(body) if callable(reply := self.server.reply) else reply))

    def do_GET(self):
        self.server.gets.append((self.path, self.headers["authorization"]))
        facts = {
            "info": {"title": self.server.title},
            "status": self.server.health,
            "data": [{"id": self.server.model}],
        }
        self._answer(200, json.dumps(facts))

    def _answer(self, status, text):
        self.close_connection = self.server.hangs_up and self.path != "/openapi.json"
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("content-length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def recorder():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.posts, server.reply, server.may_answer = [], (200, '{"content": "1\\r\\n2"}'), threading.Event()
        server.gets, server.title, server.hangs_up = [], "tabstop", False
        server.health, server.model = "ok", "coder"
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.may_idle = threading.Event()
        server.may_answer.set()
        server.may_idle.set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.may_idle.set()
        server.shutdown()


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path / "my project", {"shapes.py": SHAPES})
