import contextlib
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.chat import ChatOptions
from llms.chat import harmony, keyed_calls
from llms.chat.calls import FORMATS
from llms.chat.parsing import EventParser, in_order
from llms.chat.template import Thinking
from llms.chat.turn import Turn
from llms.engine.task import Event, ToolCall, join_events
from tests.support.chats import CLOCK, WEATHER

BY_NAME = {each.name: each for each in (*FORMATS, *keyed_calls.FORMATS, harmony.CALLS)}
PARIS = [("weather", {"city": "Paris", "days": 2})]
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris", "days": 2}}\n</tool_call>'


def tagged(**arguments):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


def events_of(pieces, form="qwen", is_thinking=False, finish="stop", **options):
    chat = ChatOptions.read({"tools": [WEATHER, CLOCK]} | options)
    thinking = Thinking("<think>", "</think>")
    turn = Turn(options=chat, call_format=BY_NAME[form], thinking=thinking, is_thinking=is_thinking)
    parser = EventParser(turn, follows_schema=lambda *_: False)
    return [*(parser(Event(0, each)) for each in pieces), parser(Event(0, finish_reason=finish))]


def streamed(events):
    """The id, the name and the joined arguments of each call that these events have begun."""
    begun, last_kind = [], None
    for kind, part in (each for event in events for each in in_order(event)):
        if kind == "call":
            assert part.is_first or last_kind == "call"
            begun += [[part.id, part.name, ""]] if part.is_first else []
            assert (part.index, part.id) == (len(begun) - 1, begun[-1][0])
            begun[-1][2] += part.arguments
        last_kind = kind
    return begun


def parse(*arguments, **options):
    """Also checks that the streamed calls whose arguments are JSON are just the reply's calls."""
    (whole,) = join_events(events := events_of(*arguments, **options))
    sent = []
    for call_id, name, text in streamed(events):
        with contextlib.suppress(ValueError):
            sent.append(ToolCall(call_id, name, json.loads(text)))
    assert tuple(sent) == whole.tool_calls
    return whole.reasoning, whole.text, [(each.name, each.arguments) for each in whole.tool_calls], whole.finish_reason


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        ("qwen", f"I will look.\n\n{QWEN_CALL}\n{QWEN_CALL}\n", "I will look.", PARIS * 2),
        ("qwen", QWEN_CALL.removesuffix("</tool_call>"), "", PARIS),
        ("qwen", '<tool_call>{"name": "clock"}</tool_call> Done.', " Done.", [("clock", {})]),
        ("qwen", '<tool_call>{"name": "x", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("x", {"a": 1})]),
        ("qwen", '<tool_call>{"name": "x", "arguments": {"a": "</tool_call>"}}', "", [("x", {"a": "</tool_call>"})]),
        ("qwen-coder", tagged(city="Paris", days=2), "", PARIS),
        ("qwen-coder", tagged(city="75001", days="soon"), "", [("weather", {"city": "75001", "days": "soon"})]),
        ("qwen-coder", tagged(city="  a\n</parameter> b\n"), "", [("weather", {"city": "  a\n</parameter> b\n"})]),
        ("qwen-coder", tagged(more="{'a': True}", no="NaN"), "", [("weather", {"more": {"a": True}, "no": "NaN"})]),
        ("llama3", '\n{"name": "weather", "parameters": {"city": "Paris", "days": 2}}', "", PARIS),
        ("mistral", "Hm.[TOOL_CALLS]clock[ARGS]{}[TOOL_CALLS]clock[CALL_ID]a1[ARGS]{}", "Hm.", [("clock", {})] * 2),
        ("mistral-array", '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "a"}]', "", [("clock", {})]),
    ],
)
def test_a_call_is_read_whole_or_a_character_at_a_time(form, reply, text, calls):
    assert parse([reply], form) == parse(reply, form) == ("", text, calls, "tool_calls")


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("qwen", "  Write <tool_call> to call one. \n"),
        ("qwen", QWEN_CALL[:40]),
        ("qwen", '<tool_call>{"name": "x", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "x", "arguments": [1]}</tool_call>'),
        ("qwen", "<tool_call>" + "[" * 5000),
        ("qwen-coder", tagged(city="Paris")[:50]),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", 'Like so: {"name": "clock", "parameters": {}}'),
        ("mistral-array", "[TOOL_CALLS][]"),
        ("qwen", "<thin"),
        ("qwen", "First <think>a</think> b"),
    ],
)
def test_what_is_no_whole_call_stays_text(form, reply):
    assert parse([reply], form) == parse(reply, form) == ("", reply, [], "stop")


def test_thinking_is_set_apart_and_hides_the_calls_in_it():
    reply = f"<think>\nPerhaps {QWEN_CALL}\n\nNo.\n</think>\n\n  Yes."
    thought = f"Perhaps {QWEN_CALL}\n\nNo."
    assert parse(reply) == parse(reply.removeprefix("<think>"), is_thinking=True) == (thought, "  Yes.", [], "stop")
    assert parse(reply, include_reasoning=False)[:2] == ("", "  Yes.")
    assert parse(reply, reasoning_format="none") == parse([reply], reasoning_format="none") == ("", reply, [], "stop")
    assert parse("<think>cut </thi", finish="length") == ("cut </thi", "", [], "length")


def test_a_reply_that_is_cut_off_says_so_and_keeps_its_whole_calls():
    assert parse([QWEN_CALL, "<tool_call>{"], finish="length") == ("", "<tool_call>{", PARIS, "length")


def test_only_the_first_call_counts_where_one_is_allowed():
    assert parse([QWEN_CALL * 2], parallel_tool_calls=False)[2] == PARIS
    assert parse(['{"name": "clock", "parameters": {}}; ' * 2], "llama3")[2] == [("clock", {})]


