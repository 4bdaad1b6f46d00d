"""Filters that end a suggestion where an editor wants it to end, and give it the file's line ends."""

import re
import time

from configs.request import Block, Editor
from llms.text.filters import Cutter, TextFilter

# At the block's own indent, these go on with the statement above.
_CONTINUATIONS = (
    "else",
    "elif",
    "elsif",
    "elseif",
    "except",
    "catch",
    "finally",
    "rescue",
    "ensure",
    "end",
    "fi",
    "done",
    "esac",
    "until",
)
_BRACKETS = {")": "(", "]": "[", "}": "{"}
_STRING_OR_BRACKET = re.compile(r""""(?:[^"\\\n]|\\.){0,200}"|'(?:[^'\\\n]|\\.){0,200}'|[()\[\]{}]""")
_MOST_TRAILING_SPACES = 64


def editor_filters(editor: Editor, prefix: str, suffix: str) -> list[TextFilter]:
    filters: list[TextFilter] = [BlockEnd(editor.block)] if editor.block else []
    if suffix.strip():
        filters.append(SuffixEnd(prefix, suffix))
    if editor.line_time_limit is not None:
        filters.append(LineDeadline(editor.line_time_limit))
    return [*filters, CarriageReturns()] if editor.uses_crlf else filters


class BlockEnd(Cutter):
    """Keeps the first line, and ends before a later one that leaves the block. A blank line decides nothing."""

    can_copy = True
    _BREAK = re.compile(r"\n(?:[ \t]*\n)*([ \t]*)(\w*)(.?)", re.DOTALL)

    def __init__(self, block: Block) -> None:
        super().__init__()
        self._block = block

    def feed(self, text: str) -> str:
        self.held += text
        return self._scan(last=False)

    def flush(self) -> str:
        return self._scan(last=True)

    def _scan(self, last: bool) -> str:
        at = 0
        while line := self._BREAK.search(self.held, at):
            indent, word, following = line.groups()
            hinges_on_word = len(indent) == self._block.indent and self._block.ends_at_same_indent
            may_grow = not following and (
                not word or (hinges_on_word and any(each.startswith(word) for each in _CONTINUATIONS))
            )
            if may_grow and not last:
                return self.release(line.start())
            continues = word in _CONTINUATIONS if word else following in "()[]{}"
            if (word or following) and (len(indent) < self._block.indent or (hinges_on_word and not continues)):
                return self.end_at(line.start())
            at = line.end(2)
        return self.release(len(self.held))


class SuffixEnd(Cutter):
    """Ends where the reply repeats the suffix's first line of text, unless the code needs its brackets."""

    can_copy = True

    def __init__(self, prefix: str, suffix: str) -> None:
        super().__init__()
        self._prefix, self._suffix, self._reply = prefix, suffix, ""
        self._blank = suffix[: len(suffix) - len(suffix.lstrip())]
        self._target = suffix.lstrip().partition("\n")[0].rstrip()

    def feed(self, text: str) -> str:
        self.held += text
        self._reply += text
        return self._scan(last=False)

    def flush(self) -> str:
        return self._scan(last=True)

    def _scan(self, last: bool) -> str:
        reply, released = self._reply, len(self._reply) - len(self.held)
        for at in range(released, len(reply) + 1):
            line, line_break, _ = reply[at : at + len(self._target) + _MOST_TRAILING_SPACES].partition("\n")
            repeats, is_whole = line.rstrip() == self._target, last or bool(line_break)
            if (repeats or (not is_whole and self._target.startswith(line))) and self._may_start(at, bool(line)):
                # Whitespace before the repeat goes with it, if the suffix brings its own.
                keep = max(released, len(reply[:at].rstrip())) if self._blank else at
                if not is_whole:
                    return self.release(keep - released)
                if self._is_balanced(reply[:keep]):
                    return self.end_at(keep - released)
        return self.release(len(self.held))

    def _may_start(self, at: int, has_begun: bool) -> bool:
        """The rest of the cursor's line can be repeated at the end of any line, but a later line only whole."""
        _, is_later_line, lead = self._reply[:at].rpartition("\n")
        if "\n" not in self._blank:
            return not (lead[-1:].isalnum() and self._target[0].isalnum())
        return not lead.strip() and (not is_later_line or not has_begun or lead == self._blank.rpartition("\n")[2])

    def _is_balanced(self, reply: str) -> bool:
        if not _unmatched(self._target)[1]:
            # A line that closes nothing is no help to brackets in the prefix.
            return not _unmatched(reply)[0]
        return len(_unmatched(self._prefix + reply)[0]) <= len(_unmatched(self._suffix)[1])


def _unmatched(code: str) -> tuple[list[str], list[str]]:
    """The brackets that stay open, and those that close something earlier."""
    opened: list[str] = []
    closed: list[str] = []
    for found in _STRING_OR_BRACKET.findall(code):
        if found in _BRACKETS.values():
            opened.append(found)
        elif found in _BRACKETS and opened[-1:] == [_BRACKETS[found]]:
            opened.pop()
        elif found in _BRACKETS:
            closed.append(found)
    return opened, closed


class LineDeadline(Cutter):
    """Once writing has taken `seconds`, ends at the next line break after some text."""

    can_copy = True

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds, self._has_text = seconds, False
        self._deadline: float | None = None

    def feed(self, text: str) -> str:
        self._deadline = self._deadline or time.monotonic() + self._seconds
        self.held += text
        blank = 0 if self._has_text else len(text) - len(text.lstrip())
        self._has_text = self._has_text or blank < len(text)
        if time.monotonic() >= self._deadline and (at := text.find("\n", blank)) >= 0:
            return self.end_at(at)
        return self.release(len(text))


class CarriageReturns(TextFilter):
    can_copy = True

    def __init__(self) -> None:
        self._last = ""

    def feed(self, text: str) -> str:
        converted = re.sub(r"(?<!\r)\n", "\r\n", self._last + text)[len(self._last) :]
        self._last = "\r" if text.endswith("\r") else ""
        return converted
