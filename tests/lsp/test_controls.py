"""Turning suggestions off, and the status that says why there are none."""

import time

import pytest

from llms.lsp.controls import Controls
from tests.lsp.editor import INLINE
from tests.lsp.forked import ForkedEditor
from tests.lsp.test_protocol import keystrokes
from tests.support.projects import DEFINITION, IMPORT
from tests.support.servers import free_port
from tests.support.waiting import wait_until

INVALID_PARAMS = -32602
SHOWS_STATUS = {"initializationOptions": {"showsStatus": True}}


def wait_for_state(editor, state):
    def latest():
        return next((each for each in editor.sent("didChangeStatus")[-1:] if each["state"] == state), None)

    return wait_until(latest, lambda: editor.sent("didChangeStatus"), 20)


@pytest.mark.parametrize(
    ("section", "name", "language", "is_on"),
    [
        ({}, "a.py", "python", True),
        ({}, "a.yaml", "yaml", True),
        ({}, "README.md", "markdown", False),
        ({}, "notes.txt", "", False),
        ({}, "COMMIT_EDITMSG", "gitcommit", False),
        ({}, "a.zig", "plaintext", True),
        ({}, "CMakeLists.txt", "cmake", True),
        ({"languages": {"markdown": True}}, "README.md", "markdown", True),
        ({"languages": {"*": True}}, "README.md", "markdown", False),
        ({"languages": {"*": False, "go": True}}, "a.go", "go", True),
        ({"languages": {"*": False, "go": True}}, "a.py", "python", False),
        ({"languages": {"shellscript": False}}, "a.sh", None, False),
        ({"languages": {"typescriptreact": False}}, "a.tsx", None, False),
        ({"languages": {"typescriptreact": False}}, "a.ts", None, True),
        ({"languages": [], "exclude": []}, "a.py", "python", True),
        ({"enabled": False}, "a.py", "python", False),
        ({"exclude": ["vendor/"]}, "lib/vendor/x/a.py", "python", False),
        ({"exclude": ["*.sql", "!schema.sql"]}, "db/rows.sql", "sql", False),
        ({"exclude": ["*.sql", "!schema.sql"]}, "db/schema.sql", "sql", True),
        ({"exclude": ["**/größe [0-9].py"]}, "a/größe 1.py", "python", False),
        ({"exclude": {"vendor/": True}}, "a.py", "python", False),
        ({"languages": {"go": "no"}}, "a.py", "python", False),
        ({"exclude": ["a\\"]}, "a.py", "python", False),
    ],
)
def test_which_files_are_on(section, name, language, is_on):
    controls = Controls()
    controls.configure(section)
    controls.is_configured.set()
    assert (controls.why_off([name], language) is None) == is_on


def test_a_file_that_is_off_is_not_sent_even_as_a_passage(root, recorder):
    def has_definition():
        assert editor.items("main.py", 2, 0)
        return DEFINITION in str([each["text"] for each in keystrokes(recorder)[-1]["passages"]]).replace("\\n", "\n")

    with ForkedEditor(root, "--url", recorder.url, initializationOptions={"languages": {"go": False}}) as editor:
        for name, language in (("a.go", "go"), ("notes.md", "markdown")):
            editor.open(name, "hunter2\nhunter2\n", language)
            editor.change(name, text="hunter3\nhunter2\n")
            assert editor.items(name, 0, 7) == editor.items(name, 0, 7, "completion") == []
            assert editor.answer(editor.ask(name, 0, 7, "copilotInlineEdit"))["result"] == {"edits": []}
        assert editor.items("notes.md", 0, 7, triggerKind=1) == []
        assert editor.sent("window/showMessage")[-1]["message"] == "Suggestions are off for markdown."

        editor.open("main.py", IMPORT, "python")
        assert has_definition()
        editor.run("tabstop.turnOff", {"glob": "shapes.*"})
        assert not has_definition()
        editor.run("tabstop.turnOn", {"glob": "shapes.*"})
        assert has_definition()
        editor.notify("workspace/didChangeConfiguration", settings={"tabstop": {"exclude": ["main.py"]}})
        assert editor.items("main.py", 2, 0) == []
        assert "hunter" not in str(recorder.posts)
        editor.run("tabstop.turnOn", {"language": "markdown"})
        assert editor.items("notes.md", 0, 7)
    assert editor.sent("didChangeStatus") == []  # this editor would not know it


