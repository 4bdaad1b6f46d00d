"""What the rules that judge a reply line by line have in common."""

import abc

from llms.text.filters import Cutter


class LineCutter(Cutter, abc.ABC):
    """Positions count from the reply's start. A subclass keeps only immutable state, so that it can be copied."""

    can_copy = True

    def __init__(self) -> None:
        super().__init__()
        self.reply = ""
        self.line_start = 0

    @abc.abstractmethod
    def judge(self, line: str, is_last: bool) -> int | None:
        """Gets each line once it is whole. Returns where the reply ends, if it does."""

    @abc.abstractmethod
    def safe_length(self, begun: str) -> int:
        """How much of the reply will stay, however the line that has begun goes on."""

    def feed(self, text: str) -> str:
        self.held += text
        self.reply += text
        while (line_end := self.reply.find("\n", self.line_start)) >= 0:
            if (cut := self.judge(self.reply[self.line_start : line_end], is_last=False)) is not None:
                return self.end_at(self._in_held(cut))
            self.line_start = line_end + 1
        return self.release(self._in_held(self.safe_length(self.reply[self.line_start :])))

    def flush(self) -> str:
        cut = self.judge(self.reply[self.line_start :], is_last=True)
        return super().flush() if cut is None else self.end_at(self._in_held(cut))

    def end_of_text(self, before: int) -> int:
        """Where the whitespace that leads up to this position starts."""
        return len(self.reply[:before].rstrip())

    def _in_held(self, position: int) -> int:
        return max(0, position - (len(self.reply) - len(self.held)))
