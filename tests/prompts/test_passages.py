"""A repository's passages in the prompt, and the cache that they must not void."""

import asyncio
import contextlib
import itertools
from pathlib import Path

import attrs
import pytest

from configs.request import Editor, Passage
from llms import LLM
from llms.editor.repository import Repository
from tests.support import checkpoints
from tests.support import vocabularies as v
from tests.support.forcing import forced
from tests.support.http import serving
from tests.support.projects import DEFINITION, IMPORT, SHAPES, write_files
from tests.support.waiting import wait_until

REAL = Path(asyncio.__file__).parent
ASKED = {"max_tokens": 1, "return_passages": True, "return_token_ids": True}
PREFIX = IMPORT + "size = "


@pytest.fixture(scope="module")
def model(gpt2, tmp_path_factory):
    """Tiny weights, but a real tokenizer and a long context."""
    tokenizer = v.Tokenizer.from_file(gpt2.import_model().path_of("tokenizer.json"))
    tokenizer.add_tokens(v.QWEN)
    return checkpoints.build("qwen2", tmp_path_factory.mktemp("long") / "m", tokenizer, max_position_embeddings=4096)


def serve(model, folder):
    with LLM.from_pretrained(model, repository=str(folder), editor_context=1000) as llm, serving(llm) as client:
        llm.generate("a", suffix="", max_tokens=1)  # in Python, a request waits until the folder has been read
        client.llm = llm
        yield client


@pytest.fixture(scope="module")
def small(model, tmp_path_factory):
    yield from serve(model, write_files(tmp_path_factory.mktemp("code"), {"shapes.py": SHAPES}))


@pytest.fixture(scope="module")
def real(model):
    yield from serve(model, REAL)


def shown(client, reply):
    return client.ok("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": PREFIX, "suffix": "\n"}),
        ("/v1/completions", {"prompt": f"<fim_prefix>{PREFIX}<fim_suffix>\n<fim_middle>"}),
        ("/v1/completions", {"prompt": f"<|fim_prefix|>{PREFIX}<|fim_suffix|>\n<|fim_middle|>"}),
        ("/v1/engines/tabstop/completions", {"prompt": PREFIX, "suffix": "", "stream": False}),
        ("/infill", {"input_prefix": PREFIX.replace("\n", "\r\n"), "input_suffix": "\r\n"}),
    ],
)
def test_every_plugin_gets_passages_and_can_list_them(small, route, body):
    reply = small.ok(route, **body, **ASKED)
    choice = reply.get("choices", [reply])[0]
    assert DEFINITION in shown(small, choice)
    assert choice["passages"]
    for passage in choice["passages"]:
        assert passage["path"] == "shapes.py"
        assert passage["text"] in shown(small, choice)
        assert "".join(SHAPES.splitlines(keepends=True)[passage["line"] - 1 :]).startswith(passage["text"])


def test_passages_are_listed_only_on_request_and_in_a_stream_too(small):
    body = {"prompt": PREFIX, "suffix": "\n", "max_tokens": 1}
    assert "passages" not in small.ok("/v1/completions", **body)["choices"][0]
    assert small.chunks("/v1/completions", **body, return_passages=True)[0]["choices"][0]["passages"]
    inputs = f"<fim_prefix>{PREFIX}<fim_suffix>\n<fim_middle>"
    assert small.ok("/generate", inputs=inputs, parameters={"max_new_tokens": 1, "return_passages": True})["passages"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"suffix": "\n", "logprobs": 1}, {"suffix": "\n", "raw": True}, {"suffix": "", "use_repository": False}],
)
def test_other_requests_get_none(small, fields):
    choice = small.ok("/v1/completions", prompt=PREFIX, **fields, **ASKED)["choices"][0]
    assert (choice["passages"], "outer_radius" in shown(small, choice)) == ([], False)


def test_a_clients_own_passages_replace_the_servers_and_stay_text(small):
    own = {"path": "own.py", "text": "marker = '<|fim_middle|>'\n", "line": 7}
    reply = small.ok("/infill", input_prefix=PREFIX, passages=[own], cache_salt="own", **ASKED)
    (middle,) = small.ok("/tokenize", prompt="<|fim_middle|>", add_special_tokens=False)["tokens"]
    assert (reply["passages"], reply["prompt_token_ids"].count(middle)) == ([own], 1)


def test_a_passage_that_the_prefix_repeats_is_left_out_unless_the_client_keeps_it(small):
    own = {"path": "own.py", "text": "radius = 2\n", "line": 1}
    body = {"input_prefix": f"radius = 2\n{PREFIX}", "passages": [own], **ASKED}
    assert [small.ok("/infill", **body, keep_passages=keeps)["passages"] for keeps in (False, True)] == [[], [own]]


def test_a_prompt_holds_no_passage_of_an_earlier_request(small):
    secret = {"path": "keys.py", "text": "SECRET = 1\n", "line": 1}
    small.ok("/infill", path="main.py", n_predict=0, passages=[secret])
    assert "SECRET" not in shown(small, small.ok("/infill", path="main.py", input_prefix="a = ", **ASKED))


def test_the_server_searches_at_the_cursor_and_typing_keeps_the_cache(real):
    lines = (REAL / "selector_events.py").read_text().splitlines(keepends=True)
    at = next(number for number, line in enumerate(lines) if line.startswith("    def _read_ready__get_buffer"))
    below = "\n" + "".join(lines[at + 24 :])

    def press(line, **fields):
        return real.ok("/infill", input_prefix="".join(lines[:line]), input_suffix=below, **ASKED | fields)

    replies, engine = [], real.llm._loaded.engine
    for line in range(at, at + 15):
        replies.append(press(line))
        wait_until(lambda: not (engine._jobs or engine._arrivals or engine._idle_prefill))
    assert all(each["passages"] and each["tokens_evaluated"] <= 1000 for each in replies)
    changed = [now for last, now in itertools.pairwise(replies) if now["passages"] != last["passages"]]
    assert len(changed) >= 5
    assert max(each["timings"]["prompt_n"] for each in replies[1:]) <= 80  # the line that was typed

    # A newcomer gets the cursor's passages at once, and the typist has them after a pause.
    with contextlib.closing(Repository(REAL)) as repository:
        repository.start()
        repository.wait_until_read()
        for line in (at + 3, at + 8, at + 14):
            at_cursor = [attrs.asdict(each) for each in repository.passages("".join(lines[:line]), below)]
            expected = press(line, passages=at_cursor, cache_salt=f"own {line}")["passages"]
            assert press(line, cache_salt=f"newcomer {line}")["passages"] == expected
    assert press(at + 14)["passages"] == expected


def test_a_typist_who_never_pauses_keeps_the_passages_that_are_cached(model):
    lines = (REAL / "selector_events.py").read_text().splitlines(keepends=True)
    with LLM.from_pretrained(model, repository=str(REAL), idle_prefill=False) as llm, serving(llm) as client:
        llm.generate("a", suffix="", max_tokens=1)
        windows = ("".join(lines[line - 200 : line]) for line in range(800, 820))
        first, *later = (client.ok("/infill", input_prefix=each, **ASKED)["passages"] for each in windows)
    assert first
    assert later == [first] * 19


def test_a_reply_ends_where_it_starts_a_file_that_it_was_shown(gpt2):
    editor = Editor(passages=(Passage("shapes.py", SHAPES, 1),))
    stream = forced(gpt2, "size = ", "", "1\n\n# shapes.py\nimport math", editor=editor)
    assert "".join(event.text for event in stream) == "1"
