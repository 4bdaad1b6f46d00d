"""Ends a reply where it runs into the lines below the cursor, or leaves the block that they go on with.

A client may send only a part of the file, so brackets cannot be counted across it. Indents say who closes what.
"""

import re

import attrs

from llms.editor.cursor import Cursor
from llms.editor.endings.lines import LineCutter
from llms.editor.lexing import CLOSERS, OPENERS, Line, brackets_in, indent_of, lex, squeezed

_UNKNOWN = -1
_COMPARED_CHARACTERS = 200
_NEXT_CLAUSE = re.compile(r"}\s*(?:else|catch|finally)\b")


@attrs.frozen
class _Open:
    """A bracket that was opened on the cursor's line or in the reply."""

    level: int
    """The indent of its statement."""
    ends_line: bool
    is_typed: bool
    """It stands before the cursor."""


@attrs.frozen
class _Suspicion:
    """The reply has repeated the next line, but that may be chance."""

    cut: int
    lines_repeated: int
    words_wanted: int
    """How many more lines must be repeated that are more than brackets. With none, any one more line does."""


class NextLines(LineCutter):
    def __init__(self, cursor: Cursor, ends_with_block: bool) -> None:
        super().__init__()
        self._cursor = cursor
        self._ends_with_block = ends_with_block and cursor.language.is_code and not cursor.language.has_braces
        lines = [cursor.before + cursor.after, *cursor.below] if cursor.after.strip() else cursor.below
        self._following = tuple(map(_compared, lines[:8]))
        self._next, self._next_indent = self._following[0], indent_of(lines[0])
        # A comment's indent says little about the block.
        comment = cursor.language.comment.split()[0]
        code = next((line for line in lines if not line.lstrip().startswith((comment, "#"))), lines[0])
        self._block_indent, self._block_start = indent_of(code), code.lstrip()[0]

        self._unfinished = cursor.unfinished
        self._open: tuple[_Open, ...] = ()
        self._indents: tuple[int, ...] = ()
        """Of each line with text so far, the cursor's included."""
        self._suspicion: _Suspicion | None = None

    def judge(self, line: str, is_last: bool) -> int | None:
        text = line if self.line_start else self._cursor.before + line
        if text.strip():
            lexed = lex(self._cursor.language, text, self._unfinished)
            if (cut := self._find_cut(lexed)) is not None:
                return cut
            self._unfinished, self._open = lexed.unfinished, _still_open(self._open, lexed, len(text) - len(line))
            self._indents += (lexed.indent,)
        return self._suspicion.cut if is_last and self._suspicion and self._is_only_a_repeat(self._suspicion) else None

    def doubt(self, following: str) -> None:
        self.ended = True  # what is held back may be the start of the next lines, and nothing will tell now

    def safe_length(self, begun: str) -> int:
        if self._suspicion:
            return self.end_of_text(self._suspicion.cut)
        text = begun if self.line_start else self._cursor.before + begun
        is_cursors_line = not self.line_start and self._cursor.before.strip()
        may_end = self._next.startswith(_compared(text)) or text.lstrip()[0] in CLOSERS or self._is_dedented(text)
        return self.end_of_text(self.line_start if may_end and not is_cursors_line else len(self.reply))

    def _find_cut(self, line: Line) -> int | None:
        if not self.line_start and self._cursor.before.strip():
            return None
        if suspicion := self._suspicion:
            self._suspicion = self._after_one_more_line(suspicion, line)
            if self._suspicion:
                return suspicion.cut if self._suspicion.words_wanted <= 0 else None
        is_bracket_in_string = self._unfinished and not self._cursor.unfinished and not self._next.strip(CLOSERS + ";,")
        repeats = _compared(line.text) == self._next and not is_bracket_in_string
        if self._leaves_block(line, repeats):
            return self._cut()
        return self._judge_repeat(line) if repeats and not self._closes_own_bracket(line) else None

    def _cut(self) -> int:
        """Before this line, and before the whitespace that the suffix has too."""
        if not self._cursor.after.strip():
            return self.reply.find("\n", self.end_of_text(self.line_start)) if self._indents else 0
        line = self.reply[self.line_start :]
        return self.line_start + max(0, len(line) - len(line.lstrip(" \t")) - len(self._cursor.gap))

    # Leaving the block

    def _leaves_block(self, line: Line, repeats: bool) -> bool:
        code = line.code.strip()
        if not code or self._unfinished:
            return False
        if code[0] not in CLOSERS:
            return self._is_dedented(line.text) and not self._open
        if self._closes_own_bracket(line):
            return False
        goes_on = code.endswith((*OPENERS, ":")) or _NEXT_CLAUSE.match(code)  # as in `} else {`, or after a signature
        if goes_on and not repeats:
            return False
        level = self._level_closed_by(line)
        if level <= self._block_indent:
            is_same_closer = code[0] == self._block_start
            return is_same_closer if level == self._block_indent else not self._open or repeats
        # Deeper than the suffix, it closes a block in between. If there is none, only its spacing differs.
        has_block = level in self._cursor.enclosing_indents and level < min(self._indents, default=level + 1)
        return repeats and not self._open and not has_block

    def _closes_own_bracket(self, line: Line) -> bool:
        """One that the reply opened. A reply of one line may be only the head of a block that the suffix closes."""
        has_opened = bool(self._open) and not self._open[-1].is_typed and len(self._indents) > 1
        return has_opened and line.code.lstrip().startswith(tuple(CLOSERS))

    def _level_closed_by(self, line: Line) -> int:
        """A closer's own indent may be off, so that of its opener counts, unless it stands just as the suffix does."""
        is_known = self._open and self._open[-1].level != _UNKNOWN
        return self._open[-1].level if is_known and line.indent != self._block_indent else line.indent

    def _is_dedented(self, text: str) -> bool:
        first_indent = self._indents[0] if self._indents else indent_of(self._cursor.before)
        return self._ends_with_block and indent_of(text) < min(self._block_indent, first_indent)

    # Repeating the next lines

    def _judge_repeat(self, line: Line) -> int | None:
        is_in_place = line.indent == self._next_indent
        if not self._indents:  # neighbours often start alike, as with `@Override`
            self._suspicion = _Suspicion(self._cut(), 1, words_wanted=2)
        elif is_in_place and (len(self._indents) == 1 or self._suffix_fits()):
            return self._cut()
        elif self._next.strip(CLOSERS + ";,"):
            self._suspicion = _Suspicion(self._cut(), 1, words_wanted=0 if self._suffix_fits() else 2)
        return None

    def _suffix_fits(self) -> bool:
        """Whether the suffix could follow here: it must stand inside any bracket that is open."""
        if not self._open or self._open[-1].level < self._next_indent:
            return True
        is_label_or_operand = self._next.endswith(":") or not self._open[-1].ends_line
        return len(self._indents) == 1 and is_label_or_operand

    def _after_one_more_line(self, suspicion: _Suspicion, line: Line) -> _Suspicion | None:
        """None if this line is no repeat, which clears the reply."""
        text = _compared(line.text)
        if self._following[suspicion.lines_repeated :][:1] != (text,):
            return None
        wanted = suspicion.words_wanted - any(map(str.isalnum, text))
        return _Suspicion(suspicion.cut, suspicion.lines_repeated + 1, wanted)

    def _is_only_a_repeat(self, suspicion: _Suspicion) -> bool:
        """Whether the whole reply is the next lines, in a place where lines do not repeat anyway."""
        neighbours = (*map(_compared, self._cursor.above[-1:]), *self._following[1:2])
        is_whole = len(self._indents) == suspicion.lines_repeated
        return is_whole and self._indents[0] == self._next_indent and self._next not in neighbours


def _still_open(earlier: tuple[_Open, ...], line: Line, typed: int) -> tuple[_Open, ...]:
    brackets, level, end = list(earlier), line.indent, len(line.code.rstrip())
    for bracket in brackets_in(line.code):
        if bracket[0] in OPENERS:
            brackets.append(_Open(level, ends_line=bracket.end() == end, is_typed=bracket.end() <= typed))
        elif brackets:
            level = min(level, brackets.pop().level)
        elif bracket[0] != "}":  # the statement began above the cursor's line
            level = _UNKNOWN
    return tuple(brackets)


def _compared(line: str) -> str:
    return squeezed(line)[:_COMPARED_CHARACTERS]
