"""Runs a subclass's own `generate` in the engine's place. Its strings are sent whole."""

import threading
import time
from collections.abc import Callable

import attrs

from configs.errors import InvalidValueError
from configs.generation import GenerationOptions
from configs.request import Request
from llms.engine.task import Deliver, Event, Task, Usage
from llms.text.tokenizer import Tokenizer


@attrs.define(eq=False)
class OwnGenerate:
    """One call of it, on a thread of its own."""

    _generate: Callable[..., list[str]]
    _request: Request
    _defaults: GenerationOptions
    """The family's, for Python."""
    _tokenizer: Tokenizer
    usage: Usage = attrs.field(factory=Usage, init=False)

    def __attrs_post_init__(self) -> None:
        options = self._request.options
        if options.logprobs is not None or options.return_token_ids:
            name = "return_token_ids" if options.logprobs is None else "logprobs"
            raise InvalidValueError(f"This model has its own generate, which gives no {name}.", name)

    def submit(self, task: Task, deliver: Deliver) -> "OwnGenerate":
        threading.Thread(target=self._run, args=(task, deliver), name="tabstop-generate", daemon=True).start()
        return self

    def cancel(self) -> None:
        """Other people's code cannot be interrupted."""

    def _run(self, task: Task, deliver: Deliver) -> None:
        request, began = self._request, time.monotonic()
        # Whatever differs from the family's Python defaults is spelt out, so that those cannot skew a route.
        options = request.options.changes_from(self._defaults) | {"seed": task.seed}
        if request.suffix is not None:
            options["suffix"] = request.suffix
        try:
            texts = self._generate(request.prompt, **options)[: request.options.n] or [""]
            lengths = [len(self._tokenizer.encode(text)) for text in texts]
        except Exception as error:
            deliver(error)
            return
        seconds = time.monotonic() - began
        self.usage = Usage(len(task.prompt), 0, sum(lengths), task.seed, seconds, seconds)
        for index, (text, length) in enumerate(zip(texts, lengths, strict=True)):
            usage = self.usage if index == len(texts) - 1 else None
            deliver(Event(index, text, finish_reason="length" if length >= task.max_tokens else "stop", usage=usage))
