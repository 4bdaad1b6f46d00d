"""The playground at `/`: static files with no build step, and the defaults that its options show."""

from pathlib import Path
from typing import Any

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from configs.errors import InvalidValueError, TabstopError
from configs.generation import GenerationOptions
from configs.strict import read_fields
from llms.api.errors import error_response
from llms.api.responses import JSONResponse
from llms.serving.models import ServedModel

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


def _describe_defaults(model: ServedModel) -> dict[str, Any]:
    of_model = model.entry.options
    try:
        options = GenerationOptions.resolve({}, {}, of_model=of_model)
    except InvalidValueError:  # they conflict with a variable, which this model's own requests will say
        options = GenerationOptions.resolve({}, {})
    return {
        # Whoever knows a salt can share its cache.
        "values": attrs.asdict(options) | {"cache_salt": None},
        "configured": sorted(GenerationOptions.chosen_in(read_fields(GenerationOptions, of_model))),
        "has_repository": bool(model.llm.settings.repository),
    }


async def _defaults(request: Request) -> Response:
    """Gives each model's default options. They are configuration, so the request needs a key."""
    try:
        request.app.state.guard.identify(request)
        models = request.app.state.host.catalogue.models
    except TabstopError as error:
        return error_response(error)
    return JSONResponse({model.name: _describe_defaults(model) for model in models})


ROUTES = [*(Route(path, _serve) for path in _FILES), Route("/playground/defaults.json", _defaults)]
