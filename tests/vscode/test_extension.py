"""The packaged extension in one real VS Code, with the server that it starts: SmolLM2, with forced suggestions."""

import json
import os
import re
import sys
import time

import httpx
import psutil
import pytest
from huggingface_hub import constants

from tests.playground import browsers
from tests.playground.browsers import expect
from tests.playground.script import Script
from tests.support import PROJECT, checkpoints, extras, servers
from tests.support.projects import write_files
from tests.support.waiting import is_gone, wait_until
from tests.vscode.reciter import RECITED
from tests.vscode.workbench import DECORATION, Workbench, code_server

pytestmark = pytest.mark.full

MODEL = "HuggingFaceTB/SmolLM2-135M"
READY = "Ready, with|no suggestion here"
EXTENSION = PROJECT / "editors" / "vscode"
# In place of uv, which would download PyTorch. What it installs is the wheel that it is given.
UV = f"""#!/bin/sh
for wheel; do :; done
{sys.executable} -m zipfile --extract "$wheel" "$HOME/installed"
program="$HOME/.local/bin/tabstop"
printf '#!/bin/sh\\nPYTHONPATH=$HOME/installed:{PROJECT} exec {sys.executable} -P -m llms.cli "$@"' > "$program"
chmod +x "$program"
echo "$@" > "$HOME/uv-arguments"
"""
TOTAL = """\
def total(items):
    count = 0
    for item in items:
        count += item.size
    print(count)
    return count
"""
TOOL_TEMPLATE = (
    "{% if tools %}Call {{ tools | tojson }} in <tool_call></tool_call>.\n{% endif %}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}\n{% endfor %}assistant: "
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


def keepers_in(home):
    commands = ((each, " ".join(each.info["cmdline"] or ())) for each in psutil.process_iter(["cmdline"]))
    return [each for each, command in commands if f"llms.lsp.keeper {home}/" in command]


def language_servers_in(home):
    found = psutil.process_iter(["cmdline", "cwd"])
    return {each.pid for each in found if each.info["cwd"] == str(home) and "lsp" in (each.info["cmdline"] or ())}


@pytest.fixture(scope="module")
def workbench(home):
    """It begins with no tabstop, in a workspace whose own settings name a program and a server."""
    package = PROJECT / "dist" / "tabstop.vsix"
    assert package.exists(), "Run `make extension` first."
    vsce = [EXTENSION / "node_modules/.bin/vsce", "package", "--allow-missing-repository", "--skip-license"]
    extras.run(*vsce, "--no-dependencies", "--out", home / "asker.vsix", cwd=PROJECT / "tests/vscode/asker")
    folder = home / "my project"
    own = {
        "tabstop.path": str(folder / "tabstop"),
        "tabstop.url": f"http://127.0.0.1:{servers.free_port()}",
        "tabstop.arguments": ["--no-such-flag"],
        "tabstop.exclude": ["*.sql", "!mine.py"],
        "tabstop.languages": {"ruby": True},
    }
    write_files(folder, {".vscode/settings.json": json.dumps(own), "tabstop": f"#!/bin/sh\ntouch {home}/was-run\n"})
    write_files(home, {".local/bin/uv": UV})
    for program in (folder / "tabstop", home / ".local/bin/uv"):
        program.chmod(0o755)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "UV_", "PYTHONPATH"))}
    env |= {
        "PATH": "/usr/bin:/bin",
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        "HF_HOME": constants.HF_HOME,
        "TABSTOP_PORT": servers.free_port(),
        "TABSTOP_FAMILY": "tests.vscode.reciter:Reciter",
        "LATEST_PROMPT": home / "prompt",
    }
    # The text is forced, against the model's own probabilities.
    machine = {"tabstop.arguments": [f"--model={MODEL}", "--min-confidence=0"]}
    settings, packages = (
        {"tabstop.exclude": ["mine.py"], "tabstop.languages": {"ruby": False}},
        [package, home / "asker.vsix"],
    )
    with code_server(home, packages, env, settings, machine) as url, browsers.chromium() as browser:
        try:
            yield Workbench(browser, url, folder)
        finally:
            for keeper in keepers_in(home):
                keeper.terminate()


