"""The work that servers are timed on. Each function runs one round, on text that no earlier round has used."""

import concurrent.futures
import functools
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from benchmarks.servers import Server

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


def _complete(server: Server, prompt: str, max_tokens: int, **options: Any) -> Round:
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


def _total(seconds: float, rounds: Sequence[Round]) -> Round:
    return Round(seconds, sum(each.prompt_tokens for each in rounds), sum(each.completion_tokens for each in rounds))


def cold(server: Server, number: int) -> Round:
    return _complete(server, passage(number, 2400), 32, seed=number)


def decode(server: Server, number: int, tokens: int = 128) -> Round:
    return _complete(server, passage(100 + number, 200).splitlines()[0], tokens, seed=number)


def busy(server: Server, number: int) -> Round:
    spinner = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spinner], stdout=subprocess.PIPE) as rival:
        try:
            assert rival.stdout
            rival.stdout.readline()
            return decode(server, 100 + number, 64)
        finally:
            rival.kill()


def team(server: Server, number: int) -> Round:
    def client(index: int) -> Round:
        return _complete(server, passage(300 + 8 * number + index, 700), 48, seed=index)

    with concurrent.futures.ThreadPoolExecutor(8) as clients:
        began = time.perf_counter()
        rounds = list(clients.map(client, range(8)))
        return _total(time.perf_counter() - began, rounds)
