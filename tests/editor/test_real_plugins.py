"""Other people's plugins in the real Neovim, with the manual's own settings. $TEST_PLUGINS holds their clones."""

import ast
import os
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.neovim import Neovim, documented

pytestmark = pytest.mark.full

RECITED = "def scale(value, factor):\n    return value * factor\n"
CLOSE_BRACKETS = "inoremap ( ()<Left>"


@pytest.fixture(scope="module")
def plugins():
    return Path(
        os.environ.get("TEST_PLUGINS") or pytest.skip("needs clones of llama.vim and minuet-ai.nvim in TEST_PLUGINS")
    )


@pytest.fixture(scope="module")
def address(plugins, tiny):
    family = "tests.support.subclasses:Reciting"
    with servers.tabstop(tiny("qwen2"), "--family", family, env={"RECITED_TEXT": RECITED}) as server:
        yield server.url


def settings_for(heading, language, address):
    return documented(heading, language).replace("http://127.0.0.1:3000", address)


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "sizes.py").write_text("import math\n\n\n")
    return file


def test_llama_vim_leaves_brackets_that_the_editor_closed_balanced(plugins, address, file, tmp_path):
    settings = f"set runtimepath+={plugins / 'llama.vim'}\n{CLOSE_BRACKETS}\n"
    with Neovim(tmp_path, file, settings + settings_for("llama.vim and llama.vscode", "vim", address), "vim") as editor:
        editor.type("Gidef scale(")
        editor.wait_for("value, factor")
        editor.press("Tab")
        editor.press("Escape")
        editor.type("A: pass")
        assert (saved := editor.save()) == "import math\n\ndef scale(value, factor): pass\n"
    assert ast.parse(saved)


def test_minuet_shows_a_suggestion_and_accepts_it(plugins, address, file, tmp_path):
    settings = f"vim.opt.runtimepath:append('{plugins / 'minuet-ai.nvim'}')\n"
    with Neovim(tmp_path, file, settings + settings_for("minuet", "lua", address)) as editor:
        editor.type("Gidef sca")
        editor.wait_for("return value * factor")
        editor.press("C-a")
        assert editor.save().rstrip() == f"import math\n\n{RECITED}".rstrip()