def test_nothing_is_sent_before_the_editor_has_given_its_configuration(root, recorder):
    able = INLINE | {"workspace": {"configuration": True}}
    with ForkedEditor(root, "--url", recorder.url, capabilities=able, **SHOWS_STATUS) as editor:
        wait_for_state(editor, "ready")
        editor.configuration = {"exclude": ["a.py"], "url": "ignored"}
        editor.may_configure.clear()
        editor.notify("workspace/didChangeConfiguration", settings=None)
        editor.open("a.py", "hunter2 = ")
        number = editor.ask("a.py", 0, 10)
        with pytest.raises(AssertionError):
            wait_until(lambda: recorder.posts, seconds=1)
        editor.may_configure.set()
        assert (editor.answer(number)["result"]["items"], recorder.posts) == ([], [])

        editor.configuration = {"enabled": "no"}
        editor.notify("workspace/didChangeConfiguration", settings=None)
        assert "enabled must be" in wait_for_state(editor, "error")["message"]


def test_the_status_says_why_nothing_is_shown(root, recorder):
    working, recorder.health = recorder.reply, "loading"
    with ForkedEditor(root, "--url", recorder.url, **SHOWS_STATUS) as editor:
        wait_until(lambda: editor.sent("$/progress"))
        assert wait_for_state(editor, "loading")["busy"]
        recorder.health = "ok"
        ready = {"state": "ready", "kind": "Normal", "busy": False, "message": "Ready, with coder.", "model": "coder"}
        assert wait_for_state(editor, "ready") == ready

        for name, state in (("a.md", "off"), (".env", "private"), ("a.py", "ready")):
            editor.open(name, "")
            editor.notify("textDocument/didFocus", textDocument=editor.document(name))
            wait_for_state(editor, state)
        assert editor.run("tabstop.status", editor.document(".env")["uri"])["result"]["state"] == "private"

        refusal = (401, '{"error": {"message": "No key."}}')
        for recorder.reply, state in ((refusal, "error"), ((200, '{"content": ""}'), "unsure"), (working, "ready")):
            editor.items("a.py", 0, 0)
            wait_for_state(editor, state)

        count = len(recorder.posts)
        editor.run("tabstop.pause")
        assert (editor.items("a.py", 0, 0), len(recorder.posts)) == ([], count)
        assert "paused until" in wait_for_state(editor, "paused")["message"]
        editor.run("tabstop.resume")
        assert editor.items("a.py", 0, 0)
        editor.run("tabstop.pause", 0.01)
        assert editor.sent("didChangeStatus")[-1]["state"] == "paused"
        wait_for_state(editor, "ready")
    assert editor.sent("window/showMessage") == []


def test_a_glob_holds_for_a_file_that_is_reached_through_a_link(root, recorder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (root / "vendor").symlink_to(tmp_path / "elsewhere")
    (linked_root := tmp_path / "link").symlink_to(root)
    with ForkedEditor(linked_root, "--url", recorder.url, initializationOptions={"exclude": ["vendor/"]}) as editor:
        for name in ("vendor/a.py", "a.py"):
            editor.open(name, "a = ")
        assert editor.items("vendor/a.py", 0, 4) == []
        assert editor.items("a.py", 0, 4)


def test_a_pause_can_be_handed_to_the_next_language_server(root, recorder):
    options = {"showsStatus": True, "pausedUntil": time.time() + 3600}
    with ForkedEditor(root, "--url", recorder.url, initializationOptions=options) as editor:
        editor.open("a.py", "a = ")
        assert (editor.items("a.py", 0, 4), recorder.posts) == ([], [])
        wait_for_state(editor, "paused")
        editor.run("tabstop.resume")
        assert editor.items("a.py", 0, 4)


def test_a_key_that_the_menu_offers_is_not_sent(root, recorder):
    span = {"start": {"line": 0, "character": 4}, "end": {"line": 0, "character": 5}}
    with ForkedEditor(root, "--url", recorder.url) as editor:
        editor.open("a.py", "a = A")
        assert editor.items("a.py", 0, 5, selectedCompletionInfo={"range": span, "text": "AKIA" + "A1" * 8}) == []
        assert editor.items("a.py", 0, 5, selectedCompletionInfo={"range": span, "text": "Area"})
    assert "AKIA" not in str(recorder.posts)


def test_a_command_that_fails_says_why(root):
    with ForkedEditor(root, "--url", f"http://127.0.0.1:{free_port()}") as editor:
        for command, argument, code, cause in [
            ("pause", "long", INVALID_PARAMS, "minutes must be"),
            ("pause", -1, INVALID_PARAMS, "minutes must be"),
            ("turnOff", "python", INVALID_PARAMS, '{"language": ID}'),
            ("turnOff", {"glob": "a\\"}, INVALID_PARAMS, "glob is not valid"),
            ("status", "file:///closed.py", INVALID_PARAMS, "open document"),
            ("nonsense", None, INVALID_PARAMS, "tabstop.pause"),
        ]:
            error = editor.run(f"tabstop.{command}", argument)["error"]
            assert (error["code"], cause in error["message"]) == (code, True), error
