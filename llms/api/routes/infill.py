"""llama.cpp's /infill, which llama.vim and llama.vscode call."""

import secrets
from collections.abc import Iterator
from typing import Any

import attrs
from starlette.responses import Response

from configs.errors import InvalidValueError
from configs.request import (
    MAX_PASSAGE_LENGTH,
    MAX_PASSAGES,
    MAX_PATH_LENGTH,
    Block,
    Editor,
    File,
    Passage,
    Priority,
    Request,
)
from configs.strict import field
from llms.api.endpoint import Endpoint, HTTPExchange, always
from llms.api.replies import EventStream, listed_passages, whole_reply
from llms.api.routes.openai import Json
from llms.engine.task import Event, Usage, join_events
from llms.serving.generation import Generation

_TEMPERATURE_OF_OTHERS = 0.4


@attrs.frozen(kw_only=True)
class Chunk:
    text: str = field(attrs.NOTHING, "Text from another file.")
    filename: str = field("", "Its path.")


@attrs.frozen(kw_only=True)
class OwnPassage:
    path: str = field(attrs.NOTHING, "Its file's.", high=MAX_PATH_LENGTH)
    text: str = field(attrs.NOTHING, "Whole lines.", high=MAX_PASSAGE_LENGTH)
    line: int = field(1, "The number of the first.", 1)


@attrs.frozen(kw_only=True)
class InfillBody:
    input_prefix: str = field("", "The lines before the cursor's.")
    prompt: str = field("", "The cursor's line so far.")
    input_suffix: str = field("", "The text after the cursor.")
    path: str = field("", "The current file's path, relative to the repository.", high=MAX_PATH_LENGTH)
    input_extra: tuple[Chunk, ...] = field((), "Other files, oldest first.", high=1024)
    passages: tuple[OwnPassage, ...] = field((), "From the client's own index, the best first.", high=MAX_PASSAGES)
    keep_passages: bool = field(False, "Show even those that the text near the cursor repeats, as they are cached.")
    n_indent: int = field(0, "End at the first later line that is indented less than this.", 0)
    t_max_predict_ms: float = field(0.0, "Once decoding has taken this long, end at the next line break.", -1)
    cache_prompt: bool = field(True, "False bypasses the prefix cache.")
    idle: bool = field(False, "Run only while no other request waits, as a warm-up in a typist's pauses should.")
    response_fields: tuple[str, ...] = field((), "Return only these paths, such as `timings/prompt_n`.", high=64)
    stream: bool = field(False, "Send the reply as server-sent events.")


async def infill(exchange: HTTPExchange[InfillBody]) -> Response:
    """Fills in the middle. An `n_predict` of 0 only warms the cache."""
    generation = await Generation.prepare(exchange, lambda: _requests(exchange))
    if exchange.body.stream:
        return _stream(exchange, generation)
    choices = await generation.collect()
    replies = (_reply(exchange, generation, choice) for choice in choices)
    return await whole_reply(generation, replies if len(choices) > 1 else next(replies))


def _requests(exchange: HTTPExchange[InfillBody]) -> list[Request]:
    body, first = exchange.body, exchange.options({"temperature": 0})
    if first.logprobs is not None:
        raise InvalidValueError("/infill has no logprobs; /v1/completions has, and takes a suffix.", "logprobs")
    editor = Editor(
        path=body.path,
        files=tuple(File(chunk.filename, chunk.text) for chunk in body.input_extra),
        passages=tuple(Passage(each.path, each.text, each.line) for each in body.passages),
        keeps_passages=body.keep_passages,
        block=Block(body.n_indent) if body.n_indent else None,
        line_time_limit=body.t_max_predict_ms / 1000 if body.t_max_predict_ms > 0 else None,
    )
    choices = [first]
    if first.n > 1 and first.greedy and not first.best_of:
        others = exchange.options({"temperature": _TEMPERATURE_OF_OTHERS})
        if others != first:
            choices = [attrs.evolve(first, n=1), attrs.evolve(others, n=others.n - 1)]
    if not body.cache_prompt:
        choices = [attrs.evolve(options, cache_salt=secrets.token_hex()) for options in choices]
    prefix, priority = body.input_prefix + body.prompt, Priority.IDLE if body.idle else None
    return [Request(prefix, options, body.input_suffix, editor=editor, priority=priority) for options in choices]


def _stream(exchange: HTTPExchange[InfillBody], generation: Generation) -> Response:
    seen: dict[int, list[Event]] = {}
    written: dict[int, int] = {}

    def chunks(event: Event) -> Iterator[Json]:
        seen.setdefault(event.index, []).append(event)
        written[event.index] = written.get(event.index, 0) + len(event.tokens)
        if event.text or not event.finish_reason:
            yield _progress(generation, event, written[event.index])
        if event.finish_reason:
            yield _reply(exchange, generation, join_events(seen.pop(event.index))[0], content="", tokens=[])

    return EventStream(generation, chunks)


def _progress(generation: Generation, event: Event, written: int) -> Json:
    return {
        "index": event.index,
        "content": event.text,
        "tokens": event.written_ids,
        "id_slot": 0,
        "stop": False,
        "tokens_predicted": written,
        "tokens_evaluated": generation.stream_of(event.index).usage.prompt_tokens,
    }


def _reply(exchange: HTTPExchange[InfillBody], generation: Generation, choice: Event, **replaced: Any) -> Json:
    llm, stream = exchange.llm, generation.stream_of(choice.index)
    task, usage = stream.task, stream.usage
    sampling = {name: getattr(task.options, name) for name in ("temperature", "top_k", "top_p", "stop")}
    reply = _progress(generation, choice, len(choice.tokens)) | {
        "stop": True,
        "model": exchange.model.name,
        "generation_settings": {
            "n_ctx": llm.backend.context_length,
            "n_predict": task.max_tokens,
            "seed": task.seed,
            **sampling,
        },
        "prompt": llm.tokenizer.decode(task.encoder_ids or task.prompt),
        "has_new_line": "\n" in choice.text,
        "truncated": task.truncated,
        "stop_type": {int: "eos", str: "word"}.get(type(choice.stopped_by), "limit"),
        "stopping_word": choice.stopped_by if isinstance(choice.stopped_by, str) else "",
        "tokens_cached": len(task.prompt) + max(0, len(choice.written_ids) - 1),
        "timings": _timings(usage, len(choice.tokens)),
        **({"prompt_token_ids": task.prompt} if task.options.return_token_ids else {}),
        **listed_passages(task),
        **replaced,
    }
    paths = exchange.body.response_fields
    return {path: value for path in paths if (value := _follow(reply, path)) is not None} if paths else reply


def _timings(usage: Usage, written: int) -> Json:
    timings: Json = {"cache_n": usage.cached_tokens}
    phases = {
        "prompt": (usage.prompt_tokens - usage.cached_tokens, usage.wait),
        "predicted": (written, usage.duration - usage.wait),
    }
    for name, (count, seconds) in phases.items():
        timings |= {
            f"{name}_n": count,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / count if count else 0.0,
            f"{name}_per_second": count / seconds if seconds else 0.0,
        }
    return timings


def _follow(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value


ENDPOINTS = (Endpoint("/infill", infill, InfillBody, options_in="", allows_unknown_model=always),)
