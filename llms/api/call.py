"""One HTTP request to the model: its body, and the way from there to a response."""

import json
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Generic, TypeVar

import attrs
import starlette.requests
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from configs import strict
from configs.errors import InvalidValueError
from configs.generation import GenerationOptions
from llms.api.errors import HTTPError, error_response
from llms.api.host import Host
from llms.api.responses import while_connected
from llms.base import LLM

Body = TypeVar("Body")

MAX_BODY_BYTES = 8 << 20


@attrs.frozen
class Call(Generic[Body]):
    host: Host
    llm: LLM
    route: str
    """The route's pattern. The path itself is the client's text, so it stays out of logs."""
    body: Body
    fields: Mapping[str, Any]
    """The whole body, in which the generation options stand beside the route's own fields."""

    def options(self, defaults: Mapping[str, Any], **replaced: Any) -> GenerationOptions:
        return GenerationOptions.resolve(defaults, {**self.fields, **replaced}, ignore_unknown=True)


@attrs.frozen
class Endpoint:
    """A route that needs the model. With a body class it is a POST, and without one a GET."""

    path: str
    answer: Callable[[Call[Any]], Coroutine[Any, Any, Response]]
    body: type | None = None
    refuse: Callable[[Exception], Response] = error_response

    async def handle(self, request: starlette.requests.Request) -> Response:
        try:
            fields = await _read_json(request) if self.body else {}
            body = strict.structure(self.body, fields, ignore_unknown=True) if self.body else None
            host: Host = request.app.state.host
            return await while_connected(request.receive, self.answer(Call(host, host.llm, self.path, body, fields)))
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            return self.refuse(error)


async def _read_json(request: starlette.requests.Request) -> dict[str, Any]:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise HTTPError(413, f"The request body may have at most {MAX_BODY_BYTES} bytes.", "body_too_large")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InvalidValueError("The request body must be a JSON object.")
    return fields
