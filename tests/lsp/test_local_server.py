"""The server that editors share."""

import time

import pytest

from tests.lsp.editor import Editor
from tests.support import PROJECT
from tests.support.projects import write_files
from tests.support.servers import free_port
from tests.support.waiting import is_gone, wait_until

pytestmark = pytest.mark.full

RECITED = "size = area_of_ring(1, 2)"


def test_a_running_server_is_used_as_it_is(root, tmp_path, keepers, server):
    logged = len(server.log)
    with Editor(root, "--port", server.port, env={"XDG_STATE_HOME": str(tmp_path)}) as editor:
        editor.open("a.py", "# I live in Massachus")
        wait_until(lambda: "/infill done" in server.log[logged:])  # the warm-up
        assert editor.items("a.py", 0, 21)[0]["insertText"].startswith("etts")
        assert (keepers(), editor.sent("window/showMessage")) == ([], [])


def test_editors_share_one_server_beside_another_program_until_the_last_has_gone(
    root, tmp_path, keepers, recorder, tiny
):
    recorder.title = "Another program"
    flags = ("--port", recorder.server_port, "--linger", 1, "--model", tiny("qwen2"), "--min-confidence", 0)
    env = {
        "TABSTOP_FAMILY": "tests.support.subclasses:Reciting",
        "RECITED_TEXT": RECITED,
        "XDG_STATE_HOME": str(tmp_path),
    }
    env["PYTHONPATH"] = str(PROJECT)
    with Editor(root, *flags, env=env) as first, Editor(root, *flags, env=env) as second:
        for editor in (first, second):
            editor.open("a.py", "size = \n")
            assert editor.items("a.py", 0, 7)[0]["insertText"] == "area_of_ring(1, 2)"
        (keeper,) = keepers()
        assert [each.read_text() for each in tmp_path.glob("tabstop/server-*/pid")] == [str(keeper.pid)]
        processes = [keeper, *keeper.children(recursive=True)]
        kinds = [each["value"]["kind"] for each in first.sent("$/progress")]
        assert (kinds[:2], kinds[-1]) == (["begin", "report"], "end")
        assert first.sent("window/showMessage")[-1]["message"] == "The server is ready, with qwen2."

        first.process.kill()
        time.sleep(2)
        assert (bool(second.items("a.py", 0, 7)), keepers()) == (True, [keeper])
    assert wait_until(lambda: all(map(is_gone, processes)))
    assert (recorder.posts, first.errors, second.errors) == ([], [], [])


def test_a_server_that_cannot_start_says_why_once(root, tmp_path, keepers):
    flags = ("--port", free_port(), "--model", tmp_path / "missing")
    with Editor(root, *flags, env={"XDG_STATE_HOME": str(tmp_path)}) as editor:
        editor.open("a.py", "size = ")
        assert [editor.items("a.py", 0, 7), editor.items("a.py", 0, 7)] == [[], []]
    (error,) = editor.errors
    assert error.startswith("The server did not start.")
    assert str(tmp_path / "missing") in error
    assert [each["value"]["kind"] for each in editor.sent("$/progress")].count("begin") == 1


def test_a_download_shows_as_progress_before_the_server_listens(root, tmp_path, keepers):
    write_files(tmp_path, {"hub/models--a--b/blobs/c.incomplete": "x" * 3_000_000})
    flags = ("--port", free_port(), "--model", tmp_path / "missing")
    env = {"XDG_STATE_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    with Editor(root, *flags, env=env, initializationOptions={"showsStatus": True}) as editor:
        wait_until(lambda: any(each["state"] == "error" for each in editor.sent("didChangeStatus")))
    assert any(each["busy"] and "3.0 MB so far" in each["message"] for each in editor.sent("didChangeStatus"))
