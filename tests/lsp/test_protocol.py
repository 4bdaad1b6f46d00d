"""A real `tabstop lsp`, between a scripted editor and a server that notes what it is sent."""

import pytest

from llms.lsp import DEFAULT_CONFIDENCE
from tests.lsp.editor import INLINE, Editor
from tests.support.projects import DEFINITION, IMPORT
from tests.support.servers import free_port
from tests.support.waiting import wait_until

CANCELLED = -32800


def span(line, start, end):
    return {"start": {"line": line, "character": start}, "end": {"line": line, "character": end}}


def keystrokes(recorder):
    return [post for post in recorder.posts if post["max_tokens"]]


@pytest.mark.parametrize(("offered", "agreed", "column"), [(None, "utf-16", 7), (["utf-8", "utf-16"], "utf-8", 9)])
def test_a_suggestion_is_asked_for_at_the_cursor_with_the_workspaces_passages(root, recorder, offered, agreed, column):
    capabilities = INLINE | ({"general": {"positionEncodings": offered}} if offered else {})
    with Editor(root, "--url", f"{recorder.url}/v1/", "--api-key", "k3y", capabilities=capabilities) as editor:
        assert (editor.capabilities["positionEncoding"], "completionProvider" in editor.capabilities) == (agreed, False)
        head = IMPORT.replace("\n", "\r\n")
        editor.open("app/main.py", f"{head}f('😀')\r\n")
        (warm_up,) = wait_until(lambda: recorder.posts)
        assert (warm_up["max_tokens"], warm_up["path"], bool(warm_up["passages"])) == (0, "app/main.py", True)

        editor.change("app/main.py", range=span(2, column - 1, column - 1), text=",")
        assert editor.items("app/main.py", 2, column) == [{"insertText": "1\n2", "range": span(2, column, column)}]
    (post,) = keystrokes(recorder)
    assert (post["input_prefix"], post["input_suffix"]) == (f"{head}f('😀',", ")\r\n")
    assert (post["url"], post["authorization"], post["min_confidence"]) == ("/infill", "Bearer k3y", DEFAULT_CONFIDENCE)
    assert any(DEFINITION in passage["text"] for passage in post["passages"])
    assert str(root) not in str(recorder.posts)


def test_an_editor_without_inline_completion_gets_a_menu_entry(root, recorder):
    with Editor(root, "--url", recorder.url, "--min-confidence", 0, capabilities={}) as editor:
        assert "completionProvider" in editor.capabilities
        editor.open("untitled:1", "'😀'.größe")
        (item,) = editor.items("untitled:1", 0, 10, "completion")
    assert (item["label"], item["textEdit"]) == ("größe1 2", {"range": span(0, 5, 10), "newText": "größe1\r\n2"})
    assert keystrokes(recorder)[0]["min_confidence"] == 0


def test_unsaved_buffers_come_first_and_secret_ones_stay_at_home(root, recorder):
    def passages():
        editor.items("main.py", 2, 0)
        return "".join(passage["text"] for passage in keystrokes(recorder)[-1]["passages"])

    with Editor(root, "--url", recorder.url) as editor:
        editor.open("main.py", IMPORT)
        editor.open("shapes.py", "")
        editor.change("shapes.py", text="def area_of_ring(unsaved):\n    pass\n")
        (root / ".env.local").symlink_to(root / "prod")
        for name in (".env", ".env.local", "secrets/prod.yaml", ".git-credentials", "deploy_key"):
            key = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\n" + "abcd" * 16
            editor.open(name, "area_of_ring = hunter2\n" + key * (name == "deploy_key"))
            assert editor.items(name, 1, 0) == editor.items(name, 1, 0) == []
        assert ["may hold secrets" in each["message"] for each in editor.sent("window/showMessage")] == [True] * 5
        assert ("unsaved" in passages(), DEFINITION in passages()) == (True, False)
        editor.notify("textDocument/didClose", textDocument=editor.document("shapes.py"))
        assert ("unsaved" in passages(), DEFINITION in passages()) == (False, True)
    assert "hunter2" not in str(recorder.posts)


def test_a_stale_request_is_cancelled(root, recorder):
    recorder.may_answer.clear()
    with Editor(root, "--url", recorder.url) as editor:
        editor.open("a.py", "a = ")
        for count, outdate in enumerate(
            (
                lambda number: editor.notify("$/cancelRequest", id=number),
                lambda number: editor.change("a.py", text="b = "),
                lambda number: editor.ask("a.py", 0, 3),
            )
        ):
            number = editor.ask("a.py", 0, 4)
            wait_until(lambda count=count: len(keystrokes(recorder)) > count)
            outdate(number)
            assert editor.answer(number)["error"]["code"] == CANCELLED
        recorder.may_answer.set()
        assert editor.answer(number + 1)["result"]["items"]


def test_each_error_is_one_message_and_suggestions_come_back(root, recorder):
    working = recorder.reply
    with Editor(root, "--url", f"{recorder.url}/key/k3y") as editor:
        editor.open("a.py", "")
        for recorder.reply in [(401, '{"error": {"message": "No key."}}'), (502, "<html>")]:
            assert [editor.items("a.py", 0, 0), editor.items("a.py", 0, 0)] == [[], []]
        recorder.reply = working
        assert editor.items("a.py", 0, 0)
    name = f"The server at 127.0.0.1:{recorder.server_port}"
    assert editor.errors == [f"{name} refused: No key.", f"{name} answered with status 502, and not as tabstop does."]


def test_no_server_is_started_in_place_of_one_that_was_named(root, tmp_path, keepers):
    with Editor(root, "--url", f"http://127.0.0.1:{free_port()}", env={"XDG_STATE_HOME": str(tmp_path)}) as editor:
        editor.open("a.py", "")
        assert (editor.items("a.py", 0, 0), keepers()) == ([], [])
    assert ["cannot be reached" in each for each in editor.errors] == [True]
