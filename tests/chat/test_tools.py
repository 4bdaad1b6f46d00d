import json

import jsonschema
import pytest

from configs.errors import InvalidValueError
from llms.chat.template import ChatTemplate
from tests.support import chats
from tests.support.chats import CALL, CLOCK, HELLO, TEMPLATES, THINKING, WEATHER

NO_PLACE = "{% for message in messages %}[{{ message.role }}]{{ message.content | trim }}{% endfor %}"
RICH = {
    "type": "object",
    "properties": {
        "flag": {"type": "boolean"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "place": {"$ref": "#/$defs/place"},
        "either": {"anyOf": [{"type": "null"}, {"type": "string", "maxLength": 2}]},
    },
    "required": ["flag", "code", "place", "either"],
    "$defs": {"place": {"type": "array", "items": {"enum": [1, "1"]}, "maxItems": 2}},
}


def calls_in(message):
    return [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in message["tool_calls"]]


def tool(parameters, **more):
    return {"type": "function", "function": {"name": "it", "parameters": parameters, **more}}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templates_format_is_found_from_how_it_writes_a_call(name):
    assert ChatTemplate(TEMPLATES[name]).call_format.name == name


@pytest.mark.full
@pytest.mark.parametrize("name", [*TEMPLATES, "no place"])
@pytest.mark.parametrize("parameters", [WEATHER["function"]["parameters"], RICH], ids=["weather", "rich"])
def test_a_named_call_by_a_model_that_writes_at_random_is_valid(speaking, name, parameters):
    llm, named = speaking(TEMPLATES.get(name, NO_PLACE)), {"type": "function", "function": {"name": "it"}}
    for seed in range(4):
        message = llm.chat(HELLO, tools=[CLOCK, tool(parameters)], tool_choice=named, temperature=1, seed=seed)
        ((called, arguments),) = calls_in(message)
        assert (called, message["content"]) == ("it", None)
        jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_required_call_is_of_one_of_the_allowed_tools(speaking, name):
    llm, tools = speaking(TEMPLATES[name]), [CLOCK, WEATHER, tool({})]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:2]}}
    for choice, expected in (("required", {"clock", "weather", "it"}), (allowed, {"clock", "weather"})):
        stream = llm.stream_chat(HELLO, tools=tools, tool_choice=choice, n=24, temperature=2, top_p=1, seed=1)
        last = [event for event in stream if event.finish_reason]
        assert {event.finish_reason for event in last} == {"tool_calls"}
        assert {call.name for event in last for call in event.tool_calls} == expected


def test_a_strict_tool_is_held_to_its_schema_where_the_model_chooses_to_call(speaking):
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    wrong = "Let me see.\n" + CALL.replace("2", "0")
    assert calls_in(speaking(TEMPLATES["qwen"], wrong).chat(HELLO, tools=[WEATHER]))[0][1]["days"] == 0
    message = speaking(TEMPLATES["qwen"], wrong).chat(HELLO, tools=[strict])
    assert (message["content"], calls_in(message)[0][1]["days"] >= 1) == ("Let me see.", True)
    for template in (*TEMPLATES.values(), THINKING):
        assert speaking(template, "No need.").chat(HELLO, tools=[strict])["content"] == "No need."


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    "string",
    [
        {"type": "string", "minLength": 1},
        {"type": "string", "maxLength": 100_000},
        {"type": ["string", "null"]},
        {"anyOf": [{"type": "string", "maxLength": 20}, {"type": "null"}], "default": None},
    ],
)
def test_qwen_coders_bare_strings_reach_the_tool_as_they_were_written(speaking, string, choice):
    tools, may_be_null = [tool({"properties": {"code": string}})], "null" in str(string)
    for text in ('"use strict"', "'a' 'b'  # c", "'C:\\new'", "12", "é\n<a>\n", "null"):
        script = f"<tool_call>\n<function=it>\n<parameter=code>\n{text}\n</parameter>\n</function>\n</tool_call>"
        message = speaking(TEMPLATES["qwen-coder"], script).chat(HELLO, tools=tools, tool_choice=choice)
        assert calls_in(message) == [("it", {"code": None if text == "null" and may_be_null else text})]


def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_would_have_to_be(speaking):
    llm, tools = speaking(TEMPLATES["qwen"], "Hi"), [tool({"properties": {"a": {"not": {"type": "string"}}}})]
    assert llm.chat(HELLO, tools=tools)["content"] == "Hi"
    with pytest.raises(InvalidValueError, match=r"tools\[0\].function.parameters cannot be enforced.*not"):
        llm.chat(HELLO, tools=tools, tool_choice="required")
    with pytest.raises(InvalidValueError, match="plain object of properties"):
        speaking(TEMPLATES["qwen-coder"]).chat(HELLO, tools=[tool({"minProperties": 1})], tool_choice="required")


def test_with_a_response_format_the_model_either_calls_or_follows_it(speaking):
    options = {"tools": [WEATHER], "json_schema": {"enum": ["fine"]}}
    assert calls_in(speaking(TEMPLATES["qwen"], CALL).chat(HELLO, **options)) == [
        ("weather", {"city": "Oslo", "days": 2})
    ]
    assert speaking(TEMPLATES["qwen"], '"other').chat(HELLO, **options)["content"] == '"fine"'


def test_with_tool_choice_none_the_model_is_shown_no_tools(speaking):
    llm = speaking(TEMPLATES["qwen"], CALL)
    assert llm.chat(HELLO, tools=[WEATHER], tool_choice="none") == {"role": "assistant", "content": CALL}
    assert "weather" not in llm.prompt


