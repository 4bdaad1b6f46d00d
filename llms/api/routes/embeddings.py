"""Embeddings in OpenAI's and Ollama's forms, and reranking in the form that Cohere, Jina and vLLM share."""

import base64
import contextlib
import functools
import secrets
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import attrs
from starlette.responses import Response

from configs.errors import InvalidValueError
from configs.request import Owner
from configs.strict import field
from llms.api import ollama_leniency
from llms.api.endpoint import Endpoint, HTTPExchange
from llms.api.replies import whole_reply
from llms.api.responses import JSONResponse
from llms.api.routes import ollama
from llms.embedding.embedder import Batch, Vectors
from llms.embedding.inputs import Input
from llms.serving.generation import Generation

MAX_INPUTS = 2048
MAX_TOKENS = 1 << 20

_DIMENSIONS = "Keep only this many of each embedding's first numbers."
_TRUNCATE = "Cut an input that is too long, or else refuse it."


@attrs.frozen(kw_only=True)
class EmbeddingsBody:
    input: str | tuple[int, ...] | tuple[str | tuple[int, ...], ...] = field(
        attrs.NOTHING, "A text, token ids, or a list of either."
    )
    dimensions: int | None = field(None, _DIMENSIONS, low=1)
    encoding_format: Literal["float", "base64"] = field("float", "`base64` holds little-endian float32.")


@attrs.frozen(kw_only=True)
class EmbedBody(ollama.WithKeepAlive):
    input: str | tuple[str, ...] = field((), "A text, or a list of texts.")
    dimensions: int = field(0, _DIMENSIONS, low=0)
    truncate: bool = field(True, _TRUNCATE)

    @property
    def is_empty(self) -> bool:
        return not self.input


@attrs.frozen(kw_only=True)
class OneEmbeddingBody(ollama.WithKeepAlive):
    prompt: str = field("", "The text. If it is too long, it is cut.")

    @property
    def is_empty(self) -> bool:
        return not self.prompt


@attrs.frozen(kw_only=True)
class Document:
    text: str = field(attrs.NOTHING, "The document.")


@attrs.frozen(kw_only=True)
class RerankBody:
    query: str = field(attrs.NOTHING, "What is searched for.")
    documents: tuple[str | Document, ...] = field(attrs.NOTHING, "The texts to rank.", high=MAX_INPUTS)
    top_n: int = field(0, "Give only the best so many. 0 gives all.", low=0, aliases=("top_k",))
    return_documents: bool = field(False, "Give each result's text too.")
    truncate: bool = field(True, _TRUNCATE)


async def embeddings(exchange: HTTPExchange[EmbeddingsBody]) -> Response:
    """OpenAI's: an embedding of each input."""
    body = exchange.body
    texts: Any = [body.input] if isinstance(body.input, str) or set(map(type, body.input)) == {int} else body.input
    if not texts:
        raise InvalidValueError("input may not be an empty list.", "input")
    run, vectors = await _embed(exchange, texts, body.dimensions, truncate=False)
    written = (
        base64.b64encode(each.astype("<f4").tobytes()).decode() if body.encoding_format == "base64" else each
        for each in vectors
    )
    data = ({"object": "embedding", "index": place, "embedding": each} for place, each in enumerate(written))
    return await whole_reply(run, {"object": "list", "data": data, "model": exchange.model.name, "usage": _usage(run)})


async def embed(exchange: HTTPExchange[EmbedBody]) -> Response:
    """Ollama's: an embedding of each input, with length 1."""
    body, head = exchange.body, {"model": exchange.model.name}
    ollama.heed_keep_alive(exchange)
    if body.is_empty:
        return JSONResponse(head | {"embeddings": []})
    texts = [body.input] if isinstance(body.input, str) else body.input
    run, vectors = await _embed(exchange, texts, body.dimensions or None, body.truncate, normalise=True)
    usage = run.usage
    counts = {"total_duration": round(1e9 * usage.duration), "load_duration": 0}
    return await whole_reply(
        run, {**head, "embeddings": iter(vectors), **counts, "prompt_eval_count": usage.prompt_tokens}
    )


