"""The playground at `/`: static files, with no build step."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    "/" if path.suffix == ".html" else f"/playground/{path.name}": path
    for path in _FOLDER.iterdir()
    if path.suffix in _TYPES
}
# The browser itself then refuses anything from another host, and any script that a reply might smuggle in.
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def _serve(request: Request) -> Response:
    path = _FILES[request.scope["path"]]
    return Response(path.read_bytes(), media_type=_TYPES[path.suffix], headers=_HEADERS)


ROUTES = [Route(path, _serve) for path in _FILES]
