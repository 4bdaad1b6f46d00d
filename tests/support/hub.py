"""Enough of the hub's protocol on a local port for its real client to talk to."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

from huggingface_hub import constants, hf_api


class FakeHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.commit = {}, "a" * 40
        self.failures = {}
        """By a repository's or a file's name: the status and the headers of each next answer."""
        self.claimed_sizes = {}
        self.fetched, self.requests = [], 0
        """The files that were sent whole."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


@contextlib.contextmanager
def fake_hub(monkeypatch, cache):
    with FakeHub() as hub:
        hub.cache = cache
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        yield hub
        hub.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
        name, file = "/".join(parts[:2]), urllib.parse.unquote("/".join(parts[4:]))
        hub.requests += 1
        if failure := next(hub.failures.get(file or name, iter(())), None):
            self._send(failure[0], b"{}", failure[1])
        elif name not in hub.models:
            self._send(404, b"{}", {"x-error-code": "RepoNotFound"})
        elif self.path.startswith("/api/"):
            self._send_listing(name, hub.models[name])
        else:
            self._send_file(file, (hub.models[name] / file).read_bytes())

    do_HEAD = do_GET

    def _send_listing(self, name, folder):
        sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
        files = [{"rfilename": file, "size": size} for file, size in (sizes | self.server.claimed_sizes).items()]
        self._send(200, json.dumps({"id": name, "sha": self.server.commit, "siblings": files}).encode(), {})

    def _send_file(self, file, body):
        headers = {"x-repo-commit": self.server.commit, "etag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
            self._send(206, body[int(wanted[1]) : int(wanted[2]) + 1], headers)
        else:
            self.server.fetched += [file] * (self.command == "GET")
            self._send(200, body, headers)

    def _send(self, status, body, headers):
        self.send_response(status)
        for key, value in {"content-length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