def test_text_streams_until_a_call_may_have_begun():
    turn = Turn(
        options=ChatOptions.read({"tools": [CLOCK]}), call_format=BY_NAME["qwen"], thinking=None, is_thinking=False
    )
    for pieces, sent in (
        (["a <", "b> {", "\n<func", "tion="], ["a", " <b> {", "", ""]),
        (["{", '"ag', 'e": 1'], ["", '{"ag', 'e": 1']),
    ):
        parser = EventParser(turn, follows_schema=lambda *_: False)
        assert [parser(Event(0, each)).text for each in pieces] == sent


CODE = 'if a < b:\n\tprint("<p>é😀</p>", {1: [2]})  # `C:\\new`\n' * 2 + "end"
WRITE = {"days": 2, "city": CODE}
WRITE_JSON = json.dumps(WRITE, indent=1)
WRITES = {
    "qwen": f'<tool_call>\n{{"name": "weather", "arguments": {WRITE_JSON}}}\n</tool_call>',
    "qwen-coder": tagged(**WRITE),
    "llama3": f'{{"name": "weather", "parameters": {WRITE_JSON}}}',
    "mistral": f"[TOOL_CALLS]weather[ARGS]{WRITE_JSON}",
    "mistral-array": f'[TOOL_CALLS][{{"name": "weather", "arguments": {WRITE_JSON}}}]',
    "gemma4": f'<|tool_call>call:weather{{days:2,city:<|"|>{CODE}<|"|>}}<tool_call|>',
    "glm": "<tool_call>weather<arg_key>days</arg_key><arg_value>2</arg_value>"
    f"<arg_key>city</arg_key><arg_value>{CODE}</arg_value></tool_call>",
    "harmony": f"{harmony.CALLS.opening}weather<|message|>{WRITE_JSON}",
}


@pytest.mark.parametrize("form", BY_NAME)
def test_arguments_stream_as_they_are_written(form):
    count = 1 if form in ("llama3", "harmony", "mistral-array") else 2
    reply = "\n".join([WRITES[form]] * count)
    events = events_of(reply, form, tool_choice="required" if form == "llama3" else "auto")
    whole = json.dumps(WRITE, ensure_ascii=False)
    assert [each[1:] for each in streamed(events)] == [["weather", whole]] * count
    assert [each[2] for each in streamed(events[: reply.rindex("end") + 3])] == [*[whole] * (count - 1), whole[:-2]]
    assert sum(len(event.call_parts) for event in events) > count * len(CODE) / 2
    assert parse(reply, form, parallel_tool_calls=False)[2] == [("weather", WRITE)]


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("qwen", f"```\n{QWEN_CALL}"),
        ("qwen", f"Write `{QWEN_CALL}"),
        ("qwen", f"<think>{QWEN_CALL}"),
        ("llama3", WRITES["llama3"]),
        ("qwen-coder", tagged(days=12, more=[1, "a"], city="null")),
    ],
)
def test_nothing_streams_that_later_text_could_change(form, reply):
    assert streamed(events_of(reply, form)[:-1]) == []


def test_a_call_that_is_cut_off_never_ends_and_its_text_is_kept():
    reply = QWEN_CALL[: QWEN_CALL.index("is")]
    assert [each[2] for each in streamed(events_of(reply, finish="length"))] == ['{"city": "Par']
    assert parse(reply, finish="length") == ("", reply, [], "length")


_BARE = '{"name": "clock", "arguments": {}}'
_CALLS = [
    *(QWEN_CALL, tagged(days=1), tagged(days=1).removeprefix("<tool_call>\n"), _BARE, f"[{_BARE}]", "clock[ARGS]{}"),
    *(*WRITES.values(), QWEN_CALL[:52], QWEN_CALL.replace("days", "city"), tagged(city="Paris")[:50]),
    tagged(city="a", days=1).replace("</parameter>\n", "", 1),
]
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "[TOOL_CALLS]"]
_PROSE = ["\n", " ", "a", "<", "{", "[", "]", "`", "\n```\n", "<function=", '{"name": "Ada"}', "<parameter=city>"]


def texts_of(pieces):
    return st.lists(st.sampled_from(pieces), max_size=10).map("".join)


def cut(text, places):
    return [text[start:stop] for start, stop in itertools.pairwise([0, *sorted(places), None])]


@settings(max_examples=300, derandomize=True)
@given(
    text=texts_of([*_CALLS, *_MARKERS, *_PROSE]),
    cuts=st.sets(st.integers(0, 300)),
    case=st.fixed_dictionaries(
        {
            "form": st.sampled_from(list(BY_NAME)),
            "is_thinking": st.booleans(),
            "finish": st.sampled_from(["stop", "length"]),
            "reasoning_format": st.sampled_from(["auto", "none"]),
        }
    ),
)
def test_the_pieces_in_which_a_reply_comes_do_not_matter(text, cuts, case):
    assert parse(cut(text, cuts), **case) == parse([text], **case) == parse(text, **case)


@settings(max_examples=200, derandomize=True)
@given(
    prose=texts_of(_PROSE),
    code=texts_of([*_CALLS, *_MARKERS, "\n", "a"]),
    cuts=st.sets(st.integers(0, 300)),
    form=st.sampled_from(list(BY_NAME)),
)
def test_prose_and_whatever_a_code_block_shows_stay_unchanged(prose, code, cuts, form):
    for text in (prose, f"```xml\n{code}\n```\n{prose}"):
        assert parse(cut(text, cuts), form) == ("", text, [], "stop")
