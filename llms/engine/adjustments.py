"""Biases, penalties and bans. Each changes a row of scores in place, in the order of `_ADJUSTMENTS`."""

import collections
import math
from collections.abc import Callable, Collection

import torch

from configs.errors import GenerationError
from llms.engine.task import Task

# Gets the scores, the task, the sequence's tokens, and how many of those are new. Healed tokens are not.
Adjustment = Callable[[torch.Tensor, Task, list[int], int], None]


def _bias(scores: torch.Tensor, task: Task, tokens: list[int], new: int) -> None:
    assert task.bias is not None
    scores += torch.from_numpy(task.bias).to(scores.device)


def _favour_prompt(scores: torch.Tensor, task: Task, tokens: list[int], new: int) -> None:
    _weaken(scores, set(task.encoder_ids or task.prompt), 1 / task.options.encoder_repetition_penalty)


def _penalise_repetition(scores: torch.Tensor, task: Task, tokens: list[int], new: int) -> None:
    _weaken(scores, set(tokens[-task.options.repetition_penalty_range :]), task.options.repetition_penalty)


def _penalise_counts(scores: torch.Tensor, task: Task, tokens: list[int], new: int) -> None:
    counts, options = collections.Counter(tokens[len(tokens) - new :]), task.options
    penalties = [options.presence_penalty + options.frequency_penalty * count for count in counts.values()]
    scores[list(counts)] -= scores.new_tensor(penalties)


def _ban_repeated_ngrams(scores: torch.Tensor, task: Task, tokens: list[int], new: int) -> None:
    lead = task.options.no_repeat_ngram_size - 1
    if not lead:
        _ban(scores, set(tokens))
    elif lead < len(tokens):
        last, tail = tokens[-1], tokens[-lead:]
        after = (at for at in range(lead, len(tokens)) if tokens[at - 1] == last and tokens[at - lead : at] == tail)
        _ban(scores, {tokens[at] for at in after})


def _ban_early_end(scores: torch.Tensor, task: Task, tokens: list[int], new: int) -> None:
    if new < task.options.min_tokens or len(tokens) < task.options.min_length:
        _ban(scores, task.stop_ids)


def _ban_listed(scores: torch.Tensor, task: Task, tokens: list[int], new: int) -> None:
    _ban(scores, task.banned_ids)


def _run_processors(scores: torch.Tensor, task: Task, tokens: list[int], new: int) -> None:
    ids, batch = torch.tensor([tokens], device=scores.device), scores[None]
    for processor in task.logits_processors:
        batch = processor(ids, batch)
    scores.copy_(batch[0])
    if not scores.max() < math.inf:
        raise GenerationError("A logits processor returned NaN or +inf.")


def _weaken(scores: torch.Tensor, ids: Collection[int], factor: float) -> None:
    chosen = torch.tensor(list(ids), device=scores.device)
    values = scores[chosen]
    scores[chosen] = torch.where(values < 0, values * factor, values / factor)


def _ban(scores: torch.Tensor, ids: Collection[int]) -> None:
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
    (_run_processors, lambda task: task.logits_processors),
)


class Adjuster:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._steps = [step for step, is_on in _ADJUSTMENTS if is_on(task)]

    def __call__(self, row: torch.Tensor, tokens: list[int], new: int) -> torch.Tensor:
        """The scores for the token after `tokens`, whose last `new` are the reply's. `row` is left as it is."""
        scores = row.clone() if self._steps else row
        for step in self._steps:
            step(scores, self._task, tokens, new)
        return scores
