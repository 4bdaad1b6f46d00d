"""The real Codex, with the manual's settings, against forced replies."""

import re

import pytest

from tests.support import PROJECT, agents, extras

pytestmark = pytest.mark.full

PATCH = "*** Begin Patch\n*** Update File: greet.py\n@@\n-print('Helo, wörld')\n+print('Hello, wörld')\n*** End Patch"


@pytest.fixture
def codex(tmp_path):
    """The command, once its settings and a project are in place."""
    section = (PROJECT / "docs" / "agents.md").read_text().partition("## Codex")[2]
    (tmp_path / "home" / ".codex").mkdir(parents=True)
    (tmp_path / "home" / ".codex" / "config.toml").write_text(re.search("```toml\n(.*?)```", section, re.DOTALL)[1])
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "greet.py").write_text("print('Helo, wörld')\n")
    extras.run("git", "init", "--quiet", tmp_path / "project")
    return [extras.program("codex"), "exec", "--sandbox", "workspace-write"]


def test_codex_reads_a_file_edits_it_and_finishes(tmp_path, codex):
    replies = [
        "<think>Read it first.</think>I will look.\n" + agents.call("exec_command", cmd="cat greet.py"),
        agents.call("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}\nEND"),
        agents.call("goals__get_goal"),
        "The typo is gone.",
    ]
    run = agents.run(tmp_path, [*codex, "Fix the typo in greet.py."], replies)
    assert (tmp_path / "project" / "greet.py").read_text() == "print('Hello, wörld')\n", run.output
    assert "The typo is gone." in run.output
    assert ["Helo, wörld" in each.prompt for each in run.turns] == [False, True, True, True]
    assert '{"goal":null' in run.turns[-1].prompt, "A tool in a namespace was not run."
    run.assert_prefix_was_cached()


def test_codex_compacts_a_history_that_overflows_even_the_request_for_its_summary(tmp_path, codex):
    (tmp_path / "project" / "long.txt").write_text("7@3$9^5~1%" * 2000)
    replies = [agents.call("exec_command", cmd="cat long.txt && rm long.txt"), "It is gone."]
    command = [*codex, "--config", "model_context_window=17000", "Read long.txt."]
    run = agents.run(tmp_path, command, replies, context_length=17000)
    assert "maximum context length is 17000" in (tmp_path / "server.log").read_text()
    assert re.search("compacted.*It is gone", run.output, re.DOTALL), run.output
