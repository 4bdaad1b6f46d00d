"""Chooses the next edit. The language server and `tabstop eval --history` both ask here."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Protocol

import attrs

from llms.editor.repository import screening
from llms.lsp.document import Document
from llms.lsp.next_edits.history import Edit, History, Hunk, changed_span, hunks_between
from llms.lsp.next_edits.model import Models
from llms.lsp.next_edits.outline import LONGEST_LINE
from llms.lsp.next_edits.repeats import Repeat, find_repeats, remoteness
from llms.prompts import next_edit

_MOST_FILES = 16
_MOST_JUDGED = 3
_LINES_ABOVE = 5
# The model's preference, in nats, counts for this much in the log-odds. It counts only within limits, since a model
# also prefers whatever is shorter, or copies the example.
_MODEL_WEIGHT, _MOST_FOR, _MOST_AGAINST = 0.2, 5.0, -10.0
_LEAST_LOG_ODDS = 0.7
_REWRITTEN_TOKENS = 768


class Gate(Protocol):
    async def may_send(self, document: Document, is_edited: bool) -> bool:
        """Whether its text may go to the server. A file that is only open is held to stricter rules."""

    def name_of(self, document: Document) -> str: ...


@attrs.define
class Offer:
    document: Document
    hunk: Hunk
    is_passed_over: bool = False
    """The user has made another edit since, so it is not offered again."""


class Predictor:
    def __init__(self, models: Models, gate: Gate) -> None:
        self._models, self._gate, self._history = models, gate, History()
        self._offers: list[Offer] = []

    def open(self, document: Document) -> None:
        """Takes the document as it is now, and forgets its earlier edits."""
        self.close(document)
        if len(document.text) <= screening.LARGEST_FILE:
            self._history.open(document)

    def close(self, document: Document) -> None:
        self._history.close(document)
        self._offers = [each for each in self._offers if each.document is not document]

    def note_change(self, document: Document) -> None:
        if (before := self._history.texts.get(document)) is None or len(document.text) > screening.LARGEST_FILE:
            self.open(document)
            return
        is_new_edit = self._history.note_change(document)
        after = self._history.texts[document]
        start, added = changed_span(before, after)[0], after.count("\n") - before.count("\n")
        line = before.count("\n", 0, start)
        # While the user types on in one place, what was offered may still be wanted.
        self._offers = [each for each in self._offers[-100:] if is_new_edit or each.is_passed_over]
        for offer in self._offers:
            offer.is_passed_over = True
            if offer.document is document and offer.hunk.line > line:
                offer.hunk = attrs.evolve(offer.hunk, line=offer.hunk.line + added)

    async def predict(self, document: Document, line: int, column: int) -> Offer | None:
        """The edit to offer with the cursor there, in this document or another. The column counts code points."""
        edits, texts = await self._what_may_be_sent(document)
        if not edits or document not in texts:
            return None
        offer = await self._rewrite(edits, document, texts[document], line, column)
        offer = offer or await self._repeat(edits, texts, document, line)
        if offer and offer not in self._offers:
            self._offers.append(offer)
        return offer

    async def _what_may_be_sent(self, current: Document) -> tuple[list[Edit], dict[Document, str]]:
        edits, texts = list(self._history.edits), dict(self._history.texts)
        if not edits or current not in texts or not await self._gate.may_send(current, True):
            return [], {}
        edited, allowed = {edit.document for edit in edits}, {current: texts.pop(current)}
        for document in list(reversed(texts))[:_MOST_FILES]:
            is_fellow_cell = document.notebook is not None and document.notebook is current.notebook
            if await self._gate.may_send(document, is_fellow_cell or document in edited):
                allowed[document] = texts[document]
        edits = [edit for edit in edits if edit.document in allowed]
        return await asyncio.to_thread(lambda: [edit for edit in edits if not edit.holds_a_secret]), allowed

    async def _repeat(
        self, edits: Sequence[Edit], texts: Mapping[Document, str], current: Document, line: int
    ) -> Offer | None:
        repeats = await asyncio.to_thread(find_repeats, edits, texts, current, line)
        # The model favours nearly any deletion, so there it can only object.
        repeats = [each for each in repeats if _needed_preference(each) < (_MOST_FOR if each.hunk.new else 0)]
        # The nearest goes first, or the user would come to it before its offer does.
        repeats.sort(key=lambda each: remoteness(each.document, each.hunk, current, line))
        judged: list[Offer] = []
        for repeat in repeats:
            offer, needed = Offer(repeat.document, repeat.hunk), _needed_preference(repeat)
            if offer in judged or self._was_passed_over(offer):
                continue
            if needed < _MOST_AGAINST:
                return offer
            if len(judged) < _MOST_JUDGED:
                judged.append(offer)
                if await self._preference(repeat, texts[repeat.document].split("\n")) > needed:
                    return offer
        return None

    async def _preference(self, repeat: Repeat, lines: Sequence[str]) -> float:
        """How much likelier the model finds the new lines than the old, in nats, having just seen the user's change."""
        hunk = repeat.hunk
        start, end = hunk.line, hunk.line + len(hunk.old)

        def text(part: Sequence[str]) -> str:
            return screening.without_passwords("".join(f"\n{each[:LONGEST_LINE]}" for each in part))

        prompt = text([*repeat.example.new.split("\n"), "", *lines[max(0, start - _LINES_ABOVE) : start]])
        # The line below shows whether lines belong here. But it would speak against a rename that it still awaits.
        below = "".join(lines[end : end + 1]) if len(hunk.old) != len(hunk.new) else ""
        # One after the other, so that the second finds the prompt cached.
        old, new = [await self._models.logprob(prompt, text([*side, below])) for side in (hunk.old, hunk.new)]
        return new - old

    async def _rewrite(
        self, edits: Sequence[Edit], document: Document, text: str, line: int, column: int
    ) -> Offer | None:
        """A next-edit model's change near the cursor, if one is served."""
        names = await self._models.names()
        if not (served := next(((name, kind) for name in names if (kind := next_edit.layout_for(name))), None)):
            return None
        name, layout = served
        lines = text.split("\n")
        changes = [
            next_edit.Change(self._gate.name_of(edit.document), hunk.line, *map(_screened, (hunk.old, hunk.new)))
            for edit in edits
            for hunk in edit.hunks
        ]
        before = edits[-1].before if edits[-1].document is document else text
        scene = next_edit.Scene(
            self._gate.name_of(document), lines, _screened(before.split("\n")), line, column, changes
        )
        if not (question := layout(scene)):
            return None
        reply = await self._models.complete(name, question.prompt, question.stops, _REWRITTEN_TOKENS)
        if not (rewritten := next_edit.rewritten_lines(reply or "")):
            return None
        region = lines[question.region.start : question.region.stop]
        undoings = {(each.new, each.old) for each in edits[-1].hunks}
        offers = [
            Offer(document, attrs.evolve(hunk, line=hunk.line + question.region.start))
            for hunk in hunks_between(region, rewritten)
            if (hunk.old, hunk.new) not in undoings
        ]
        offers.sort(key=lambda offer: abs(offer.hunk.line - line))
        return next((offer for offer in offers if not self._was_passed_over(offer)), None)

    def _was_passed_over(self, offer: Offer) -> bool:
        return attrs.evolve(offer, is_passed_over=True) in self._offers


def _needed_preference(repeat: Repeat) -> float:
    """How much the model must favour a repeat, in nats, for it to be offered."""
    return (_LEAST_LOG_ODDS - repeat.log_odds) / _MODEL_WEIGHT


def _screened(lines: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(screening.without_passwords, lines))
