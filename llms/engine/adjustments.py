"""Biases, penalties and bans. Each describes an edit of a row of scores, which the host or a device then makes."""

import collections
import math
from collections.abc import Callable, Collection
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from configs.errors import GenerationError
from llms.engine.rows import Row, Scores
from llms.engine.task import Task


def _as_array(ids: Collection[int]) -> NDArray[np.intp]:
    return ids if isinstance(ids, np.ndarray) else np.fromiter(ids, np.intp, len(ids))


@attrs.frozen(eq=False)
class Edit:
    """Changes the scores of some tokens, none of them twice."""

    ids: NDArray[np.intp] = attrs.field(converter=_as_array)
    weakening: float = 1.0
    """Divides a positive score, and multiplies a negative one."""
    shift: Scores | float = 0.0

    def apply(self, scores: Scores) -> None:
        values = scores[self.ids]
        if self.weakening != 1:
            values = np.where(values < 0, values * self.weakening, values / self.weakening)
        scores[self.ids] = values + self.shift


# Gets the task, the sequence's tokens, and how many of those are new. Healed tokens are not.
Adjustment = Callable[[Task, list[int], int], Edit]


def _favour_prompt(task: Task, tokens: list[int], new: int) -> Edit:
    prompt = () if task.embeddings is not None else task.encoder_ids or task.prompt
    return Edit(set(prompt), weakening=1 / task.options.encoder_repetition_penalty)


def _penalise_repetition(task: Task, tokens: list[int], new: int) -> Edit:
    return Edit(set(tokens[-task.options.repetition_penalty_range :]), weakening=task.options.repetition_penalty)


def _penalise_counts(task: Task, tokens: list[int], new: int) -> Edit:
    counts, options = collections.Counter(tokens[len(tokens) - new :]), task.options
    penalties = [options.presence_penalty + options.frequency_penalty * count for count in counts.values()]
    return Edit(counts.keys(), shift=-np.array(penalties, np.float32))


def _ban_repeated_ngrams(task: Task, tokens: list[int], new: int) -> Edit:
    if not (lead := task.options.no_repeat_ngram_size - 1):
        return _ban(set(tokens))
    tail = tokens[-lead:]
    after = (at for at in range(lead, len(tokens)) if tokens[at - 1] == tail[-1] and tokens[at - lead : at] == tail)
    return _ban({tokens[at] for at in after})


def _ban_early_end(task: Task, tokens: list[int], new: int) -> Edit:
    is_early = new < task.options.min_tokens or task.placeholders + len(tokens) < task.options.min_length
    return _ban(task.stop_ids if is_early else ())


def _ban_listed(task: Task, tokens: list[int], new: int) -> Edit:
    return _ban(task.banned_ids)


def _ban(ids: Collection[int]) -> Edit:
    return Edit(ids, shift=-math.inf)


# Each with what turns it on. They follow the bias in transformers' order, with OpenAI's two penalties after its own.
_ADJUSTMENTS: tuple[tuple[Adjustment, Callable[[Task], object]], ...] = (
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
        self._bias = [] if task.bias is None else [Edit(np.flatnonzero(task.bias), shift=task.bias[task.bias != 0])]
        self._steps = [step for step, is_on in _ADJUSTMENTS if is_on(task)]

    def edits(self, tokens: list[int], new: int, guessed: Collection[int] = ()) -> list[Edit]:
        """Those for the token after `tokens` and `guessed`, whose last `new` are the reply's."""
        if self._steps and (guessed or self._task.placeholders):
            tokens = [*tokens[self._task.placeholders :], *guessed]
        edits = (*self._bias, *(step(self._task, tokens, new) for step in self._steps))
        return [edit for edit in edits if len(edit.ids)]

    def __call__(self, row: Row, tokens: list[int], new: int) -> Row:
        """The scores after the edits and the hooks. `row` is left as it is."""
        edits = self.edits(tokens, new)
        scores = row.copy() if edits or self._task.logits_processors else row
        for edit in edits:
            edit.apply(scores.values)
        if self._task.logits_processors:
            self._run_processors(scores, tokens)
        return scores

    def _run_processors(self, scores: Row, tokens: list[int]) -> None:
        ids, batch = hook_arguments(self._task, tokens, scores)
        for processor in self._task.logits_processors:
            batch = processor(ids, batch)
        scores.values[:] = batch[0].float().cpu().numpy()
        if not scores.values.max() < math.inf:
            raise GenerationError("A logits processor returned NaN or +inf.")


def hook_arguments(task: Task, tokens: list[int], scores: Row) -> tuple[Any, Any]:
    """Tensors, as transformers gives them to a logits processor or a stopping criterion."""
    import torch

    ids = torch.tensor([tokens[task.placeholders :]], dtype=torch.long, device=scores.device)
    return ids, scores.as_tensor()[None]
