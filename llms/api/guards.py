"""Who may use the model."""

import re

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from configs.settings import Settings
from llms.api.errors import HTTPError
from llms.serving.addresses import is_loopback
from llms.serving.keys import Key, Keys

_KEY_IN_PATH = re.compile(r"/key/([^/]+)(/.*)", re.DOTALL)


class KeyInPath:
    """Copilot cannot send a key in a header, so `/key/KEY` may stand before any path. Nothing further in sees it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if parts := _KEY_IN_PATH.fullmatch(scope.get("path", "")):
            scope = {**scope, "path": parts[2], "raw_path": None, "key_in_path": parts[1]}
        await self._app(scope, receive, send)


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._keys = Keys(settings)
        self.origins = [
            origin.strip().rstrip("/").lower() for each in settings.allowed_origins for origin in each.split(",")
        ]

    def identify(self, request: Request) -> Key | None:
        if not self._keys.required:
            self._refuse_other_sites(request)
            return None
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [request.scope.get("key_in_path", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
        if not (key := self._keys.find(offered)):
            raise HTTPError(
                401, "This server needs a valid API key, as a bearer token or after /key/.", "invalid_api_key"
            )
        return key

    def _refuse_other_sites(self, request: Request) -> None:
        """Without a key, any web page that the user opens could otherwise use the model and probe its cache."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin", "").lower()
        if "*" in self.origins:
            return
        if origin and origin not in self.origins and origin.partition("://")[2] != host:
            raise HTTPError(
                403, "Requests from this origin are refused; allowed_origins or a key admits them.", "origin_refused"
            )
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        is_allowed = not host or is_loopback(host) or any(each.partition("://")[2] == host for each in self.origins)
        if is_loopback((request.scope.get("server") or ("",))[0]) and not is_allowed:
            raise HTTPError(
                403, "This local server answers only to localhost; allowed_origins admits other names.", "host_refused"
            )
