"""What OpenAI's completions and chat have in common: the reply's envelope, usage, and the list of models."""

import functools
import secrets
from collections.abc import Callable, Iterable
from typing import Any, Literal

import attrs
from starlette.responses import Response

from configs.chat import Part, joined, require_text
from configs.strict import field
from llms.api.endpoint import Endpoint, HTTPExchange, never
from llms.api.replies import EventStream, listed_passages, whole_reply, without_data_prefix
from llms.api.responses import JSONResponse, to_json
from llms.engine.task import Event
from llms.serving.generation import Generation
from llms.serving.models import ServedModel

Json = dict[str, Any]

_PLACEHOLDER = "\0"


@attrs.frozen(kw_only=True)
class StreamOptions:
    include_usage: bool = field(False, "Send one more chunk, with the usage.")


@attrs.frozen(kw_only=True)
class Prediction:
    type: Literal["content"] = field("content", "As OpenAI's.")
    content: str | tuple[Part, ...] = field(attrs.NOTHING, "Text, or parts of text.")

    def __attrs_post_init__(self) -> None:
        require_text(self.content)


@attrs.frozen(kw_only=True, slots=False)
class OpenAIBody:
    stream: bool = field(False, "Send the reply as server-sent events.")
    stream_options: StreamOptions = field(StreamOptions(), "As OpenAI's.")
    prediction: Prediction | None = field(None, "What the reply will probably be. It changes only the speed.")
    n_indent: int = field(0, "Only /infill has it.", high=0)
    t_max_predict_ms: float = field(0.0, "Only /infill has it.", high=0)

    @property
    def predicted_text(self) -> str | None:
        return None if self.prediction is None else joined(self.prediction.content)


@attrs.frozen
class Protocol:
    """What a route calls its replies: the start of their `id`, and their `object` when whole and when streamed."""

    id_prefix: str
    whole: str
    chunk: str


async def reply(
    exchange: HTTPExchange[Any],
    generation: Generation,
    protocol: Protocol,
    choice: Callable[[Event], Json],
    deltas: Callable[[Event], Iterable[Json]],
) -> Response:
    """`choice` writes a whole choice, and `deltas` the streamed parts for one event."""
    body: OpenAIBody = exchange.body
    head = {
        "id": protocol.id_prefix + secrets.token_hex(12),
        "object": protocol.chunk if body.stream else protocol.whole,
        "created": generation.created,
        "model": exchange.model.name,
        "system_fingerprint": exchange.llm.fingerprint,
        "seed": generation.usage.seed,
    }
    if not body.stream:
        choices = map(choice, await generation.collect())
        return await whole_reply(generation, head | {"choices": choices, "usage": _usage(generation)})
    counted = body.stream_options.include_usage
    reports_tokens = generation.options.logprobs is not None or generation.options.return_token_ids
    usage_field = {"usage": None} if counted else {}
    begun: set[int] = set()

    @functools.cache
    def template(index: int) -> list[str]:
        """A choice's chunks of plain text differ only in that text, so the JSON around it is written once."""
        (delta,) = deltas(Event(index, _PLACEHOLDER))
        return without_data_prefix(to_json(head | {"choices": [delta]} | usage_field)).split(to_json(_PLACEHOLDER))

    def chunks(event: Event) -> list[Json] | list[str]:
        if event.index in begun and not (reports_tokens or event.finish_reason or event.reasoning or event.call_parts):
            return [without_data_prefix(to_json(event.text)).join(template(event.index))]
        begun.add(event.index)
        return [head | {"choices": iter([delta])} | usage_field for delta in deltas(event)]

    def closing() -> list[Json | str]:
        return [head | {"choices": [], "usage": _usage(generation)}, "[DONE]"] if counted else ["[DONE]"]

    return EventStream(generation, chunks, closing)


def extra_fields(generation: Generation, event: Event, first: bool) -> Json:
    """Returns what `return_token_ids` and `return_passages` add to a choice. Only its first chunk has the prompt's."""
    task = generation.stream_of(event.index).task
    passages = listed_passages(task) if first else {}
    if not task.options.return_token_ids:
        return passages
    given = {"prompt_token_ids": task.prompt} | ({"encoder_token_ids": task.encoder_ids} if task.encoder_ids else {})
    return {"token_ids": event.written_ids} | (given if first else {}) | passages


def _usage(generation: Generation) -> Json:
    usage = generation.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
    }


def _model(exchange: HTTPExchange[None], model: ServedModel) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.stored.creation_time.timestamp()),
        "owned_by": "tabstop",
        "purpose": model.card.purpose,
        "max_model_len": model.abilities.context_length,
        "fill_in_the_middle": model.abilities.fills_in_the_middle,
        "fim_format": model.abilities.fim_format,
        "names": exchange.host.catalogue.names_of(model),
        "loaded": exchange.host.registry.slots[model].is_loaded,
        "chat_default": model is exchange.host.catalogue.for_chat,
        "draft_model": model.draft_name,
        "draft_tokens": exchange.host.metrics.drafts_of(model.name),
    }


async def list_models(exchange: HTTPExchange[None]) -> Response:
    """The models that are served, the default first."""
    models = await exchange.host.threads.run(
        lambda: [_model(exchange, each) for each in exchange.host.catalogue.models]
    )
    return JSONResponse({"object": "list", "data": models})


async def get_model(exchange: HTTPExchange[None]) -> Response:
    """The model that a request with this name gets."""
    return JSONResponse(await exchange.host.threads.run(_model, exchange, exchange.model))


ENDPOINTS = (
    Endpoint("/v1/models", list_models, needs_model=never),
    Endpoint("/v1/models/{name:path}", get_model, needs_model=never),
)
