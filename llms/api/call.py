"""One HTTP request to the model: its body, and the way from there to a response."""

import contextlib
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Generic, TypeVar

import attrs
import starlette.requests
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from configs.generation import GenerationOptions
from llms.api.body import read_body
from llms.api.errors import error_response, log_refusal
from llms.api.responses import while_connected
from llms.serving.generation import Call
from llms.serving.host import Host

Body = TypeVar("Body")


@attrs.frozen
class HTTPCall(Call, Generic[Body]):
    body: Body
    fields: Mapping[str, Any]
    """The whole body, in which the generation options stand beside the route's own fields."""

    def options(self, defaults: Mapping[str, Any], **replaced: Any) -> GenerationOptions:
        """They can be many, so call it off the event loop."""
        return GenerationOptions.resolve(defaults, {**self.fields, **replaced}, ignore_unknown=True)

    @property
    def chosen_options(self) -> frozenset[str]:
        return GenerationOptions.chosen_in(self.fields)


@attrs.frozen(eq=False)
class Endpoint:
    """A route that needs the model. With a body class it is a POST, and without one a GET."""

    path: str
    answer: Callable[[HTTPCall[Any]], Coroutine[Any, Any, Response]]
    body: type | None = None
    refuse: Callable[[Exception], Response] = error_response
    options_in: str | None = None
    """The field of the body that holds generation options: "" for the body itself, and None if it takes none."""

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"

    @property
    def route(self) -> str:
        return self.path.replace(":path}", "}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = starlette.requests.Request(scope, receive)
        host: Host = request.app.state.host
        with contextlib.ExitStack() as until_sent:
            try:
                key = request.app.state.guard.identify(request)
                llm = host.llm
                if self.body:
                    until_sent.enter_context(host.places.hold(key))
                    until_sent.enter_context(host.metrics.in_progress(self.route))
                body, fields = await read_body(request, self.body, host.threads) if self.body else (None, {})
                response = await while_connected(
                    receive, self.answer(HTTPCall(host, llm, self.route, key, body, fields))
                )
            except ClientDisconnect:
                response = Response(status_code=499)
            except Exception as error:
                response = self.refuse(error)
                host.metrics.record_refusal(response.status_code)
                log_refusal(self.route, response.status_code, error)
            await response(scope, receive, send)
