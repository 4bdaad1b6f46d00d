"""`tabstop stats`, after a scripted editor has used a real `tabstop lsp`."""

import asyncio
import json
import re

import pytest
from click.testing import CliRunner
from lsprotocol import types

from llms.cli.main import main
from llms.lsp import stats, tally
from llms.lsp.document import Document
from tests.lsp.editor import Editor
from tests.lsp.forked import ForkedEditor
from tests.lsp.test_protocol import span


@pytest.fixture
def counts_file(root, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(root.parent / "state"))
    return root.parent / "state" / "tabstop" / "stats.sqlite"


def printed(*flags):
    return CliRunner().invoke(main, ["stats", *flags]).output


def table():
    return {label: tuple(rest) for label, *rest in (re.split(r"  +", line) for line in printed().splitlines())}


def test_it_counts_what_was_shown_accepted_and_kept_and_holds_no_text(root, recorder, counts_file):
    def offer(text, line, column):
        recorder.reply = (200, json.dumps({"content": text}))
        return editor.items("payroll.py", line, column)[0]["command"]

    def edit(line, start, end, text):
        editor.change("payroll.py", range=span(line, start, end), text=text)

    with ForkedEditor(root, "--url", recorder.url) as editor:
        editor.open("payroll.py", "a = \nb = \nc = \n")
        offer("salary + bonus", 0, 4)
        edit(0, 4, 4, "s")
        command = offer("alary + bonus", 0, 5)  # the same one, typed into
        edit(0, 5, 5, "alary + bonus")
        for _ in range(2):
            editor.run(command["command"], *command["arguments"])
        edit(0, 0, 0, "# ")
        edit(0, 12, 20, "")  # " + bonus"

        offer("wages * 12", 1, 4)
        edit(1, 4, 4, "wages")
        offer("ignored", 2, 4)
        edit(2, 4, 4, "other")
        assert "Shown" in editor.run("tabstop.stats")["result"]["text"]
    figures = {label: row[0] for label, row in table().items()}
    assert re.fullmatch(r"[\d,]+ ms", figures["Wait, median"])
    assert list(figures.values())[1:6] == ["3", "1 (33%)", "1 (33%)", "18", "10 (56%)"]
    assert not re.search(rb"payroll|alary|wages|project", counts_file.read_bytes())


def test_next_edits_are_counted_apart_and_a_later_change_leaves_them_kept(counts_file, monkeypatch):
    async def use():
        counter, document = tally.Tally(pytest.fail), Document(None, "a\r\nold\r\n", "utf-16")

        def replace(text):
            counter.note_change(document, document.apply(types.TextDocumentContentChangeWholeDocument(text)))

        for wait, text in ((0.1, "one"), (0.304, "two"), (9, "new\nline"), (9, "new\nline")):
            command = counter.offer_edit(document, 3, text, wait)
        replace("a\r\nnew\r\nline\r\n")
        counter.accept(*command.arguments)
        await asyncio.sleep(0.05)
        replace("")
        counter.close()

    monkeypatch.setattr(tally, "_KEPT_AFTER_SECONDS", 0)
    for _ in range(2):  # as two editors would
        asyncio.run(use())
    suggestions, edits = zip(*table().values(), strict=True)
    assert edits == ("Next edits", "6", "2 (33%)", "0 (0%)", "16", "16 (100%)", "300 ms", "9,000 ms")
    assert suggestions[1] == "0"


def test_damaged_counts_stop_no_suggestion_and_can_be_reset(root, recorder, counts_file):
    stats.add({(stats.SUGGESTIONS, stats.SHOWN): 1})
    counts_file.write_bytes(b"damaged" * 1000)
    with Editor(root, "--url", recorder.url) as editor:
        editor.open("a.py", "")
        assert editor.items("a.py", 0, 0)
    assert editor.process.returncode == 0
    assert "tabstop stats --reset" in printed()
    assert "has shown nothing" in printed("--reset")
