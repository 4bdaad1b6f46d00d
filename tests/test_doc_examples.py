"""The manual's commands, settings and examples, as they are written. A small model stands in for each large one."""

import json
import os
import re
import shlex
import sys
import tomllib

import attrs
import pytest

from configs import strict
from configs.generation import GenerationOptions
from configs.server_config import ServerConfig
from configs.settings import Settings
from llms.cli.main import main
from tests.conftest import SMOLLM2
from tests.support import PROJECT, extras, servers
from tests.support.models import standin

PAGES = {path.name: path.read_text() for path in (PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md")))}
FOR_SEARCH = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def blocks(*languages, having=""):
    found = [(page, text) for page in PAGES for kind, text in FENCE.findall(PAGES[page]) if kind in languages]
    chosen = [pytest.param(text, id=page) for page, text in found if having in text]
    assert chosen
    return chosen


def snippets():
    """Each line of a shell block, and each span of code in the prose."""
    for page in PAGES.values():
        for kind, text in FENCE.findall(page):
            yield from text.replace("\\\n", "").splitlines() if kind in ("bash", "sh") else ()
        yield from re.findall(r"`([^`\n]+)`", FENCE.sub("", page))


def test_every_command_has_the_flags_that_it_is_shown_with():
    shown = [found.groups() for each in snippets() if (found := re.search(r"(?:^|=\S* |\()tabstop ([a-z]+)(.*)", each))]
    shown += [("serve", found[1]) for each in snippets() if (found := re.search(r'make serve.* ARGS="(.*)"', each))]
    assert len(shown) > 40
    for command, rest in shown:
        flags = {flag for each in main.commands[command].params for flag in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"(?<= )--[\w-]+", f" {rest}")) <= flags, (command, rest)


def test_every_variable_and_make_target_exists():
    text = "\n".join(snippets())
    fields = (*attrs.fields_dict(Settings), *attrs.fields_dict(GenerationOptions), "models", "config", "url", "port")
    assert set(re.findall(r"TABSTOP_[A-Z_]+", text)) <= set(map(strict.variable_name, fields))
    targets = re.findall(r"(?m)^([\w-]+):", (PROJECT / "Makefile").read_text())
    assert set(re.findall(r"(?m)^make ([\w-]+)", text)) <= set(targets)


@pytest.mark.parametrize("text", [each for each in blocks("json") if each.id != "language-server.md"])  # not messages
def test_an_editors_json_is_an_object_that_names_the_server(text):
    assert "http://127.0.0.1:3000" in str(json.loads(text).values())


@pytest.mark.parametrize("text", blocks("toml", having="[[models]]"))
def test_a_config_file_is_accepted(text, tmp_path):
    (file := tmp_path / "tabstop.toml").write_text(text)
    expected = [each["model"] for each in tomllib.loads(text)["models"]]
    assert [each.model for each in ServerConfig.read((), str(file), {}).entries] == expected


@pytest.fixture(scope="module")
def running():
    with servers.tabstop(standin("qwen-coder"), SMOLLM2, *FOR_SEARCH, "--precision", "int8") as server:
        yield server


def at(server, text):
    return text.replace("http://127.0.0.1:3000", server.url)


@pytest.mark.full
@pytest.mark.parametrize("text", blocks("bash", having="curl "))
def test_a_curl_command_gets_a_reply(running, text):
    reply = json.loads(extras.run(*shlex.split(at(running, text)), "--fail", "--noproxy", "*"))
    if "/embeddings" in text or "/rerank" in text:
        assert sorted(each["index"] for each in reply["data"]) == [0, 1]
    else:
        assert [each["finish_reason"] for each in reply["choices"]] in (["stop"], ["length"])


@pytest.mark.full
@pytest.mark.parametrize("text", blocks("python", having="import "))
def test_a_python_example_runs(running, text):
    extras.run(sys.executable, "-c", at(running, text).replace('"qwen-coder"', repr(str(standin("qwen-coder")))))


@pytest.mark.full
def test_the_example_config_serves_each_model_by_its_names(tiny, tmp_path):
    ((_, text),) = (each for each in FENCE.findall(PAGES["serving.md"]) if each[0] == "toml")
    (file := tmp_path / "tabstop.toml").write_text(re.sub(r"(?m)^model = .*", f'model = "{tiny("qwen2")}"', text))
    with servers.Server([sys.executable, "-m", "llms.cli", "serve"], {"TABSTOP_CONFIG": os.fspath(file)}) as server:
        answering = [
            server.post("/v1/completions", {"prompt": "a", "model": each})["model"] for each in ("", "gpt-4o-mini")
        ]
    assert answering == ["complete", "assistant"]
    assert "native, int8" in server.log
