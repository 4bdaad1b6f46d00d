"""What a JSON schema costs, with Qwen's own vocabulary. A small model is the hard case, since its steps are short."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import models, workloads
from benchmarks.comparison import Comparison, run_in_turn
from benchmarks.workloads import Round
from tests.support import servers
from tests.support.servers import Server

_TOKENS = 128


def _tokenizer() -> str:
    data = os.environ.get("TEST_DATA")
    return str(Path(data, "tokenizers/qwen2.5-coder")) if data else "Qwen/Qwen2.5-Coder-0.5B"


def _schema(number: int) -> dict[str, Any]:
    """No reply reaches its end. Each number gives another, so that it is compiled anew."""
    properties = {
        f"name_{number}": {"type": "string", "maxLength": 60},
        "kind": {"enum": ["function", "class", "constant"]},
        "line": {"type": "integer", "minimum": 1, "maximum": 9999},
        "is_public": {"type": "boolean"},
    }
    item = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "array", "items": item, "minItems": _TOKENS}


def _work(server: Server, clients: int, is_constrained: bool, number: int) -> Round:
    def client(index: int) -> Round:
        seed = 100 * clients + 10 * number + index
        options = {"json_schema": _schema(seed)} if is_constrained else {}
        prompt = workloads.passage(seed, 200).splitlines()[0]
        return workloads.complete(server, prompt, _TOKENS, seed=seed, cache_salt=str(is_constrained), **options)

    return workloads.at_once(client, clients)


def compare(rounds: int) -> Iterator[Comparison]:
    # Without speculation, or the tokens that a schema forces would hide its cost.
    flags = ("--tokenizer", _tokenizer(), "--precision", "int8", "--no-speculation")
    with servers.tabstop(models.random_model("qwen-0.5b"), *flags) as server:
        _work(server, 1, True, rounds)  # the first grammar also indexes the vocabulary
        for label, clients in (("one client", 1), ("eight clients", 8)):
            constrained, plain = (functools.partial(_work, server, clients, each) for each in (True, False))
            yield Comparison(f"A JSON schema, {label}", "int8", "no schema", *run_in_turn(constrained, plain, rounds))
