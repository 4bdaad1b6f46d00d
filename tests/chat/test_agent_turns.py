"""An agent's turn costs only what is new, whatever its client or the template does to the conversation."""

import argparse
import json
from pathlib import Path
from unittest import mock

import pytest

from configs.chat import ChatOptions
from configs.generation import GenerationOptions
from configs.request import Request
from llms import LLM
from llms.chat.template import ChatTemplate
from llms.engine.drafting import Drafter
from tests.chat.test_history import PLAIN, prompt_of
from tests.chat.test_real_templates import FORMATS, published
from tests.support import agents, chats, checkpoints, vocabularies
from tests.support.chats import CLOCK, HELLO, TEMPLATES, WEATHER

LINES = Path(argparse.__file__).read_text().splitlines()
TEXT = {"type": "string"}
EDIT_FIELDS = {"path": TEXT, "edits": {"type": "array"}, "all": {"type": "boolean", "default": False}}
EDIT = {"type": "function", "function": {"name": "edit", "parameters": {"type": "object", "properties": EDIT_FIELDS}}}
# As Qwen3's does, it shows only the thinking since the user's last message.
FORGETFUL = TEMPLATES["qwen"].replace(
    "{{ message.content }}",
    "{% if message.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content | trim }}",
)
HOISTING = "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | join }}" + PLAIN.replace(
    "in messages", "in messages if message.role != 'system'"
)


def said(role, text):
    return {"role": role, "content": text}


def step(number):
    call = {"id": f"abcdefgh{number}", "type": "function", "function": {"name": "clock", "arguments": {}}}
    asked = {"role": "assistant", "content": "", "reasoning_content": f"Thought {number}.", "tool_calls": [call]}
    return [asked, {"role": "tool", "tool_call_id": call["id"], "content": f"Result {number}.\n"}]


def assert_each_prompt_goes_on_from_the_last(source):
    """The last text that the client added must still stand where it stood."""
    turns = [
        [said("system", "Rules."), said("user", "Begin."), said("system", "Folder.")],
        [*step(1), said("system", "Tokens left: 9.")],
        step(2),
        [said("assistant", "Done."), said("user", "More.")],
        [*step(3), said("user", "Also.")],
        step(4),
        [said("assistant", "Done."), said("system", "Tokens left: 5."), said("user", "Thanks.")],
    ]
    template, messages, kept = ChatTemplate(source), [], ""
    for added in turns:
        messages += added
        prompt = template.render(messages, [CLOCK], {"add_generation_prompt": True, "bos_token": "", "eos_token": ""})
        assert prompt.startswith(kept)
        assert all(each["content"].strip() in prompt for each in messages)
        assert "\ufdd2" not in prompt
        last = added[-1]["content"].strip()
        kept = prompt[: prompt.rindex(last) + len(last)]


@pytest.mark.parametrize(
    "source",
    [
        FORGETFUL,
        HOISTING,
        PLAIN.replace("[", "{{ raise_exception('One') if message.role == 'system' and not loop.first }}[", 1),
        PLAIN.replace("[", "{{ raise_exception('None') if message.role == 'system' }}[", 1),
    ],
    ids=["drops thinking", "moves system messages", "refuses a second", "refuses any"],
)
def test_late_system_messages_and_a_users_next_message_leave_the_prompts_start_alone(source):
    assert_each_prompt_goes_on_from_the_last(source)


@pytest.mark.full
@pytest.mark.parametrize("name", [*FORMATS, "qwen3_5_nothink", "qwen3_6", "gemma3", "deepseekv3", "smollm2"])
def test_that_holds_for_published_templates(name):
    assert_each_prompt_goes_on_from_the_last(published(name))


def test_the_template_may_drop_earlier_thinking_on_request(speaking):
    llm, messages = speaking(FORGETFUL, ""), [*HELLO, *step(1), said("assistant", "Done."), *HELLO]
    kept = prompt_of(llm, messages, tools=[CLOCK])
    dropped = prompt_of(llm, messages, tools=[CLOCK], chat_template_kwargs={"preserve_thinking": False})
    assert kept != dropped == kept.replace("<think>Thought 1.</think>", "")


def test_the_billing_header_and_the_order_of_tools_change_nothing(speaking):
    llm = speaking(TEMPLATES["qwen"], "")
    header = "x-anthropic-billing-header: cc_version=2.1.358.9d0; cc_entrypoint=cli; cch=5f2e1;"
    parts = [{"type": "text", "text": each} for each in (header, "Be brief; be kind.")]
    clean = prompt_of(llm, [said("system", "Be brief; be kind."), *HELLO], tools=[CLOCK, WEATHER])
    assert prompt_of(llm, [said("system", parts), *HELLO], tools=[WEATHER, CLOCK]) == clean


