"""What a real `tabstop lsp` asks for and answers under an open menu, in a notebook, and when it is asked outright."""

import json

import pytest

from tests.lsp.editor import INLINE
from tests.lsp.forked import ForkedEditor
from tests.lsp.test_protocol import keystrokes, span

INVOKED = 1


def test_a_suggestion_continues_the_menus_selected_entry(root, recorder):
    recorder.reply = (200, '{"content": ".json()"}')
    with ForkedEditor(root, "--url", recorder.url) as editor:
        editor.open("a.py", "x = '😀', rest\n")
        for end, suffix in ((12, "st\n"), (14, "\n")):  # an entry may replace the rest of the word too
            selected = {"range": span(0, 10, end), "text": "request"}
            (item,) = editor.items("a.py", 0, 12, selectedCompletionInfo=selected)
            assert (item["insertText"], item["range"]) == ("request.json()", selected["range"])
            post = keystrokes(recorder)[-1]
            assert (post["input_prefix"], post["input_suffix"]) == ("x = '😀', request", suffix)


def test_an_explicit_request_gets_several_guesses_from_a_model_that_is_unsure(root, server):
    with ForkedEditor(root, "--url", server.url, "--max-tokens", 8) as editor:
        editor.open("a.py", "# My favourite word is")
        assert editor.items("a.py", 0, 99) == []
        guesses = [item["insertText"] for item in editor.items("a.py", 0, 99, triggerKind=INVOKED)]
    assert len(guesses) == len(set(guesses)) > 1
    greedy = server.post("/infill", {"input_prefix": "# My favourite word is", "path": "a.py", "max_tokens": 8})
    assert greedy["content"].startswith(guesses[0])


def test_a_suggestion_that_the_token_limit_cuts_ends_on_a_whole_name(root, recorder):
    cases = [
        ("import starlette.", 64, "import starlette"),
        ("import starlette.resp", 64, "import starlette"),
        ("a?.b?.", 64, "a?.b"),
        ("std::io::Wri", 64, "std::io"),
        ("f(x) + größ", 64, "f(x) + "),
        ("f(x)", 64, "f(x)"),
        ("import starlette.responses", 63, "import starlette.responses"),
    ]
    with ForkedEditor(root, "--url", recorder.url) as editor:
        editor.open("a.py", "")
        for written, tokens, expected in cases:
            recorder.reply = (200, json.dumps({"content": written, "tokens_predicted": tokens}))
            assert editor.items("a.py", 0, 0)[0]["insertText"] == expected


@pytest.mark.parametrize("how", ["--url", "--port"])
def test_the_editor_is_told_once_that_the_fallback_is_no_code_model(root, recorder, how):
    recorder.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with ForkedEditor(root, how, recorder.url if how == "--url" else recorder.server_port) as editor:
        editor.open("a.py", "")
        assert editor.items("a.py", 0, 0)
        (notice,) = editor.sent("window/showMessage")
        assert notice["message"].startswith(f"{recorder.model} is not a code model.")
        assert editor.run("tabstop.status")["result"]["state"] == "fallback"


class Notebook:
    """Sends what vscode-languageclient does."""

    def __init__(self, editor, name, **cells):
        self._editor, self._name = editor, name
        listed = editor.document(name, notebookType="jupyter-notebook", version=0, cells=self._listed(cells))
        editor.notify("notebookDocument/didOpen", notebookDocument=listed, cellTextDocuments=self._opened(cells))

    def uri(self, cell):
        return f"vscode-notebook-cell:{self._editor.root / self._name}#{cell}"

    def change(self, **cells):
        name = self._editor.document(self._name, version=1)
        self._editor.notify("notebookDocument/didChange", notebookDocument=name, change={"cells": cells})

    def splice(self, start, count, cells=(), opened=None, closed=()):
        array = {"start": start, "deleteCount": count, "cells": self._listed(cells)}
        gone = [{"uri": self.uri(cell)} for cell in closed]
        self.change(structure={"array": array, "didOpen": self._opened(opened or {}), "didClose": gone})

    def _listed(self, cells):
        return [{"kind": 1 if cell == "notes" else 2, "document": self.uri(cell)} for cell in cells]

    def _opened(self, cells):
        return [
            {
                "uri": self.uri(cell),
                "languageId": "markdown" if cell == "notes" else "python",
                "version": 0,
                "text": text,
            }
            for cell, text in cells.items()
        ]


def test_the_model_sees_a_notebooks_code_cells_in_their_order(root, recorder):
    def seen():
        (item,) = editor.items(book.uri("here"), 0, 6)
        assert item["range"] == span(0, 6, 6)
        post = keystrokes(recorder)[-1]
        return f"{post['input_prefix']}█{post['input_suffix']}"

    able = INLINE | {"notebookDocument": {"synchronization": {}}}
    with ForkedEditor(root, "--url", recorder.url, capabilities=able) as editor:
        book = Notebook(editor, "a.ipynb", above="sales = 1", notes="My diary", here="print()", below="end()\n")
        assert seen() == "sales = 1\n\nprint(█)\n\nend()"
        assert (keystrokes(recorder)[-1]["path"], editor.items(book.uri("notes"), 0, 2)) == ("a.ipynb.py", [])
        assert editor.capabilities["notebookDocumentSync"]["notebookSelector"] == [{"notebook": "*"}]

        typed = {"range": span(0, 8, 9), "text": "22"}
        book.change(textContent=[{"document": {"uri": book.uri("above"), "version": 1}, "changes": [typed]}])
        book.splice(2, 2, ["below", "here"])
        assert seen() == "sales = 22\n\nend()\n\nprint(█)"
        book.splice(0, 1, ["key"], opened={"key": f"API_KEY = '{'a1b2' * 8}'"}, closed=["above"])
        assert editor.items(book.uri("here"), 0, 6) == []
        book.splice(0, 1, closed=["key"])
        assert seen() == "end()\n\nprint(█)"

        hidden = Notebook(editor, "secrets/b.ipynb", here="hunter2")
        editor.run("tabstop.turnOff", {"glob": "*.ipynb"})
        assert editor.items(book.uri("here"), 0, 6) == []
        editor.run("tabstop.turnOn", {"glob": "*.ipynb"})
        assert editor.items(hidden.uri("here"), 0, 6) == []
        editor.notify("notebookDocument/didClose", notebookDocument=editor.document("a.ipynb"), cellTextDocuments=[])
        assert editor.items(book.uri("here"), 0, 6) == []
    assert [word for word in ("diary", "a1b2", "hunter2") if word in str(recorder.posts)] == []
