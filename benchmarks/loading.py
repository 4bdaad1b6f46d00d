"""What a start costs: memory at its peak, and time until ready."""

import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import models, workloads
from benchmarks.comparison import serve_peer
from llms.backends.resources import default_threads
from tests.support import servers
from tests.support.models import gguf

_LOAD = """
import sys
from llms import LLM
from llms.backends.native.kernels.compiler import compiled_count
with LLM.from_pretrained(sys.argv[1], precision=sys.argv[2]) as llm:
    llm.generate("def f():", max_tokens=8)
    print(llm.backend.weight_bytes, compiled_count())
"""


def _load(model: object, precision: str) -> tuple[int, int, int]:
    """Peak anonymous memory, the packed size, and how many kernels were compiled."""
    peak = 0
    with subprocess.Popen([sys.executable, "-c", _LOAD, str(model), precision], stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                peak = max(peak, servers.memory_status(psutil.Process(child.pid), "RssAnon"))
            time.sleep(0.005)
        packed, compiled = map(int, child.communicate()[0].split())
    return peak, packed, compiled


def report() -> Iterator[str]:
    peak, packed, _ = _load(models.random_model("gptj-1b"), "int8")
    yield (
        f"Loading a float32 GPT-J of 1.0B parameters at int8 peaks at {peak / 1e9:.2f} GB of anonymous "
        f"memory; its packed weights are {packed / 1e9:.2f} GB."
    )
    _load(models.SMOLLM2, "float16")
    compiled = _load(models.SMOLLM2, "float16")[2]
    with servers.tabstop(models.SMOLLM2) as server:
        seconds = server.startup_seconds
    yield f"A second start with SmolLM2 compiles {compiled} kernels, and is ready in {seconds:.1f} s."


def footprints(folder: Path) -> Iterator[str]:
    """Rows of a table: each server's second start, and the most memory that it held up to the end of a team round."""
    yield "| Server | Ready after | Peak memory | Anonymous memory at the end |\n" + "| --- " * 4 + "|"
    starts = {
        f"tabstop {each}": functools.partial(servers.tabstop, folder, "--precision", each)
        for each in ("int8", "float16")
    }
    starts |= {
        f"llama.cpp {each}": functools.partial(serve_peer, gguf(folder, each), default_threads())
        for each in ("Q8_0", "F16")
    }
    for name, start in starts.items():
        with start():
            pass
        with start() as server:
            workloads.team(server, 0)
            peak, anonymous = (
                sum(servers.memory_status(each, field) for each in server.processes) for field in ("VmHWM", "RssAnon")
            )
        yield f"| {name} | {server.startup_seconds:.1f} s | {peak / 1e6:.0f} MB | {anonymous / 1e6:.0f} MB |"