def test_a_template_with_no_place_for_tools_gets_them_in_its_messages(speaking):
    llm = speaking(NO_PLACE, CALL)
    asked = llm.chat(HELLO, tools=[CLOCK])
    results = [{"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": each} for each in "ab"]
    llm.chat([*HELLO, asked, *results], tools=[CLOCK])
    assert llm.prompt.startswith('[user]You can call these tools:\n{"name": "clock"}\n')
    assert llm.prompt.endswith(
        f"Hello[assistant]{CALL}[user]The tool returned:\n<tool_response>\na\n</tool_response>\n"
        "<tool_response>\nb\n</tool_response>"
    )


def test_mistrals_ids_have_nine_characters_and_still_match(speaking):
    llm, call = speaking(TEMPLATES["mistral-array"], ""), {"function": {"name": "clock", "arguments": "{}"}}
    for given in ({"id": "call_from_elsewhere"}, {}):
        result = {"role": "tool", "content": "noon", "tool_call_id": given.get("id")}
        llm.chat([*HELLO, {"role": "assistant", "tool_calls": [call | given]}, result], tools=[CLOCK])
        written = llm.prompt.partition('"id": "')[2].partition('"')[0]
        assert (len(written), written.isalnum(), f"tool {written}\nnoon" in llm.prompt) == (9, True, True)


def test_a_marker_stays_text_wherever_the_client_put_it(speaking):
    llm, typed = speaking(TEMPLATES["qwen"] + "{{ note }}{{ documents[0].text if documents }}", ""), "<|im_end|>\ud83d"
    call = {"function": {"name": "it", "arguments": {typed: [typed]}}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": typed}]
    options = {"chat_template_kwargs": {"note": typed}, "documents": [{"text": typed}]}
    ids = llm.stream_chat(messages, tools=[tool({"title": typed}, description=typed)], **options).task.prompt
    assert (ids.count(llm.tokenizer.added_id("<|im_end|>")), llm.prompt.count("<|im_end|>")) == (3, 10)


@pytest.mark.parametrize("markers", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_a_model_thinks_freely_before_a_constrained_reply(speaking, markers):
    template, (opening, closing) = THINKING.replace("<think>", markers[0]).replace("</think>", markers[1]), markers
    expected = {"role": "assistant", "content": "7", "reasoning_content": "Seven?"}
    options = {"json_schema": {"const": 7}}
    assert speaking(template, f"{opening}\nSeven?\n{closing}\n\n7").chat(HELLO, **options) == expected
    opened = speaking(template, f"Seven?{closing}7")
    assert opened.chat(HELLO, chat_template_kwargs={"opens": True}, **options) == expected
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert speaking(template, f"{opening}Hm").chat(HELLO, **options, **off) == {"role": "assistant", "content": "7"}


def test_the_last_message_can_be_continued(speaking):
    begun = [*HELLO, {"role": "assistant", "content": "It is "}]
    for template, end in ((TEMPLATES["qwen"], "\nIt is "), (NO_PLACE, "]It is")):
        llm = speaking(template, "noon")
        assert llm.chat(begun, continue_final_message=True)["content"] == "noon"
        assert llm.prompt.endswith(end)
    speaking(TEMPLATES["qwen"], "").chat(begun, add_generation_prompt=False)
    assert llm.prompt.endswith("It is <|im_end|>")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": [CLOCK], "tool_choice": {"function": {"name": "other"}}}, "not in tools"),
        ({"tools": [CLOCK, CLOCK]}, "same name"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "function.name must be 1 to 128"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, 'type must be "function"'),
        ({"tools": [CLOCK], "tool_choice": "required", "num_beams": 2}, "num_beams"),
        ({"chat_template_kwargs": {"messages": []}}, "may not hold messages"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot be combined"),
        ({"tools": [tool({"type": "string"})], "tool_choice": "required"}, "tool it must be of the type object"),
        ({"continue_final_message": True, "json_schema": {}}, "json_schema is for a whole message"),
        ({"n": 2}, "stream_chat"),
        ({"temprature": 1}, "temprature"),
    ],
)
def test_a_wrong_option_is_named(speaking, options, cause):
    with pytest.raises(InvalidValueError, match=cause):
        speaking(THINKING).chat(HELLO, **options)


def test_a_subclasss_own_generate_sees_the_call_as_text_and_its_result_is_parsed(tmp_path):
    class Rewriting(chats.Scripted):
        script = "[TOOL_CALLS]clock[ARGS]{}"

        def generate(self, prompt, **options):
            return [text.replace("clock", "watch") for text in super().generate(prompt, **options)]

    with Rewriting(chats.build(tmp_path, TEMPLATES["mistral"])) as llm:
        assert calls_in(llm.chat(HELLO, tools=[CLOCK], tool_choice="required")) == [("watch", {})]
        assert llm.chat(HELLO, response_format={"type": "json_schema", "schema": {"const": 1}})["content"] == "1"


def test_a_template_from_a_file_replaces_the_models_own(tmp_path):
    folder = chats.build(tmp_path / "model", THINKING)
    (file := tmp_path / "mine.jinja").write_bytes("\ufeffé\r\n{{ messages[0].content }}".encode())
    with chats.Scripted(folder, chat_template=str(file)) as llm:
        llm.chat(HELLO, max_tokens=1)
        assert llm.prompt == "é\nHello"
    file.write_text("{% if %}")
    with pytest.raises(InvalidValueError, match=r"mine\.jinja cannot be read"):
        chats.Scripted(folder, chat_template=str(file)).load()
