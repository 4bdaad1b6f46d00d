"""Refuses a path that is no route, and names the route that was probably meant."""

import difflib
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llms.api.errors import HTTPError, error_response, log_refusal


async def refuse_unknown_route(request: Request, cause: Exception) -> Response:
    """The path is never quoted, since it may hold a key."""
    assert isinstance(cause, HTTPException)
    route = _closest_route(request.scope["path"][:200], request.app.routes)
    meant = route and f"{min(route.methods or ())} {route.path_format}"
    problem = "This route takes another method" if cause.status_code == 405 else "There is no such route"
    error = HTTPError(cause.status_code, f"{problem}; did you mean {meant}?" if meant else f"{problem}.")
    request.app.state.host.metrics.record_refusal(error.status)
    if request.scope["path"] != "/favicon.ico":
        log_refusal("A request", error.status, error)
    response = error_response(error)
    response.headers.update(cause.headers or {})
    return response


def _closest_route(path: str, routes: Sequence[Route]) -> Route | None:
    essence = _essence(path)
    if exact := next((route for route in routes if route.path_regex.match(f"/v1/{essence}")), None):
        return exact
    by_essence = {_essence(route.path_format): route for route in routes if route.path != "/"}
    # A whole URL that was given as the base has the route twice.
    if doubled := next((route for name, route in by_essence.items() if essence == f"{name}/{name}"), None):
        return doubled
    close = difflib.get_close_matches(essence, by_essence, n=1, cutoff=0.85)
    return by_essence[close[0]] if close else None


def _essence(path: str) -> str:
    """Clients differ on whether a base URL has `/v1` and a last slash, so those count for nothing."""
    return "/".join(part for part in path.lower().split("/") if part not in ("", "v1"))
