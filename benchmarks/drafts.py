"""What a draft model gains and may lose, on real weights, and what a step's further rows cost."""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import models, workloads
from benchmarks.comparison import Comparison, run_in_turn, serve_peer
from benchmarks.workloads import Round
from llms import LLM
from llms.backends.base import Span
from llms.backends.resources import default_threads
from llms.backends.sampling.sampler import Sampling
from llms.cli.remote import Remote
from tests.support import servers
from tests.support.models import gguf
from tests.support.servers import Server

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", models.SMOLLM2
TOKENS = 128
_QUESTIONS = (
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "What is the difference between a process and a thread? Give an example of when to use each.",
    "Write a JavaScript function that debounces another function, and show how to use it.",
    "How do I read a large CSV file in Python without loading all of it into memory? Show the code.",
    "Implement a stack in C with push, pop and peek, and explain how you handle errors.",
    "Explain what a SQL join is, with examples of an inner join and a left join.",
    "Write a Python class for a least recently used cache, with comments.",
    "How does git rebase differ from git merge, and when should I use which?",
    "Write a Go program that starts an HTTP server and answers with the current time.",
    "What does the yield keyword do in Python? Explain it with two examples.",
)
# llama.cpp's: the draft's file type, the most drafted tokens, and the least probability at which a draft goes on.
_PEER_SETTINGS = (("Q8_0", 2, 0.0), ("Q8_0", 3, 0.0), ("Q8_0", 4, 0.5), ("Q8_0", 8, 0.75), ("Q4_0", 3, 0.0))
_SALTS = itertools.count()
_CONTEXT, _ROWS = 256, range(1, 10)


class _Asker:
    """Asks one server questions, of which it has nothing cached, and keeps the answers."""

    def __init__(self, server: Server, temperature: float = 0, tokens: int | None = None) -> None:
        self._server, self._temperature, self._tokens = server, temperature, tokens or TOKENS
        self.answers: dict[int, str] = {}

    def ask(self, number: int) -> Round:
        body = {
            "messages": [{"role": "user", "content": _QUESTIONS[number % len(_QUESTIONS)]}],
            "max_tokens": self._tokens,
            **workloads.SAMPLING,
            "temperature": self._temperature,
            "seed": number,
            "cache_salt": str(next(_SALTS)),
        }
        began = time.perf_counter()
        reply = self._server.post("/v1/chat/completions", body)
        self.answers[number], usage = reply["choices"][0]["message"]["content"], reply["usage"]
        return Round(time.perf_counter() - began, usage["prompt_tokens"], usage["completion_tokens"])

    def ask_eight(self, number: int) -> Round:
        return workloads.at_once(lambda client: self.ask(8 * number + client), 8)


def _serve(draft: str | Path | None) -> Server:
    return servers.tabstop(TARGET, "--precision", "int4", *(("--draft-model", draft) if draft else ()))


def _against_none(name: str, ours: _Asker, plain: _Asker, rounds: int, eight: bool = False) -> Comparison:
    first, second = (each.ask_eight if eight else each.ask for each in (ours, plain))
    results = run_in_turn(first, second, rounds)
    if ours.answers != plain.answers:
        raise RuntimeError(f"A draft model changed a reply: {ours.answers} and {plain.answers}.")
    return Comparison(name, "int4, with a draft model", "none", *results)


def _accepted(server: Server) -> str:
    (model,) = Remote(server.url, None).get("/v1/models")["data"]
    shares = (
        f"{counts['accepted']} of {sum(counts.values())} from the {source}"
        for source, counts in model["draft_tokens"].items()
    )
    return f"Drafted tokens that were accepted: {', '.join(shares)}."


def gain(rounds: int) -> Iterator[Comparison | str]:
    with _serve(DRAFT) as ours:
        with _serve(None) as plain:
            workloads.warm_up(ours, plain)
            for name, temperature in (("answers, greedy", 0), ("answers, at 0.7", 0.7)):
                yield _against_none(name, _Asker(ours, temperature), _Asker(plain, temperature), rounds)
        yield _accepted(ours)
        seconds = {setting: _try_peer(setting) for setting in (None, *_PEER_SETTINGS)}
        best = min(seconds, key=seconds.__getitem__)
        with _serve_peer(best) as peer:
            workloads.warm_up(peer)
            results = run_in_turn(_Asker(ours).ask, _Asker(peer).ask, rounds)
    yield Comparison("answers, greedy", "int4, with a draft model", f"llama.cpp Q4_K_M, {_describe(best)}", *results)
    yield "llama.cpp's trials: " + "; ".join(f"{_describe(each)}: {seconds[each]:.1f} s" for each in seconds) + "."


def loss(rounds: int) -> Iterator[Comparison | str]:
    with _serve(None) as plain:
        with _serve(models.random_model("smollm2-135m")) as ours:
            workloads.warm_up(ours, plain)
            yield _against_none("answers, with random weights as the draft", _Asker(ours), _Asker(plain), rounds)
        with _serve(DRAFT) as ours:
            workloads.warm_up(ours)
            askers = (_Asker(each, tokens=TOKENS // 2) for each in (ours, plain))
            yield _against_none("answers, to eight clients", next(askers), next(askers), rounds, eight=True)


PeerSetting = tuple[str, int, float] | None


def _serve_peer(setting: PeerSetting) -> Server:
    flags: tuple[object, ...] = ()
    if setting:
        flags = ("--draft", gguf(DRAFT, setting[0]), "--draft-max", setting[1], "--draft-p-min", setting[2])
    return serve_peer(gguf(TARGET, "Q4_K_M"), default_threads(), *map(str, flags))


def _try_peer(setting: PeerSetting) -> float:
    """On the last two questions, one with code and one with prose."""
    with _serve_peer(setting) as peer:
        workloads.warm_up(peer)
        return sum(_Asker(peer, tokens=TOKENS // 2).ask(len(_QUESTIONS) - last).seconds for last in (1, 2))


def _describe(setting: PeerSetting) -> str:
    return "no draft" if setting is None else "{} drafts of up to {}, p_min {}".format(*setting)


def steps(rounds: int, file: Path | None = None) -> Iterator[str]:
    """Steps of one sequence, with logits and a greedy token for every row, as when a draft is checked."""
    with LLM.from_pretrained(file or gguf(models.random_model("qwen-1.5b"), "Q4_K_M")) as llm:
        backend, ids = llm.backend, workloads.token_ids(0, _CONTEXT + _ROWS[-1])
        pages = range(-(-len(ids) // backend.page_size))

        def step(start: int, rows: int) -> float:
            began = time.perf_counter()
            backend.launch([Span(0, ids[start : start + rows], start, pages, rows, Sampling())])
            backend.collect()
            return time.perf_counter() - began

        for start in range(0, _CONTEXT, 32):
            step(start, 32)
        # Each lap has every size, so that a ratio is between steps that ran within a second of each other.
        laps = [{rows: step(_CONTEXT, rows) for rows in _ROWS[:: (-1) ** lap]} for lap in range(10 * rounds)]
    milliseconds = (f"{statistics.median(lap[rows] for lap in laps) * 1e3:.1f}" for rows in _ROWS)
    ratios = (f"**{statistics.median(lap[rows] / lap[1] for lap in laps):.2f}**" for rows in _ROWS)
    yield f"\n| Rows in a step | {' | '.join(map(str, _ROWS))} |\n{'| --- ' * (len(_ROWS) + 1)}|"
    yield f"| ms | {' | '.join(milliseconds)} |\n| Times a step of one | {' | '.join(ratios)} |"
