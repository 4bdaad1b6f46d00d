"""The thread that owns the model, and its loop of steps."""

import atexit
import itertools
import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence

from configs.errors import GenerationError, TabstopError, UnavailableError
from configs.generation import GenerationOptions
from configs.request import Priority
from llms.backends.base import Backend, BackendLostError
from llms.backends.sampling.sampler import Sample
from llms.engine.draft_model import DraftModel
from llms.engine.idle_prefill import IdlePrefill
from llms.engine.jobs.base import Job
from llms.engine.jobs.beam import BeamJob
from llms.engine.jobs.choices import SamplingJob
from llms.engine.jobs.contrastive import ContrastiveJob
from llms.engine.jobs.pooling import PoolingJob
from llms.engine.priority import DeviceLock
from llms.engine.scheduler import Scheduler
from llms.engine.sequence import Work
from llms.engine.stream import Stream
from llms.engine.task import Deliver, Occupancy, PoolingTask, Task
from llms.text.tokenizer import Tokenizer

logger = logging.getLogger("tabstop")

_IDLE_AFTER_SECONDS = 0.03

Results = list[tuple[Work, list[Sample]]]


class Engine:
    """Its public methods may be called from any thread. All else happens on the engine's own."""

    def __init__(
        self, backend: Backend, tokenizer: Tokenizer, device: DeviceLock | None = None, draft: Backend | None = None
    ) -> None:
        """Engines with the same `device` never launch a step at the same time. `draft` runs a draft model."""
        self._device = device or DeviceLock()
        self.backend, self.scheduler = backend, Scheduler(backend, device=self._device)
        backend.vocabulary_size = tokenizer.size
        self.draft_model = DraftModel(draft, backend, tokenizer) if draft else None
        if draft:
            backend.lend_threads(draft)
        self.on_death: Callable[[BaseException], None] | None = None
        """Called if a fault outside any one request stops the loop."""
        self._tokenizer = tokenizer
        self._numbers = itertools.count()
        self._jobs: dict[int, Job] = {}
        self._arrivals: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self._loss: BackendLostError | None = None
        self._most_urgent = Priority.IDLE
        self._busy_at = 0.0
        self._idle_prefill = IdlePrefill(self.scheduler)
        self._idle_job: Job | None = None
        self._launched: list[Work] = []
        """The step that the device is still running."""
        self._suspects: set[int] = set()
        """The jobs that were in a hybrid's step that failed."""

        self._thread = threading.Thread(target=self._main, name="tabstop-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        backend.when_lost(self._on_loss)

    def submit(self, task: Task, deliver: Deliver) -> Job:
        """`deliver` gets each event, or one error, on the engine's thread."""
        kind: type[Job] = PoolingJob if isinstance(task, PoolingTask) else SamplingJob
        if task.options.searches and task.max_tokens:
            kind = BeamJob if task.options.num_beams > 1 else ContrastiveJob
        with self._changed:
            if self._closed:
                raise UnavailableError("The model has been closed.")
            job = kind(next(self._numbers), task, self.scheduler, self._tokenizer, deliver)
            self._arrivals.append(job)
            self._claim_device(task.priority)
        return job

    @property
    def occupancy(self) -> Occupancy:
        cache, waiting = self.scheduler.cache, len(self.scheduler.waiting)
        return Occupancy(waiting, cache.count, cache.count - cache.available) if cache else Occupancy(waiting)

    def cached_length(self, salt: Hashable, tokens: Sequence[int]) -> int:
        """How many of the first tokens are in the KV cache. Off the engine's thread it is only an estimate."""
        return self.scheduler.cached_length(salt, list(tokens))

    def warm_up(self, prompt: Sequence[int], encoder_ids: Sequence[int] | None) -> None:
        """Runs one small request, so that whatever is compiled on first use is ready. Closes the engine if it fails."""
        options = GenerationOptions(logprobs=1)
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
                self._claim_device(Priority.KEYSTROKE)  # behind a busy model, idle work would never get the device
        self._thread.join()

    def _on_loss(self, error: BackendLostError) -> None:
        """From any thread. It stops even an engine that is asleep."""
        with self._changed:
            if not self._closed:
                self._closed, self._loss = True, error
                self._claim_device(Priority.KEYSTROKE)

    def _main(self) -> None:
        try:
            while self._wait_for_work():
                with self._device.hold(self):
                    self._take_arrivals()
                    if not (self._closed or self._seconds_to_rest()):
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
            self._device.claim(self, None)
        for job in (*self._jobs.values(), *self._arrivals):
            if not job.done:
                job.deliver(error)
        if self.draft_model:
            self.draft_model.backend.close()
        self.backend.close()

    def _wait_for_work(self) -> bool:
        """Sleeps while there is nothing to do, and then claims the device. False once the engine is closed."""
        with self._changed:
            rest = self._seconds_to_rest() if self._jobs or self._launched or self._idle_prefill else None
            self._most_urgent = min((job.task.priority for job in self._arrivals), default=Priority.IDLE)
            if rest != 0 and not self._arrivals:
                self._device.claim(self, None)
                self._changed.wait_for(lambda: self._arrivals or self._closed, rest)
            self._claim_device(self.scheduler.most_urgent)
            return not self._closed

    def _claim_device(self, priority: Priority) -> None:
        """With `_changed` held."""
        self._most_urgent = min(self._most_urgent, priority)
        self._device.claim(self, self._most_urgent)
        self._changed.notify()

    def _take_arrivals(self) -> None:
        with self._changed:
            arrivals, self._arrivals = self._arrivals, []
        for job in arrivals:
            self._busy_at = time.monotonic()
            if job.task.next_prompts and self._idle_job and self._idle_job.task.salt == job.task.salt:
                self._idle_job.cancel()  # what it has computed stays cached
            self._idle_prefill.expect_after(job.task)
            self._start(job)

    def _start(self, job: Job) -> None:
        self._jobs[job.number] = job
        self._guard(job, job.start)

    def _start_idle_prefill(self) -> None:
        try:
            task = self._idle_prefill.take()
        except Exception:  # a family's own layout is other people's code
            logger.exception("A prompt for the idle prefill could not be built.")
            return
        if task:
            self._idle_job = SamplingJob(next(self._numbers), task, self.scheduler, self._tokenizer, lambda _: None)
            self._start(self._idle_job)

    def _seconds_to_rest(self) -> float:
        """Idle work waits a little: a request often follows hard on the last, and would wait for the idle step."""
        return 0 if self._is_busy else max(0, self._busy_at + _IDLE_AFTER_SECONDS - time.monotonic())

    @property
    def _is_busy(self) -> bool:
        """Whether it has any work but idle work."""
        return any(job.task.priority is not Priority.IDLE for job in self._jobs.values())

    def _step(self) -> None:
        is_busy, now = self._is_busy, time.monotonic()
        if self._idle_prefill and not is_busy and (self._idle_job is None or self._idle_job.done):
            self._start_idle_prefill()
        for job in self._jobs.values():
            if job.cancelled:
                job.close()
            elif job.deadline < now and not job.done:
                self._guard(job, job.time_out)
        batch, previous = self._schedule_and_collect()
        if self.draft_model:
            self.draft_model.add_drafts(batch, self.scheduler, self._jobs)
        # Without pages a failed step cannot be repeated, so each sequence gets its own.
        may_join = (self.scheduler.cache is not None or self.backend.is_stateless) and not self._has_suspect(batch)
        is_launched = may_join and self._launch(batch, is_ahead=bool(previous))
        self._accept(previous)
        if not is_launched:
            for work in batch:
                self._launch([work])
                self._accept(self._collect())
        elif not self._may_schedule_ahead():
            self._accept(self._collect())
        if self.draft_model:
            self.draft_model.settle()
        self._jobs = {number: job for number, job in self._jobs.items() if not job.done}
        self._busy_at = time.monotonic() if is_busy else self._busy_at

    def _schedule_and_collect(self) -> tuple[list[Work], Results]:
        """If the device is still running the last step, the next is scheduled before that one's tokens are known."""
        sequences = (work.sequence for work in self._launched if not work.sequence.is_retired)
        growing = {each for each in sequences if len(each.tokens) + 1 < each.max_length}
        for sequence in growing:
            sequence.tokens.append(0)  # a placeholder: the scheduler needs only the length
        batch, previous = self.scheduler.schedule(), self._collect()
        for work, samples in previous:
            if work.sequence in growing:
                work.sequence.tokens[-1] = max(0, samples[0].token)  # `accept` reports an error in a token's place
        return batch, previous

    def _may_schedule_ahead(self) -> bool:
        """Only if each sequence of the launched step is sure to get just one token, and nothing is waiting for it."""
        if not self.backend.is_asynchronous:
            return False
        live = [work for work in self._launched if not work.sequence.is_retired]
        return bool(live) and all(self._jobs[work.sequence.job].is_plain(work) for work in live)

    def _has_suspect(self, batch: list[Work]) -> bool:
        if not self._suspects:
            return False
        self._suspects.intersection_update(self._jobs)
        return any(work.sequence.job in self._suspects for work in batch)

    def _launch(self, batch: list[Work], is_ahead: bool = False) -> bool:
        """False if the step failed and can be repeated, so that each sequence can run alone to find the culprit."""
        if not (batch := [work for work in batch if not work.sequence.is_retired]):
            return True
        snapshots = self.scheduler.snapshots
        try:
            spans = [self._jobs[work.sequence.job].span(work) for work in batch]
            if snapshots:
                snapshots.assign(batch, spans)
            self.backend.launch(spans)
        except BackendLostError:
            raise
        except Exception as error:
            for work in batch:
                work.sequence.sent_pages = None
                if snapshots:  # the step cannot be repeated, so the culprit is found in later ones
                    self.scheduler.restart(work.sequence)
                    self._suspects.add(work.sequence.job)
            if len(batch) == 1 and not is_ahead:  # its last token is still to be sent, and may end the reply
                self._fail(self._jobs[batch[0].sequence.job], error)
            return snapshots is not None
        for work in batch:
            self.scheduler.record(work.sequence, work.stop)
        self._launched = batch
        return True

    def _collect(self) -> Results:
        batch, self._launched = self._launched, []
        results = list(zip(batch, self.backend.collect(), strict=True)) if batch else []
        if self.draft_model and batch:
            self.draft_model.observe_step(batch)
        return results

    def _accept(self, results: Results) -> None:
        for work, samples in results:
            if not work.sequence.is_retired:
                job = self._jobs[work.sequence.job]
                try:
                    job.accept(work, samples)
                except Exception as error:
                    self._fail(job, error)

    def _guard(self, job: Job, action: Callable[[], None]) -> None:
        """Hooks and filters are other people's code. If one raises, its request fails alone."""
        try:
            action()
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        job.close()
        if not isinstance(error, TabstopError):
            logger.error("A request failed.", exc_info=error)
            cause, error = error, GenerationError(f"The request failed: {type(error).__name__}: {error}")
            error.__cause__, error.without_input = cause, f"The request failed: {type(cause).__name__}."
        job.deliver(error)
