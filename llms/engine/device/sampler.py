"""Makes many draws at once, each as `llms.engine.sampler` would make it. Nothing here reads a value from the device."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llms.backends.pytorch.transfers import upload
from llms.engine.device.cutoffs import CUTOFFS
from llms.engine.queries import Draw

NO_TOKEN = -1
"""For a draw whose edits ban every token."""


def choose(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A token for each draw, from its own row of `scores`, which is overwritten."""
    apply_edits(scores, draws)
    highest, tokens = scores.max(1)
    sampled = [index for index, draw in enumerate(draws) if not draw.sampler.options.greedy]
    # A shortlist is far cheaper to cut and draw from than a vocabulary, so the two kinds go apart.
    for is_shortlisted in (True, False):
        if members := [index for index in sampled if bool(draws[index].sampler.shortlist) == is_shortlisted]:
            rows, own = upload(members, scores.device), [draws[index] for index in members]
            ids, p = distribution(scores[rows], own)
            places = _draw(p, _column([draw.quantile for draw in own], p.device))
            tokens[rows] = (places if ids is None else ids.gather(1, places))[:, 0]
    return tokens.masked_fill(highest == -math.inf, NO_TOKEN)


def apply_edits(scores: Tensor, draws: Sequence[Draw]) -> None:
    """Every draw's first edit, then every draw's second, and so on."""
    for stage in itertools.zip_longest(*(draw.edits for draw in draws)):
        edits = {row: edit for row, edit in enumerate(stage) if edit}
        counts = [len(edit.ids) for edit in edits.values()]
        places = np.stack([np.repeat(list(edits), counts), np.concatenate([edit.ids for edit in edits.values()])])
        shifts = np.concatenate([np.broadcast_to(edit.shift, len(edit.ids)) for edit in edits.values()])
        amounts = np.stack([np.repeat([edit.weakening for edit in edits.values()], counts), shifts])
        (rows, ids), (weakening, shift) = upload(places, scores.device), upload(amounts, scores.device, scores.dtype)
        values = scores[rows, ids]
        scores[rows, ids] = torch.where(values < 0, values * weakening, values / weakening) + shift


def distribution(scores: Tensor, draws: Sequence[Draw]) -> tuple[Tensor | None, Tensor]:
    """The ids in the running (None for all), and their probabilities. All the draws have a shortlist, or none has."""
    samplers, device, ids = [draw.sampler for draw in draws], scores.device, None
    if longest := max(sampler.shortlist for sampler in samplers):
        ids = _best(scores, min(longest, scores.shape[1]))
        lengths = upload([[sampler.shortlist] for sampler in samplers], device)
        scores = scores.gather(1, ids).masked_fill(torch.arange(ids.shape[1], device=device) >= lengths, -math.inf)
    coldness = upload([[1 / sampler.options.temperature] for sampler in samplers], device, scores.dtype)
    p = ((scores - scores.amax(1, keepdim=True)) * coldness).softmax(1)
    for name, cut in CUTOFFS.items():
        if members := [index for index, sampler in enumerate(samplers) if name in sampler.cutoffs]:
            rows = upload(members, device)
            before = p[rows]
            kept = before * cut(before, _column([samplers[index].cutoffs[name] for index in members], device))
            p[rows] = kept / kept.sum(1, keepdim=True)
    return ids, p


def _best(scores: Tensor, count: int) -> Tensor:
    """The ids of the highest scores. 16-bit logits often tie, and then the lower id wins, as it does on the host."""
    bits = (scores + 0.0).view(torch.int32)  # the sum has no negative zero
    in_order_of_score = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    ranks = in_order_of_score * scores.shape[1] - torch.arange(scores.shape[1], device=scores.device)
    return ranks.topk(count).indices


def _draw(p: Tensor, quantiles: Tensor) -> Tensor:
    """Inverts each row's cumulative distribution. A probability of zero is never chosen, however the sums round."""
    totals = p.cumsum(1, dtype=quantiles.dtype).masked_fill(p == 0, -1)
    return (totals >= quantiles * totals.amax(1, keepdim=True)).byte().argmax(1, keepdim=True)


def _column(values: Sequence[float], device: torch.device) -> Tensor:
    """Sums over a vocabulary want float64, which Apple's GPUs lack."""
    return upload(
        [[float(value)] for value in values], device, torch.float32 if device.type == "mps" else torch.float64
    )
