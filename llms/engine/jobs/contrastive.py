"""Contrastive search."""

import math

import attrs
import numpy as np

from llms.engine.jobs.base import Job
from llms.engine.reply import Reply
from llms.engine.rows import Row, Scores
from llms.engine.sampler import require_a_token
from llms.engine.sequence import Sequence, Work
from llms.engine.task import Token


@attrs.define
class _Candidate:
    token: Token
    probability: float
    row: Row | None = None
    direction: Scores | None = None


class ContrastiveJob(Job):
    """Of the likeliest tokens, picks one whose hidden state is unlike those before it (Su and others, 2022)."""

    wants_hidden = True

    def start(self) -> None:
        super().start()
        self._context: list[Scores] = []
        self._candidates: dict[Sequence, _Candidate] = {}
        self._reply: Reply | None = None

    def finish_early(self) -> None:
        self._send(0, self._reply or self._new_reply(), "length")

    def _accept_prompt_rows(self, positions: range, logits: list[Row], hidden: Scores | None) -> None:
        super()._accept_prompt_rows(positions, logits, hidden)
        self._context.append(_directions(hidden)[: len(positions)])

    def _advance(self, work: Work, logits: list[Row], hidden: Scores | None) -> None:
        if self._reply is None:
            self._reply = self._new_reply()
            self._context.append(_directions(hidden))
            self._propose(work.sequence, logits[0])
            return
        candidate = self._candidates[work.sequence]
        candidate.row, candidate.direction = logits[0].copy(), _directions(hidden)
        if all(each.row is not None for each in self._candidates.values()):
            self._decide(self._reply)

    def _propose(self, parent: Sequence, row: Row) -> None:
        scores = self._adjust(row, parent.tokens, len(parent.tokens) - len(self.task.prompt))
        ids, best = scores.best(self.task.options.top_k)
        require_a_token(best[0])
        normaliser, self._candidates = scores.normaliser, {}
        for token, score in zip(ids.tolist(), best.tolist(), strict=True):
            if score > -math.inf:
                child = self._fork(parent)
                child.tokens.append(token)
                self._candidates[child] = _Candidate(self._describe(token, row), math.exp(score - normaliser))
        self._retire(parent)

    def _decide(self, reply: Reply) -> None:
        alpha, context = self.task.options.penalty_alpha, np.concatenate(self._context)

        def merit(sequence: Sequence) -> float:
            candidate = self._candidates[sequence]
            assert candidate.direction is not None
            # Not `@`, which would wake BLAS's threads beside the backend's.
            return (1 - alpha) * candidate.probability - alpha * float(
                np.einsum("ij,j->i", context, candidate.direction[0]).max()
            )

        winner = max(self._candidates, key=merit)
        chosen = self._candidates.pop(winner)
        assert chosen.row is not None
        assert chosen.direction is not None
        for loser in self._candidates:
            self._retire(loser)
        self._context = [context, chosen.direction]
        self._completion_tokens += 1
        reply.add(chosen.token)
        self._send(0, reply, "stop" if self._meets_criteria(winner.tokens, chosen.row) else None)
        if not self.done:
            self._propose(winner, chosen.row)


def _directions(hidden: Scores | None) -> Scores:
    assert hidden is not None
    directions: Scores = hidden / np.maximum(np.linalg.norm(hidden, axis=1, keepdims=True), 1e-12)
    return directions
