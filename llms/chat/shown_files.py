"""The files that a conversation shows, as a call that edits them would spell them, so that it can be drafted."""

import json
import re
from collections.abc import Sequence

from llms.chat.plain_tools import Json

# Each turn tokenises this much again.
_MOST_CHARACTERS = 1 << 17
_LINE_NUMBER = re.compile(r"^ *L?\d+(?:\t|→|:(?: |$)| ?\| ?)", re.MULTILINE)


def as_quoted_in_calls(messages: Sequence[Json], is_json: bool) -> str:
    """The latest results and user's messages, without line numbers. The prompt has those that this leaves alone."""
    quoted, room = [], _MOST_CHARACTERS
    for message in reversed(messages):
        if message["role"] in ("tool", "user") and "\n" in (shown := message["content"][:room]):
            text = _LINE_NUMBER.sub("", shown)
            text = json.dumps(text, ensure_ascii=False) if is_json else text
            if text != shown:
                quoted.append(text)
                room -= len(shown)
    return "\n".join(reversed(quoted))
