"""GitHub Copilot's route."""

from starlette.responses import Response

from llms.api import completions
from llms.api.call import Call, Endpoint


async def complete(call: Call[completions.CompletionBody]) -> Response:
    """Copilot's completions. The engine may have any name."""
    return await completions.complete(call)


ENDPOINTS = (Endpoint("/v1/engines/{engine:path}/completions", complete, completions.CompletionBody),)
