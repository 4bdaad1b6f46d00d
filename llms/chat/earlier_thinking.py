"""Keeps an agent's earlier runs of tool calls in its prompt as they were first shown.

Many templates drop the thinking from before the user's latest message. The prompt then changes at the first call of the
run before it, and every result since would be computed again.
"""

from collections.abc import Callable, Sequence

from llms.chat.plain_tools import Json

_MARK = "\ufdd2"  # Unicode promises that it is no character


def with_runs_unchanged(messages: Sequence[Json], render: Callable[[Sequence[Json], bool], str]) -> str:
    """`render` lays messages out, and is told whether they are the whole conversation or one run on its own."""
    runs, marked = _earlier_runs(messages), list(messages)
    for place in (end for run in runs for end in run):
        marked[place] = _marked(messages[place])
    pieces = render(marked, True).split(_MARK) if runs else []
    if len(pieces) != 2 * len(runs) + 1:
        return render(messages, True)
    for number, (first, last) in enumerate(runs):
        alone = render(marked[first : last + 1], False).split(_MARK)
        if len(alone) == 3:
            pieces[2 * number + 1] = alone[1]
    return "".join(pieces)


def _earlier_runs(messages: Sequence[Json]) -> list[tuple[int, int]]:
    """The place of each user's message that led to calls, and of its last result. The latest has no need to be kept."""
    runs: dict[int, int] = {}
    asked = None
    for place, message in enumerate(messages):
        if message["role"] == "user":
            asked = place
        elif message["role"] == "tool" and asked is not None:
            runs[asked] = place
    return [run for run in runs.items() if run[0] != asked]


def _marked(message: Json) -> Json:
    """The mark goes inside any whitespace, which the template may trim."""
    text = message["content"].rstrip()
    return {**message, "content": text + _MARK + message["content"][len(text) :]}
