"""The thread that owns the model."""

import atexit
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from configs.errors import GenerationError, TabstopError, UnavailableError
from configs.generation import GenerationOptions
from configs.request import Priority
from llms.backends.base import Backend, BackendLostError, Span
from llms.engine import rows
from llms.engine.foresight import Foresight
from llms.engine.jobs.base import Job
from llms.engine.jobs.beam import BeamJob
from llms.engine.jobs.choices import SamplingJob
from llms.engine.jobs.contrastive import ContrastiveJob
from llms.engine.rows import Row, Scores
from llms.engine.scheduler import Scheduler
from llms.engine.sequence import Work
from llms.engine.stream import Stream
from llms.engine.task import Deliver, Occupancy, Task
from llms.engine.torch_thread import TorchThread
from llms.engine.turns import Turns
from llms.text.tokenizer import Tokenizer

logger = logging.getLogger("tabstop")

_IDLE_AFTER_SECONDS = 0.03


class Engine:
    """`submit`, `occupancy` and `close` may be called from any thread. All else happens on the engine's own."""

    def __init__(self, backend: Backend, tokenizer: Tokenizer, turns: Turns | None = None) -> None:
        """Engines with the same `turns` never run a step at the same time."""
        self._turns = turns or Turns()
        self.backend, self.scheduler = backend, Scheduler(backend, turns=self._turns)
        self.on_death: Callable[[BaseException], None] | None = None
        """Called if a fault outside any one request stops the loop."""
        self._tokenizer = tokenizer
        self._numbers = itertools.count()
        self._jobs: dict[int, Job] = {}
        self._arrivals: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self._loss: BackendLostError | None = None
        self._priorities: set[Priority] = set()
        """Those of the work that is ready to run."""
        self._busy_at = 0.0
        self._foresight = Foresight(self.scheduler.cache)
        self._foreseen: Job | None = None

        started = threading.Event()
        self._thread = threading.Thread(target=self._main, args=(started,), name="tabstop-engine", daemon=True)
        self._thread.start()
        started.wait()
        atexit.register(self.close)
        backend.when_lost(self._on_loss)

    def submit(self, task: Task, deliver: Deliver) -> Job:
        """`deliver` gets each event, or one error, on the engine's thread."""
        kind: type[Job] = SamplingJob
        if task.options.searches and task.max_tokens:
            kind = BeamJob if task.options.num_beams > 1 else ContrastiveJob
        with self._changed:
            if self._closed:
                raise UnavailableError("The model has been closed.")
            job = kind(next(self._numbers), task, self.scheduler, self._tokenizer, deliver)
            self._arrivals.append(job)
            self._want_turn(task.priority)
        return job

    @property
    def occupancy(self) -> Occupancy:
        cache, waiting = self.scheduler.cache, len(self.scheduler.waiting)
        return Occupancy(waiting, cache.count, cache.count - cache.available) if cache else Occupancy(waiting)

    def warm_up(self, prompt: Sequence[int], encoder_ids: Sequence[int] | None) -> None:
        """Runs one small request, so that whatever is compiled on first use is ready. Closes the engine if it fails."""
        options = GenerationOptions(logprobs=1, temperature=0)
        task = Task(prompt=prompt, encoder_ids=encoder_ids, options=options, max_tokens=1, seed=0, salt=None)
        try:
            list(Stream(self, task))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._changed:
            if not self._closed:
                self._closed = True
                self._want_turn(Priority.KEYSTROKE)  # behind a busy model, idle work would never get one
        self._thread.join()

    def _on_loss(self, error: BackendLostError) -> None:
        """From any thread. It stops even an engine that is asleep."""
        with self._changed:
            if not self._closed:
                self._closed, self._loss = True, error
                self._want_turn(Priority.KEYSTROKE)

    def _main(self, started: threading.Event) -> None:
        try:
            with TorchThread(self.backend.torch_threads) as torch_thread:
                torch_thread.set_up_if_imported()
                started.set()
                while self._wait_for_work():
                    torch_thread.set_up_if_imported()
                    with self._turns.take(self):
                        self._take_arrivals()
                        if not (self._closed or self._rest_before_idle_work()):
                            self._step()
            if self._loss:
                raise self._loss
        except BaseException as error:
            logger.exception("The engine has stopped.")
            cause = str(error) if isinstance(error, BackendLostError) else f"{type(error).__name__}."
            self._shut_down(GenerationError(f"The engine has stopped: {cause}"))
            if self.on_death:
                self.on_death(error)
        else:
            self._shut_down(UnavailableError("The model was closed before the reply ended."))

    def _shut_down(self, error: Exception) -> None:
        with self._changed:
            self._closed = True
            self._turns.claim(self, None)
        for job in (*self._jobs.values(), *self._arrivals):
            if not job.done:
                job.deliver(error)
        self.backend.close()

    def _wait_for_work(self) -> bool:
        """Sleeps while there is nothing to do, and then claims a turn. False once the engine is closed."""
        with self._changed:
            rest = self._rest_before_idle_work() if self._jobs or self._foresight else None
            self._priorities = {job.task.priority for job in self._arrivals}
            if rest != 0 and not self._arrivals:
                self._turns.claim(self, None)
                self._changed.wait_for(lambda: self._arrivals or self._closed, rest)
            self._want_turn(Priority.IDLE, *self.scheduler.priorities)
            return not self._closed

    def _want_turn(self, *priorities: Priority) -> None:
        """With `_changed` held."""
        self._priorities.update(priorities)
        self._turns.claim(self, next(each for each in Priority if each in self._priorities))
        self._changed.notify()

    def _take_arrivals(self) -> None:
        with self._changed:
            arrivals, self._arrivals = self._arrivals, []
        for job in arrivals:
            self._busy_at = time.monotonic()
            if job.task.foresee and self._foreseen and self._foreseen.task.salt == job.task.salt:
                self._foreseen.cancel()  # what it has computed stays cached
            self._foresight.expect_after(job.task)
            self._start(job)

    def _start(self, job: Job) -> None:
        self._jobs[job.number] = job
        self._guard(job, job.start)

    def _start_foreseen(self) -> None:
        try:
            task = self._foresight.take()
        except Exception:  # a family's own layout is other people's code
            logger.exception("A prompt could not be foreseen.")
            return
        if task:
            self._foreseen = SamplingJob(next(self._numbers), task, self.scheduler, self._tokenizer, lambda _: None)
            self._start(self._foreseen)

    def _rest_before_idle_work(self) -> float:
        """Seconds. A request often follows hard on the last, and would have to wait for the step under way."""
        return 0 if self._is_awaited else max(0, self._busy_at + _IDLE_AFTER_SECONDS - time.monotonic())

    @property
    def _is_awaited(self) -> bool:
        return any(job.task.priority is not Priority.IDLE for job in self._jobs.values())

    def _step(self) -> None:
        if self._foresight and not self._jobs:
            self._start_foreseen()
        is_busy = self._is_awaited
        for job in self._jobs.values():
            if job.cancelled:
                job.close()
            elif not job.done and job.is_overdue:
                self._guard(job, job.time_out)
        if scheduled := self.scheduler.schedule():
            # Without pages a failed call cannot be repeated, so each sequence gets its own.
            for batch in [scheduled] if self.scheduler.cache else [[work] for work in scheduled]:
                self._run(batch)
        self._jobs = {number: job for number, job in self._jobs.items() if not job.done}
        self._busy_at = time.monotonic() if is_busy else self._busy_at

    def _run(self, batch: list[Work]) -> None:
        if not (batch := [work for work in batch if not self._job_of(work).done]):
            return
        spans, results = [self._span(work) for work in batch], None
        try:
            results = self._results(batch, spans)
        except BackendLostError:
            raise
        except Exception as error:
            if len(batch) == 1:
                self._fail(self._job_of(batch[0]), error)
        if results is None:
            # Run each alone to find the culprit. Not inside `except`, whose traceback holds on to the memory.
            for work in batch:
                self._run([work])
            return
        for work, logits, hidden in results:
            if not (job := self._job_of(work)).done:
                self._guard(job, job.accept, work, logits, hidden)

    def _results(self, batch: list[Work], spans: list[Span]) -> list[tuple[Work, list[Row], Scores | None]]:
        """Runs the model, and gives each work its rows of logits, and its hidden states if it wants them."""
        output = self.backend.step(spans)
        if is_on_device := rows.is_on_device(output.logit_rows):
            from llms.engine.device.answers import answer

            # The device is still running the model while the jobs work out their queries.
            queries = [query for work in batch for query in self._job_of(work).queries(work)]
            logits = answer(output.logits[:, : self._tokenizer.size], queries)
        else:
            logits = [Row(values) for values in np.asarray(output.logit_rows)[:, : self._tokenizer.size]]
        results, first = [], 0
        for work, span in zip(batch, spans, strict=True):
            own = slice(first, first := first + span.wanted)
            hidden = output.hidden_rows if span.wants_hidden else None
            results.append((work, logits[own], None if hidden is None else rows.on_host(hidden[own])))
        if is_on_device:  # so that the others' tokens do not wait for those rows
            results.sort(key=lambda result: self._job_of(result[0]).needs_whole_rows)
        return results

    def _span(self, work: Work) -> Span:
        sequence, job = work.sequence, self._job_of(work)
        embeddings = job.task.embeddings
        return Span(
            sequence=sequence.id,
            tokens=[*sequence.tokens[work.start : work.stop], *work.draft],
            position=work.start,
            pages=[page.number for page in sequence.pages],
            wanted=max(0, work.stop - sequence.logits_from) + len(work.draft),
            wants_hidden=job.wants_hidden,
            encoder_ids=job.task.encoder_ids,
            embeddings=embeddings[work.start : work.stop]
            if embeddings is not None and work.start < job.task.placeholders
            else None,
            encoder_embeddings=embeddings if job.task.encoder_ids else None,
        )

    def _job_of(self, work: Work) -> Job:
        return self._jobs[work.sequence.request]

    def _guard(self, job: Job, action: Callable[..., None], *arguments: object) -> None:
        """Hooks and filters are other people's code. If one raises, its request fails alone."""
        try:
            action(*arguments)
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        job.close()
        if not isinstance(error, TabstopError):
            logger.error("A request failed.", exc_info=error)
            cause, error = error, GenerationError(f"The request failed: {type(error).__name__}: {error}")
            error.__cause__, error.without_input = cause, f"The request failed: {type(cause).__name__}."
        job.deliver(error)
