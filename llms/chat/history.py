"""Rearranges a conversation, so that a template shows the model what the client meant."""

import collections
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence

from llms.chat.plain_tools import Json

_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\n]*;)*\s*")


def with_results_matched(messages: Sequence[Json]) -> list[Json]:
    """Puts each result after its call, since most templates show no ids and so pair them by their order."""
    matched: list[Json] = []
    callers: list[Json] = []
    for kind, group in itertools.groupby(_with_call_ids(messages), lambda each: "tool_calls" in each or each["role"]):
        run = list(group)
        if kind is not True:
            matched += _paired(callers, run) if kind == "tool" else callers + run
        callers = run if kind is True else []
    return matched + callers


def _with_call_ids(messages: Sequence[Json]) -> Iterator[Json]:
    """Ollama's calls have none."""
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            numbered = enumerate(message["tool_calls"])
            calls = [{**call, "id": call.get("id") or f"call_{place}_{index}"} for index, call in numbered]
            message = {**message, "tool_calls": calls}
        yield message


def _paired(callers: Sequence[Json], results: Sequence[Json]) -> Iterator[Json]:
    """A result answers the call with its id. One with no id answers the first open call of its tool, or of any."""
    calls = [call for caller in callers for call in caller["tool_calls"]]
    answers: dict[int, Json] = {}
    for call_key, result_key in (
        (lambda call: call["id"], lambda result: result.get("tool_call_id")),
        (lambda call: call["function"]["name"], lambda result: "tool_call_id" not in result and result.get("name")),
        (lambda _: False, lambda result: "tool_call_id" in result),
    ):
        open_calls = collections.defaultdict[object, collections.deque[Json]](collections.deque)
        for call in calls:
            if id(call) not in answers:
                open_calls[call_key(call)].append(call)
        unmatched = []
        for result in results:
            if candidates := open_calls[result_key(result)]:
                call = candidates.popleft()
                answers[id(call)] = {**result, "tool_call_id": call["id"]}
            else:
                unmatched.append(result)
        results = unmatched
    for caller in callers:
        # A call that has no result goes last, or it would seem to have the next one's.
        ordered = sorted(caller["tool_calls"], key=lambda call: id(call) not in answers)
        yield {**caller, "tool_calls": ordered}
        yield from (answers[id(call)] for call in ordered if id(call) in answers)
    yield from ({"tool_call_id": "unknown", **result} for result in results)


def with_one_call_in_each(messages: Sequence[Json]) -> Iterator[Json]:
    """For a template that takes no message with several, which another model may have written."""
    for message in messages:
        first, *others = message.get("tool_calls") or [None]
        yield {**message, "tool_calls": [first]} if others else message
        yield from ({"role": "assistant", "content": "", "tool_calls": [call]} for call in others)


def with_short_ids(messages: Sequence[Json]) -> Iterator[Json]:
    """Mistral's templates refuse an id that is not nine letters and digits."""

    def short(given: str) -> str:
        return given if _SHORT_ID.fullmatch(given) else hashlib.sha256(given.encode()).hexdigest()[:9]

    for message in messages:
        if "tool_calls" in message:
            message = {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
        if "tool_call_id" in message:
            message = {**message, "tool_call_id": short(message["tool_call_id"])}
        yield message


def with_users_messages_joined(messages: Sequence[Json]) -> Iterator[Json]:
    """For a template that insists that roles alternate. Codex opens each conversation with two of the user's."""
    for role, group in itertools.groupby(messages, lambda each: each["role"]):
        run = list(group)
        yield from [{**run[0], "content": "\n\n".join(each["content"] for each in run)}] if role == "user" else run


def without_billing_header(messages: Sequence[Json]) -> list[Json]:
    """Claude Code opens its system prompt with a line for Anthropic's accounts, which has a hash that changes."""
    return [
        {**each, "content": _BILLING_HEADER.sub("", each["content"])} if each["role"] == "system" else each
        for each in messages
    ]


def with_one_system_message(messages: Sequence[Json]) -> list[Json]:
    """Joins the system messages at the start into one. Later ones become part of a neighbour."""
    leading = list(itertools.takewhile(lambda each: each["role"] == "system", messages))
    joined = [{**leading[0], "content": "\n\n".join(each["content"] for each in leading)}] if leading else []
    return joined + without_system_messages(messages[len(leading) :])


def without_system_messages(messages: Sequence[Json]) -> list[Json]:
    """Adds each system message to the user's message or the result next to it.

    Its text stays in its place. At the start of the prompt, each new one would make all that follows be computed again.
    """
    shown: list[Json] = []
    was_system = False
    for message in messages:
        is_system, before = message["role"] == "system", shown[-1]["role"] if shown else None
        if is_system and before in ("user", "tool"):
            shown[-1] = {**shown[-1], "content": f"{shown[-1]['content']}\n\n{message['content']}"}
        elif was_system and before == message["role"] == "user":
            shown[-1] = {**message, "content": f"{shown[-1]['content']}\n\n{message['content']}"}
        else:
            shown.append({**message, "role": "user"} if is_system else message)
        was_system = is_system
    return shown
