"""Enough of the hub's protocol on a local port for its real client to talk to."""

import hashlib
import http.server
import json
import tempfile
import threading

from huggingface_hub import hf_hub_download


class FakeHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.failures, self.fetched, self.commit = {}, {}, [], "a" * 40
        self._cache = tempfile.TemporaryDirectory()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def download(self, *arguments, **options):
        return hf_hub_download(*arguments, **options, endpoint=self.url, cache_dir=self._cache.name)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self._cache.cleanup()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
        name = "/".join(parts[:2])
        if name not in hub.models:
            status, code = hub.failures.get(name, (404, "RepoNotFound"))
            self._send(status, b"{}", {"x-error-code": code})
        elif self.path.startswith("/api/"):
            files = [{"rfilename": path.name} for path in hub.models[name].iterdir()]
            self._send(200, json.dumps({"id": name, "sha": hub.commit, "siblings": files}).encode(), {})
        else:
            hub.fetched.append(parts[-1])
            body = (hub.models[name] / parts[-1]).read_bytes()
            self._send(200, body, {"x-repo-commit": hub.commit, "etag": f'"{hashlib.sha256(body).hexdigest()}"'})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for key, value in {"content-length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
