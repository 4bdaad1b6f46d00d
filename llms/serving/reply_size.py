"""How much one reply may report about its tokens."""

import attrs

from configs.errors import InvalidValueError
from llms.engine.task import Task
from llms.text.tokenizer import Tokenizer

# For ordinary text that is 70 MB of JSON, and in chat's form 150.
MAX_ENTRIES = 2_000_000
# Some tokens are over a hundred bytes long.
MAX_ECHOED_BYTES = 8 << 20


class ReplySize:
    """An entry is a logprob, an echoed token or an id of the prompt, in one choice."""

    def __init__(self, prompts: int, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._echoed_bytes = tokenizer, 0
        self._share, self._entries = MAX_ENTRIES // prompts, 0

    def add(self, task: Task) -> Task:
        """Refuses a task that could pass the limit. One that sets no `max_tokens` writes as many as fit."""
        options = task.options
        per_token = 0 if options.logprobs is None else 1 + options.logprobs
        echoed = 0 if task.echo_from is None else len(task.prompt) - task.echo_from
        prompt_ids = len(task.prompt) + len(task.encoder_ids or ()) if options.return_token_ids else 0
        for_prompt = echoed * max(1, per_token) + prompt_ids
        if per_token and options.max_tokens < 0:
            room = (self._share // options.width - for_prompt) // per_token
            task = attrs.evolve(task, max_tokens=min(task.max_tokens, max(1, options.min_tokens, room)))
        self._entries += options.width * (for_prompt + task.max_tokens * per_token)
        if self._entries > MAX_ENTRIES:
            raise InvalidValueError(
                f"A reply may have at most {MAX_ENTRIES} logprobs, echoed tokens and prompt ids, and this one could "
                f"have {self._entries} or more; ask for fewer choices, prompts, tokens or alternatives.",
                "logprobs" if per_token else "n",
                "reply_too_large",
            )
        self._echoed_bytes += options.width * len(self._tokenizer.join(task.prompt[len(task.prompt) - echoed :]))
        if self._echoed_bytes > MAX_ECHOED_BYTES:
            message = f"A reply may echo at most {MAX_ECHOED_BYTES} bytes in all its choices; ask for fewer."
            raise InvalidValueError(message, "echo", "reply_too_large")
        return task
