"""The commands for living with models: import, remove, models, status and chat."""

import os
import pty
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from llms import LLM
from llms.cli.main import main
from llms.store import bento
from tests.support import PROJECT, chats, extras, servers
from tests.support.checkpoints import reply
from tests.support.hub import fake_hub


def tabstop(*arguments, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result.output


def stored_names():
    return {each.tag.name for each in bento.stored_models()}


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(tiny("qwen2"), tmp_path / "to-remove")


def test_a_model_is_served_by_its_given_name_and_removed_with_its_packed_weights(tiny, folder, tmp_path):
    assert tabstop("import", folder, "--name", "mine:1b").splitlines()[-1] == "mine:1b"
    shutil.rmtree(folder)
    before = set((tmp_path / "cache").rglob("*"))
    answer = reply("mine:1b")
    packed = [each for each in set((tmp_path / "cache").rglob("packed/*/weights")) - before if each.is_file()]
    assert (answer, bool(packed)) == (reply(tiny("qwen2")), True)
    assert "  mine:1b\n" in tabstop("models")
    assert tabstop("remove", "mine:1b") == "Removed mine:1b.\n"
    assert ({bento.title_for("mine:1b"), "to-remove"} & stored_names(), [each for each in packed if each.exists()]) == (
        set(),
        [],
    )


def test_names_that_start_alike_mean_different_models_and_are_removed_apart(tiny, tmp_path):
    kinds = {"alike": "qwen2", "alike:7b": "llama", "alike:1.5b-q4_K_M": "gpt2"}
    for name, kind in kinds.items():
        tabstop("import", shutil.copytree(tiny(kind), tmp_path / kind / "alike"), "--name", name)
    tabstop("import", tmp_path / "llama/alike")
    assert "is the name of" in tabstop("import", tmp_path / "gpt2/alike", "--name", "Alike", status=1)
    assert {name: LLM.for_model(name.upper()).config.name for name in kinds} == kinds
    assert tabstop("remove", "alike:latest") == "Removed alike.\n"
    assert [LLM.for_model(name).config.name for name in list(kinds)[1:]] == ["llama", "gpt2"]
    assert "could mean several models" in tabstop("remove", "alike", status=1)


def test_a_folders_model_is_removed_by_its_path_and_the_folder_stays(folder):
    tabstop("import", folder)
    assert "no model absent" in tabstop("remove", folder, "absent", status=1)
    assert "to-remove" in stored_names()
    tabstop("remove", folder)
    assert ("to-remove" in stored_names(), (folder / "model.safetensors").exists()) == (False, True)


@pytest.mark.full
@pytest.mark.parametrize("keeps", [False, True])
def test_a_hub_models_download_goes_with_it(folder, tmp_path, monkeypatch, keeps):
    with fake_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.models["acme/Removed"] = folder
        tabstop("import", "acme/Removed")
    copies = [
        shutil.copytree(hub.cache / "models--acme--Removed", hub.cache / f"models--{each}", symlinks=True)
        for each in "abc"
    ]
    command = (sys.executable, "-m", "llms.cli", "remove", "acme/removed", *["--keep-download"] * keeps)
    extras.run(*command, env=os.environ | {"HF_HUB_CACHE": str(hub.cache)})
    assert ("acme--removed" in stored_names(), (hub.cache / "models--acme--Removed").exists()) == (False, keeps)
    assert all(any(each.rglob("model.safetensors")) for each in copies)


@pytest.mark.parametrize(
    ("name", "cause"), [("My Model", "letters, digits"), ("GPT2:latest", "already an alias"), ("", "letters, digits")]
)
def test_a_name_that_cannot_be_used_is_refused_before_the_import(folder, name, cause):
    assert cause in tabstop("import", folder, "--name", name, status=1)
    assert "to-remove" not in stored_names()


def test_the_list_fits_80_columns_but_for_a_path(tiny):
    tag = LLM.for_model(tiny("llama")).import_model().tag
    lines = tabstop("models").splitlines()
    assert f"  {tag}" in lines
    assert not [line for line in lines if len(line) > 80 and not line.strip().startswith("/")]


def test_without_a_server_status_and_chat_say_how_to_start_one():
    for command in ("status", "chat"):
        assert "`tabstop serve` starts one" in tabstop(command, "--port", servers.free_port(), status=1)


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return chats.build(tmp_path_factory.mktemp("cli") / "chatty", chats.THINKING)


@pytest.fixture(scope="module")
def running(tiny, chatty):
    with servers.tabstop(tiny("qwen2"), chatty, "--api-key", "sesame") as server:
        server.flags = ("--port", server.port, "--api-key", "sesame")
        yield server


@pytest.mark.full
def test_status_shows_which_models_are_loaded_and_chat_answers_as_the_model_does_alone(running, chatty):
    assert "key" in tabstop("status", "--port", running.port, status=1)
    _, first, second = tabstop("status", *running.flags).split("\n\n")
    assert ("for completion" in first, "at float16, on the CPU" in first) == (True, True)
    assert ("for chat" in second, "loaded   no" in second) == (True, True)
    options = ("--temperature", 0, "--max-tokens", 9, "--system", "Be brief.")
    served = tabstop("chat", *running.flags, *options, input="Hello")
    assert served == tabstop("chat", chatty, "--port", servers.free_port(), *options, input="Hello")
    assert "loaded   no" not in tabstop("status", *running.flags)


@pytest.mark.full
def test_chat_in_a_terminal_keeps_the_conversation_until_it_is_cleared(running):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "llms.cli", "chat", *map(str, running.flags), "--json-schema", '{"const": 7}']
    os.write(ours, b'one\n"""two\nlines"""\n/clear\none\n/bye\n')
    output = subprocess.check_output(command, stdin=theirs, cwd=PROJECT, text=True, timeout=120)
    os.close(ours), os.close(theirs)
    assert output.count("7\n") == 3
    first, second, third = (int(line.partition(" tokens in")[0].split()[-1]) for line in running.log.splitlines()[-3:])
    assert first == third < second
