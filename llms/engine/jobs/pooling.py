"""Runs a prompt for the vector that the model makes of it, and writes no text."""

from configs.errors import GenerationError
from llms.backends.base import Span
from llms.backends.sampling.sampler import NOT_FINITE, Sample
from llms.engine.jobs.base import Job
from llms.engine.sequence import Work
from llms.engine.task import Pooled, PoolingTask


class PoolingJob(Job):
    task: PoolingTask

    def _ask_for_tokens(self, work: Work, span: Span) -> None:
        span.wants_logits, span.wants_hidden = bool(self.task.answer_ids), not self.task.answer_ids

    def _advance(self, work: Work, samples: list[Sample]) -> None:
        (sample,) = samples
        if sample.token == NOT_FINITE:
            raise GenerationError("The model's output is not finite; try a wider precision, such as float32.")
        vector = sample.hidden if sample.logits is None else sample.logits[list(self.task.answer_ids)]
        assert vector is not None
        self.close()
        # A copy, since the backend's next step may overwrite the row.
        self.deliver(Pooled(finish_reason="stop", usage=self.usage, vector=vector.copy()))

    def finish_early(self) -> None:
        raise GenerationError("The time ran out before the model had read the whole input.")
