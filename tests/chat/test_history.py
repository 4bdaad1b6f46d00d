"""Conversations as agents really send them."""

import pytest

from configs.errors import InvalidValueError
from tests.support.chats import CLOCK, HELLO, TEMPLATES, WEATHER
from tests.support.http import serving

PLAIN = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"


def asks(*ids, arguments="{}"):
    calls = [{"id": each, "function": {"name": f"tool_{each}", "arguments": arguments}} for each in ids]
    return {"role": "assistant", "tool_calls": calls}


def answers(name, by="tool_call_id"):
    return {"role": "tool", "content": f"result_{name}", by: name if by == "tool_call_id" else f"tool_{name}"}


def prompt_of(llm, messages, **options):
    llm.chat(messages, **options)
    return llm.prompt


@pytest.mark.parametrize("template", [TEMPLATES["qwen"], TEMPLATES["llama3"], PLAIN], ids=["own", "llama3", "plain"])
def test_results_in_any_order_are_shown_as_their_own_calls(speaking, template):
    llm = speaking(template, "")

    def shown(*messages):
        return prompt_of(llm, [*HELLO, *messages], tools=[CLOCK])

    for by in ("tool_call_id", "tool_name"):
        a, b = answers("a", by), answers("b", by)
        assert shown(asks("a", "b"), b, a) == shown(asks("a", "b"), a, b)
        assert llm.prompt.index("result_a") < llm.prompt.index("result_b")
        assert shown(asks("a"), asks("b"), b, a) == shown(asks("a"), a, asks("b"), b)
    first_has_none = shown(asks("a", "b"), answers("b"))
    if template != TEMPLATES["llama3"]:  # there each call has a turn, which its result follows
        assert first_has_none == shown(asks("b", "a"), answers("b"))


@pytest.mark.parametrize("arguments", ['{"path": "src/ma', "[1]", "src/ma"])
def test_a_chat_goes_on_after_a_call_whose_arguments_are_broken(speaking, arguments):
    messages = [*HELLO, asks("a", arguments=arguments), answers("a")]
    assert arguments[-6:] in prompt_of(speaking(TEMPLATES["qwen"], ""), messages, tools=[CLOCK])


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("", "[system]A[system]B[user]Hello[system]C"),
        (
            "{{ raise_exception('One only') if message.role == 'system' and not loop.first }}",
            "[system]A\n\nB[user]Hello\n\nC",
        ),
        (
            "{% if message.role == 'system' and not loop.first %}{% continue %}{% endif %}",
            "[system]A\n\nB[user]Hello\n\nC",
        ),
        ("{{ raise_exception('None') if message.role == 'system' }}", "[user]A\n\nB\n\nHello\n\nC"),
    ],
    ids=["takes all", "refuses a second", "drops a second", "refuses any"],
)
def test_the_model_sees_every_system_message(speaking, rule, expected):
    a, b, c = (
        {"role": role, "content": text} for role, text in zip(("system", "developer", "system"), "ABC", strict=True)
    )
    assert prompt_of(speaking(PLAIN.replace("[", f"{rule}[", 1), ""), [a, b, *HELLO, c]) == expected


def test_a_tool_needs_no_parameters_even_if_the_template_reads_them(speaking):
    reads = "{% for tool in tools or [] %}{{ tool.function.parameters.properties | length }}{% endfor %}"
    assert prompt_of(speaking(reads + TEMPLATES["qwen-coder"], ""), HELLO, tools=[CLOCK, WEATHER]).startswith("03")


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ({"tools": [CLOCK, {"type": "custom", "custom": {"name": "a"}}]}, "tools[1].type"),
        ({"tools": [CLOCK, {"function": {}}]}, "tools[1].function.name"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tools": [CLOCK, CLOCK]}, "tools[1].function.name"),
        ({"tools": [CLOCK, 5]}, "tools[1]"),
        (
            {"tools": [CLOCK, {"function": {"name": "a", "strict": True, "parameters": {"properties": 5}}}]},
            "tools[1].function.parameters",
        ),
        ({"tool_choice": {"allowed_tools": {"tools": []}}}, "tool_choice.allowed_tools.tools"),
        ({"messages": [*HELLO, {"role": "robot"}]}, "messages[1].role"),
        ({"messages": [{"role": "user", "content": [{"text": "a"}, {"type": "file"}]}]}, "messages[0].content[1].type"),
        ({"messages": [asks("a", arguments=5)]}, "messages[0].tool_calls[0].function.arguments"),
        ({"response_format": {"json_schema": {"schema": 5}}}, "response_format.json_schema.schema"),
    ],
)
def test_an_error_gives_the_fields_whole_path(speaking, given, path):
    with pytest.raises(InvalidValueError) as caught:
        speaking(TEMPLATES["qwen"], "").chat(**{"messages": HELLO} | given)
    assert caught.value.param == path
    assert str(caught.value).removeprefix("The length of ").startswith((f"{path} ", f"{path}: "))


def test_a_note_stands_for_an_image_in_a_result_but_not_in_a_question(speaking):
    parts = [{"type": "text", "text": "Saved. "}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    with serving(llm := speaking(TEMPLATES["qwen"], "Good.")) as client:
        client.ok("/v1/chat/completions", messages=[*HELLO, {"role": "tool", "content": parts}])
        assert "Saved. [An image was left out" in llm.prompt
        client.ok("/api/chat", messages=[*HELLO, {"role": "tool", "images": ["AAAA"]}], stream=False)
        assert "\n[An image was left out" in llm.prompt
        error = client.refused("/v1/chat/completions", messages=[{"role": "user", "content": parts}])
        assert error["param"] == "messages[0].content[1].type"


def test_the_users_messages_in_a_row_are_joined_only_for_a_template_that_refuses_them(speaking):
    strict = "{% if messages[1:2] and messages[1].role == 'user' %}{{ raise_exception('Alternate!') }}{% endif %}"
    assert prompt_of(speaking(strict + PLAIN, ""), HELLO * 2) == "[user]Hello\n\nHello"
    assert prompt_of(speaking(PLAIN, ""), HELLO * 2) == "[user]Hello[user]Hello"
