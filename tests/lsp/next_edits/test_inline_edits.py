"""`textDocument/copilotInlineEdit` in a real `tabstop lsp`, and what it sends to the server."""

import json
import os
import sys
from pathlib import Path

import pytest

from configs.generation import GenerationOptions
from configs.request import Request
from llms.prompts import next_edit
from tests.lsp.forked import ForkedEditor
from tests.lsp.next_edits.test_predictor import TOTAL
from tests.support import PROJECT
from tests.support.neovim import Neovim, documented
from tests.support.projects import write_files
from tests.support.waiting import wait_until

RENAMED_ONCE = TOTAL.replace("count", "amount", 1)


def approve(body):
    """A model that likes `amount`, and as a next-edit model writes it on line 5 alone."""
    if "input_prefix" in body:
        return 200, json.dumps({"content": ""})
    if "continuation" in body:
        logprobs = {"token_logprobs": [-60.0 + 20 * body["continuation"].count("amount")]}
        return 200, json.dumps({"choices": [{"logprobs": logprobs}]})
    text = RENAMED_ONCE.replace("print(count)", "print(amount, total)<|user_cursor|>")
    return 200, json.dumps({"choices": [{"text": text, "finish_reason": "stop"}]})


@pytest.fixture
def editor(root, recorder):
    recorder.reply = approve
    write_files(root, {".gitignore": "ignored*\n"})
    with ForkedEditor(root, "--url", recorder.url) as editor:
        yield editor


def edits(editor, name="a.py", line=1):
    return editor.answer(editor.ask(name, line, 10, "copilotInlineEdit"))["result"]["edits"]


def rename(editor, name="a.py"):
    editor.open(name, TOTAL)
    editor.change(name, text=RENAMED_ONCE)


def span(line, start, end):
    return {"start": {"line": line, "character": start}, "end": {"line": line, "character": end}}


def completions(recorder):
    return [each for each in recorder.posts if each["url"] == "/v1/completions"]


def test_a_rename_is_carried_through_this_file_and_another(editor):
    editor.open("b.py", "for item in rest:\n    count += item.size\n")
    rename(editor)
    name, line, offered = "a.py", 1, []
    while found := edits(editor, name, line):
        (edit,) = found
        name, line = edit["textDocument"]["uri"], edit["range"]["start"]["line"]
        offered.append((name[-4:], edit["textDocument"]["version"], edit["range"], edit["text"]))
        editor.change(name, range=edit["range"], text=edit["text"])
        assert "error" not in editor.run(edit["command"]["command"], *edit["command"]["arguments"])
    here = [("a.py", 1, each, "amount") for each in (span(3, 8, 13), span(4, 10, 15), span(5, 11, 16))]
    assert offered == [*here, ("b.py", 0, span(1, 4, 9), "amount")]


@pytest.mark.parametrize("model", ["coder", "sweepai/sweep-next-edit-1.5B"])
def test_what_may_not_be_sent_is_in_no_request(editor, recorder, model):
    recorder.model = model
    editor.run("tabstop.turnOff", {"glob": "off*"})
    key = "\nkey = 'AKIA" + "A1" * 8 + "'\n"
    private = TOTAL.replace("item", "canary")
    for name, more in ((".env", ""), ("ignored.py", ""), ("off.py", ""), ("notes.md", ""), ("keyed.py", key)):
        editor.open(name, private + more)
        editor.change(name, text=private.replace("count", "canary_count", 1) + more)
        assert edits(editor, name) == []
        rename(editor)
        assert edits(editor)
    editor.open("unedited.yaml", private)
    editor.open("b.py", private + key)
    editor.change("b.py", text="x = 1\n")
    editor.run("tabstop.pause", 10)
    editor.open("c.py", "y = canary\n")
    editor.change("c.py", text="y = 2\n")
    editor.run("tabstop.resume")
    rename(editor)
    assert edits(editor)
    editor.change("a.py", text=TOTAL.replace("count", "amount"))  # only the private files have the name now
    assert all(each["textDocument"]["uri"].endswith("a.py") for each in edits(editor, line=5))
    assert completions(recorder)
    assert not [word for word in ("canary", "AKIA") if word in json.dumps(recorder.posts)]


