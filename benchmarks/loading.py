"""The memory that packing takes at its peak."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

from benchmarks import models
from tests.support import servers

_LOAD = """
import sys
from llms import LLM
with LLM.from_pretrained(sys.argv[1], precision=sys.argv[2], packed_cache_gb=0) as llm:
    llm.generate("def f():", max_tokens=8)
    print(llm.backend.weight_bytes)
"""


def _load(model: object, precision: str) -> tuple[int, int]:
    """Peak anonymous memory, and the packed size."""
    peak = 0
    with subprocess.Popen([sys.executable, "-c", _LOAD, str(model), precision], stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                peak = max(peak, servers.memory_status(psutil.Process(child.pid), "RssAnon"))
            time.sleep(0.005)
        return peak, int(child.communicate()[0])


def report() -> Iterator[str]:
    peak, packed = _load(models.random_model("gptj-1b"), "int8")
    yield (
        f"Loading a float32 GPT-J of 1.0B parameters at int8 peaks at {peak / 1e9:.2f} GB of anonymous "
        f"memory; its packed weights are {packed / 1e9:.2f} GB."
    )
