"""Indexing a project: chunks of code over HTTP, against sentence-transformers in this process."""

import functools
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.comparison import Comparison, run_in_turn
from benchmarks.workloads import Round
from llms.backends import resources
from tests.support import servers

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_TOKENS = 256


def compare(rounds: int, count: int = 256) -> Iterator[Comparison]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads := resources.default_threads())
    peer = SentenceTransformer(_MODEL, device="cpu")
    vectors: dict[tuple[str, int], Any] = {}

    @functools.cache
    def chunks(number: int) -> tuple[list[str], int]:
        """From a line to nearly all that the model reads, in no order. Also gives their tokens together."""
        draw, texts, tokens = random.Random(number), list[str](), 0
        while len(texts) < count:
            text = workloads.passage(draw.randrange(10_000), draw.randint(40, 1100))
            if (length := len(peer.tokenizer.encode(text, verbose=False))) <= _MOST_TOKENS:
                texts.append(text)
                tokens += length
        return texts, tokens

    def theirs(number: int) -> Round:
        (texts, tokens), began = chunks(number), time.perf_counter()
        vectors["theirs", number] = peer.encode(texts)
        return Round(time.perf_counter() - began, tokens, 0)

    with servers.tabstop(_MODEL, "--threads", threads) as server:

        def ours(number: int) -> Round:
            (texts, _), began = chunks(number), time.perf_counter()
            reply = server.post("/v1/embeddings", {"input": texts})
            vectors["ours", number] = np.array([each["embedding"] for each in reply["data"]])
            return Round(time.perf_counter() - began, reply["usage"]["prompt_tokens"], 0)

        ours(rounds), theirs(rounds)  # to warm both up, on chunks that no timed round has
        results = run_in_turn(ours, theirs, rounds)
    if (error := max(abs(vectors["ours", each] - vectors["theirs", each]).max() for each in range(rounds))) > 1e-4:
        raise RuntimeError(f"The two sides' embeddings differ by {error:.2g}.")
    yield Comparison(f"embeddings, {count} chunks", "float32, over HTTP", "sentence-transformers", *results)
