"""Decides who may use the server: by key, and without keys by the client's address and web origin."""

import re

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Scope

from configs.settings import Settings
from llms.api.errors import HTTPError
from llms.serving.addresses import is_loopback, without_port
from llms.serving.keys import Key, Keys

LOCAL_ONLY = (
    "A server without a key serves only its own machine. To serve others, start it with a key "
    "(--api-key or TABSTOP_API_KEY), or make it public (--public or TABSTOP_PUBLIC=true)."
)
_PROBES = ("/health", "/livez", "/readyz", "/healthz")
_KEY_IN_PATH = re.compile(r"/key/([^/]+)(/.*)", re.DOTALL)
_FORWARDED_FOR = re.compile(r'\bfor="?([^;,"]*)', re.IGNORECASE)


def without_key_in_path(scope: Scope) -> Scope:
    """Copilot cannot send a key in a header, so `/key/KEY` may stand before any path. The routes never see it."""
    parts = _KEY_IN_PATH.fullmatch(scope["path"])
    return {**scope, "path": parts[2], "raw_path": None, "key_in_path": parts[1]} if parts else scope


def client_addresses(scope: Scope) -> tuple[str, ...]:
    """The socket's peer, and then each address for which a proxy says that it forwards the request.

    Anyone can write those headers. So they can lose a client its access, or split a cache, but never gain it anything.
    """
    # uvicorn puts X-Forwarded-For in the place of `client`, so `Connection` keeps the real peer in `state`.
    peer, _ = scope.get("state", {}).get("peer") or scope.get("client") or ("localhost", 0)
    headers = Headers(scope=scope)
    listed = ",".join(headers.getlist("x-forwarded-for") + headers.getlist("x-real-ip")).split(",")
    forwarded = filter(None, map(str.strip, listed + _FORWARDED_FOR.findall(",".join(headers.getlist("forwarded")))))
    return (peer, *map(without_port, forwarded))


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._keys, self._is_public = Keys(settings), settings.public
        self.origins = [
            origin.strip().rstrip("/").lower() for each in settings.allowed_origins for origin in each.split(",")
        ]
        self.origin_pattern = "|".join(re.escape(each).replace(r"\*", ".*") for each in self.origins)

    def shuts_out(self, scope: Scope) -> bool:
        """Whether the request must be refused because it comes from another machine."""
        is_open = self._keys.required or self._is_public or scope["path"] in _PROBES
        return not (is_open or all(map(is_loopback, client_addresses(scope))))

    def identify(self, request: Request) -> Key | None:
        """The request's key, or None on a server without keys. Raises if the request must be refused."""
        if not self._keys.required:
            self._refuse_other_sites(request)
            return None
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [request.scope.get("key_in_path", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
        if not (key := self._keys.find([*offered, request.headers.get("x-api-key", "").strip()])):
            message = "This server needs a valid API key, as a bearer token, in x-api-key or after /key/."
            raise HTTPError(401, message, "invalid_api_key")
        return key

    def _refuse_other_sites(self, request: Request) -> None:
        """Without a key, any web page that the user opens could otherwise use the model and probe its cache."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin", "").lower()
        if origin and origin.partition("://")[2] != host and not self._allows(origin):
            raise _not_allowed("Origin", origin)
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        is_other_name = host and not is_loopback(host) and is_loopback((request.scope.get("server") or ("",))[0])
        if is_other_name and not (self._is_public or self._allows(f"http://{host}") or self._allows(f"https://{host}")):
            raise _not_allowed("Host", f"http://{host}")

    def _allows(self, origin: str) -> bool:
        return len(origin) < 512 and re.fullmatch(self.origin_pattern, origin) is not None


def _not_allowed(header: str, origin: str) -> HTTPError:
    advice = "A server without a key refuses this {}; add {} to allowed_origins (--allowed-origins), or set a key."
    message, for_log = advice.format(header, origin[:200]), advice.format(header, "it")
    return HTTPError(403, message, f"{header.lower()}_refused", without_input=for_log)
