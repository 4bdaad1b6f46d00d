"""Runs a real coding agent against a model whose replies are forced, in a network that holds nothing else."""

import itertools
import json
import os
import pydoc_data.topics
import socket
import subprocess
import sys
from pathlib import Path

import attrs

from llms import Qwen2
from tests.support import extras, servers
from tests.support.forcing import force_next

PORT = 3000
CONTEXT_LENGTH = 131072
SIDE_REPLY = "A title or a summary"


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@attrs.frozen
class Turn:
    prompt: str = attrs.field(repr=False)
    prompt_tokens: int
    cached_tokens: int


@attrs.frozen
class Run:
    output: str
    turns: list[Turn]
    """The requests that had tools, in order. The others are side requests, such as one for a title."""

    def assert_prefix_was_cached(self):
        assert len(self.turns) > 1
        for before, turn in itertools.pairwise(self.turns):
            differs_at = len(os.path.commonprefix([before.prompt, turn.prompt]))  # noqa: RUF071
            assert turn.cached_tokens >= 0.95 * before.prompt_tokens, (self.turns, turn.prompt[differs_at:][:300])


def run(folder, command, replies, env=None, context_length=CONTEXT_LENGTH):
    """Runs `command` in `folder`/project, with `folder`/home as its home and a server at 127.0.0.1:3000.

    A request that has tools and n results of calls is answered with `replies[n]`.
    """
    # With its own process ids, whatever the agent has started ends with it.
    isolated = extras.without_network("--pid", "--mount-proc", "--kill-child")
    for name in ("home", "project"):
        (folder / name).mkdir(exist_ok=True)
    _build_model(folder / "model", context_length)
    agent_env = {"HOME": str(folder / "home"), "PATH": os.environ["PATH"], "LANG": "C.UTF-8", **(env or {})}
    plan = {"command": list(map(str, command)), "env": agent_env, "replies": replies}
    (folder / "plan.json").write_text(json.dumps(plan))
    (folder / "turns.jsonl").write_text("")
    output = extras.run(*isolated, sys.executable, "-m", __name__, folder, timeout=900)
    return Run(output, [Turn(**json.loads(line)) for line in (folder / "turns.jsonl").read_text().splitlines()])


def _build_model(folder, context_length):
    """Its tokenizer knows English, or an agent's prompt would have a token for nearly every character."""
    # They import transformers, which the server and its launcher, both run from this module, do without.
    from tests.support import chats, checkpoints, vocabularies

    english = "".join(pydoc_data.topics.topics.values())
    tokenizer = vocabularies.byte_level(chats.SPECIAL, chats.UNFLAGGED, english, size=4096)
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": context_length}
    chats.with_template(checkpoints.build("qwen2", folder, tokenizer, **small), chats.THINKING)


class Puppet(Qwen2):
    """Writes the replies of the plan in $AGENT_FOLDER, and records its turns there."""

    def stream_from_engine(self, request):
        folder = Path(os.environ["AGENT_FOLDER"])
        replies = json.loads((folder / "plan.json").read_text())["replies"]
        results = sum(each["role"] == "tool" for each in request.messages)
        # Claude Code keeps its tools when it asks for a summary.
        is_side_request = not request.chat.tools or "TEXT ONLY" in request.messages[-1]["content"]
        reply = SIDE_REPLY if is_side_request else replies[min(results, len(replies) - 1)]
        is_recorded = is_side_request

        def write(input_ids, scores):
            nonlocal is_recorded
            prompt = stream.task.prompt
            written = self.tokenizer.join(input_ids[0, len(prompt) :].tolist())
            if written and not is_recorded:
                is_recorded, turn = True, Turn(self.tokenizer.decode(prompt), len(prompt), stream.usage.cached_tokens)
                with (folder / "turns.jsonl").open("a") as turns:
                    print(json.dumps(attrs.asdict(turn)), file=turns)
            return force_next(self, scores, reply.encode()[len(written) :])

        stream = super().stream_from_engine(attrs.evolve(request, logits_processors=(write,)))
        return stream


def _run_inside_namespace(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "The agent could reach other machines."
    extras.run(extras.program("ip"), "link", "set", "lo", "up")
    plan = json.loads((folder / "plan.json").read_text())
    (config := folder / "tabstop.toml").write_text(
        '[[models]]\nmodel = "./model"\nfamily = "tests.support.agents:Puppet"'
    )
    command = [sys.executable, "-m", "llms.cli", "serve", "--config", config]
    with servers.Server(command, {"AGENT_FOLDER": str(folder)}, port=PORT) as server:
        try:
            options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, "timeout": 600}
            return subprocess.run(plan["command"], cwd=folder / "project", env=plan["env"], **options).returncode
        finally:
            (folder / "server.log").write_text(server.log)
            print(server.log, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(_run_inside_namespace(Path(sys.argv[1])))
