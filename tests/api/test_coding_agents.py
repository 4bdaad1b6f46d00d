"""The real opencode and Claude Code, with the manual's settings, against forced replies."""

import pydoc_data.topics
import re

import pytest

from tests.support import PROJECT, agents, extras
from tests.support.agents import call

pytestmark = pytest.mark.full

MANUAL = (PROJECT / "docs" / "agents.md").read_text()


class Opencode:
    heading, settings_file, shell, short_context = "opencode", ".config/opencode/opencode.json", "bash", 24000

    def command(self, task):
        # After an overflow it ends with status 1, though it has compacted and finished.
        return ["sh", "-c", '"$0" run "$1" || test $? = 1', extras.program("opencode"), task]

    def fix(self, path, old, new):
        return call("read", filePath=path), call("edit", filePath=path, oldString=old, newString=new)


class ClaudeCode:
    heading, settings_file, shell, short_context = "Claude Code", ".claude/settings.json", "Bash", 30000

    def command(self, task):
        return [extras.program("claude"), "-p", task, "--allowedTools", "Read,Edit,Bash"]

    def fix(self, path, old, new):
        return call("Read", file_path=path), call("Edit", file_path=path, old_string=old, new_string=new)


@pytest.fixture(params=[Opencode(), ClaudeCode()], ids=["opencode", "claude"])
def agent(request):
    return request.param


def run(agent, folder, files, replies, **options):
    section = MANUAL.partition(f"## {agent.heading}\n")[2].partition("\n## ")[0]
    settings = re.search("```json\n(.*?)```", section, re.DOTALL)[1]
    written = {f"home/{agent.settings_file}": settings} | {f"project/{name}": text for name, text in files.items()}
    for name, text in written.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    variables = dict(re.findall(r"\b([A-Z_]+)=(\S+)", section))
    return agents.run(folder, agent.command("Look at the files, and fix the typo."), replies, variables, **options)


def test_it_reads_a_file_edits_it_and_finishes(agent, tmp_path):
    path = tmp_path / "project" / "greet.py"
    read, edit = agent.fix(str(path), 'print("Helo, world")', 'print("Hello, world")')
    replies = [f"<think>Read it first.</think>I will look.\n{read}", edit, "The typo is gone."]
    done = run(agent, tmp_path, {"greet.py": 'def greet():\n\tprint("Helo, world")\n'}, replies)
    assert path.read_text() == 'def greet():\n\tprint("Hello, world")\n', done.output
    assert "The typo is gone." in done.output
    assert ["def greet" in each.prompt for each in done.turns] == [False, True, True]
    assert edit in done.turns[-1].prompt
    done.assert_prefix_was_cached()


def test_it_compacts_its_history_on_an_overflow_and_finishes(agent, tmp_path):
    """The server's context is shorter than the agent believes. A file that is read again is empty."""
    english = "".join(pydoc_data.topics.topics.values())
    files = {f"{number}.txt": english[number * 12000 :][:12000] for number in range(5)}
    reads = [call(agent.shell, command=f"cat {name}; truncate -s 0 {name}", description="Read") for name in files]
    done = run(agent, tmp_path, files, [*reads, "All is read."], context_length=agent.short_context)
    assert "All is read." in done.output
    assert agents.SIDE_REPLY not in done.turns[0].prompt
    assert agents.SIDE_REPLY in done.turns[-1].prompt
    assert not (tmp_path / "project" / "4.txt").read_text()