def test_it_gives_way_to_a_suggestion_and_ends_at_a_keystroke(editor, recorder):
    rename(editor)
    recorder.may_answer.clear()
    asked = editor.ask("a.py", 1, 10, "copilotInlineEdit")
    wait_until(lambda: completions(recorder))
    suggestion = editor.ask("a.py", 1, 10)
    wait_until(lambda: recorder.posts[-1].get("max_tokens"))
    recorder.may_answer.set()
    assert editor.answer(asked)["result"]["edits"]
    assert editor.answer(suggestion)["arrived_at"] < editor.answer(asked)["arrived_at"]
    first, again, _ = completions(recorder)
    assert first == again

    recorder.may_answer.clear()
    asked = editor.ask("a.py", 1, 10, "copilotInlineEdit")
    wait_until(lambda: len(completions(recorder)) > 3)
    editor.change("a.py", text=TOTAL)
    assert editor.answer(asked)["result"] == {"edits": []}


LAYOUTS = {
    "sweepai/sweep-next-edit-1.5B": (
        "<|file_sep|>a.py.diff\noriginal:\n    count = 0\nupdated:\n    amount = 0\n"
        f"<|file_sep|>original/a.py\n{TOTAL}<|file_sep|>current/a.py\n{RENAMED_ONCE}<|file_sep|>updated/a.py\n"
    ),
    "zed-industries/zeta-2": (
        "<[fim-suffix]>\n<[fim-prefix]><filename>edit_history\n"
        "--- a/a.py\n+++ b/a.py\n@@ -2,1 +2,1 @@\n-    count = 0\n+    amount = 0\n\n<filename>a.py\n"
        f"<<<<<<< CURRENT\n{RENAMED_ONCE.replace('amount', 'amount<|user_cursor|>')}=======\n<[fim-middle]>"
    ),
}


@pytest.mark.parametrize("model", LAYOUTS)
def test_a_next_edit_model_gets_its_layout_and_its_rewrite_becomes_a_small_edit(editor, recorder, model):
    recorder.model = model
    rename(editor)
    assert [(each["range"], each["text"]) for each in edits(editor)] == [(span(4, 10, 15), "amount, total")]
    (sent,) = completions(recorder)
    assert (sent["model"], sent["prompt"]) == (model, LAYOUTS[model])
    assert next_edit.expected_reply(Request(sent["prompt"], GenerationOptions())).startswith(RENAMED_ONCE)

    for text, reason in (("NO_EDITS", "stop"), ("def total(", "length"), (RENAMED_ONCE, "stop"), (TOTAL, "stop")):
        choice = {"text": text, "finish_reason": reason, "logprobs": {"token_logprobs": [-1]}}
        recorder.reply = lambda body, choice=choice: (
            approve(body) if "continuation" in body else (200, json.dumps({"choices": [choice]}))
        )
        assert [each["range"] for each in edits(editor)] == [span(3, 8, 13)]  # the repeat takes over


def test_only_the_two_known_layouts_are_chosen_by_name():
    names = ["zeta-2", "Zeta2-Q8_0.gguf", "zeta-2-8b", "sweep-next-edit-0.5B", "zeta", "zeta-2.1", "zeta2_1", "sweep"]
    assert [name for name in names if next_edit.layout_for(name)] == names[:4]


@pytest.mark.full
def test_sidekick_carries_a_rename_through_with_the_manuals_settings(root, tmp_path, recorder):
    if not (plugin := Path(os.environ.get("TEST_PLUGINS", "")) / "sidekick.nvim").is_dir():
        pytest.skip("needs a clone of sidekick.nvim in TEST_PLUGINS")
    recorder.reply = approve
    write_files(root, {"pyproject.toml": "", "main.py": TOTAL})
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    settings = f"vim.opt.rtp:append('{plugin}')\n{documented('Neovim', 'lua')}"
    settings += documented("Neovim", "lua", "next-edits.md")
    env = {"PATH": path, "PYTHONPATH": PROJECT, "TABSTOP_URL": recorder.url}
    with Neovim(tmp_path, root / "main.py", settings, env=env) as editor:
        wait_until(lambda: recorder.posts)
        editor.type("2G^cwamount")
        editor.press("Escape")
        for done in range(2, 5):
            editor.wait_for("countamount")
            editor.press("Tab")
            editor.press("Tab")
            editor.wait_for(TOTAL.replace("count", "amount").splitlines()[done + 1].strip())
        assert editor.save() == TOTAL.replace("count", "amount")
