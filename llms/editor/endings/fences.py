"""Ends a reply at the code fence with which a chat model closes its answer."""

from llms.editor.cursor import Cursor
from llms.editor.endings.lines import LineCutter
from llms.editor.lexing import lex

_FENCE = "```"


class Fence(LineCutter):
    def __init__(self, cursor: Cursor) -> None:
        super().__init__()
        self._cursor = cursor

    def judge(self, line: str, is_last: bool) -> int | None:
        at = line.find(_FENCE)
        return self.end_of_text(self.line_start + at) if at >= 0 and self._is_code(line, at) else None

    def safe_length(self, begun: str) -> int:
        at = begun.find(_FENCE)
        return self.end_of_text(self.line_start + (at if at >= 0 else len(begun.rstrip("`"))))

    def _is_code(self, line: str, at: int) -> bool:
        """In a string or a comment, a fence is part of the documentation."""
        unfinished, code = self._cursor.unfinished, ""
        rest = line[at + len(_FENCE) :]  # some lexers see a string only once it is closed
        for text in f"{self._cursor.before}{self.reply[: self.line_start + at]}x{rest}".split("\n"):
            lexed = lex(self._cursor.language, text, unfinished)
            unfinished, code = lexed.unfinished, lexed.code
        return code[-1 - len(rest)] == "x"
