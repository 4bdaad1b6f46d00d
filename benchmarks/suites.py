"""Which workload runs on which pair of servers."""

import functools
from collections.abc import Iterator
from pathlib import Path

from benchmarks import models, servers, workloads
from benchmarks.comparison import Comparison, Workload, run_in_turn
from benchmarks.servers import Server
from llms.backends.resources import default_threads


def _peer(folder: Path, precision: str, workload: str) -> Server:
    # llama.cpp's best settings for each: its threads must not spin on a busy machine, and typing wants one slot.
    env = {"OMP_WAIT_POLICY": "PASSIVE"} if workload == "busy" else {}
    flags = ["--typing"] if workload == "typing" else []
    return servers.peer(models.gguf(folder, precision), default_threads(), *flags, env=env)


def against_llama_cpp(
    folder: Path, precision: str, names: list[str], rounds: int, label: str = ""
) -> Iterator[Comparison]:
    if not names:
        return
    with servers.tabstop(folder, "--precision", precision) as ours:
        for name in names:
            # This build reads F16 prompts at half the speed that llama.cpp can reach, so only decode is held to F16.
            theirs = "F16" if (precision, name) == ("float16", "decode") else "Q8_0"
            workload: Workload = getattr(workloads, name)
            with _peer(folder, theirs, name) as peer:
                results = run_in_turn(functools.partial(workload, ours), functools.partial(workload, peer), rounds)
            yield Comparison(name + label, precision, f"llama.cpp {theirs}", *results)