async def one_embedding(exchange: HTTPExchange[OneEmbeddingBody]) -> Response:
    """Ollama's older route: the embedding of one text, as the model gives it."""
    ollama.heed_keep_alive(exchange)
    if exchange.body.is_empty:
        return JSONResponse({"embedding": []})
    run, (vector,) = await _embed(exchange, [exchange.body.prompt], None, truncate=True)
    return await whole_reply(run, {"embedding": vector})


async def rerank(exchange: HTTPExchange[RerankBody]) -> Response:
    """Scores each document's relevance to the query from 0 to 1, the best first."""
    body, embedder = exchange.body, exchange.llm.embedder_for("rerank")
    head = {"id": "rerank-" + secrets.token_hex(12), "object": "list", "model": exchange.model.name}
    if not (texts := [each if isinstance(each, str) else each.text for each in body.documents]):
        return JSONResponse({**head, "results": [], "data": [], "usage": {"prompt_tokens": 0, "total_tokens": 0}})
    run, rows = await _run(exchange, embedder.inputs.of_pairs(body.query, texts, body.truncate), len(texts))
    results = [
        {"index": place, "relevance_score": score}
        | ({"document": {"text": texts[place]}} if body.return_documents else {})
        for place, score in sorted(enumerate(embedder.scores(rows)), key=lambda each: -each[1])[: body.top_n or None]
    ]
    # Continue's `openai` provider reads `data`, and most other clients `results`.
    return await whole_reply(run, {**head, "results": iter(results), "data": iter(results), "usage": _usage(run)})


async def _embed(
    exchange: HTTPExchange[Any],
    texts: Sequence[str | Sequence[int]],
    dimensions: int | None,
    truncate: bool,
    normalise: bool = False,
) -> tuple[Generation, Vectors]:
    if len(texts) > MAX_INPUTS:
        raise InvalidValueError(f"input may have at most {MAX_INPUTS} texts, not {len(texts)}.", "input")
    embedder = exchange.llm.embedder_for("embed")
    embedder.check_dimensions(dimensions)
    run, rows = await _run(exchange, embedder.inputs.of_texts(texts, truncate), len(texts))
    return run, await exchange.host.threads.run(embedder.embeddings, rows, dimensions, normalise)


async def _run(exchange: HTTPExchange[Any], inputs: Iterable[Input], count: int) -> tuple[Generation, Vectors]:
    """Tokenises and checks all the inputs before any of them starts."""
    embedder = exchange.llm.embedder_for(exchange.model.card.purpose)

    def prepare() -> Batch:
        checked, tokens = [], 0
        for each in inputs:
            if (tokens := tokens + len(each.ids)) > MAX_TOKENS:
                raise InvalidValueError(f"A request's inputs may have at most {MAX_TOKENS} tokens together.")
            checked.append(each)
        return embedder.batch(checked, Owner(exchange.key, request=object()), exchange.private_salt(""))

    # An editor sends all its batches at once. One key's are tokenised in turn, so that they use one core at most.
    async with exchange.host.batch_locks[exchange.key] if count > 1 else contextlib.nullcontext():
        batch = await exchange.host.threads.run(prepare)
    run = Generation(exchange, batch.streams)
    return run, batch.rows(await run.collect())


def _usage(run: Generation) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), run.usage.prompt_tokens)


_ollama_endpoint = functools.partial(
    Endpoint,
    refuse=ollama.refuse,
    purpose="embed",
    needs_model=ollama.needs_model,
    normalise=ollama_leniency.normalised,
)
ENDPOINTS = (
    Endpoint("/v1/embeddings", embeddings, EmbeddingsBody, purpose="embed"),
    Endpoint("/v1/rerank", rerank, RerankBody, purpose="rerank"),
    _ollama_endpoint("/api/embed", embed, EmbedBody),
    _ollama_endpoint("/api/embeddings", one_embedding, OneEmbeddingBody),
)
