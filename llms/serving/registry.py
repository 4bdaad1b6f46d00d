"""Lends models to requests. It loads one when it is wanted, and closes one only while no request runs on it."""

import asyncio
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future

import attrs

from configs.errors import TabstopError, UnavailableError
from llms.engine.priority import SharedDevices
from llms.serving import memory
from llms.serving.memory import MemoryShare
from llms.serving.models import Abilities, ServedModel

logger = logging.getLogger("tabstop")

# How long a request waits for other models' replies to end, when those hold the memory that its own model needs.
ROOM_SECONDS = 30.0

Action = Callable[[], None]


@attrs.define(eq=False)
class Slot:
    """The registry's record of one model."""

    model: ServedModel
    share: MemoryShare
    is_loaded: bool = False
    loads: int = 0
    holders: int = 0
    """The open requests for this model, including those that wait for it."""
    waiters: int = 0
    used_at: float = attrs.Factory(time.monotonic)
    closes_when_free: bool = False
    is_draining: bool = False
    """Another model needs its memory, so new requests wait while the running ones end."""
    awaited: Future[None] | None = None
    """Exists while requests wait, and ends when they may run or must fail."""
    waits_until: float = math.inf

    @property
    def running(self) -> int:
        return self.holders - self.waiters

    @property
    def closes_at(self) -> float:
        if self.holders or not self.is_loaded:
            return math.inf
        idle_unload = 0 if self.closes_when_free else self.model.llm.settings.idle_unload
        return math.inf if idle_unload is None else self.used_at + idle_unload


