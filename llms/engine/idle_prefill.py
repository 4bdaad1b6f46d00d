"""What to prefill while nobody waits: the prompts that each typist will probably need next."""

from collections.abc import Hashable, Iterator

from llms.engine.scheduler import Scheduler
from llms.engine.task import Task

_MOST_TYPISTS = 64


class IdlePrefill:
    """Keeps a list of prompts for each salt, from its latest keystroke. It is finite, so the work ends with typing."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._cache = scheduler, scheduler.cache
        self._lists: dict[Hashable, Iterator[Task | None]] = {}

    def __bool__(self) -> bool:
        return bool(self._lists)

    def expect_after(self, task: Task) -> None:
        # In a cache this small, these prompts would push out what is needed now.
        if not (task.next_prompts and self._cache) or 3 * self._cache.needed_for(len(task.prompt)) > self._cache.count:
            return
        self._lists.pop(task.salt, None)
        self._lists[task.salt] = task.next_prompts()
        if len(self._lists) > _MOST_TYPISTS:
            del self._lists[next(iter(self._lists))]

    def take(self) -> Task | None:
        """Builds the next typist's next prompt, which takes a few milliseconds, and gives it unless it is cached."""
        salt, tasks = next(iter(self._lists.items()))
        try:
            task = next(tasks)
        except StopIteration:
            del self._lists[salt]
            return None
        self._lists[salt] = self._lists.pop(salt)
        return task if task and self._is_missing(salt, list(task.prompt)) else None

    def _is_missing(self, salt: Hashable, tokens: list[int]) -> bool:
        if snapshots := self._scheduler.snapshots:
            return snapshots.expect(salt, tokens)
        return self._scheduler.cached_length(salt, tokens) < len(tokens)