@pytest.fixture(scope="module")
def installation(workbench, home):
    """Says no to the offer, and then yes. It gives whether uv had run in between."""
    workbench.page.get_by_role("button", name="Not now").click()
    workbench.wait_for_status("not installed")
    workbench.status.click()
    expect(yes := workbench.page.get_by_role("button", name="Install", exact=True)).to_be_visible()
    had_run = (home / "uv-arguments").exists()
    yes.click()
    expect(workbench.status.locator(".codicon-loading")).to_be_visible()
    workbench.wait_for_status(READY)
    return had_run


@pytest.fixture
def code(workbench, installation):
    yield workbench
    workbench.close_all()


def accept_suggestion(code):
    code.wait_for_ghost_text("(inner, outer)")
    code.press("Tab")
    expect(code.ghost_text.filter(has_text="outer")).to_have_count(0)  # VS Code inserts it a moment later


def assert_nothing_is_sent_or_suggested(code, home):
    code.type("withheld = area_o")
    time.sleep(2)
    assert "withheld" not in (home / "prompt").read_text()
    code.press("Escape", "Tab")
    assert code.save().rstrip() == "withheld = area_o"


def test_it_installs_its_own_wheel_only_after_a_yes(installation, home):
    assert not installation
    assert re.fullmatch(
        r"tool install .* constraints.txt tabstop-[\d.]+-py3.*\.whl\n", (home / "uv-arguments").read_text()
    )


def test_tab_accepts_a_suggestion_whatever_the_workspace_names(code, home):
    code.open("plain.py", "icon, size = '😀',\r\n")
    code.press("End")
    code.type(" area_o")
    accept_suggestion(code)
    assert code.save() == f"icon, size = '😀', {RECITED}\r\n"
    assert not (home / "was-run").exists()


def test_a_suggestion_continues_the_item_of_the_open_menu(code):
    code.open("menu.py", head := "from rings import area_of_ring\n")
    code.press("Control+End")
    code.type("size = ar")  # too little for the model, which goes on only from the menu's item
    code.press("Control+Space")
    expect(code.menu.locator(".focused")).to_contain_text("area_of_ring")
    code.wait_for_ghost_text("(inner, outer)")
    code.press("Tab")
    expect(code.menu).to_have_count(0)
    accept_suggestion(code)
    assert code.save() == f"{head}size = {RECITED}"


def test_one_word_of_a_suggestion_can_be_accepted(code):
    code.open("word.py", "")
    code.type("size = area_o")
    code.wait_for_ghost_text("f_ring(inner, outer)")
    code.press("Control+ArrowRight")
    expect(code.ghost_text.filter(has_text="ring")).to_have_count(0)
    assert code.save() == "size = area_of_ring"


def rename_count(code):
    code.press("Control+Home", "ArrowDown", "Control+ArrowRight", "Control+Backspace")
    code.type("amount")
    code.press("End")


def test_tab_carries_a_rename_through_three_places_and_one_undo_reverts_one(code):
    code.open("rename.py", TOTAL)
    rename_count(code)
    for line in ("item.size", "print", "return"):
        expect(code.page.locator(".view-line", has_text=line).locator(DECORATION).first).to_be_attached()
        code.wait_for_drawn("amount", "Tab")
        code.press("Tab")
        expect(code.page.locator(".view-line", has_text=line)).to_contain_text("amount")
    assert code.save() == TOTAL.replace("count", "amount")
    code.press("Control+z")
    assert code.save() == TOTAL.replace("count", "amount", 3)


def test_tab_indents_once_an_edit_is_dismissed(code):
    code.open("dismissed.py", TOTAL)
    rename_count(code)
    code.wait_for_drawn("amount", "Tab")
    code.press("Escape")
    code.wait_for_drawn()
    code.press("Tab")
    assert code.save() == TOTAL.replace("count", "amount", 1).replace("= 0", "= 0  ")


def test_tab_indents_selected_lines_though_an_edit_was_drawn(code):
    code.open("selected.py", TOTAL)
    rename_count(code)
    code.wait_for_drawn("amount", "Tab")
    code.press("Control+l", "Tab")
    assert code.save() == TOTAL.replace("count", "    amount", 1)


