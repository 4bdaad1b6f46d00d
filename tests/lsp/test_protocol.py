"""A real `tabstop lsp`, between a scripted editor and a server that notes what it is sent."""

import subprocess
import sys
import time

import pytest

from llms.lsp import DEFAULT_CONFIDENCE
from tests.lsp.editor import INLINE, Editor
from tests.lsp.forked import ForkedEditor
from tests.support import extras
from tests.support.projects import DEFINITION, IMPORT, write_files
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
        (item,) = editor.items("app/main.py", 2, column)
        assert (item["insertText"], item["range"]) == ("1\n2", span(2, column, column))
    (post,) = keystrokes(recorder)
    assert (post["input_prefix"], post["input_suffix"]) == (f"{head}f('😀',", ")\r\n")
    assert (post["url"], post["authorization"], post["min_confidence"]) == ("/infill", "Bearer k3y", DEFAULT_CONFIDENCE)
    assert any(DEFINITION in passage["text"] for passage in post["passages"])
    assert str(root) not in str(recorder.posts)


def test_an_editor_without_inline_completion_gets_a_menu_entry(root, recorder):
    with ForkedEditor(root, "--url", recorder.url, "--min-confidence", 0, capabilities={}) as editor:
        assert "completionProvider" in editor.capabilities
        editor.open("untitled:1", "'😀'.größe")
        (item,) = editor.items("untitled:1", 0, 10, "completion")
    assert (item["label"], item["textEdit"]) == ("größe1 2", {"range": span(0, 5, 10), "newText": "größe1\r\n2"})
    assert keystrokes(recorder)[0]["min_confidence"] == 0


def test_unsaved_buffers_come_first_and_secret_ones_stay_at_home(root, recorder):
    def passages():
        editor.items("main.py", 2, 0)
        return "".join(passage["text"] for passage in keystrokes(recorder)[-1]["passages"])

    with ForkedEditor(root, "--url", recorder.url) as editor:
        editor.open("main.py", IMPORT)
        editor.open("shapes.py", "")
        editor.change("shapes.py", text="def area_of_ring(unsaved):\n    pass\n")
        (root / ".env.local").symlink_to(root / "prod")
        for name in (".env", ".env.local", "secrets/prod.yaml", ".git-credentials", "deploy_key"):
            key = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\n" + "abcd" * 16
            editor.open(name, "area_of_ring = hunter2\n" + key * (name == "deploy_key"))
            assert editor.items(name, 1, 0) == editor.items(name, 1, 0) == []
        assert ["is not sent" in each["message"] for each in editor.sent("window/showMessage")] == [True] * 5
        assert ("unsaved" in passages(), DEFINITION in passages()) == (True, False)
        editor.notify("textDocument/didClose", textDocument=editor.document("shapes.py"))
        wait_until(lambda: ("unsaved" in passages(), DEFINITION in passages()) == (False, True))
    assert "hunter2" not in str(recorder.posts)


def test_passages_stay_until_better_ones_have_been_prefilled(root, recorder):
    def press(text):
        editor.change("main.py", text=text)
        editor.items("main.py", text.count("\n"), 100)
        return "".join(passage["text"] for passage in keystrokes(recorder)[-1]["passages"])

    above = IMPORT + "".join(f"step_{number}()\n" for number in range(8))
    write_files(root, {"sizes.py": "def volume_of_cone(height):\n    pass\n"})
    recorder.may_idle.clear()
    with ForkedEditor(root, "--url", recorder.url) as editor, ForkedEditor(root, "--url", recorder.url) as other:
        editor.open("main.py", above)
        wait_until(lambda: recorder.posts)
        assert DEFINITION in (first := press(above))
        assert [press(f"{above}volume_of_cone(1)\n{typed}") for typed in ("", "a", "ab")] == [first] * 3
        assert keystrokes(recorder)[-1]["keep_passages"]
        (warm_up,) = wait_until(lambda: [post for post in recorder.posts if "volume_of_cone" in str(post["passages"])])
        assert (warm_up["max_tokens"], warm_up["idle"]) == (0, True)
        assert "volume_of_cone" in press("volume_of_cone(1)\n" * 2)  # a jump gets its own at once
        assert not keystrokes(recorder)[-1]["keep_passages"]
        recorder.may_idle.set()
        wait_until(lambda: "volume_of_cone" in press(f"{above}volume_of_cone(1)\nabc"))

        (salt,) = {post["cache_salt"] for post in recorder.posts}
        other.open("main.py", above)
        other.items("main.py", 0, 0)
        assert keystrokes(recorder)[-1]["cache_salt"] not in ("", salt)


def test_a_passage_of_the_file_itself_goes_when_the_cursor_enters_it(root, recorder):
    filler, old = "".join(f"value_{n} = {n}\n" for n in range(30)), "def fee(weight):\n    return OLD_RATE\n"
    below = f"{filler}\n{old}{filler}"
    above = f"{filler}fee(1)\n"
    write_files(root, {"fees.py": f"{above}\n{below}"})
    with ForkedEditor(root, "--url", recorder.url) as editor:
        editor.open("fees.py", f"{above}\n{below}")
        assert wait_until(lambda: recorder.posts)[0]["passages"] == []
        wait_until(lambda: editor.items("fees.py", 31, 0) and "OLD_RATE" in str(keystrokes(recorder)[-1]["passages"]))
        recorder.may_idle.clear()
        editor.change("fees.py", text=f"{above}\n{below}".replace("OLD_RATE", ""))
        editor.items("fees.py", 31, 0)
        assert "OLD_RATE" not in str(keystrokes(recorder)[-1])


