"""An editor's chat, through a real `tabstop lsp`."""

import json

import pytest

from tests.lsp.forked import ForkedEditor
from tests.support.projects import SHAPES, write_files
from tests.support.waiting import wait_until

CHUNKS = [{"choices": [{"delta": {"content": text}}]} for text in ("Größe\u2028", "😀")]
EVENTS = "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in CHUNKS)


@pytest.fixture
def editor(root, recorder):
    recorder.reply = (200, f"{EVENTS}data: [DONE]\n\n")
    write_files(root, {".gitignore": "ignored*\n"})
    options = {"exclude": ["off*"], "languages": {"go": False}}
    with ForkedEditor(
        root, "--url", recorder.url, env={"TABSTOP_API_KEY": "k" * 20}, initializationOptions=options
    ) as it:
        yield it


def ask(editor, text, **fields):
    body = json.dumps({"messages": [{"role": "user", "content": text}], **fields})
    return editor.request("tabstop/chat", body=body, partialResultToken="chat")


def refusal(editor, text):
    return editor.answer(ask(editor, text)).get("error", {}).get("message", "")


def chats(recorder):
    return [each for each in recorder.posts if each["url"] == "/v1/chat/completions"]


def test_a_chat_is_passed_on_as_it_is_and_its_reply_streams_back(editor, recorder):
    tools = [{"parameters": {"$defs": {"class": {}}, "jsonrpc": None}}]
    assert editor.answer(ask(editor, "Hello", tools=tools))["result"] is None
    assert [each["value"] for each in editor.sent("$/progress") if each["token"] == "chat"] == CHUNKS
    (sent,) = chats(recorder)
    assert (sent["tools"], sent["stream"], sent["authorization"]) == (tools, True, "Bearer " + "k" * 20)

    failure = '{"error": {"message": "Too long."}}'
    for recorder.reply in ((400, failure), (200, f"{EVENTS}data: {failure}\n\n")):
        assert "Too long." in refusal(editor, "Hello")
    assert "body must be" in editor.answer(editor.request("tabstop/chat", body="[]"))["error"]["message"]

    for able, listed in (([], []), (["tools"], [{"id": "coder", "contextLength": None}])):
        recorder.reply = (200, json.dumps({"capabilities": able}))
        assert editor.answer(editor.request("tabstop/chatModels"))["result"] == listed

    recorder.may_answer.clear()
    number = ask(editor, "Never mind")
    wait_until(lambda: "Never mind" in str(recorder.posts))
    editor.notify("$/cancelRequest", id=number)
    assert editor.answer(number)["error"]["code"] == -32800


def test_a_program_that_takes_the_port_just_before_a_chat_gets_none_of_it(editor, recorder):
    class TakenAfterHealth(list):
        def append(self, request):
            recorder.title = "another" if request[0] == "/health" else recorder.title

    recorder.hangs_up = True
    assert not refusal(editor, "Hello")
    recorder.gets = TakenAfterHealth()
    assert "not tabstop" in refusal(editor, "Hello again")
    assert len(chats(recorder)) == 1


def test_a_chat_with_what_may_not_be_sent_is_refused(editor, recorder):
    for name, language in ((".env", "x"), ("ignored.py", "python"), ("off.py", "python"), ("a.go", "go")):
        editor.open(name, text := f"setting_of_{name} = 1\r\n", language)
        assert f"It quotes {name}," in refusal(editor, f"Explain:\n1: {text.strip()}\n")
    assert "a key or a password" in refusal(editor, "AKIA" + "A1" * 8)
    editor.run("tabstop.pause")
    assert "paused" in refusal(editor, "Hello")
    assert not chats(recorder)

    editor.run("tabstop.resume")
    editor.open("README.md", prose := "Prose gets no suggestions, but may be asked about.", "markdown")
    editor.open("ignored_too.py", SHAPES + "a_line_of_its_own = 1\n")
    assert not refusal(editor, f"{prose}\n{SHAPES.splitlines()[3]}")