class Registry:
    """Loads and closes a server's models on one thread. Requests only count themselves in and out, and never block."""

    def __init__(
        self, shares: Mapping[ServedModel, MemoryShare], on_engine_death: Callable[[BaseException], None]
    ) -> None:
        self.slots = {model: Slot(model, share) for model, share in shares.items()}
        self._on_engine_death, self._devices = on_engine_death, SharedDevices()
        self._changed, self._is_stopped = threading.Condition(), False

    def load_first(self, model: ServedModel) -> None:
        """Loads a model on the caller's thread, before `start`. Raises if that fails."""
        self._load(self.slots[model])

    def start(self) -> None:
        threading.Thread(target=self._work, name="tabstop-models", daemon=True).start()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()
            slots = list(self.slots.values())
            for slot in slots:
                self._answer(slot, UnavailableError("The server is stopping."))
        for slot in slots:
            if slot.is_loaded:
                slot.model.llm.close_for_good()

    @contextlib.contextmanager
    def hold(self, model: ServedModel) -> Iterator[None]:
        slot = self.slots[model]
        with self._changed:
            slot.holders += 1
        try:
            yield
        finally:
            with self._changed:
                slot.holders, slot.used_at = slot.holders - 1, time.monotonic()
                self._changed.notify()

    async def until_loaded(self, model: ServedModel) -> None:
        """Waits until a request that holds the model may run on it."""
        slot = self.slots[model]
        with self._changed:
            if self._is_stopped:
                raise UnavailableError("The server is stopping.")
            if slot.is_loaded and not slot.is_draining:
                return
            if slot.awaited is None:
                slot.awaited, slot.waits_until = Future(), time.monotonic() + ROOM_SECONDS
                slot.awaited.set_running_or_notify_cancel()  # so that a client who leaves cannot cancel it for all
            awaited, slot.waiters = slot.awaited, slot.waiters + 1
            self._changed.notify()
        try:
            await asyncio.wrap_future(awaited)
        finally:
            with self._changed:
                slot.waiters -= slot.awaited is awaited  # otherwise `_answer` has counted this request out

    def close_when_free(self, model: ServedModel) -> None:
        if model.llm.settings.is_started_apart:  # it could not be loaded again
            return
        slot = self.slots[model]
        with self._changed:
            slot.closes_when_free = slot.is_loaded or slot.awaited is not None
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                while not (self._is_stopped or (action := self._next_action())):
                    soonest = min(min(each.closes_at, each.waits_until) for each in self.slots.values())
                    self._changed.wait(min(soonest - time.monotonic(), threading.TIMEOUT_MAX))
                if self._is_stopped or not action:
                    return
            action()

    def _next_action(self) -> Action | None:
        """Decides which models drain, answers the requests that need not wait, and returns what to load or close."""
        slots, now = self.slots.values(), time.monotonic()
        unused = next((each for each in slots if each.closes_at <= now), None)
        action = self._closing(unused, "it is not in use") if unused else None
        draining: list[Slot] = []
        for slot in sorted((each for each in slots if each.awaited), key=lambda each: each.waits_until):
            if slot.is_loaded:
                if slot not in draining:
                    self._answer(slot, None)
            elif not (in_the_way := self._in_the_way_of(slot)):
                action = action or functools.partial(self._load_for_requests, slot)
            elif slot.waiters and not any(each.running for each in in_the_way):
                draining += in_the_way
                action = action or self._closing(in_the_way[0], f"{slot.model.name} needs its memory")
            elif slot.waiters and now < slot.waits_until:
                draining += in_the_way
            else:
                message = f"There is no memory for {slot.model.name} while the other models are in use; try again soon."
                self._answer(slot, UnavailableError(message))
        for slot in slots:
            slot.is_draining = slot.is_loaded and slot in draining
        return action

    def _in_the_way_of(self, wanted: Slot) -> list[Slot]:
        """The models to close so that `wanted` fits: unused ones first, then the least busy and least recently used."""
        loaded = [each for each in self.slots.values() if each.is_loaded and each.share.device == wanted.share.device]
        loaded.sort(key=lambda each: (each.running > 0, not each.is_draining, each.running, each.used_at))
        chosen = []
        while loaded and memory.together([each.share for each in (wanted, *loaded)]) > wanted.share.budget:
            chosen.append(loaded.pop(0))
        return chosen

    def _closing(self, slot: Slot, reason: str) -> Action:
        slot.is_loaded = slot.closes_when_free = False  # from now on a request waits for a new load

        def close() -> None:
            logger.info("Closing %s, since %s.", slot.model.name, reason)
            self._discard(slot)

        return close

    def _load_for_requests(self, slot: Slot) -> None:
        try:
            self._load(slot)
        except Exception as error:
            is_expected = isinstance(error, TabstopError)
            logger.error("%s failed to load: %s", slot.model.name, error, exc_info=not is_expected)
            self._discard(slot)
            cause = str(error) if is_expected else "The server's log has the cause."
            with self._changed:
                self._answer(slot, UnavailableError(f"{slot.model.name} failed to load. {cause}"))

    def _load(self, slot: Slot) -> None:
        llm = slot.model.llm
        memory_mb = slot.share.memory_mb or llm.settings.memory_mb
        llm.settings = attrs.evolve(llm.settings, cache_mb=slot.share.cache_mb, memory_mb=memory_mb)
        llm.share_devices(self._devices)
        if slot.model.draft:
            llm.take_drafts_from(slot.model.draft.llm)
        with memory.collection_paused():
            llm.load()
        llm.when_engine_dies(self._on_engine_death)
        slot.model.abilities = Abilities.of_loaded(llm)
        with self._changed:
            slot.is_loaded, slot.loads, slot.used_at = not self._is_stopped, slot.loads + 1, time.monotonic()
            self._answer(slot, None)
            if slot.is_loaded:
                return
        llm.close_for_good()

    @staticmethod
    def _discard(slot: Slot) -> None:
        slot.model.llm.close_for_good()
        slot.model.renew()
        memory.release()

    @staticmethod
    def _answer(slot: Slot, error: Exception | None) -> None:
        awaited, slot.awaited, slot.waits_until, slot.waiters = slot.awaited, None, math.inf, 0
        if awaited and error:
            awaited.set_exception(error)
        elif awaited:
            awaited.set_result(None)
