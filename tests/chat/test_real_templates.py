"""Published templates, from the `trl` package. Each is its own oracle: the call that it writes must be read back."""

import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from llms.chat.template import ChatTemplate
from tests.support import extras
from tests.support.chats import HELLO

pytestmark = pytest.mark.full

FORMATS = {
    "qwen2_5": "qwen",
    "qwen3": "qwen",
    "qwen3_instruct_2507": "qwen",
    "qwen3_thinking_2507": "qwen",
    "qwen3_coder": "qwen-coder",
    "qwen3_5_think": "qwen-coder",
    "llama3_1": "llama3",
    "llama3_2": "llama3",
    "mistral_medium_3_5": "mistral",
    "gptoss": "harmony",
    "gemma4": "gemma4",
    "gemma4_v10": "gemma4",
    "glm4moe": "glm",
    "glm4_7": "glm",
    "glm5_3": "glm",
}
ARGUMENTS = {"path": "12", "text": 'def f():\n    return "é"\n', "lines": [1, 2], "force": True}
TYPES = {"path": "string", "text": "string", "lines": "array", "force": "boolean"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "save", "description": "Saves a file.", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "save", "arguments": ARGUMENTS}}
ASKED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "saved"}
END = "<|endoftext|>"


def published(name):
    return (extras.package("trl") / f"chat_templates/{name}.jinja").read_text()


def by_transformers(template, messages, **options):
    return render_jinja_template([messages], chat_template=template, bos_token=END, eos_token=END, **options)[0][0]


@pytest.mark.parametrize("name", FORMATS)
def test_a_round_trip_is_laid_out_as_transformers_does(speaking, name):
    llm = speaking(template := published(name), "")
    assert ChatTemplate(template).call_format.name == FORMATS[name]
    as_sent = ASKED | {"tool_calls": [CALL | {"function": {"name": "save", "arguments": json.dumps(ARGUMENTS)}}]}
    llm.chat([*HELLO, as_sent, RESULT], tools=TOOLS)
    assert llm.prompt == by_transformers(template, [*HELLO, ASKED, RESULT], tools=TOOLS, add_generation_prompt=True)
    llm.chat(begun := [*HELLO, {"role": "assistant", "content": "It is "}], continue_final_message=True)
    assert llm.prompt == by_transformers(template, begun, continue_final_message=True)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", FORMATS)
def test_the_call_that_a_template_writes_is_allowed_and_read_back(speaking, name, choice):
    template = published(name)
    prompt = by_transformers(template, HELLO, tools=TOOLS, add_generation_prompt=True)
    prompt = prompt.removesuffix("<|channel>thought\n<channel|>")  # Gemma's earlier turns lack this
    turn = by_transformers(template, [*HELLO, ASKED], tools=TOOLS).removeprefix(prompt)
    for end in ("<|im_end|>\n", "<|eot_id|>", "<|call|>", "<|tool_response>", END):
        turn = turn.removesuffix(end)
    events = list(speaking(template, turn).stream_chat(HELLO, tools=TOOLS, tool_choice=choice))
    assert [(each.name, each.arguments) for each in events[-1].tool_calls] == [("save", ARGUMENTS)]
    assert b"".join(token.bytes for event in events for token in event.tokens).decode() == turn + END


@pytest.mark.parametrize("name", [*FORMATS, "qwen3_coder_v2", "gemma", "gemma3", "mistral", "mistral_v3"])
def test_the_model_sees_all_of_an_agents_untidy_conversation(speaking, name):
    cut_off = {"id": "second", "function": {"name": "now", "arguments": '{"zone": "Cut off'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Use tabs."},
        *HELLO,
        ASKED | {"tool_calls": [CALL, cut_off]},
        {"role": "tool", "tool_call_id": "second", "content": "Bad arguments."},
        RESULT,
    ]
    llm = speaking(published(name), "")
    llm.chat(messages, tools=[*TOOLS, {"type": "function", "function": {"name": "now"}}])
    assert all(part in llm.prompt for part in ("Be brief.", "Use tabs.", "Cut off"))
    assert llm.prompt.rindex("saved") < llm.prompt.index("Bad arguments.")


@pytest.mark.parametrize("name", ["smollm2", "gemma", "gemma3", "mistral_v3", "phi4", "deepseek_r1_distill"])
def test_any_other_template_takes_a_round_trip_in_the_plain_form(speaking, name):
    llm = speaking(published(name), "")
    llm.chat([*HELLO, ASKED, RESULT], tools=TOOLS)
    assert all(part in llm.prompt for part in ("Saves a file.", '<tool_call>\n{"name": "save"', "saved"))
