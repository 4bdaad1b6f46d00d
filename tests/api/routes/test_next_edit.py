"""Predictions, and each next-edit client's request, with a model that is forced to rewrite the region."""

import inspect
import json

import pytest

from llms import Qwen2
from llms.prompts import next_edit
from tests.support import checkpoints, standins
from tests.support.http import serving

LINES = inspect.getsource(json.decoder.JSONDecoder.raw_decode).splitlines(keepends=True)
REGION = "".join(LINES)
EDITED = REGION.replace("obj, end = self.scan_once(s, idx)", "value, end = self.scan(text)")
ABOVE, BELOW = "".join(LINES[:4]), "".join(LINES[4:])
# As a next-edit model's tokenizer may have them.
MARKERS = ["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", "<|user_cursor|>", "<|marker_1|>", "<|marker_2|>"]
MARKERS += ["<|editable_region_start|>", "<|editable_region_end|>", "<|user_cursor_is_here|>"]


class Rewriting(Qwen2):
    reply = ""

    def stream_from_engine(self, request):
        stream = super().stream_from_engine(request)
        self.task = stream.task
        return stream

    def logits_processors(self, options):
        def write(input_ids, scores):
            text = self.tokenizer.decode(self.task.taken_back) + self.reply
            ids = [*self.tokenizer.encode(text, markers=True), self.tokenizer.eos_id]
            scores[:, ids[input_ids.shape[1] - len(self.task.prompt)]] += 1000
            return scores

        return [write]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    tokenizer = standins.qwen_coder_tokenizer()
    tokenizer.add_special_tokens(MARKERS)
    folder = checkpoints.build(
        "qwen2", tmp_path_factory.mktemp("edit") / "model", tokenizer, max_position_embeddings=2048
    )
    with Rewriting(folder) as llm, serving(llm) as client:
        client.llm, client.steps, step = llm, [], llm.backend.forward
        llm.backend.forward = lambda spans: client.steps.append(spans[0].wanted > 0) or step(spans)
        yield client


def ask(client, path, reply, /, **body):
    """The text, and the tokens written in each step."""
    client.llm.reply = reply
    client.steps.clear()
    if body.get("stream"):
        choices = [chunk["choices"][0] for chunk in client.chunks(path, **body)[:-1]]
    else:
        answer = client.ok(path, **body)
        assert {"id", "object", "created", "model", "usage"} <= set(answer)
        choices = answer["choices"]
    text = "".join(
        each["text"] if "text" in each else (each.get("delta") or each.get("message", {})).get("content", "")
        for each in choices
    )
    return text, len(client.llm.tokenizer.encode(reply)) / sum(client.steps)


def sweep(current, place="", written=""):
    diff = "<|file_sep|>a.py.diff\noriginal:\nx = 1\nupdated:\nx = 2\n"
    parts = (("original", REGION), ("current", current), ("updated", written))
    return diff + "".join(f"<|file_sep|>{kind}/a.py{place}\n{text}" for kind, text in parts)


def seed(region):
    history = "<filename>edit_history\n--- a/a.py\n+++ b/a.py\n-x = 1\n+x = 2\n\n"
    return f"<[fim-suffix]>\nrest = 1\n<[fim-prefix]>{history}<filename>a.py\nimport json\n{region}<[fim-middle]>"


START, END = "<|editable_region_start|>\n", "<|editable_region_end|>"
MARKED = f"{START}{ABOVE}<|user_cursor_is_here|>{BELOW}{END}"
EXCERPT = f"### User Edits:\n\n### User Excerpt:\n\n```a.py\n{MARKED}\n```\n\n### Response:"
ZETA_2 = seed(f"<<<<<<< CURRENT\n{ABOVE}<|user_cursor|>{BELOW}=======\n")
WITH_CURSOR = EDITED.replace("self.scan(text)", "self.scan(text)<|user_cursor|>")
ZED = {"model": "tabstop", "max_tokens": 512}
CURSORTAB = {"temperature": 0, "top_k": 50, "max_tokens": 512, "n": 1, "echo": False, "stream": True}
SWEEP_STOPS = ["<|file_sep|>", "<|endoftext|>", "</s>"]

# The body, what the model writes, and what the client must get.
COMPLETIONS = {
    "Zed, Sweep": (ZED | {"prompt": sweep(REGION), "stop": SWEEP_STOPS}, f"{EDITED}<|file_sep|>more", EDITED),
    "Zed, Zeta": (
        ZED | {"prompt": f"### Instruction:\nRewrite.\n\n{EXCERPT}\n", "stop": []},
        *[f"{START}{EDITED}{END}"] * 2,
    ),
    "Zed, Zeta 2": (ZED | {"prompt": ZETA_2, "stop": []}, *[f"{WITH_CURSOR}>>>>>>> UPDATED\n"] * 2),
    "Zed, Zeta 2.1": (
        ZED | {"prompt": seed(f"<|marker_1|>\n{ABOVE}<|user_cursor|>{BELOW}<|marker_2|>\n")},
        *[f"<|marker_1|>\n{EDITED}<|marker_2|>"] * 2,
    ),
    "cursortab, Sweep": (
        CURSORTAB | {"prompt": sweep(f"{ABOVE}<|cursor|>{BELOW}", ":1:21", ABOVE), "stop": SWEEP_STOPS},
        *[EDITED.removeprefix(ABOVE)] * 2,
    ),
    "cursortab, Zeta 2": (
        CURSORTAB | {"prompt": ZETA_2, "stop": [">>>>>>> UPDATED\n"]},
        f"{EDITED}>>>>>>> UPDATED\nx",
        EDITED,
    ),
    "blink-edit, Zeta": (
        {"prompt": f"{EXCERPT}\n", "temperature": 0, "max_tokens": 512, "stop": [END]},
        f"{START}{EDITED}{END}\n```",
        f"{START}{EDITED}",
    ),
}


