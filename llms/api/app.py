"""The routes, as one ASGI application."""

import functools
import re
import secrets
from collections.abc import Awaitable

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llms.api import openapi, playground
from llms.api.endpoint import Endpoint
from llms.api.errors import HTTPError, error_response, record_refusal, refuse_unknown_route
from llms.api.guards import LOCAL_ONLY, Guard, without_key_in_path
from llms.api.responses import JSONResponse
from llms.api.routes import (
    chat,
    completions,
    copilot,
    embeddings,
    infill,
    messages,
    ollama,
    ollama_models,
    openai,
    responses,
    tgi,
    tokenization,
)
from llms.serving.host import Host

_PROTOCOLS = (
    completions,
    chat,
    responses,
    messages,
    copilot,
    infill,
    tgi,
    tokenization,
    openai,
    ollama,
    ollama_models,
    embeddings,
)
ENDPOINTS: list[Endpoint] = [endpoint for protocol in _PROTOCOLS for endpoint in protocol.ENDPOINTS]

_BENTOML_PATHS = {"/livez", "/readyz", "/healthz", "/schema.json"}


def create_app(host: Host) -> Starlette:
    guard = Guard(host.settings)
    routes = [Route(each.path, each, methods=[each.method]) for each in ENDPOINTS]
    app = Starlette(
        routes=[
            *routes,
            Route("/health", _health),
            Route("/metrics", _metrics),
            Route("/openapi.json", _openapi),
            *playground.ROUTES,
        ],
        middleware=[
            Middleware(
                CORSMiddleware,
                guard.origins,
                allow_origin_regex=guard.origin_pattern or None,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["x-tabstop-truncated"],
            ),
            Middleware(_before_every_route),
        ],
        exception_handlers={HTTPException: refuse_unknown_route},
    )
    app.router.redirect_slashes = False
    app.state.host, app.state.guard = host, guard
    return app


def in_front_of(bentoml_app: ASGIApp, app: Starlette) -> ASGIApp:
    """Leaves BentoML its start-up, shutdown and probes, and answers all else directly.

    BentoML's middleware would trace every token, end long replies with a 504, and keep a metric for each path sent.
    """

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        is_bentomls = scope.get("path") in _BENTOML_PATHS and scope.get("method") in ("GET", "HEAD")
        is_ours = scope["type"] == "http" and (not is_bentomls or app.state.guard.shuts_out(scope))
        await (app if is_ours else bentoml_app)(scope, receive, send)

    return dispatch


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"}) if request.app.state.host.ready else JSONResponse({"status": "loading"}, 503)


async def _metrics(request: Request) -> Response:
    return Response(request.app.state.host.metrics.render(), media_type="text/plain; version=0.0.4")


async def _openapi(_: Request) -> Response:
    return Response(_description(), media_type="application/json")


@functools.cache
def _description() -> bytes:
    """tabstop's own clients ask for it on each new connection."""
    return bytes(JSONResponse(openapi.describe(ENDPOINTS)).body)


def _before_every_route(app: ASGIApp) -> ASGIApp:
    """Takes a key out of the path, refuses other machines, and gives the response a request id."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if re.fullmatch(r"[!-~]{1,128}", given) else secrets.token_hex(12)

        def send_with_ids(message: Message) -> Awaitable[None]:
            # Without the second header, Copilot shows a firewall warning in place of an error's message.
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update({"x-request-id": request_id, "x-github-request-id": request_id})
            return send(message)

        scope, respond = without_key_in_path(scope), app
        if scope["app"].state.guard.shuts_out(scope):
            refuse = next((each.refuse for each in ENDPOINTS if each.path == scope["path"]), error_response)
            respond = refuse(error := HTTPError(403, LOCAL_ONLY, "local_only"))
            record_refusal(scope["app"].state.host.metrics, "A request", error.status, error)
        await respond(scope, receive, send_with_ids)

    return answer