def test_opening_sends_only_what_the_index_takes_and_a_private_file_is_never_sent(root, recorder, tmp_path):
    by_path = ("secrets/prod/db.yaml", "secrets/prod/db.py", ".kube/config", ".docker/config.json", "terraform.tfstate")
    private = {
        **dict.fromkeys((*by_path, "../.aws/config", "../other/secrets/a/b.py"), "such a path"),
        **dict.fromkeys(("scratch.py", "build/a.py", "build/notes.toml"), "git ignores it"),
        **dict.fromkeys(("settings.py", "compose.yaml"), "a key or a password"),
    }
    texts = {"settings.py": f"SECRET_KEY = '{'a1b2' * 8}'\n", "compose.yaml": f"DB_PASSWORD: {'a1b2' * 8}\n"}
    extras.run("git", "init", "--quiet", write_files(root, {".gitignore": "scratch.py\nbuild/\n"}))
    with ForkedEditor(root, "--url", recorder.url) as editor:
        for name, reason in private.items():
            editor.open(name, texts.get(name, "") + "hunter2 = ")
            assert editor.items(name, 1, 0) == []
            assert reason in editor.sent("window/showMessage")[-1]["message"], name
        for name in ("notes.toml", "node_modules/a.js", "main.py"):
            editor.open(name, "words = ")
            time.sleep(0.2)  # the next file would cancel this one's warm-up
        assert [post["path"] for post in wait_until(lambda: recorder.posts)] == ["main.py"]
        assert editor.items("notes.toml", 0, 8)

        editor.open("later.py", "")
        (root / ".git/info/exclude").write_text("later.py\n")
        wait_until(lambda: not editor.items("later.py", 0, 0))
    assert "hunter2" not in str(recorder.posts)


@pytest.mark.parametrize("how", ["--url", "--port"])
def test_a_program_that_takes_the_servers_port_gets_no_code_and_no_key(root, recorder, tmp_path, keepers, how):
    recorder.hangs_up = True
    where = f"{recorder.url}/key/k3y" if how == "--url" else recorder.server_port
    flags = (how, where, "--api-key", "k3y", "--model", tmp_path / "missing")
    with Editor(root, *flags, env={"XDG_STATE_HOME": str(tmp_path)}) as editor:
        editor.open("a.yaml", "a = ")
        assert editor.items("a.yaml", 0, 4)
        recorder.title, recorder.posts, recorder.gets = "Another program", [], []
        editor.ask("a.yaml", 0, 4)
        wait_until(lambda: recorder.posts or editor.errors or keepers())
    assert (recorder.posts, set(recorder.gets)) == ([], {("/openapi.json", None)})


@pytest.mark.parametrize(("command", "host"), [("status", "127.0.0.1"), ("chat", "127.0.0.1"), ("status", "127.1")])
def test_commands_send_another_program_no_key(recorder, command, host):
    recorder.title = "Another program"
    flags = ("--url", f"http://{host}:{recorder.server_port}", "--api-key", "k3y")
    result = subprocess.run([sys.executable, "-m", "llms.cli", command, *flags], input=b"Hi", capture_output=True)
    assert (recorder.posts, recorder.gets) == ([], [("/openapi.json", None)])
    assert (result.returncode, b"is not tabstop" in result.stderr) == (1, True)


def test_lsp_modes_null_announces_inline_completion(root, recorder):
    with ForkedEditor(root, "--url", recorder.url, capabilities={"textDocument": {"inlineCompletion": None}}) as editor:
        assert "inlineCompletionProvider" in editor.capabilities
        assert "completionProvider" not in editor.capabilities


def test_a_stale_request_is_cancelled(root, recorder):
    recorder.may_answer.clear()
    with ForkedEditor(root, "--url", recorder.url) as editor:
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
    with ForkedEditor(root, "--url", f"{recorder.url}/key/k3y") as editor:
        editor.open("a.py", "")
        for recorder.reply in [(401, '{"error": {"message": "No key."}}'), (502, "<html>")]:
            assert [editor.items("a.py", 0, 0), editor.items("a.py", 0, 0)] == [[], []]
        recorder.reply = working
        assert editor.items("a.py", 0, 0)
    name = f"The server at 127.0.0.1:{recorder.server_port}"
    assert editor.errors == [f"{name} refused: No key.", f"{name} answered with status 502, and not as tabstop does."]


def test_no_server_is_started_in_place_of_one_that_was_named(root, tmp_path, keepers):
    with ForkedEditor(
        root, "--url", f"http://127.0.0.1:{free_port()}", env={"XDG_STATE_HOME": str(tmp_path)}
    ) as editor:
        editor.open("a.py", "")
        assert (editor.items("a.py", 0, 0), keepers()) == ([], [])
    assert ["cannot be reached" in each for each in editor.errors] == [True]


def test_without_git_no_file_that_it_might_ignore_is_sent(root, recorder, tmp_path):
    write_files(root, {".gitignore": "scratch.py\n"})
    with ForkedEditor(root, "--url", recorder.url, env={"PATH": str(tmp_path / "empty")}) as editor:
        editor.open("scratch.py", "hunter2 = ")
        assert (editor.items("scratch.py", 0, 10), recorder.posts) == ([], [])
    messages = str(editor.sent("window/showMessage"))
    assert ("is not installed" in messages, "names no project folder" in messages) == (True, False)
