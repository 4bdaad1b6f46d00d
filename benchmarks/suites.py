"""Which workload runs on which pair of servers."""

import functools
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workloads
from benchmarks.comparison import Comparison, Workload, run_in_turn, serve_peer
from benchmarks.workloads import Round
from llms.backends.resources import default_threads
from tests.support import servers
from tests.support.models import gguf
from tests.support.servers import Server


def _peer(folder: Path, precision: str, workload: str) -> Server:
    # llama.cpp's best settings for each: its threads must not spin on a busy machine, and typing wants one slot.
    env = {"OMP_WAIT_POLICY": "PASSIVE"} if workload == "busy" else {}
    flags = ["--typing"] if workload == "typing" else []
    return serve_peer(gguf(folder, precision), default_threads(), *flags, env=env)


def against_llama_cpp(folder: Path, precision: str, names: list[str], rounds: int) -> Iterator[Comparison]:
    if not names:
        return
    with servers.tabstop(folder, "--precision", precision) as ours:
        for name in names:
            # This build reads F16 prompts at half the speed that llama.cpp can reach, so only decode is held to F16.
            theirs = "F16" if (precision, name) == ("float16", "decode") else "Q8_0"
            workload: Workload = getattr(workloads, name)
            with _peer(folder, theirs, name) as peer:
                workloads.warm_up(ours, peer)
                results = run_in_turn(functools.partial(workload, ours), functools.partial(workload, peer), rounds)
            yield Comparison(name, precision, f"llama.cpp {theirs}", *results)


def against_no_speculation(folder: Path, precision: str, names: list[str], rounds: int) -> Iterator[Comparison]:
    flags = ("--precision", precision)
    with servers.tabstop(folder, *flags) as ours, servers.tabstop(folder, *flags, "--no-speculation") as plain:
        workloads.warm_up(ours, plain)
        for name in names:
            workload: Workload = getattr(workloads, name)
            results = run_in_turn(functools.partial(workload, ours), functools.partial(workload, plain), rounds)
            yield Comparison(name, precision, "speculation off", *results)


def scoring_against_transformers(folder: Path, precision: str, rounds: int) -> Iterator[Comparison]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def theirs(number: int) -> Round:
        ids, began = torch.tensor([workloads.scored_ids(number)]), time.perf_counter()
        with torch.inference_mode():
            logprobs = model(ids, use_cache=False).logits[0, :-1].log_softmax(-1)
            logprobs.gather(1, ids[0, 1:, None]), logprobs.topk(1)
        return Round(time.perf_counter() - began, ids.shape[1], 0)

    with servers.tabstop(folder, "--precision", precision) as ours:
        workloads.warm_up(ours)
        theirs(rounds)
        results = run_in_turn(functools.partial(workloads.score, ours), theirs, rounds)
    yield Comparison("score", precision, "transformers float32", *results)


def flan_against_transformers(precision: str, rounds: int) -> Iterator[Comparison]:
    import transformers

    name, count = "google/flan-t5-small", 64
    model, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )

    def prompt(number: int) -> str:
        return " ".join(["Explain this code:", *workloads.passage(number, 80).split()])

    def theirs(number: int) -> Round:
        began, inputs = time.perf_counter(), tokenizer(prompt(number), return_tensors="pt")
        written = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count).shape[1] - 1
        return Round(time.perf_counter() - began, inputs.input_ids.shape[1], written)

    with servers.tabstop(name, "--precision", precision) as ours:
        workloads.warm_up(ours)
        theirs(rounds)
        results = run_in_turn(
            lambda number: workloads.complete(ours, prompt(number), count, temperature=0), theirs, rounds
        )
    yield Comparison("flan-t5-small", precision, "transformers float32", *results)