def test_a_call_that_comes_back_sorted_and_with_defaults_is_shown_as_it_was_written(speaking):
    written = {"path": "a.py", "edits": [{"old": "x", "new": "y"}]}
    call = f"<tool_call>\n{json.dumps({'name': 'edit', 'arguments': written})}\n</tool_call>"
    llm = speaking(TEMPLATES["qwen"], call)
    (made,) = list(llm.stream_chat(HELLO, tools=[EDIT]))[-1].tool_calls
    first, llm.script = llm.prompt, ""

    def shown(arguments):
        function = {"name": "edit", "arguments": json.dumps(arguments, sort_keys=True)}
        asked = {"role": "assistant", "tool_calls": [{"id": made.id, "function": function}]}
        return prompt_of(llm, [*HELLO, asked, said("tool", "Saved.")], tools=[EDIT])

    assert shown(written | {"all": False}).startswith(first + call)
    changed = written | {"path": "b.py", "all": True}
    assert json.dumps(changed) in shown(changed)


def test_the_order_of_a_calls_keys_is_kept_for_its_own_salt_and_within_a_limit(speaking, monkeypatch):
    monkeypatch.setattr("llms.chat.written_calls._MOST_ENTRIES", 30)
    llm = speaking(TEMPLATES["qwen"], "")

    def write(**arguments):
        llm.script = agents.call("edit", **arguments)
        (made,) = list(llm.stream_chat(HELLO, tools=[EDIT], cache_salt="mine"))[-1].tool_calls
        llm.script = ""
        return made.id

    def is_restored(call_id, salt):
        function = {"name": "edit", "arguments": {"edits": [], "path": "a"}}
        asked = {"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]}
        return '{"path": "a", "edits": []}' in prompt_of(llm, [*HELLO, asked], tools=[EDIT], cache_salt=salt)

    first = write(path="a", edits=[])
    assert (is_restored(first, "mine"), is_restored(first, "another")) == (True, False)
    second = write(path="a", edits=[1] * 26)
    assert (is_restored(first, "mine"), is_restored(second, "mine")) == (False, True)


def test_a_tools_definition_is_not_laid_out_again_for_each_earlier_run():
    laid_out, tool = [], {"type": "function", "function": {"name": "clock", "description": "Tells the time."}}
    template = ChatTemplate("{{ note(tools | string) if note }}" + FORGETFUL)
    messages = [each for number in range(5) for each in (*HELLO, *step(number))]
    assert "Thought 0." in template.render(messages, [tool], {"note": laid_out.append})
    assert sum("Tells the time." in each for each in laid_out) == 1


@pytest.mark.parametrize("numbered", ["{}", "{1:>6}\t{0}", "{1}: {0}", "{1:>5}→{0}", "{1} | {0}"])
@pytest.mark.parametrize("form", ["qwen", "tagged"])
def test_an_edit_is_drafted_from_the_file_that_a_tool_has_shown(speaking, form, numbered):
    tagged = TEMPLATES["qwen-coder"].replace("</function>", "{{ call.function.arguments.x }}</function>")
    llm, lines = speaking(tagged if form == "tagged" else TEMPLATES[form]), LINES[1410:1450]
    shown = "\n".join(numbered.format(line, number) for number, line in enumerate(lines, start=1))
    messages = (*HELLO, step(1)[0], step(1)[1] | {"content": shown})
    request = Request("", GenerationOptions(), messages=messages, chat=ChatOptions.read({"tools": [EDIT]}))
    task = llm.stream_from_engine(request).task
    quoted = "\n".join(lines[5:])
    reply = llm.tokenizer.encode(json.dumps(quoted) if form == "qwen" else quoted, markers=False)
    drafter, steps, at = Drafter(task.prompt, True, task.prediction), 0, 0
    while at < len(reply):
        for guess in [*drafter.draft(), None]:
            drafter.observe(reply[at : at + 1])
            at += 1
            if at == len(reply) or guess != reply[at - 1]:
                break
        steps += 1
    assert steps < 20 + len(reply) / 30


@pytest.mark.parametrize("name", ["qwen2", "qwen3.5", "gemma3"])
def test_side_requests_do_not_evict_the_conversation(tmp_path, name):
    tokenizer = vocabularies.byte_level(chats.SPECIAL, chats.UNFLAGGED)
    folder = checkpoints.build(name, tmp_path, tokenizer, max_position_embeddings=8192)
    with mock.patch("llms.backends.base._MOST_STATES", 16):  # as few as a large model has
        llm = LLM.from_pretrained(chats.with_template(folder, TEMPLATES["qwen"]))

    def usage(messages):
        return list(llm.stream_chat(messages, max_tokens=3, ignore_eos=True))[-1].usage

    with llm:
        conversation = [said("user", "\n".join(LINES[1400:1560]))]
        first = usage(conversation)
        for number in range(8):
            usage([said("system", f"{number}. Write a title."), said("user", "\n".join(LINES[100:108]))])
        # Claude Code asks what the user may say next, at the end of the conversation itself.
        forked = usage([*conversation, said("assistant", "Done."), said("user", "Suggest the next message.")])
        assert forked.cached_tokens > first.prompt_tokens - 20
        assert usage([*conversation, said("assistant", "Done."), *HELLO]).cached_tokens > first.prompt_tokens - 20
        assert llm.backend.state_count == (16 if name == "qwen3.5" else 0)
