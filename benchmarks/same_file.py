"""The headline: both servers on one GGUF file, in the shape of a real code model."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import bentoml

from benchmarks import models, workloads
from benchmarks.comparison import Comparison, run_in_turn, serve_peer
from llms import LLM
from llms.backends.resources import default_threads
from tests.support import servers
from tests.support.models import gguf
from tests.support.servers import Server

# For each part of the benchmark: a label, the shape, and the file's type.
FILES = {
    "q4": ("1.5B", "qwen-1.5b", "Q4_K_M"),
    "iq4": ("1.5B", "qwen-1.5b", "IQ4_XS"),
    "q8": ("1.5B", "qwen-1.5b", "Q8_0"),
    "experts": ("MoE", "qwen-moe-3b", "Q4_K_M"),
    "hybrid": ("hybrid 2B", "qwen3.5-2b", "Q4_K_M"),
}


def compare(part: str, rounds: int) -> Iterator[Comparison | str]:
    """Rows of the table, and then a note."""
    label, shape, kind = FILES[part]
    file = gguf(models.random_model(shape), kind)
    stored: bentoml.Model = LLM.for_model(file).import_model()
    with servers.tabstop(file) as first:  # it packs the weights and compiles the kernels for the next start
        workloads.warm_up(first)
    with servers.tabstop(file) as ours, serve_peer(file, default_threads()) as peer:
        workloads.warm_up(ours, peer)
        for workload in (workloads.cold, workloads.decode, workloads.team):
            results = run_in_turn(functools.partial(workload, ours), functools.partial(workload, peer), rounds)
            yield Comparison(f"{workload.__name__} ({label})", kind, f"llama.cpp {kind}", *results)
        our_memory, their_memory = (
            sum(each.memory_full_info().pss for each in side.processes) for side in (ours, peer)
        )
    in_store = sum(path.stat().st_size for path in Path(stored.path).iterdir())
    yield (
        f"{label} at {kind}: tabstop was ready after {ours.startup_seconds:.1f} s and then held "
        f"{our_memory / 1e9:.2f} GB, and llama.cpp after {peer.startup_seconds:.1f} s and {their_memory / 1e9:.2f} GB. "
        f"The store takes {in_store / file.stat().st_size:.2f} times the file's {file.stat().st_size / 1e9:.2f} GB."
    )


def typing_on_hybrid(rounds: int) -> Iterator[Comparison]:
    """A round takes llama.cpp ten minutes, since it reads the whole prompt again for each keystroke."""
    label, shape, kind = FILES["hybrid"]
    file = gguf(models.random_model(shape), kind)
    with servers.tabstop(file) as ours, serve_peer(file, default_threads(), "--typing") as peer:
        workloads.warm_up(ours, peer)
        first, second = (functools.partial(workloads.typing, side) for side in (ours, peer))
        results = run_in_turn(first, second, max(1, rounds // 3))
    yield Comparison(f"typing ({label})", kind, f"llama.cpp {kind}", *results)


def against_ik(program: Path, rounds: int, file: Path | None = None) -> Iterator[Comparison]:
    """`program` is ik_llama.cpp's `llama-server`."""
    label, shape, kind = FILES["q4"]
    file = file or gguf(models.random_model(shape), kind)
    command = [program, "-m", file, "-t", default_threads(), "-rtr", "-np", 8, "-c", 16384]
    # It answers broken UTF-8 with an error, and random weights write that.
    pairs = [(token, 100) for token in workloads.plain_words(100)]
    with (
        tempfile.TemporaryDirectory() as log_folder,
        servers.tabstop(file) as ours,
        Server(command, cwd=Path(log_folder)) as peer,
    ):
        biases = {ours: dict(pairs), peer: pairs}
        for side, bias in biases.items():
            workloads.warm_up(side, logit_bias=bias)
        for workload in (workloads.cold, workloads.decode, workloads.team):
            first, second = (functools.partial(workload, side, logit_bias=bias) for side, bias in biases.items())
            results = run_in_turn(first, second, rounds)
            yield Comparison(f"{workload.__name__} ({label})", kind, f"ik_llama.cpp {kind}", *results)