@pytest.mark.parametrize("name", COMPLETIONS)
def test_a_next_edit_prompt_is_untouched_greedy_and_drafted(client, name):
    body, reply, expected = COMPLETIONS[name]
    text, per_step = ask(client, "/v1/completions", reply, cache_salt=name, **body)
    task = client.llm.task
    assert text == expected
    assert list(task.prompt) == client.llm.tokenizer.encode(body["prompt"], markers=True)
    assert task.options.greedy
    assert task.prediction
    assert per_step > 5


def user(text):
    return {"role": "user", "content": text}


DUET = f"<editable_region>\n{ABOVE}<cursor_position/>{BELOW}</editable_region>"
CHATS = {
    "Continue, Instinct": ({"messages": [user(f"Rewrite.\n\n### Context:\n\n{EXCERPT}")]}, EDITED),
    "minuet's duet": (
        {"messages": [{"role": "system", "content": "Edit."}, user(DUET)], "stream": True},
        f"<editable_region>\n{EDITED}</editable_region>",
    ),
    "Copilot": (
        {
            "messages": [user("Edit.")],
            "temperature": 0,
            "stream": True,
            "prediction": {"type": "content", "content": REGION},
        },
        EDITED,
    ),
    "llama.vim's instruction": (
        {
            "messages": [{"role": "system", "content": f"--- SELECTION\n{REGION}\n--- SUFFIX"}, user("Rename.")],
            "temperature": 0.1,
            "stream": True,
        },
        EDITED,
    ),
}


@pytest.mark.parametrize("name", CHATS)
def test_an_edit_in_a_chat_is_drafted(client, name):
    body, reply = CHATS[name]
    text, per_step = ask(client, "/v1/chat/completions", reply, cache_salt=name, **body)
    assert text == reply
    assert client.llm.task.options.temperature == body.get("temperature", 0)
    assert per_step > 4
    assert (client.llm.tokenizer.added_id(END) in client.llm.task.prompt) == ("Instinct" in name)


def test_options_of_ones_own_are_kept(client):
    ask(client, "/v1/completions", "x", prompt=sweep(REGION), temperature=0.7, skip_special_tokens=True)
    assert (client.llm.task.options.temperature, client.llm.task.options.skip_special_tokens) == (0.7, True)
    assert client.llm.stream(sweep(REGION)).task.options.greedy
    assert client.llm.stream(sweep(REGION), do_sample=True).task.options.temperature == 0.2
    client.ok("/v1/chat/completions", messages=[user("Hi")], min_tokens=300, stop="x")


@pytest.mark.parametrize(
    "text", [f"{EXCERPT}\nmore = ", f"{sweep(REGION)}\nmore = ", inspect.getsource(next_edit)], ids=len
)
def test_code_that_only_speaks_of_the_markers_is_no_next_edit(client, text):
    for body in ({"prompt": f"<|fim_prefix|>{text}<|fim_suffix|>\n<|fim_middle|>"}, {"prompt": text, "path": "a.py"}):
        ask(client, "/v1/completions", "x", **body)
        assert (client.llm.task.options.temperature, client.llm.task.prediction) == (0.2, [])
    ask(
        client,
        "/v1/chat/completions",
        "x",
        messages=[user("Why <editable_region>a<cursor_position/></editable_region>?")],
    )
    assert not client.llm.task.options.greedy


@pytest.mark.parametrize("more", [{}, {"n": 2}, {"suffix": "\r\n", "prompt": "a = 1\r\nb = 2\r\ncla"}], ids=str)
def test_usage_counts_the_predictions_tokens_that_the_reply_has(client, more):
    client.llm.reply = "ss A:\n    x = 1\n    y = 2"
    predicted = "ss A:\n    x = 7\n    y = 2".replace("\n", "\r\n" if "suffix" in more else "\n")
    parts = [{"type": "text", "text": text} for text in (predicted[:4], predicted[4:])]
    usage = client.ok(
        "/v1/completions",
        **{"prompt": "#\n", "max_tokens": 40} | more,
        prediction={"type": "content", "content": parts},
    )["usage"]
    count = more.get("n", 1)
    assert usage["completion_tokens_details"] == {
        "accepted_prediction_tokens": usage["completion_tokens"] - 2 * count,
        "rejected_prediction_tokens": count,
    }


def test_a_prediction_in_python_and_what_is_refused(client):
    client.llm.reply = EDITED
    *_, last = client.llm.stream("#", prediction=EDITED)
    assert (last.usage.accepted_prediction_tokens, last.usage.rejected_prediction_tokens) == (
        last.usage.completion_tokens - 1,
        0,
    )
    for body in (
        {"prediction": "text"},
        {"prediction": {"type": "other", "content": "a"}},
        {"prediction": {"content": "a" * 300_000}},
        {"prediction": {"content": "a"}, "num_beams": 2},
    ):
        assert client.refused("/v1/completions", prompt="a", **body)["param"] in ("prediction", "prediction.type")
