"""The model that a server holds, from before it is loaded until the server stops."""

import asyncio
import collections
import functools
import gc
import json
import logging
import os
import shlex
import sys
import threading
from typing import NoReturn

from configs.errors import TabstopError, UnavailableError
from configs.settings import Settings
from llms.base import LLM, ModelFacts
from llms.engine.task import Occupancy
from llms.prompts import formats
from llms.serving.keys import Key
from llms.serving.metrics import Metrics
from llms.serving.places import Places
from llms.serving.threads import Threads

logger = logging.getLogger("tabstop")

# The supervisor knows the address, and the worker prints it.
ADDRESS_VARIABLE = "_TABSTOP_ADDRESS"


class Host:
    def __init__(self, llm: LLM | None = None) -> None:
        """Without a model, `start` loads the one that the environment names."""
        self._llm = llm
        self._stopped = False
        self.metrics = Metrics(self._gauges)
        self.batch_turns = collections.defaultdict[Key | None, asyncio.Lock](asyncio.Lock)

    @functools.cached_property
    def settings(self) -> Settings:
        return self._llm.settings if self._llm else Settings.from_environment()

    @functools.cached_property
    def places(self) -> Places:
        return Places(self.settings)

    @functools.cached_property
    def threads(self) -> Threads:
        return Threads(self.settings.max_queue)

    @property
    def ready(self) -> bool:
        return self._llm is not None and not self._stopped

    @property
    def llm(self) -> LLM:
        if self._stopped:
            raise UnavailableError("The server is stopping.")
        if self._llm is None:
            raise UnavailableError("The model is still loading.")
        return self._llm

    def start(self) -> None:
        """Loads in the background, so that probes are answered meanwhile. A failure ends the process."""
        logger.setLevel(logging.INFO)
        threading.Thread(target=self._load, name="tabstop-load", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        if self._llm:
            self._llm.close_for_good()

    def _gauges(self) -> dict[str, tuple[str, float]]:
        engine = self._llm.engine_occupancy if self._llm else Occupancy()
        return {
            "queue_length": ("Open requests, running or waiting.", self.places.taken),
            "waiting_sequences": ("Sequences that wait for room in the batch or the cache.", engine.waiting_sequences),
            "cache_pages": ("The cache's pages.", engine.pages),
            "cache_pages_in_use": ("The pages that running sequences hold.", engine.pages_in_use),
        }

    def _load(self) -> None:
        # A load makes many objects and little garbage, and each collection would walk them all.
        thresholds = gc.get_threshold()
        gc.freeze()
        gc.set_threshold(100_000)
        try:
            llm = LLM.from_pretrained()
        except TabstopError as error:
            _exit(str(error))
        except BaseException:
            logger.exception("The model failed to load.")
            _exit("The model failed to load; the cause is above.")
        llm.when_engine_dies(lambda _: _exit("The engine has stopped; the cause is above.", delay=1))
        # A full collection would walk all of Numba's and torch's objects, and stall every reply for half a second.
        gc.collect()
        gc.freeze()
        gc.set_threshold(*thresholds)
        welcome, self._llm = _welcome(llm), llm
        if self._stopped:
            llm.close_for_good()
        else:
            print(welcome, flush=True)


def _exit(message: str, delay: float = 0) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    threading.Event().wait(delay)  # so that open requests are sent their errors
    os._exit(1)


def _welcome(llm: LLM) -> str:
    address, backend = os.environ.get(ADDRESS_VARIABLE, "http://127.0.0.1:3000"), llm.backend
    example = shlex.quote(json.dumps({"prompt": "def fibonacci(n):", "max_tokens": 48, "temperature": 0}))
    key = ' -H "authorization: Bearer $KEY"' if llm.settings.api_key or llm.settings.api_keys_file else ""
    folder = f"  code     {llm.settings.repository}, which any client can be shown\n" if llm.settings.repository else ""
    return (
        f"\ntabstop is ready at {address}, which has a playground\n"
        f"  model    {llm.name} ({llm.config.name}, {backend.context_length} tokens of context)\n"
        f"  infill   {_infill(llm.model_facts)}\n{folder}"
        f"  backend  {backend.name}, {backend.precision}, {backend.device}, {backend.threads} threads\n"
        f"  try      curl {address}/v1/completions{key} -d {example}\n"
    )


def _infill(facts: ModelFacts) -> str:
    if not facts.fills_in_the_middle:
        return "none: this model cannot see the suffix, the text after the cursor"
    return formats.describe(facts.fim_format) if facts.fim_format else "in the family's own format"
