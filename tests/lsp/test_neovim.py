"""The real Neovim with the manual's settings, and the server that `tabstop lsp` starts for it."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import PROJECT, checkpoints
from tests.support.neovim import Neovim, documented
from tests.support.projects import DEFINITION, IMPORT, write_files
from tests.support.servers import free_port

pytestmark = pytest.mark.full

RECITED = "area_of_ring(inner, outer)\nprint(size)"


def test_it_shows_and_accepts_suggestions_and_outlasts_the_server(root, tmp_path, keepers):
    head = IMPORT.replace("\n", "\r\n")
    write_files(root, {".git/HEAD": "", "main.py": f"{head}icon, size = '😀',\r\n"})
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": PROJECT,
        "TABSTOP_MODEL": checkpoints.build("qwen2", tmp_path / "model", max_position_embeddings=2048),
        "TABSTOP_FAMILY": "tests.support.subclasses:Reciting",
        "TABSTOP_PORT": free_port(),
        "TABSTOP_MIN_CONFIDENCE": 0,  # the text is forced, against the model's own probabilities
        "RECITED_TEXT": RECITED,
        "LATEST_PROMPT": tmp_path / "prompts",
    }
    with Neovim(tmp_path, root / "main.py", documented("Neovim", "lua"), env=env) as editor:
        editor.wait_for("The server is ready")
        editor.type("GA area_o")
        editor.wait_for("'😀', area_of_ring(inner, outer)")
        editor.press("Tab")
        accepted = f"{head}icon, size = '😀', area_of_ring(inner, outer)\r\nprint(size)\r\n"
        assert editor.save() == accepted
        assert DEFINITION in (tmp_path / "prompts").read_text()

        editor.type("oearly = area_o")
        editor.wait_for("early = area_of_ring(inner, outer)")
        editor.type_at_once("f_r\t")  # before the next suggestion can come
        accepted += "early = area_of_ring(inner, outer)\r\nprint(size)\r\n"
        assert editor.save() == accepted

        editor.type("oagain = ar")
        (keeper,) = keepers()
        for process in keeper.children(recursive=True):
            process.kill()
        editor.type("ea_of_r")
        editor.wait_for("again = area_of_ring(inner, outer)")
        editor.press("Tab")
        assert editor.save() == f"{accepted}again = area_of_ring(inner, outer)\r\nprint(size)\r\n"
        assert keepers() not in ([], [keeper])
