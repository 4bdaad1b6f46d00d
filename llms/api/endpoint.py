"""What every route does first: checks the key, reads the body, and picks and loads the model."""

import asyncio
import contextlib
import json
import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Generic, TypeVar

import attrs
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from configs import strict
from configs.errors import InvalidValueError
from configs.generation import GenerationOptions
from configs.pooling import Purpose
from llms.api.errors import HTTPError, error_response, record_refusal
from llms.api.foreign_fields import translated
from llms.api.guards import client_addresses
from llms.api.responses import while_connected
from llms.serving.generation import Exchange
from llms.serving.host import Host

Body = TypeVar("Body")

MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 32
READ_SECONDS = 60
# Above this, parsing goes to a thread, so that it holds up no other stream.
_SMALL_BYTES = 32 << 10
_COMPRESSION = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b")


@attrs.frozen
class HTTPExchange(Exchange, Generic[Body]):
    body: Body
    fields: Mapping[str, Any]
    """The whole body, in which the generation options stand beside the route's own fields."""

    def options(self, defaults: Mapping[str, Any], **replaced: Any) -> GenerationOptions:
        """Reads the body's generation options. They can be large, so call this off the event loop."""
        return self.resolve(defaults, translated({**self.fields, **replaced}, self.llm.tokenizer))

    def resolve(self, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> GenerationOptions:
        return GenerationOptions.resolve(defaults, given, ignore_unknown=True, of_model=self.model.entry.options)

    @property
    def chosen_options(self) -> frozenset[str]:
        return self.chosen_in(self.fields)

    def chosen_in(self, given: Mapping[str, Any]) -> frozenset[str]:
        return GenerationOptions.chosen_in(given).union(self.model.entry.options)


@attrs.frozen(eq=False)
class Endpoint:
    """A route that checks the key, reads the body and picks the model. It is a POST if it has a body class."""

    path: str
    answer: Callable[[HTTPExchange[Any]], Coroutine[Any, Any, Response]]
    body: type | None = None
    refuse: Callable[[Exception], Response] = error_response
    options_in: str | None = None
    """The field of the body that holds generation options: "" for the body itself, and None if it takes none."""
    is_chat: bool = False
    """A request that names no model gets the one for chat."""
    allows_unknown_model: Callable[[Any], bool] = lambda _: False
    """Says of a body whether an unknown name gets the default model, as it does in an editor's request."""
    needs_model: Callable[[Any], bool] = lambda _: True
    """Says of a body whether the model must be loaded. If not, `answer` must not use the exchange's `llm`."""
    normalise: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Rewrites the body's JSON before its types are checked."""
    method: str = attrs.Factory(lambda self: "POST" if self.body else "GET", takes_self=True)
    purpose: Purpose | None = attrs.Factory(
        lambda self: "generate" if self.is_chat or self.options_in is not None else None, takes_self=True
    )
    """What the model must be made for. None if any will do."""

    @property
    def route(self) -> str:
        return self.path.replace(":path}", "}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        host: Host = request.app.state.host
        with contextlib.ExitStack() as until_sent:
            try:
                key = request.app.state.guard.identify(request)
                catalogue = host.catalogue
                if self.body:
                    until_sent.enter_context(host.limiter.hold(key))
                    until_sent.enter_context(host.metrics.in_progress(self.route))
                body, fields = await self._read_body(request, host)
                name = _model_name(request, body, fields)
                model = catalogue.find(name, self.is_chat, lambda: self.allows_unknown_model(body), self.purpose)
                exchange = HTTPExchange(host, model, self.route, key, client_addresses(scope), body, fields)
                response = await while_connected(receive, self._answer_with_model(exchange, until_sent))
            except ClientDisconnect:
                response = Response(status_code=499)
            except Exception as error:
                response = self.refuse(error)
                record_refusal(host.metrics, self.route, response.status_code, error)

            def send_and_end(message: Message) -> Awaitable[None]:
                # A client that has the last byte may ask again at once, so its place must be free by then.
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    until_sent.close()
                return send(message)

            await response(scope, receive, send_and_end)

    async def _read_body(self, request: Request, host: Host) -> tuple[Any, dict[str, Any]]:
        """Returns the route's own fields as its body class, and the whole JSON object."""
        if not (kind := self.body):
            return None, {}
        data = await _receive_body(request)

        def read() -> tuple[Any, dict[str, Any]]:
            fields = self.normalise(_parse(data, request.headers.get("content-encoding", "").lower()))
            return strict.structure(kind, fields, ignore_unknown=True), fields

        return read() if len(data) < _SMALL_BYTES else await host.threads.run(read)

    async def _answer_with_model(self, exchange: HTTPExchange[Any], until_sent: contextlib.ExitStack) -> Response:
        if self.needs_model(exchange.body):
            until_sent.enter_context(exchange.host.registry.hold(exchange.model))
            await exchange.host.registry.until_loaded(exchange.model)
        return await self.answer(exchange)


def always(_: object) -> bool:
    return True


def never(_: object) -> bool:
    return False


def _model_name(request: Request, body: object, fields: Mapping[str, Any]) -> str:
    """A body class may give its `model` field another name. Copilot's route has the name in its path."""
    in_body = getattr(body, "model", None) or fields.get("model")
    in_path = next(iter(request.path_params.values()), "")
    return strict.read("model", in_body or request.query_params.get("model") or in_path, str)


async def _receive_body(request: Request) -> bytearray:
    declared, data = request.headers.get("content-length", ""), bytearray()
    _require_size(int(declared) if declared.isdecimal() else 0)
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for chunk in request.stream():
                data += chunk
                _require_size(len(data))
    except TimeoutError:
        raise HTTPError(408, f"The request body did not arrive within {READ_SECONDS} seconds.") from None
    return data


def _require_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPError(413, f"The request body may have at most {MAX_BODY_BYTES} bytes.", "body_too_large")


def _parse(data: bytearray, encoding: str) -> dict[str, Any]:
    too_deep = InvalidValueError(f"The request's JSON may be nested at most {MAX_DEPTH} deep.")
    try:
        fields = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        if compression := _COMPRESSION.search(encoding):
            message = f"The request body has the content encoding {compression[0]}; send it uncompressed."
            raise HTTPError(415, message, "unsupported_content_encoding") from None
        raise InvalidValueError(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InvalidValueError("The request body must be a JSON object.")
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return fields
    raise too_deep
