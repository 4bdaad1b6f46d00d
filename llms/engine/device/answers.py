"""Answers a step's queries on the device, and brings all the answers to the host in one transfer."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from llms.backends.pytorch.devices import out_of_memory
from llms.backends.pytorch.transfers import upload
from llms.engine.device import sampler
from llms.engine.queries import Query
from llms.engine.rows import Row, Scores


class DeviceRow(Row):
    """Holds the answers to its query. The row itself comes to the host only if they are not enough."""

    def __init__(self, logits: torch.Tensor, index: int, summary: Scores, scored: int) -> None:
        self._logits, self._index = logits, index
        self.is_finite, self.normaliser = bool(summary[0]), float(summary[1])
        self._known_logits = {scored: float(summary[2])}
        self._best_scores, self._best_ids = summary[3:].reshape(2, -1)
        self.drawn: dict[int, int] = {}

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._logits.device

    @functools.cached_property
    def values(self) -> Scores:  # type: ignore[override]
        return self._logits[self._index].cpu().numpy()

    def add_drawn(self, choice: int, token: int, logit: float) -> None:
        self.drawn[choice], self._known_logits[token] = token, logit

    def best(self, count: int) -> tuple[NDArray[np.intp], Scores]:
        if count > len(self._best_ids):
            return super().best(count)
        order = np.lexsort((self._best_ids, -self._best_scores))[:count]
        return self._best_ids[order].astype(np.intp), self._best_scores[order]

    def logprob(self, token: int) -> float:
        logit = self._known_logits.get(token)
        return super().logprob(token) if logit is None else logit - self.normaliser


def answer(logits: torch.Tensor, queries: Sequence[Query]) -> list[Row]:
    """There is one query for each row."""
    try:
        return _answer(logits, queries) if queries else []
    except torch.OutOfMemoryError:
        raise out_of_memory(logits.device.type) from None


def _answer(logits: torch.Tensor, queries: Sequence[Query]) -> list[Row]:
    summaries = _summarise(logits, queries)
    draws = [(index, draw) for index, query in enumerate(queries) for draw in query.draws]
    parts = [summaries.flatten()]
    if draws:
        sources = upload([index for index, _ in draws], logits.device)
        tokens = sampler.choose(logits[sources], [draw for _, draw in draws])
        parts += [tokens.float(), logits[sources, tokens]]
    on_host = torch.cat(parts).cpu().numpy()

    by_row, by_draw = np.split(on_host, [summaries.numel()])
    rows = [
        DeviceRow(logits, index, summary, queries[index].scored)
        for index, summary in enumerate(by_row.reshape(len(queries), -1))
    ]
    for (index, draw), token, logit in zip(draws, *by_draw.reshape(2, -1).tolist(), strict=True):
        if token != sampler.NO_TOKEN:
            rows[index].add_drawn(draw.choice, int(token), logit)
    return list(rows)


def _summarise(logits: torch.Tensor, queries: Sequence[Query]) -> torch.Tensor:
    """[row][is finite, normaliser, the scored token's logit, *best logits, *their ids]"""
    scored = upload([[query.scored] for query in queries], logits.device)
    parts = [logits.isfinite().all(1, keepdim=True), logits.logsumexp(1, keepdim=True), logits.gather(1, scored)]
    if best := max(query.best for query in queries):
        parts += logits.topk(min(best, logits.shape[1]))
    # float32 holds any id exactly, and not every device has float64.
    return torch.cat([part.float() for part in parts], dim=1)
