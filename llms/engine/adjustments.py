"""Biases, penalties and bans. Each changes a row of scores in place, in the order of `_ADJUSTMENTS`."""

import collections
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from configs.errors import GenerationError
from llms.engine.rows import Row, Scores
from llms.engine.task import Task

# Gets the scores, the task, the sequence's tokens, and how many of those are new. Healed tokens are not.
Adjustment = Callable[[Scores, Task, list[int], int], None]


def _bias(scores: Scores, task: Task, tokens: list[int], new: int) -> None:
    assert task.bias is not None
    scores += task.bias


def _favour_prompt(scores: Scores, task: Task, tokens: list[int], new: int) -> None:
    _weaken(scores, set(task.encoder_ids or task.prompt), 1 / task.options.encoder_repetition_penalty)


def _penalise_repetition(scores: Scores, task: Task, tokens: list[int], new: int) -> None:
    _weaken(scores, set(tokens[-task.options.repetition_penalty_range :]), task.options.repetition_penalty)


def _penalise_counts(scores: Scores, task: Task, tokens: list[int], new: int) -> None:
    counts, options = collections.Counter(tokens[len(tokens) - new :]), task.options
    penalties = [options.presence_penalty + options.frequency_penalty * count for count in counts.values()]
    scores[list(counts)] -= np.array(penalties, np.float32)


def _ban_repeated_ngrams(scores: Scores, task: Task, tokens: list[int], new: int) -> None:
    lead = task.options.no_repeat_ngram_size - 1
    if not lead:
        _ban(scores, set(tokens))
    elif lead < len(tokens):
        last, tail = tokens[-1], tokens[-lead:]
        after = (at for at in range(lead, len(tokens)) if tokens[at - 1] == last and tokens[at - lead : at] == tail)
        _ban(scores, {tokens[at] for at in after})


def _ban_early_end(scores: Scores, task: Task, tokens: list[int], new: int) -> None:
    if new < task.options.min_tokens or len(tokens) < task.options.min_length:
        _ban(scores, task.stop_ids)


def _ban_listed(scores: Scores, task: Task, tokens: list[int], new: int) -> None:
    _ban(scores, task.banned_ids)


def _weaken(scores: Scores, ids: Collection[int], factor: float) -> None:
    chosen = list(ids)
    values = scores[chosen]
    scores[chosen] = np.where(values < 0, values * factor, values / factor)


def _ban(scores: Scores, ids: Collection[int]) -> None:
    scores[list(ids)] = -math.inf


# Each with what turns it on. The order is transformers', with OpenAI's two penalties after its own.
_ADJUSTMENTS: tuple[tuple[Adjustment, Callable[[Task], object]], ...] = (
    (_bias, lambda task: task.bias is not None),
    (_favour_prompt, lambda task: task.options.encoder_repetition_penalty != 1),
    (_penalise_repetition, lambda task: task.options.repetition_penalty != 1),
    (_penalise_counts, lambda task: task.options.presence_penalty or task.options.frequency_penalty),
    (_ban_repeated_ngrams, lambda task: task.options.no_repeat_ngram_size),
    (_ban_early_end, lambda task: task.options.min_tokens or task.options.min_length),
    (_ban_listed, lambda task: task.banned_ids),
)


class Adjuster:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._steps = [step for step, is_on in _ADJUSTMENTS if is_on(task)]

    def __call__(self, row: Row, tokens: list[int], new: int) -> Row:
        """The scores for the token after `tokens`, whose last `new` are the reply's. `row` is left as it is."""
        scores = row.copy() if self._steps or self._task.logits_processors else row
        for step in self._steps:
            step(scores.values, self._task, tokens, new)
        if self._task.logits_processors:
            self._run_processors(scores, tokens)
        return scores

    def _run_processors(self, scores: Row, tokens: list[int]) -> None:
        ids, batch = hook_arguments(tokens, scores)
        for processor in self._task.logits_processors:
            batch = processor(ids, batch)
        scores.values[:] = batch[0].float().cpu().numpy()
        if not scores.values.max() < math.inf:
            raise GenerationError("A logits processor returned NaN or +inf.")


def hook_arguments(tokens: list[int], scores: Row) -> tuple[Any, Any]:
    """Tensors, as transformers gives them to a logits processor or a stopping criterion."""
    import torch

    return torch.tensor([tokens], device=scores.device), scores.as_tensor()[None]
