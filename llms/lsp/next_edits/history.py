"""The user's recent edits, joined from keystrokes. Every text here has LF line ends."""

import collections
import functools
import itertools
from collections.abc import Sequence

import attrs
from rapidfuzz.distance import LCSseq, Postfix, Prefix

from llms.editor.repository import screening
from llms.lsp.document import Document

_REMEMBERED_EDITS = 24
# A larger change comes from a formatter, a long paste or git, and says nothing about the next keystrokes.
_MOST_LINES = 2000
_MOST_JOINED_LINES = 40


@attrs.frozen
class Hunk:
    """Whole lines that replace others. `old` or `new` may be empty."""

    line: int
    """Where `old` starts in the text before the change, counted from 0."""
    old: tuple[str, ...]
    new: tuple[str, ...]


def hunks_between(before: Sequence[str], after: Sequence[str]) -> list[Hunk]:
    """The runs of lines that differ, with as few lines as possible."""
    hunks = []
    for is_equal, group in itertools.groupby(LCSseq.opcodes(before, after), lambda step: step.tag == "equal"):
        if not is_equal:
            steps = list(group)
            old, new = before[steps[0].src_start : steps[-1].src_end], after[steps[0].dest_start : steps[-1].dest_end]
            hunks.append(Hunk(steps[0].src_start, tuple(old), tuple(new)))
    return hunks


def moved_lines(span: range, before: Sequence[str], after: Sequence[str]) -> range:
    """Where a run of lines is after a change, with whatever has replaced some of them."""
    start, stop = span.start, span.stop
    for hunk in hunks_between(before, after):
        growth = len(hunk.new) - len(hunk.old)
        if hunk.line < span.start:
            start += growth if hunk.line + len(hunk.old) <= span.start else hunk.line - span.start
        if hunk.line < span.stop:
            stop += len(hunk.new) - min(len(hunk.old), span.stop - hunk.line)
    return range(start, stop)


def changed_span(before: Sequence[str], after: Sequence[str]) -> tuple[int, int, int]:
    """Where two sequences start to differ, and where the difference ends in each."""
    start = Prefix.similarity(before, after)
    shared_end = Postfix.similarity(before[start:], after[start:])
    return start, len(before) - shared_end, len(after) - shared_end


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


@attrs.frozen(eq=False, slots=False)
class Edit:
    """What a run of keystrokes in one place did to a document."""

    document: Document
    before: str
    after: str

    @functools.cached_property
    def hunks(self) -> list[Hunk]:
        before, after = self.before.split("\n"), self.after.split("\n")
        start, old_end, new_end = changed_span(before, after)
        return [] if max(old_end, new_end) - start > _MOST_LINES else hunks_between(before, after)

    @functools.cached_property
    def holds_a_secret(self) -> bool:
        """A file may be fit to send now only because this edit, or a later one, took a key out of it."""
        return screening.holds_a_secret(self.before) or screening.holds_a_secret(self.after)


class History:
    def __init__(self) -> None:
        self.texts: dict[Document, str] = {}
        """Each open document's text. The one that was opened or changed last comes last."""
        self.edits = collections.deque[Edit](maxlen=_REMEMBERED_EDITS)
        """The oldest comes first."""
        self._typed_lines = range(0)

    def open(self, document: Document) -> None:
        """Takes the document as it is now, and forgets its earlier edits."""
        self.close(document)
        self.texts[document] = with_lf(document.text)

    def close(self, document: Document) -> None:
        self.texts.pop(document, None)
        for edit in [each for each in self.edits if each.document is document]:
            self.edits.remove(edit)
            self._typed_lines = range(0)

    def note_change(self, document: Document) -> bool:
        """Returns whether the change began a new edit. One on the lines of the last keystroke joins that edit."""
        before = self.texts.pop(document)
        after = self.texts[document] = with_lf(document.text)
        if before == after:
            return False
        start, old_end, new_end = changed_span(before, after)
        # Among blank lines, a typed line break could be any of them, so the change counts from the first.
        start = min(start, min(len(before), len(after)) - Postfix.similarity(before, after))
        first, typed = before.count("\n", 0, start), self._typed_lines
        touches = first < typed.stop and first + before.count("\n", start, old_end) >= typed.start
        joins = bool(typed) and touches and self.edits[-1].document is document
        if joins or (self.edits and self.edits[-1].document is document and self.edits[-1].before == after):
            before = self.edits.pop().before
        count = after.count("\n", start, new_end) + 1
        is_undone = before == after
        self._typed_lines = range(0) if is_undone or count > _MOST_JOINED_LINES else range(first, first + count)
        if not is_undone:
            self.edits.append(Edit(document, before, after))
        return not joins
