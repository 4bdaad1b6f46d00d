"""Ollama's routes that list and describe models. None loads one, and none changes the store."""

import datetime
import hashlib
import time
from typing import Any

import attrs
from starlette.responses import Response

import llms
from configs.strict import field
from llms.api.endpoint import Endpoint, HTTPExchange, always, never
from llms.api.errors import HTTPError
from llms.api.responses import JSONResponse
from llms.api.routes.ollama import refuse
from llms.api.routes.openai import Json
from llms.chat.template import ChatTemplate
from llms.serving.models import ServedModel
from llms.serving.registry import Slot

# The release whose API this follows. Copilot refuses one before 0.6.4.
_API_VERSION = "0.12.11"
# Ollama says "for ever" with a date that is about this far away.
_FOR_EVER = datetime.timedelta(days=100_000)


@attrs.frozen(kw_only=True)
class ShowBody:
    model: str = field("", "Its name.", aliases=("name",))


@attrs.frozen
class AnyBody:
    pass


async def version(_: HTTPExchange[None]) -> Response:
    """The version of Ollama's API that is followed, and tabstop's own."""
    return JSONResponse({"version": _API_VERSION, "tabstop": llms.__version__})


async def tags(exchange: HTTPExchange[None]) -> Response:
    """The models that are served."""
    return JSONResponse({"models": await exchange.host.threads.run(list, map(_listed, exchange.host.catalogue.models))})


async def running(exchange: HTTPExchange[None]) -> Response:
    """The models that are loaded."""
    loaded = [each for each in exchange.host.registry.slots.values() if each.is_loaded]
    return JSONResponse({"models": await exchange.host.threads.run(list, map(_running, loaded))})


async def show(exchange: HTTPExchange[ShowBody]) -> Response:
    """What a model can do."""
    return JSONResponse(await exchange.host.threads.run(_shown, exchange.model))


def _listed(model: ServedModel) -> Json:
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": model.stored.creation_time.isoformat(),
        "size": model.card.stored_bytes,
        "digest": hashlib.sha256(str(model.stored.tag).encode()).hexdigest(),
        "details": _details(model),
    }


def _details(model: ServedModel) -> Json:
    count, card = model.parameter_count, model.card
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": card.precision,
    }


def _running(slot: Slot) -> Json:
    model, left = slot.model, min(slot.closes_at - time.monotonic(), _FOR_EVER.total_seconds())
    return _listed(model) | {
        "size": model.card.weight_bytes,
        "size_vram": 0 if model.abilities.device == "cpu" else model.card.weight_bytes,
        "context_length": model.abilities.context_length,
        "expires_at": (datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=left)).isoformat(),
    }


def _shown(model: ServedModel) -> Json:
    abilities, card = model.abilities, model.card
    can_chat = card.is_instruct or (model.entry.chat and card.chat_template)
    can = {
        "completion": card.purpose == "generate",
        "embedding": card.purpose == "embed",
        "insert": abilities.fills_in_the_middle,
        "tools": can_chat,
        "thinking": can_chat and ChatTemplate(card.chat_template or "").thinking,
    }
    context = {f"{card.architecture}.context_length": abilities.context_length} if abilities.context_length else {}
    return {
        "capabilities": [name for name, is_able in can.items() if is_able],
        # Continue sends a suffix only if the template names it.
        "template": "{{ .Prompt }}{{ .Suffix }}" if abilities.fills_in_the_middle else "{{ .Prompt }}",
        "parameters": f"num_ctx {abilities.context_length}" if context else "",
        "modelfile": "",
        "details": _details(model),
        "modified_at": model.stored.creation_time.isoformat(),
        "model_info": {
            "general.architecture": card.architecture,
            "general.basename": model.name,
            "general.parameter_count": model.parameter_count,
            **context,
        },
    }


def _refusing(path: str, message: str, method: str = "POST") -> Endpoint:
    async def answer(_: HTTPExchange[Any]) -> Response:
        raise HTTPError(400, message)

    answer.__doc__ = f"Refused. {message}"
    return Endpoint(path, answer, AnyBody, refuse, allows_unknown_model=always, needs_model=never, method=method)


def _use(command: str) -> str:
    return f"tabstop's store is not changed over HTTP. On the server, run {command}."


ENDPOINTS = (
    Endpoint("/api/tags", tags, refuse=refuse, needs_model=never),
    Endpoint("/api/show", show, ShowBody, refuse, needs_model=never),
    Endpoint("/api/ps", running, refuse=refuse, needs_model=never),
    Endpoint("/api/version", version, refuse=refuse, needs_model=never),
    _refusing("/api/pull", _use("`tabstop import MODEL`, and name the model in `tabstop serve`")),
    _refusing("/api/create", _use("`tabstop import MODEL --name NAME`")),
    _refusing("/api/copy", _use("`tabstop import MODEL --name NAME`")),
    _refusing("/api/push", _use("`bentoml models push TAG`")),
    _refusing("/api/delete", _use("`tabstop remove MODEL`"), "DELETE"),
)
