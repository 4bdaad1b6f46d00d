"""Obeys a subclass that overrides `generate`: its strings are sent whole."""

import threading
import time

from configs.errors import InvalidValueError
from configs.request import Request
from llms.base import LLM
from llms.engine.stream import Stream
from llms.engine.task import Deliver, Event, Usage


def submit(llm: LLM, request: Request) -> Stream:
    return llm.submit(request) if type(llm).generate is LLM.generate else _OwnGenerate(llm, request)


class _OwnGenerate(Stream):
    def __init__(self, llm: LLM, request: Request) -> None:
        if request.options.logprobs is not None or request.options.return_token_ids:
            name = "return_token_ids" if request.options.logprobs is None else "logprobs"
            raise InvalidValueError(f"This model has its own generate, which gives no {name}.", name)
        super().__init__(llm.loaded.engine, llm.submit(request).task)
        self._llm, self._request, self._usage = llm, request, Usage()

    @property
    def usage(self) -> Usage:
        return self._usage

    def start(self, deliver: Deliver) -> None:
        threading.Thread(target=self._run, args=(deliver,), name="tabstop-generate", daemon=True).start()

    def _run(self, deliver: Deliver) -> None:
        llm, request, began = self._llm, self._request, time.monotonic()
        # Whatever differs from the family's Python defaults is spelt out, so that those cannot skew a route.
        options = request.options.changes_from(llm.config.model_construct_env()) | {"seed": self.task.seed}
        if request.suffix is not None:
            options["suffix"] = request.suffix
        try:
            texts = llm.generate(request.prompt, **options)[: request.options.n]
            lengths = [len(llm.tokenizer.encode(text)) for text in texts]
        except Exception as error:
            deliver(error)
            return
        seconds = time.monotonic() - began
        self._usage = Usage(len(self.task.prompt), 0, sum(lengths), self.task.seed, seconds, seconds)
        for index, (text, length) in enumerate(list(zip(texts, lengths, strict=True)) or [("", 0)]):
            usage = self._usage if index >= len(texts) - 1 else None
            deliver(
                Event(index, text, finish_reason="length" if length >= self.task.max_tokens else "stop", usage=usage)
            )
