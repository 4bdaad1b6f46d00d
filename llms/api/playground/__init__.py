"""The playground at `/`: static files with no build step, and the defaults that its options show."""

from pathlib import Path

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from configs.generation import GenerationOptions
from llms.api.errors import HTTPError, error_response
from llms.api.responses import JSONResponse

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


async def _defaults(request: Request) -> Response:
    """What each option is when a request leaves it out. `TABSTOP_*` variables count, so it needs a key."""
    try:
        request.app.state.guard.identify(request)
    except HTTPError as error:
        return error_response(error)
    # Whoever knows a salt can share its cache.
    return JSONResponse(attrs.asdict(GenerationOptions.resolve({}, {})) | {"cache_salt": None})


ROUTES = [*(Route(path, _serve) for path in _FILES), Route("/playground/defaults.json", _defaults)]