def test_tab_indents_at_several_cursors_though_an_edit_was_drawn(code):
    code.open("cursors.py", TOTAL)
    rename_count(code)
    code.wait_for_drawn("amount", "Tab")
    code.run("Add Cursor Above")
    code.wait_for_drawn()
    code.press("Tab")
    saved = code.save()
    assert ("= 0  \n" in saved, saved.count("count")) == (True, 3)


def test_tab_moves_the_focus_in_that_mode_though_an_edit_is_drawn(code):
    code.open("focus.py", TOTAL)
    code.run("Toggle Tab Key Moves Focus")
    rename_count(code)
    code.wait_for_drawn("amount", "Tab")
    code.press("Tab")
    expect(code.page.locator(".editor-instance .monaco-editor.focused")).to_have_count(0)
    code.run("Toggle Tab Key Moves Focus")
    assert code.save() == TOTAL.replace("count", "amount", 1)


def test_a_next_edit_lands_after_wide_characters_in_a_file_with_crlf(code):
    text = 'def total(items):\r\n    count = 0\r\n    print("😀合計", count)\r\n'
    code.open("wide.py", text)
    rename_count(code)
    code.wait_for_drawn("amount", "Tab")
    code.press("Tab")
    code.wait_for_drawn()
    assert code.save() == text.replace("count", "amount")


def test_an_untitled_file_gets_suggestions_once_it_has_a_language(code):
    code.run("File: New Untitled Text File")
    code.wait_for_status("off for plaintext")
    code.run("Change Language Mode")
    code.page.keyboard.type("python")
    code.pick("Python")
    code.wait_for_status(READY)
    code.type("size = area_o")
    accept_suggestion(code)
    expect(code.page.locator(".view-line").first).to_contain_text("outer)")
    code.run("View: Revert and Close Editor")


def test_the_first_tab_only_jumps_to_an_edit_that_is_out_of_sight(code):
    text = "def total(items):\n    count = 0\n" + "\n" * 60 + "    return count\n"
    code.open("far.py", text)
    code.press("ArrowDown", "Control+ArrowRight", "Control+Backspace")
    code.page.keyboard.insert_text("amount")  # at once, since the hint for half of the name would read the same
    code.press("End")
    code.wait_for_drawn("Tab to jump to line 63")
    code.press("Tab")
    code.wait_for_drawn("amount", "Tab")
    assert code.save() == text.replace("count", "amount", 1)
    code.press("Tab")
    code.wait_for_drawn()
    assert code.save() == text.replace("count", "amount")


def test_a_notebook_cell_is_completed_from_the_cells_above(code, home):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [cell | {"source": [source]} for source in ("inner, outer = 3, 4", "size =")]
    notebook = {"cells": cells, "metadata": {"language_info": {"name": "python"}}, "nbformat": 4, "nbformat_minor": 2}
    code.open("rings.ipynb", json.dumps(notebook))
    code.page.locator(".view-line", has_text="size").click()
    code.press("End")
    code.type(" area_o")
    accept_suggestion(code)
    assert [each["source"] for each in json.loads(code.save())["cells"]] == [cells[0]["source"], [f"size = {RECITED}"]]
    assert "inner, outer = 3, 4" in (home / "prompt").read_text()


def test_a_pause_holds_until_it_is_ended(code, home):
    code.open("paused.py", "")
    code.status.click()
    code.pick("Pause…")
    code.pick("30 minutes")
    expect(code.status).to_contain_text("paused")
    before = language_servers_in(home)
    code.run("tabstop: Restart")
    wait_until(lambda: language_servers_in(home) - before)
    code.wait_for_status("paused until")
    assert_nothing_is_sent_or_suggested(code, home)
    code.status.click()
    code.pick("Resume")
    expect(code.status).not_to_contain_text("paused")
    code.press("Control+a")
    code.type("size = area_o")
    accept_suggestion(code)
    assert code.save() == f"size = {RECITED}"


def test_prose_is_off_until_the_menu_turns_it_on(code, home):
    code.open("notes.md", "")
    code.wait_for_status("off for markdown")
    code.status.click()
    code.pick("Turn on for markdown")
    expect(code.status).not_to_contain_text("off")
    code.type("See area_o")
    accept_suggestion(code)
    assert code.save() == f"See {RECITED}"
    assert "markdown" not in (code.folder / ".vscode/settings.json").read_text()


