import contextlib
import http.server
import json
import threading

import pytest

from tests.support.projects import SHAPES, write_files


class Recorder(http.server.BaseHTTPRequestHandler):
    """Notes each POST, and gives the server's `reply` once its `may_answer` is set."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.posts.append({**body, "url": self.path, "authorization": self.headers["authorization"]})
        self.server.may_answer.wait()
        self.do_GET()

    def do_GET(self):
        status, text = self.server.reply
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def recorder():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.posts, server.reply, server.may_answer = [], (200, '{"content": "1\\r\\n2"}'), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path / "my project", {"shapes.py": SHAPES})
