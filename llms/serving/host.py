"""The models that a server holds, from before the first is loaded until the server stops."""

import asyncio
import collections
import functools
import json
import logging
import os
import shlex
import sys
import threading
from collections.abc import Collection, Sequence
from typing import NoReturn

from configs.errors import TabstopError, UnavailableError
from configs.server_config import ServerConfig
from configs.settings import Settings
from llms.assembly import ModelFacts
from llms.base import LLM
from llms.prompts import formats
from llms.serving.event_loop import Threads
from llms.serving.keys import Key
from llms.serving.limits import RequestLimiter
from llms.serving.memory import share_out
from llms.serving.metrics import Metrics
from llms.serving.models import Catalogue, ServedModel
from llms.serving.registry import Registry, Slot

logger = logging.getLogger("tabstop")

# The supervisor knows the address, and the worker prints it.
ADDRESS_VARIABLE = "_TABSTOP_ADDRESS"

_ROLES = {"generate": "also", "embed": "embed", "rerank": "rerank"}
_EXAMPLES = {
    "generate": ("completions", {"prompt": "def fibonacci(n):", "max_tokens": 48, "temperature": 0}),
    "embed": ("embeddings", {"input": "def fibonacci(n):"}),
    "rerank": ("rerank", {"query": "read a file", "documents": ["def fibonacci(n):", "open(path).read()"]}),
}


class Host:
    def __init__(self, *models: LLM | ServedModel) -> None:
        """Loads the first of `models` at once. Without any, `start` opens those that the environment names."""
        self._opened: tuple[Catalogue, Registry] | None = None
        self._stopped = self._owns_process = False
        self.metrics = Metrics(lambda: self.limiter.open_requests, self._slots)
        self.batch_locks = collections.defaultdict[Key | None, asyncio.Lock](asyncio.Lock)
        if served := [each if isinstance(each, ServedModel) else ServedModel(each) for each in models]:
            self.settings = served[0].llm.settings
            self._opened = self._open(served)
            self.registry.start()

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings.from_environment()

    @functools.cached_property
    def limiter(self) -> RequestLimiter:
        return RequestLimiter(self.settings)

    @functools.cached_property
    def threads(self) -> Threads:
        return Threads(self.settings.max_queue)

    @property
    def ready(self) -> bool:
        """Whether the first model has been loaded. A server stays ready while models later close and load."""
        return self._opened is not None and not self._stopped

    @property
    def catalogue(self) -> Catalogue:
        return self._require_ready()[0]

    @property
    def registry(self) -> Registry:
        return self._require_ready()[1]

    def start(self) -> None:
        """Loads in the background, so that probes are answered meanwhile. A failure ends the process."""
        logger.setLevel(logging.INFO)
        threading.Thread(target=self._load, name="tabstop-load", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        if self._opened:
            self._opened[1].stop()

    def _require_ready(self) -> tuple[Catalogue, Registry]:
        if self._stopped:
            raise UnavailableError("The server is stopping.")
        if self._opened is None:
            raise UnavailableError("The model is still loading.")
        return self._opened

    def _slots(self) -> Collection[Slot]:
        return self._opened[1].slots.values() if self._opened else ()

    def _open(self, models: Sequence[ServedModel]) -> tuple[Catalogue, Registry]:
        catalogue = Catalogue(models)
        for model in catalogue.models[1:]:
            model.check_draft_model()
        registry = Registry(share_out(models, self.settings.memory_mb), self._on_engine_death)
        registry.load_first(catalogue.default)
        return catalogue, registry

    def _on_engine_death(self, _: BaseException) -> None:
        if self._owns_process:
            _exit("The engine has stopped; the cause is above.", delay=1)

    def _load(self) -> None:
        self._owns_process = True
        try:
            catalogue, registry = self._open(list(map(ServedModel.of, ServerConfig.from_environment().entries)))
        except TabstopError as error:
            _exit(str(error))
        except BaseException:
            logger.exception("The model failed to load.")
            _exit("The model failed to load; the cause is above.")
        greeting, self._opened = welcome(catalogue), (catalogue, registry)
        registry.start()
        if self._stopped:
            registry.stop()
        else:
            print(greeting, flush=True)


def _exit(message: str, delay: float = 0) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    threading.Event().wait(delay)  # so that open requests are sent their errors
    os._exit(1)


def welcome(catalogue: Catalogue) -> str:
    """Returns what a server prints once it is ready. The default model must be loaded."""
    address, default = os.environ.get(ADDRESS_VARIABLE, "http://127.0.0.1:3000"), catalogue.default
    llm, backend = default.llm, default.llm.backend
    hints = [
        ("model", f"{default.name} ({llm.config.name}, {backend.context_length} tokens of context)"),
        *([("infill", _infill(llm.model_facts))] if default.card.purpose == "generate" else []),
        *([("code", f"{folder}, which any client can be shown")] if (folder := llm.settings.repository) else []),
        ("backend", f"{backend.name}, {backend.precision}, {backend.device}, {backend.threads} threads"),
        *([("drafts", f"from {default.draft_name}")] if default.draft_name else []),
        *(
            ("chat" if each is catalogue.for_chat else _ROLES[each.card.purpose], f"{each.name}, loaded on first use")
            for each in catalogue.models[1:]
        ),
        ("try", _example(address, default)),
    ]
    return f"\ntabstop is ready at {address}, which has a playground\n" + "".join(f"  {a:9}{b}\n" for a, b in hints)


def _example(address: str, model: ServedModel) -> str:
    llm, (route, body) = model.llm, _EXAMPLES[model.card.purpose]
    key = ' -H "authorization: Bearer $KEY"' if llm.settings.api_key or llm.settings.api_keys_file else ""
    return f"curl {address}/v1/{route}{key} -d {shlex.quote(json.dumps(body))}"


def _infill(facts: ModelFacts) -> str:
    if not facts.fills_in_the_middle:
        return "none: this model cannot see the suffix, the text after the cursor"
    return formats.describe(facts.fim_format) if facts.fim_format else "in the family's own format"