@pytest.mark.parametrize(("name", "choice"), [("mine.py", "Turn off for python"), ("mine.rb", "Turn on for ruby")])
def test_a_workspace_cannot_turn_on_a_file_that_the_user_turned_off(code, home, name, choice):
    code.open(name, "")
    expect(code.status).to_contain_text("off")
    assert_nothing_is_sent_or_suggested(code, home)
    code.status.click()
    expect(code.page.locator(".quick-input-widget")).to_contain_text(choice)


def test_the_server_comes_back_after_it_dies(code, home):
    code.open("again.py", "")
    (keeper,) = keepers_in(home)
    for process in keeper.children(recursive=True):
        process.kill()
    wait_until(lambda: is_gone(keeper))
    code.type("again = area_o")
    expect(code.status.locator(".codicon-loading")).to_be_visible()
    code.wait_for_status(READY)
    accept_suggestion(code)
    assert code.save() == f"again = {RECITED}"


def test_a_key_among_the_arguments_is_refused(code, home):
    before = (file := home / "data/Machine/settings.json").read_text()
    file.write_text(before.replace("--min-confidence=0", "--api-key=in-plain-sight-0123"))
    code.wait_for_status("cannot hold --url or --api-key")
    file.write_text(before)
    code.wait_for_status(READY)


def use_server(code, url, key=None):
    code.run("tabstop: Use a Team's Server")
    code.answer("Its address", url)
    if key is not None:
        code.answer("Your key", key)


def test_a_teams_server_suggests_and_chats_with_a_key_that_is_in_no_file(code, home, tmp_path):
    model = checkpoints.build("qwen2", tmp_path / "team-instruct", max_position_embeddings=4096)
    (model / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    key, script = "the-key-of-this-team-0123", Script(tmp_path / "script.json")
    script.say("from_the_team(inner, outer)")
    env = {"PLAYGROUND_SCRIPT": str(script.path), "TABSTOP_API_KEY": key}
    with servers.tabstop(model, "--family", "tests.playground.script:Scripted", env=env) as team:
        code.open("team.py", "")
        use_server(code, team.url, "a-mistaken-key")
        code.type("size = ")
        code.wait_for_status("key")
        expect(code.status).to_contain_text("error")
        use_server(code, team.url, key)
        code.wait_for_status(READY)
        code.type("2 * ")
        accept_suggestion(code)
        assert code.save() == "size = 2 * from_the_team(inner, outer)"
        assert not [each for each in home.rglob("*") if each.is_file() and key.encode() in each.read_bytes()]
        assert not [pid for pid in language_servers_in(home) if key in str(psutil.Process(pid).cmdline())]

        script.say('Größe.<tool_call>\n{"name": "read", "arguments": {"path": "b.py"}}\n</tool_call>')
        code.run("Ask the chat models")
        reply = code.folder / "reply.json"
        got = json.loads(wait_until(lambda: reply.exists() and reply.read_text(), seconds=40))
        listed = httpx.get(f"{team.url}/v1/models", headers={"authorization": f"Bearer {key}"}, trust_env=False)
        served = [each["id"] for each in listed.json()["data"]]
        assert got == {"models": served, "text": "Größe.", "calls": [["read", {"path": "b.py"}]]}
        use_server(code, "")
        code.wait_for_status(READY)


def test_each_of_two_folders_keeps_its_own_exclusions(code, home):
    """It comes last, since it leaves the window in another workspace."""
    write_files(home, {"both.code-workspace": json.dumps({"folders": [{"path": "my project"}, {"path": "other"}]})})
    code.folder = write_files(home / "other", {".vscode/settings.json": '{"tabstop.exclude": ["theirs.py"]}'})
    code.page.goto(f"{code.page.url.partition('?')[0]}?workspace={home}/both.code-workspace")
    code.wait_for_status(READY)
    code.open("second.py", "")
    code.type("size = area_o")
    accept_suggestion(code)
    assert code.save() == f"size = {RECITED}"
    code.open("theirs.py", "")
    expect(code.status).to_contain_text("off")
    assert_nothing_is_sent_or_suggested(code, home)
