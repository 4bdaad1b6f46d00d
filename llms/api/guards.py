"""Who may use the model, and how many at once."""

import collections
import contextlib
import ipaddress
import re
from collections.abc import Iterator

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from configs.errors import UnavailableError
from configs.settings import Settings
from llms.api.errors import HTTPError
from llms.api.keys import Key, Keys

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
        self._settings, self._keys = settings, Keys(settings)
        self.origins = [
            origin.strip().rstrip("/").lower() for each in settings.allowed_origins for origin in each.split(",")
        ]
        self._open = collections.Counter[Key | None]()

    @property
    def open_requests(self) -> int:
        return self._open.total()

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

    @contextlib.contextmanager
    def place(self, key: Key | None) -> Iterator[None]:
        """Holds one of the server's places for open requests."""
        if key and self._open[key] >= (cap := self._settings.max_requests_per_key):
            raise HTTPError(429, f"This key has max_requests_per_key ({cap}) requests open.", "rate_limit_exceeded")
        if self.open_requests >= self._settings.max_queue:
            raise UnavailableError(
                f"The server has max_queue ({self._settings.max_queue}) requests open; try again soon."
            )
        self._open[key] += 1
        try:
            yield
        finally:
            self._open -= collections.Counter([key])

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


def is_loopback(host: str) -> bool:
    """Takes an address or a name, with or without a port."""
    name = host if host.count(":") > 1 and "[" not in host else re.sub(r":\d*\Z", "", host).strip("[]")
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
