"""The work that servers are timed on. Each function runs one round, on text that no earlier round has used."""

import concurrent.futures
import functools
import re
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import tokenizers

from tests.support.models import standin
from tests.support.servers import Server

# Greedy, a tiny model loops, which would flatter speculation. The last two turn off llama.cpp's own defaults.
SAMPLING = {"temperature": 1, "top_k": 40, "ignore_eos": True, "top_p": 1, "min_p": 0}


@attrs.frozen
class Round:
    seconds: float
    prompt_tokens: int
    completion_tokens: int


@functools.cache
def _source_files() -> list[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = (path.read_text(encoding="utf-8") for path in paths)
    return [text for text in texts if len(text) > 20_000 and text.isascii()]


def passage(number: int, length: int) -> str:
    """Code from Python's own library, starting at a definition. Each number gives another passage."""
    files = _source_files()
    lap, index = divmod(number, len(files))
    text = files[index] * 4
    start = text.index("def ", (5000 + 3001 * lap) % len(files[index]))
    return text[start : start + length]


def complete(server: Server, prompt: str | list[int], max_tokens: int, **options: Any) -> Round:
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "stream_options": {"include_usage": True},
        **SAMPLING,
        **options,
    }
    began = time.perf_counter()
    *_, last = server.stream("/v1/completions", body)
    if "usage" not in last:
        raise RuntimeError(f"The stream ended with {last}")
    return Round(time.perf_counter() - began, last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"])


def warm_up(*servers: Server, **options: Any) -> None:
    """So that no round pays for mapping the weights."""
    for server in servers:
        complete(server, passage(999, 600), 8, **options)


def _total(seconds: float, rounds: Sequence[Round]) -> Round:
    return Round(seconds, sum(each.prompt_tokens for each in rounds), sum(each.completion_tokens for each in rounds))


def at_once(client: Callable[[int], Round], count: int) -> Round:
    with concurrent.futures.ThreadPoolExecutor(count) as clients:
        began = time.perf_counter()
        rounds = list(clients.map(client, range(count)))
        return _total(time.perf_counter() - began, rounds)


def cold(server: Server, number: int, **options: Any) -> Round:
    return complete(server, passage(number, 2400), 32, seed=number, **options)


def decode(server: Server, number: int, tokens: int = 128, **options: Any) -> Round:
    return complete(server, passage(100 + number, 200).splitlines()[0], tokens, seed=number, **options)


def busy(server: Server, number: int) -> Round:
    spinner = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spinner], stdout=subprocess.PIPE) as rival:
        try:
            assert rival.stdout
            rival.stdout.readline()
            return decode(server, 100 + number, 64)
        finally:
            rival.kill()


def team(server: Server, number: int, **options: Any) -> Round:
    def client(index: int) -> Round:
        return complete(server, passage(300 + 8 * number + index, 700), 48, seed=index, **options)

    return at_once(client, 8)


def long(server: Server, number: int) -> Round:
    return complete(server, passage_of(500 + number, 4000), 32, seed=number)


def repeat(server: Server, number: int, **options: Any) -> Round:
    text = passage(600 + number, 900)
    return complete(server, f"{text}\n\n\n# The same again\n{text[:150]}", 128, temperature=0, **options)


def passage_of(number: int, tokens: int) -> str:
    text = passage(number, 12 * tokens)
    return text[: _tokenizer().encode(text).offsets[tokens][0]]


@functools.cache
def _tokenizer() -> Any:
    return tokenizers.Tokenizer.from_file(str(standin("qwen-coder") / "tokenizer.json"))


def plain_words(count: int) -> list[int]:
    """The ids of the first tokens that are a space and at least four letters."""
    vocabulary = _tokenizer().get_vocab()
    return sorted(token for text, token in vocabulary.items() if re.fullmatch("Ġ[a-z]{4,}", text))[:count]


def token_ids(number: int, count: int) -> list[int]:
    return list(_tokenizer().encode(passage(number, 12 * count)).ids[:count])


def scored_ids(number: int) -> list[int]:
    return token_ids(700 + number, 512)


def score(server: Server, number: int) -> Round:
    body = {"prompt": scored_ids(number), "echo": True, "logprobs": 1, "max_tokens": 0}
    began = time.perf_counter()
    (choice,) = server.post("/v1/completions", body)["choices"]
    return Round(time.perf_counter() - began, len(choice["logprobs"]["token_logprobs"]), 0)


def keystrokes(number: int, lines: int = 2, tokens: int = 1200) -> Iterator[dict[str, Any]]:
    """/infill requests, one every three characters, as someone types lines in the middle of a file."""
    file = passage_of(800 + number, tokens).splitlines(keepends=True)
    # The first lines past the middle that are long enough to be worth typing, if there are any.
    later = range(len(file) // 2, len(file) * 3 // 4)
    at = next((at for at in later if all(len(line.strip()) >= 20 for line in file[at : at + lines])), later[0])
    typed, suffix = "".join(file[at : at + lines]).rstrip("\n"), "\n" + "".join(file[at + lines :])
    for length in range(1, len(typed), 3):
        finished, line_break, line = typed[:length].rpartition("\n")
        around = {"input_prefix": "".join(file[:at]) + finished + line_break, "prompt": line, "input_suffix": suffix}
        yield {**around, "n_predict": 8, "seed": length, "cache_prompt": True, **SAMPLING}


def press(server: Server, body: dict[str, Any]) -> Round:
    began = time.perf_counter()
    reply = server.post("/infill", body)
    return Round(time.perf_counter() - began, reply["tokens_evaluated"], reply["tokens_predicted"])


def typing(server: Server, number: int) -> Round:
    """The mean wait, with the line break but without the first request."""
    _, *rounds = (press(server, body) for body in keystrokes(number))
    return _total(statistics.fmean(each.seconds for each in rounds), rounds)
