"""Times two servers on one workload, in turn."""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs

from benchmarks.workloads import Round
from tests.support.servers import Server

Workload = Callable[[Server, int], Round]


def serve_peer(gguf: Path, threads: int, *flags: str, env: Mapping[str, str] | None = None) -> Server:
    return Server([sys.executable, "-m", "benchmarks.peer", gguf, "--threads", threads, *flags], env)


def peer_instructions() -> str:
    """In a process of its own, since the peer brings a second copy of OpenMP."""
    script = "import xllamacpp; print(xllamacpp.get_system_info())"
    return ", ".join(re.findall(r"(\w+) = 1", subprocess.check_output([sys.executable, "-c", script], text=True)))


@attrs.frozen
class Comparison:
    workload: str
    ours: str
    theirs: str
    our_rounds: list[Round]
    their_rounds: list[Round]

    @property
    def ratios(self) -> list[float]:
        """How many times as fast tabstop was, in each round."""
        return [b.seconds / a.seconds for a, b in zip(self.our_rounds, self.their_rounds, strict=True)]

    @property
    def row(self) -> str:
        ours, theirs = (
            statistics.median(each.seconds for each in side) for side in (self.our_rounds, self.their_rounds)
        )
        ratio = f"**{statistics.median(self.ratios):.2f}** | {min(self.ratios):.2f} to {max(self.ratios):.2f}"
        return f"| {self.workload} | {self.ours} | {self.theirs} | {ours:.3f} s | {theirs:.3f} s | {ratio} |"


HEADER = (
    "| Workload | tabstop | Against | tabstop's time | Their time | Times as fast | Spread |\n" + "| --- " * 7 + "|"
)


def run_in_turn(
    ours: Callable[[int], Round], theirs: Callable[[int], Round], rounds: int
) -> tuple[list[Round], list[Round]]:
    """They take turns to go first, since a machine's speed drifts."""
    results: tuple[list[Round], list[Round]] = ([], [])
    for number in range(rounds):
        for side in (0, 1) if number % 2 else (1, 0):
            time.sleep(0.3)  # for the other's threads to stop spinning
            results[side].append((ours, theirs)[side](number))
        _require_same_work(results[0][-1], results[1][-1])
    return results


def _require_same_work(a: Round, b: Round) -> None:
    if abs(a.prompt_tokens - b.prompt_tokens) > 0.02 * b.prompt_tokens or a.completion_tokens != b.completion_tokens:
        raise RuntimeError(f"The two sides did different work: {a} and {b}.")
